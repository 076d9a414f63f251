"""The constraint that holds a reply to its form, and the stream that takes its text apart again.

Both must agree on whether the reply has a thought and where that ends, so they are made together.
"""

from dataclasses import replace
from typing import NamedTuple

from ..constraints.calls import UntilTrigger
from ..constraints.compiler import Calling, Language
from ..constraints.marker import Marker
from ..constraints.thought import AnyOf, Anything, Either, after_thought, rest_of_thought, starting_with
from ..constraints.thought_budget import within_budget
from ..engine.constraint import Constraint, Matcher
from ..llama.binding.tokenizer import Tokenizer
from ..text.prompt import Prompt
from ..text.stream import TextStream
from ..text.thinking import ReplyFormat
from .request import Request


class Steering(NamedTuple):
    constraint: Constraint | None  # None if the model may write anything
    stream: TextStream


def steer(
    request: Request, prompt: Prompt, tokenizer: Tokenizer, language: Language | None, calling: Calling | None
) -> Steering:
    """`language` is the request's compiled schema or grammar, and `calling` is its compiled tools."""
    thinks = prompt.in_thought or (bool(request.wants_thought) if request.constrained else prompt.may_think)
    reply_format = prompt.reply_format
    if calling and calling.form.replaces_header:
        matcher = _answer_or_calls(request, prompt, tokenizer, language, calling, thinks)
    else:
        matcher = _answer_matcher(request, language, calling)
        if thinks and request.constrained:
            matcher = after_thought(matcher, tokenizer, reply_format, prompt.in_thought)
        elif thinks and calling:
            # What looks like a tool call inside a thought is not one. Blanks after the thought are left free.
            loose = reply_format if reply_format.gap.strip() else replace(reply_format, gap="")
            matcher = after_thought(matcher, tokenizer, loose, prompt.in_thought)
    if thinks and request.thinking_budget is not None:
        matcher = within_budget(request.thinking_budget, matcher, tokenizer, reply_format, prompt.in_thought)
    matcher = starting_with(prompt.reply_start, matcher, tokenizer)
    constraint = None if isinstance(matcher, Anything) else Constraint(matcher)
    return Steering(constraint, _stream(request, prompt, calling, thinks))


def _answer_matcher(request: Request, language: Language | None, calling: Calling | None) -> Matcher:
    """Return the matcher for the answer, which is the part of a reply that follows its thought."""
    if not calling:
        return language.start if language else Anything()
    if request.must_call:
        return calling.at_once
    return Either(calling.at_once, language.start) if language else calling.after_text


def _answer_or_calls(
    request: Request,
    prompt: Prompt,
    tokenizer: Tokenizer,
    language: Language | None,
    calling: Calling,
    thinks: bool,
) -> Matcher:
    """Return the matcher for a model that says by a header whether a thought, an answer or a call comes."""
    reply_format = prompt.reply_format
    choices = AnyOf([calling.at_once])
    if language and not request.must_call:
        choices.choices.append(starting_with(reply_format.header, language.start, tokenizer))
    elif not request.must_call:
        if reply_format.restart:  # After a message of text, the model may begin another.
            next_message = Marker(reply_format.closing + reply_format.restart, tokenizer)
            text: Matcher = UntilTrigger({next_message: choices}, anywhere=True)
        else:
            text = calling.after_text
        if prompt.in_answer:
            return text
        for header in (reply_format.header, *calling.form.other_headers):
            choices.choices.append(starting_with(header, text, tokenizer))
    if not thinks:
        return choices
    thought = rest_of_thought(choices, tokenizer, reply_format.without_header)
    if prompt.in_thought:
        return thought
    return AnyOf([starting_with(reply_format.opening, thought, tokenizer), choices])


def _stream(request: Request, prompt: Prompt, calling: Calling | None, thinks: bool) -> TextStream:
    """An answer of a fixed form is passed on verbatim, so only what is forced before it is cut out."""
    markers = prompt.reply_format
    starts = calling.form.starts(calling.schemas, has_messages=bool(markers.restart)) if calling else None
    if request.constrained:
        header = markers.header if calling and calling.form.replaces_header else ""
        lead = markers.without_header if header else markers
        # The blanks after the thought count as part of its closing marker, so that none gets into the answer.
        thought = (lead.opening, lead.closing + lead.gap) if thinks else ("", "")
        markers = ReplyFormat(*thought, header=header)
    return TextStream(request.stop, markers, prompt.in_thought, request.constrained, starts, prompt.in_answer)
