"""From messages to the tokens of a prompt."""

import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ..errors import SpecdecError
from ..llama.tokenizer import Tokenizer
from .template import ChatTemplate
from .thinking import closing_marker

Message = Mapping[str, str]  # role and content
EMPTY_PROMPT = "the prompt is empty; give it as an argument, with --file or on stdin"


class Prompt(NamedTuple):
    tokens: list[int]
    thinking_until: str | None = None  # the marker that ends a thought which the template has begun


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, template: str | None) -> None:
        self._tokenizer, self._source = tokenizer, template

    def raw(self, text: str) -> Prompt:
        return Prompt(self._with_bos(self._tokenizer.encode(text, control=True)))

    def chat(self, messages: Sequence[Message], think: bool) -> Prompt:
        """Only the template writes control tokens. In a message, their spelling stays text."""
        disguises: dict[str, str] = {}
        disguised = [{**each, "content": self._disguised(each["content"], disguises)} for each in messages]
        rendered = self._template.render(disguised, think)
        closing = closing_marker(rendered)
        if closing and not think:
            rendered, closing = f"{rendered}{closing}\n\n", None
        tokens = self._revealed(rendered, disguises)
        if not tokens:
            raise SpecdecError("the model's chat template wrote nothing; `run --raw` does without it")
        return Prompt(self._with_bos(tokens), closing)

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self._source:
            raise SpecdecError(
                "the model has no chat template; use `run --raw`, or an instruction-tuned model"
            )
        tokenizer = self._tokenizer
        return ChatTemplate(
            self._source, tokenizer.spelling(tokenizer.bos), tokenizer.spelling(tokenizer.eos)
        )

    def _controls(self, text: str) -> dict[str, int]:
        tokens = set(self._tokenizer.encode(text, control=True))
        spellings = {
            self._tokenizer.spelling(token): token for token in tokens if self._tokenizer.is_control(token)
        }
        return {spelling: token for spelling, token in spellings.items() if spelling and spelling in text}

    def _disguised(self, content: str, disguises: dict[str, str]) -> str:
        for spelling in sorted(self._controls(content), key=len, reverse=True):
            content = content.replace(spelling, disguises.setdefault(spelling, uuid.uuid4().hex))
        return content

    def _revealed(self, rendered: str, disguises: dict[str, str]) -> list[int]:
        if not disguises:
            return self._tokenizer.encode(rendered, control=True)
        controls, tokens = self._controls(rendered), list[int]()
        pattern = "|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)"
        for index, part in enumerate(re.split(f"({pattern})", rendered)):
            if index % 2:
                tokens.append(controls[part])
                continue
            text = part.lstrip() if tokens and self._tokenizer.swallows_space_after(tokens[-1]) else part
            for spelling, disguise in disguises.items():
                text = text.replace(disguise, spelling)
            tokens += self._tokenizer.encode(text, control=False)
        return tokens

    def _with_bos(self, tokens: list[int]) -> list[int]:
        bos = self._tokenizer.bos
        if self._tokenizer.wants_bos and bos is not None and tokens[:1] != [bos]:
            return [bos, *tokens]
        return tokens
