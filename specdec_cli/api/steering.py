"""The constraint that holds a reply to its form, and the stream that takes its text apart again.

Both must agree on whether the reply has a thought and where that ends, so they are made together.
"""

from typing import NamedTuple

from ..constraints.compiler import Calling, Language
from ..constraints.thought import Anything, Either, after_thought, starting_with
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
    answer = _answer_matcher(request, language, calling)
    if request.constrained:
        return _for_fixed_form(request, prompt, tokenizer, answer)
    if calling and prompt.may_think:
        # What looks like a tool call inside a thought is not one.
        answer = after_thought(answer, tokenizer, prompt.reply_format, prompt.in_thought)
    return _for_free_text(request, prompt, tokenizer, answer)


def _answer_matcher(request: Request, language: Language | None, calling: Calling | None) -> Matcher:
    """Return the matcher for the answer, which is the part of a reply that follows its thought."""
    if calling and language and not request.must_call:
        return Either(calling.start, language.start)
    if calling:
        return calling.start
    if language:
        return language.start
    return Anything()


def _for_free_text(request: Request, prompt: Prompt, tokenizer: Tokenizer, answer: Matcher) -> Steering:
    """Only a tool call, or a start that the template prescribes, limits such a reply."""
    matcher = starting_with(prompt.reply_start, answer, tokenizer)
    if prompt.may_think or prompt.in_thought:
        matcher = _with_budget(request, prompt, tokenizer, matcher)
    constraint = None if isinstance(matcher, Anything) else Constraint(matcher)
    stream = TextStream(
        request.stop, prompt.reply_format, prompt.in_thought, calls=prompt.calls, in_answer=prompt.in_answer
    )
    return Steering(constraint, stream)


def _with_budget(request: Request, prompt: Prompt, tokenizer: Tokenizer, matcher: Matcher) -> Matcher:
    if request.thinking_budget is None:
        return matcher
    return within_budget(request.thinking_budget, matcher, tokenizer, prompt.reply_format, prompt.in_thought)


def _for_fixed_form(request: Request, prompt: Prompt, tokenizer: Tokenizer, answer: Matcher) -> Steering:
    """The answer is passed on verbatim. A thought comes before it only if the request asks for one."""
    reply_format = prompt.reply_format
    if not ((request.wants_thought or prompt.in_thought) and reply_format.closing):
        stream = TextStream(request.stop, ReplyFormat(), verbatim=True, calls=prompt.calls)
        return Steering(Constraint(answer), stream)
    matcher = after_thought(answer, tokenizer, reply_format, prompt.in_thought)
    matcher = _with_budget(request, prompt, tokenizer, matcher)
    # The blanks after the thought count as part of its closing marker, so that none gets into the answer.
    markers = ReplyFormat(reply_format.opening, reply_format.closing + reply_format.gap)
    stream = TextStream(request.stop, markers, prompt.in_thought, verbatim=True, calls=prompt.calls)
    return Steering(Constraint(matcher), stream)
