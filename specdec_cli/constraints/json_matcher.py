"""Decoding under a JSON Schema, through llguidance."""

from functools import cached_property, partial
from typing import Any

import llguidance
import numpy as np

from ..base.errors import SpecdecError, gist
from ..engine.constraint import MaskMatcher
from ..engine.protocols import Mask
from ..llama.binding.tokenizer import Tokenizer
from .large_stack import on_large_stack

# These keep one token from holding the engine for long. llguidance's defaults are lower, and give up on
# large real schemas in the middle of a reply.
_STEP_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=200_000,
    step_lexer_fuel=2_000_000,
    step_max_items=500_000,
    max_lexer_states=500_000,
    verbose_errors=False,
)


class Vocabulary:
    """A tokenizer as llguidance wants it. Building it takes a moment, so a session keeps it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # llguidance reads these four attributes, and calls this object to tokenise a text.
        self.tokens = tokenizer.pieces
        self.special_token_ids = [
            token for token, piece in enumerate(self.tokens) if not piece or tokenizer.is_control(token)
        ]
        self.eos_token_id = tokenizer.end_tokens[0]
        self.bos_token_id = tokenizer.bos
        wrapper = llguidance.TokenizerWrapper(self)
        self._native = llguidance.LLTokenizer(wrapper, eos_token=tokenizer.end_tokens)

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_continuation(text.decode())

    def matcher(self, grammar: str) -> JsonMatcher:
        """Return the matcher at the start of a grammar in llguidance's Lark."""
        build = partial(llguidance.LLMatcher, self._native, grammar, log_level=0, limits=_STEP_LIMITS)
        native = on_large_stack(build)
        if native.is_error():
            raise SpecdecError(f"the schema cannot be used: {gist(native.get_error())}")
        return JsonMatcher(native, len(self.tokens))


class JsonMatcher(MaskMatcher):
    """llguidance's own matcher changes as it reads, so each step here works on a copy of it."""

    def __init__(self, native: Any, vocabulary_size: int) -> None:
        self._native = native
        self._size = vocabulary_size
        # Ask now: another thread may want to know while the engine has the native matcher borrowed.
        self.complete = bool(native.is_accepting())

    @cached_property
    def mask(self) -> Mask:
        bits = np.frombuffer(self._native.compute_bitmask(), np.uint8)
        mask = np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)
        return np.zeros_like(mask) if self._native.is_error() else mask

    def forced(self) -> int | None:
        tokens = self._native.deep_copy().compute_ff_tokens()
        return tokens[0] if tokens else None

    def after(self, token: int) -> JsonMatcher:
        native = self._native.deep_copy()
        native.consume_token(token)
        return JsonMatcher(native, self._size)
