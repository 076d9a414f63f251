"""A model's vocabulary: text to tokens, and tokens to bytes."""

import ctypes
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from ...base.errors import SpecdecError
from .library import api

# llama.cpp splits some vocabularies with a recursive regex, which a long run of one kind overflows.
_RUNS = re.compile(r"\S+|\s+")
_LONGEST_RUN = 2000
_LONGEST_SPECIAL = 256  # characters
_CONTROL = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
_SPECIAL = _CONTROL | api.LLAMA_TOKEN_ATTR_USER_DEFINED


class Tokenizer:
    """A special token is matched whole, before other text. Those that print as nothing are control tokens."""

    def __init__(self, vocabulary: Any) -> None:
        self.handle = vocabulary
        self.size: int = api.llama_vocab_n_tokens(vocabulary)
        self.bos = self._valid(api.llama_vocab_bos(vocabulary))
        self.eos = self._valid(api.llama_vocab_eos(vocabulary))
        self.wants_bos = self.bos is not None and bool(api.llama_vocab_get_add_bos(vocabulary))
        self._kind = api.llama_vocab_type(vocabulary)
        if self._kind == api.LLAMA_VOCAB_TYPE_NONE:
            raise SpecdecError("the model has no tokenizer, so it cannot read or write text")
        self.ends_reply = lru_cache(maxsize=None)(self._ends_reply)
        count = ctypes.c_int32()
        suppressed = api.llama_vocab_get_suppress_tokens(vocabulary, ctypes.byref(count))
        self.suppressed: list[int] = suppressed[: count.value] if count.value else []  # never to be picked

    def encode(self, text: str, control: bool) -> list[int]:
        """With `control`, the spelling of a control token counts as that token."""
        cuts = [0, *self._cuts_in_long_runs(text), len(text)]
        return [token for start, end in pairwise(cuts) for token in self._encode(text[start:end], control)]

    def encode_continuation(self, text: str, control: bool = False) -> list[int]:
        """Tokenise text that follows other text.

        Some tokenizers add a space in front. For those, a line break goes first and its tokens are dropped.
        """
        tokens = self.encode(text, control)
        if b"".join(self.piece(token, control=True) for token in tokens) == text.encode():
            return tokens
        return self.encode("\n" + text, control)[len(self.encode("\n", control)) :]

    def specials(self, text: str) -> dict[str, int]:
        """Return the special tokens that this text spells."""
        tokens = set(self.encode(text, control=True))
        spelt = {self.spelling(token): token for token in tokens if self._has(token, _SPECIAL)}
        return {spelling: token for spelling, token in spelt.items() if spelling and spelling in text}

    def piece(self, token: int, control: bool = False) -> bytes:
        """Return a token's bytes. A control token has none, unless `control`."""
        buffer = ctypes.create_string_buffer(64)
        size = api.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, control)
        if size < 0:  # This is how llama.cpp asks for a larger buffer.
            buffer = ctypes.create_string_buffer(-size)
            size = api.llama_token_to_piece(self.handle, token, buffer, len(buffer), 0, control)
        return buffer.raw[:size]

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.piece(token, control=True).decode(errors="replace")

    @cached_property
    def pieces(self) -> list[bytes]:
        """Every token's bytes, with control tokens spelt out."""
        return [self.piece(token, control=True) for token in range(self.size)]

    @cached_property
    def end_tokens(self) -> list[int]:
        return [token for token in range(self.size) if self._ends_reply(token)]

    def is_control(self, token: int) -> bool:
        return self._has(token, _CONTROL)

    def swallows_space_after(self, token: int) -> bool:
        return self._has(token, api.LLAMA_TOKEN_ATTR_RSTRIP)

    def _cuts_in_long_runs(self, text: str) -> Iterator[int]:
        if self._kind != api.LLAMA_VOCAB_TYPE_BPE:
            return
        for run in _RUNS.finditer(text):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield self._outside_specials(text, cut)

    def _outside_specials(self, text: str, cut: int) -> int:
        """Move a cut back to the start of the special token that it would split, if any."""
        for spelling in self.specials(text[cut - _LONGEST_SPECIAL : cut + _LONGEST_SPECIAL]):
            start = text.find(spelling, cut - len(spelling) + 1, cut + len(spelling) - 1)
            if start >= 0:
                return start
        return cut

    def _encode(self, text: str, control: bool) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            cause = f"the text holds {text[error.start]!a}, which is no character"
            raise SpecdecError(cause, "remove it") from None
        tokens = (api.llama_token * (len(text) + 8))()
        size = api.llama_tokenize(self.handle, data, len(data), tokens, len(tokens), False, control)
        if size < 0:  # This is how llama.cpp asks for a larger buffer.
            tokens = (api.llama_token * -size)()
            size = api.llama_tokenize(self.handle, data, len(data), tokens, len(tokens), False, control)
        return list(tokens[:size])

    def _ends_reply(self, token: int) -> bool:
        return bool(api.llama_vocab_is_eog(self.handle, token))

    def _has(self, token: int, attributes: int) -> bool:
        return bool(api.llama_vocab_get_attr(self.handle, token) & attributes)

    def _valid(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None
