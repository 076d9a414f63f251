"""From messages to the tokens of a prompt."""

import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from ..llama.tokenizer import Tokenizer
from .calls import CallFormat
from .messages import TAG, Message, split_at
from .template import ChatTemplate
from .thinking import ReplyFormat, learn_format, marks_thoughts
from .tools import Tool

EMPTY_PROMPT = "the prompt is empty; give it as an argument, with --file or on stdin"


class Prompt(NamedTuple):
    text: str  # less the BOS token that the model always gets
    tokens: list[int]
    reply_format: ReplyFormat = ReplyFormat()
    in_thought: bool = False  # the template has begun one
    reply_start: str = ""  # what the reply must begin with
    may_think: bool = False  # the model marks thoughts, and this reply may have one
    calls: CallFormat | None = None  # if it offers tools


def raw_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    return Prompt(text, _with_bos(tokenizer, tokenizer.encode(text, control=True)))


class ChatEncoder:
    """Only the template writes the tokens that structure a conversation. In a message, they stay text.

    To that end their spellings are swapped for random words while the template runs.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer, self._bos = tokenizer, tokenizer.spelling(tokenizer.bos)
        self._template = ChatTemplate(template, self._bos, tokenizer.spelling(tokenizer.eos))

    @cached_property
    def _format(self) -> ReplyFormat:
        return learn_format(self._template, lambda tag: tag in self._tokenizer.specials(tag))

    @cached_property
    def _thinks_unasked(self) -> bool:
        return marks_thoughts(self._template)

    @cached_property
    def _calls(self) -> CallFormat | None:
        in_channels = self._format.restart or self._format.header
        return (
            None
            if in_channels
            else self._template.call_format(self._before_end, self._format.opening, self._format.closing)
        )

    def _before_end(self, text: str) -> str:
        ends = (
            each
            for each, token in self._tokenizer.specials(text).items()
            if self._tokenizer.ends_reply(token)
        )
        return split_at(text, ends)[0]

    def encode(
        self, messages: Sequence[Message], think: bool | None, constrained: bool, tools: Sequence[Tool] = ()
    ) -> Prompt:
        """With `think` None, the model thinks if it can and no schema or grammar is waiting."""
        may_think = not constrained if think is None else think
        reply_format, disguises = self._format, dict[str, str]()
        # Templates look for the markers of a thought in past answers, to cut it out.
        thought = "" if reply_format.restart else reply_format.opening + reply_format.closing
        disguised = [
            self._disguised(each, disguises, thought * (each["role"] == "assistant")) for each in messages
        ]
        calls = None
        if (tools or any("tool_calls" in each for each in messages)) and not (calls := self._calls):
            raise SpecdecError(
                "tools cannot be used: the chat template has no tool calls with JSON arguments, "
                "as those of SmolLM3, Qwen3, Llama 3 and Mistral have"
            )
        thinks = may_think and (think or self._thinks_unasked)
        rendered = self._template.render(disguised, thinks, self._disguised(tools, disguises, ""), calls)
        in_thought, reply_start = may_think and reply_format.is_opened_by(rendered), ""
        if not may_think:
            # The prompt stays llama-server's, unless a constraint must hold from the reply's first token.
            reply_start = reply_format.way_to_answer(rendered)
            if constrained:
                rendered, reply_start = rendered + reply_start, ""
        text = rendered.removeprefix(self._bos * self._tokenizer.wants_bos)
        for spelling, disguise in disguises.items():
            text = text.replace(disguise, spelling)
        tokens = _with_bos(self._tokenizer, self._tokenised(rendered, disguises))
        return Prompt(
            text,
            tokens,
            reply_format,
            in_thought,
            reply_start,
            may_think and self._thinks_unasked,
            calls if tools else None,
        )

    def _disguised(self, value: Any, disguises: dict[str, str], spared: str) -> Any:
        if isinstance(value, Mapping):
            return {
                self._disguised(key, disguises, ""): self._disguised(each, disguises, spared)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._disguised(each, disguises, spared) for each in value]
        if isinstance(value, str):
            specials = self._tokenizer.specials(value)
            for spelling in sorted(specials, key=len, reverse=True):
                if spelling not in spared and self._is_structural(spelling, specials[spelling]):
                    value = value.replace(spelling, disguises.setdefault(spelling, uuid.uuid4().hex))
        return value

    def _is_structural(self, spelling: str, token: int) -> bool:
        """Other special tokens, such as HTML tags or runs of blanks, are how the model reads that text."""
        in_template = spelling in self._template.source or spelling in self._format.markers
        return self._tokenizer.is_control(token) or (in_template and bool(TAG.fullmatch(spelling)))

    def _tokenised(self, rendered: str, disguises: dict[str, str]) -> list[int]:
        tokenizer, tokens = self._tokenizer, list[int]()
        if not disguises:
            return tokenizer.encode(rendered, control=True)
        specials = tokenizer.specials(rendered)
        for index, part in enumerate(split_at(rendered, specials)):
            if index % 2:
                tokens.append(specials[part])
            else:
                swallowed = tokens and tokenizer.swallows_space_after(tokens[-1])
                tokens += self._as_text(part.lstrip() if swallowed else part, disguises)
        return tokens

    def _as_text(self, disguised: str, disguises: dict[str, str]) -> list[int]:
        """llama.cpp matches a special token that prints whatever it is told, so those are cut in two."""
        spellings, pieces = {disguise: spelling for spelling, disguise in disguises.items()}, [""]
        for index, part in enumerate(split_at(disguised, spellings)):
            text = spellings[part] if index % 2 else part
            if index % 2 and not self._tokenizer.is_control(self._tokenizer.specials(text)[text]):
                pieces[-1:] = pieces[-1] + text[:-1], text[-1]
            else:
                pieces[-1] += text
        later = (token for piece in pieces[1:] for token in self._tokenizer.encode_continuation(piece))
        return [*self._tokenizer.encode(pieces[0], control=False), *later]


def _with_bos(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    if tokenizer.wants_bos and tokenizer.bos is not None and tokens[:1] != [tokenizer.bos]:
        return [tokenizer.bos, *tokens]
    return tokens
