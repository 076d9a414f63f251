"""From messages to the tokens of a prompt."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from ..base.errors import SpecdecError
from ..llama.binding.tokenizer import Tokenizer
from .calls import CallFormat
from .messages import TAG, Message, checked_size, parts_of, split_at
from .sections import specials_in, tokens_of
from .template import ChatTemplate
from .thinking import ReplyFormat, learn_format, marks_thoughts
from .tools import Tool


class Prompt(NamedTuple):
    text: str  # less the BOS token that the model always gets
    tokens: list[int]
    reply_format: ReplyFormat = ReplyFormat()
    in_thought: bool = False  # the template has begun one
    reply_start: str = ""  # what the reply must begin with
    may_think: bool = False  # the model marks thoughts, and this reply may have one
    calls: CallFormat | None = None  # if it offers tools


def raw_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    return Prompt(text, _with_bos(tokenizer, tokens_of(tokenizer, text, control=True)))


class _Disguises:
    """Random words that stand for the spellings of tokens in one request."""

    def __init__(self, find_tokens: Callable[[str], dict[str, int]]) -> None:
        self.tokens: dict[str, int] = {}  # by their spellings
        self._find_tokens = cache(find_tokens)  # Keys and roles come again in every message.
        self._spellings: dict[int, str] = {}
        self._word = "d" + uuid.uuid4().hex[:15]

    def put_on(self, value: Any, spared: str = "") -> Any:
        if isinstance(value, Mapping):
            return {self.put_on(key): self.put_on(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.put_on(item) for item in value]
        if not isinstance(value, str):
            return value
        found = {
            spelling: token for spelling, token in self._find_tokens(value).items() if spelling not in spared
        }
        if not found:
            return value
        self.tokens.update(found)
        self._spellings.update({token: spelling for spelling, token in found.items()})
        pieces = split_at(value, found)
        pieces[1::2] = [f"{self._word}{found[spelling]}x" for spelling in pieces[1::2]]
        return "".join(pieces)

    def split(self, text: str) -> list[str]:
        """The text in pieces, with the spellings of the disguised tokens at the odd indices."""
        pieces = re.split(rf"{self._word}(\d+)x", text)
        pieces[1::2] = [self._spellings[int(token)] for token in pieces[1::2]]
        return pieces

    def take_off(self, text: str) -> str:
        return "".join(self.split(text))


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
        checked_size(messages, tools)
        may_think = not constrained if think is None else think
        reply_format = self._format
        disguises = _Disguises(self._structural)
        disguised = [self._disguised_message(message, disguises) for message in messages]
        calls = None
        if (tools or any("tool_calls" in each for each in messages)) and not (calls := self._calls):
            raise SpecdecError(
                "tools cannot be used: the chat template has no tool calls with JSON arguments, "
                "as those of SmolLM3, Qwen3, Llama 3 and Mistral have"
            )
        thinks = may_think and (think or self._thinks_unasked)
        rendered = self._template.render(
            disguised, thinks, disguises.put_on(tools), calls, reply_format.thought_length
        )
        in_thought, reply_start = may_think and reply_format.is_opened_by(rendered), ""
        if not may_think:
            # The prompt stays llama-server's, unless a constraint must hold from the reply's first token.
            reply_start = reply_format.way_to_answer(rendered)
            if constrained:
                rendered, reply_start = rendered + reply_start, ""
        text = disguises.take_off(rendered.removeprefix(self._bos) if self._tokenizer.wants_bos else rendered)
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

    def _disguised_message(self, message: Message, disguises: _Disguises) -> Message:
        if message["role"] != "assistant":
            return dict(disguises.put_on(message))

        def answer(text: str) -> str:
            # Templates look for the markers of a thought in past answers, to cut it out.
            end = self._format.thought_length(text)
            thought = disguises.put_on(text[:end], spared=self._format.opening + self._format.closing)
            return str(thought + disguises.put_on(text[end:]))

        others = disguises.put_on({**message, "content": ""})
        if isinstance(message["content"], str):
            return {**others, "content": answer(message["content"])}
        return {**others, "content": [{**part, "text": answer(part["text"])} for part in parts_of(message)]}

    def _structural(self, text: str) -> dict[str, int]:
        specials = specials_in(self._tokenizer, text)
        return {
            spelling: token for spelling, token in specials.items() if self._is_structural(spelling, token)
        }

    def _is_structural(self, spelling: str, token: int) -> bool:
        """Other special tokens, such as HTML tags or runs of blanks, are how the model reads that text."""
        in_template = spelling in self._template.source or spelling in self._format.markers
        return self._tokenizer.is_control(token) or (in_template and bool(TAG.fullmatch(spelling)))

    def _tokenised(self, rendered: str, disguises: _Disguises) -> list[int]:
        tokenizer, tokens = self._tokenizer, list[int]()
        if not disguises.tokens:
            return tokens_of(tokenizer, rendered, control=True)
        specials = specials_in(tokenizer, rendered)
        for index, part in enumerate(split_at(rendered, specials)):
            if index % 2:
                tokens.append(specials[part])
            else:
                swallowed = tokens and tokenizer.swallows_space_after(tokens[-1])
                tokens += self._as_text(part.lstrip() if swallowed else part, disguises)
        return tokens

    def _as_text(self, disguised: str, disguises: _Disguises) -> list[int]:
        """llama.cpp matches a special token that prints whatever it is told, so those are cut in two."""
        runs: list[list[str]] = [[]]
        for index, part in enumerate(disguises.split(disguised)):
            if index % 2 and not self._tokenizer.is_control(disguises.tokens[part]):
                runs[-1].append(part[:-1])
                runs.append([part[-1]])
            else:
                runs[-1].append(part)
        pieces = ["".join(run) for run in runs]
        later = (token for piece in pieces[1:] for token in self._tokenizer.encode_continuation(piece))
        return [*tokens_of(self._tokenizer, pieces[0], control=False), *later]


def _with_bos(tokenizer: Tokenizer, tokens: list[int]) -> list[int]:
    if tokenizer.wants_bos and tokenizer.bos is not None and tokens[:1] != [tokenizer.bos]:
        return [tokenizer.bos, *tokens]
    return tokens
