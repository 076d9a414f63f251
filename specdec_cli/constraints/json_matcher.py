"""Decoding under a JSON Schema, through llguidance."""

import json
from functools import cached_property
from typing import Any

import llguidance
import numpy as np

from ..base.errors import SpecdecError, gist
from ..engine.constraint import MaskMatcher
from ..engine.protocols import Mask
from ..llama.tokenizer import Tokenizer

# Fixed spacing cannot trap a model in endless blanks, and makes punctuation and keys free guesses.
_STYLE: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_LEFT_TO_THE_VALIDATOR: Any = {"lenient": True, "coerce_one_of": True}
# The defaults keep a server's steps short, by giving up in the middle of a reply.
_NO_STEP_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=1 << 30,
    step_lexer_fuel=1 << 40,
    step_max_items=1 << 30,
    max_lexer_states=1 << 30,
    verbose_errors=False,
)


def compile_schema(schema: dict[str, Any]) -> str:
    grammar: str = llguidance.LLMatcher.grammar_from_json_schema(schema, _STYLE, _LEFT_TO_THE_VALIDATOR)
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise SpecdecError(f"the schema cannot be used: {gist(messages[0])}")
    return grammar


def schema_rule(schema: dict[str, Any]) -> str:
    """The same as the body of a rule, for a grammar in Lark."""
    return "%json " + json.dumps(schema | {"x-guidance": _STYLE | _LEFT_TO_THE_VALIDATOR})


def takes_pattern(pattern: str) -> bool:
    grammar = llguidance.LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    return not llguidance.LLMatcher.validate_grammar_with_warnings(grammar)[0]


class Vocabulary:
    """A tokenizer as llguidance wants it. Building it takes a moment, so a session keeps it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.tokens = tokenizer, tokenizer.pieces
        self.special_token_ids = [
            token for token, piece in enumerate(self.tokens) if not piece or tokenizer.is_control(token)
        ]
        self.eos_token_id, self.bos_token_id = tokenizer.end_tokens[0], tokenizer.bos
        self._native = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(self), eos_token=tokenizer.end_tokens
        )

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_continuation(text.decode())

    def matcher(self, grammar: str) -> "JsonMatcher":
        native = llguidance.LLMatcher(self._native, grammar, log_level=0, limits=_NO_STEP_LIMITS)
        if native.is_error():
            raise SpecdecError(f"the schema cannot be used: {gist(native.get_error())}")
        return JsonMatcher(native, len(self.tokens))


class JsonMatcher(MaskMatcher):
    def __init__(self, native: Any, vocabulary_size: int) -> None:
        self._native, self._size = native, vocabulary_size

    @property
    def complete(self) -> bool:
        return bool(self._native.is_accepting())

    @cached_property
    def mask(self) -> Mask:
        bits = np.frombuffer(self._native.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        return np.zeros_like(mask) if self._native.is_error() else mask

    def forced(self) -> int | None:
        return next(iter(self._native.deep_copy().compute_ff_tokens()), None)

    def after(self, token: int) -> "JsonMatcher":
        native = self._native.deep_copy()
        native.consume_token(token)
        return JsonMatcher(native, self._size)
