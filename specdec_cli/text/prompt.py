"""From messages to the tokens of a prompt."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from ..llama.binding.tokenizer import Tokenizer
from .calls.format import CallFormat
from .calls.learning import learn_call_format
from .calls.samples import Samples
from .disguises import Disguises
from .messages import CONTENT_KEYS, TAG, Message, checked_size, parts_of, text_of, thought_of
from .sandbox import OTHER_TEMPLATE
from .sections import tokens_of
from .template import ChatTemplate
from .thinking import ReplyFormat, learn_format, marks_thoughts
from .tools import Tool


class Prompt(NamedTuple):
    text: str  # without the BOS token, if the model always gets one
    tokens: list[int]
    reply_format: ReplyFormat = ReplyFormat()
    in_thought: bool = False  # The template has opened a thought, which the reply continues.
    reply_start: str = ""  # the text that the reply must begin with
    may_think: bool = False  # The model marks its thoughts, and this reply may have one.
    calls: CallFormat | None = None  # This is set only if the prompt offers tools.
    in_answer: bool = False  # The prompt ends within an answer, which the reply continues.


def raw_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    return Prompt(text, _with_bos(tokenizer, tokens_of(tokenizer, text, control=True)))


class ChatEncoder:
    """Makes prompts for one model. Only its template can write the tokens that structure a conversation."""

    def __init__(self, tokenizer: Tokenizer, template: str, effort: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._bos = tokenizer.spelling(tokenizer.bos)
        self._template = ChatTemplate(template, self._bos, tokenizer.spelling(tokenizer.eos), effort)

    def encode(
        self,
        messages: Sequence[Message],
        think: bool | None,
        constrained: bool,
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        continue_last: bool = False,
    ) -> Prompt:
        """Return the prompt for the next reply. `constrained` says that it has a schema or a grammar.

        With `think` None, the model thinks if it can and the reply is not constrained. With `continue_last`,
        the last message is the start of the reply.
        """
        checked_size(messages, tools)
        begun_thought = ""
        begun_answer = ""
        if continue_last:
            *messages, last = messages
            begun_thought, begun_answer = self._begun_reply(last)
        if begun_thought and think is None:
            think = True
        thought_allowed = not (constrained or begun_answer) if think is None else think
        may_think = thought_allowed and self._marks_thoughts
        call_format = self._call_format_for(messages, tools)
        disguises = Disguises(self._tokenizer, self._is_structural)
        rendered = self._template.render(
            [self._disguised(message, disguises) for message in messages],
            think=may_think or bool(think),
            tools=disguises.put_on(tools),
            calls=call_format,
            thought_length=self._format.thought_length,
            variables=disguises.put_on(variables),
        )
        in_thought = self._format.is_opened_by(rendered)
        # The header of an answer is left to the model if it may write a call in that place.
        may_skip_header = bool(tools and call_format and call_format.replaces_header and not begun_answer)
        lead = self._format.without_header if may_skip_header else self._format
        reply_start = lead.way_to_answer(rendered)
        if begun_thought and (thought_allowed or begun_answer):
            rendered += ("" if in_thought else self._format.opening) + disguises.put_on(begun_thought)
            in_thought = True
            reply_start = lead.closing + lead.gap
        if thought_allowed and not begun_answer:
            reply_start = ""
        else:
            in_thought = False
            may_think = False
        if constrained or begun_answer:
            # A constraint holds from the reply's first token. Other prompts stay the same as llama-server's.
            rendered += reply_start + disguises.put_on(begun_answer)
            reply_start = ""
        shown = rendered.removeprefix(self._bos) if self._tokenizer.wants_bos else rendered
        return Prompt(
            text=disguises.take_off(shown),
            tokens=_with_bos(self._tokenizer, disguises.tokenise(rendered)),
            reply_format=self._format,
            in_thought=in_thought,
            reply_start=reply_start,
            may_think=may_think,
            calls=call_format if tools else None,
            in_answer=bool(begun_answer),
        )

    def _begun_reply(self, message: Message) -> tuple[str, str]:
        """Return the thought and the answer that a message to be continued has so far."""
        for key in filter(message.get, (*CONTENT_KEYS, "name")):
            raise SpecdecError(f'the last message cannot be continued with its "{key}"', "leave that out")
        text = text_of(message)
        opening = self._format.opening.strip()
        if thought_of(message) or not text.lstrip().startswith(opening):
            return thought_of(message), text
        thought, _, answer = text.partition(opening)[2].partition(self._format.closing)
        return thought or "\n", answer.removeprefix(self._format.gap)

    @cached_property
    def _format(self) -> ReplyFormat:
        return learn_format(self._template, lambda tag: tag in self._tokenizer.specials(tag))

    @cached_property
    def _marks_thoughts(self) -> bool:
        return marks_thoughts(self._template)

    @cached_property
    def _call_format(self) -> CallFormat | None:
        return learn_call_format(Samples(self._template, self._format, self._tokenizer))

    def _call_format_for(self, messages: Sequence[Message], tools: Sequence[Tool]) -> CallFormat | None:
        """Return the format of calls if the request has tools or past calls, and otherwise None."""
        if not tools and not any("tool_calls" in message for message in messages):
            return None
        if self._call_format is None:
            raise SpecdecError(
                "tools cannot be used: the chat template does not show how the model writes a call",
                OTHER_TEMPLATE,
            )
        return self._call_format

    def _disguised(self, message: Message, disguises: Disguises) -> Message:
        if message["role"] != "assistant":
            return dict(disguises.put_on(message))

        def disguised_answer(text: str) -> str:
            # Templates look for the markers of a thought in past answers, to cut it out.
            end = self._format.thought_length(text)
            thought = disguises.put_on(text[:end], spared=self._format.opening + self._format.closing)
            return str(thought + disguises.put_on(text[end:]))

        others = disguises.put_on({**message, "content": ""})
        if isinstance(message["content"], str):
            return {**others, "content": disguised_answer(message["content"])}
        parts = [{**part, "text": disguised_answer(part["text"])} for part in parts_of(message)]
        return {**others, "content": parts}

    def _is_structural(self, spelling: str, token: int) -> bool:
        """Whether a special token structures a conversation, and so must not come from a user's text.

        Others, such as those for HTML tags or runs of blanks, are simply how the model reads that text.
        """
        in_template = spelling in self._template.source or spelling in self._format.markers
        if self._tokenizer.is_control(token) or (in_template and TAG.fullmatch(spelling)):
            return True
        # Some formats of calls have special tokens that do not look like tags.
        return bool(
            in_template
            and spelling.strip()
            and self._call_format
            and spelling in self._call_format.fixed_text
        )


def _with_bos(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    if tokenizer.wants_bos and tokenizer.bos is not None and tokens[:1] != [tokenizer.bos]:
        return [tokenizer.bos, *tokens]
    return tokens
