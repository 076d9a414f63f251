"""A model's vocabulary: text to tokens, and tokens to bytes."""

import ctypes
import re
from functools import lru_cache
from itertools import pairwise
from typing import Any

from ..errors import SpecdecError
from .library import api

# llama.cpp splits some vocabularies with a recursive regex, which a long run of one kind overflows.
_RUNS = re.compile(r"\S+|\s+")
_LONGEST_RUN = 2000


class Tokenizer:
    def __init__(self, vocabulary: Any) -> None:
        self._vocabulary = vocabulary
        self.size: int = api.llama_vocab_n_tokens(vocabulary)
        self.bos = self._valid(api.llama_vocab_bos(vocabulary))
        self.eos = self._valid(api.llama_vocab_eos(vocabulary))
        self.wants_bos = self.bos is not None and bool(api.llama_vocab_get_add_bos(vocabulary))
        self._kind = api.llama_vocab_type(vocabulary)
        if self._kind == api.LLAMA_VOCAB_TYPE_NONE:
            raise SpecdecError("the model has no tokenizer, so it cannot read or write text")
        self.ends_reply = lru_cache(maxsize=None)(self._ends_reply)

    def encode(self, text: str, control: bool) -> list[int]:
        """With `control`, the spelling of a control token counts as that token."""
        cuts = [0, len(text)]
        if self._kind == api.LLAMA_VOCAB_TYPE_BPE:
            runs = (run.span() for run in _RUNS.finditer(text))
            cuts[1:1] = (cut for start, end in runs for cut in range(start + _LONGEST_RUN, end, _LONGEST_RUN))
        return [token for start, end in pairwise(cuts) for token in self._encode(text[start:end], control)]

    def piece(self, token: int, control: bool = False) -> bytes:
        """A token's bytes. A control token has none, unless `control`."""
        size = -64
        while size < 0:  # llama.cpp's way of asking for a larger buffer
            buffer = ctypes.create_string_buffer(-size)
            size = api.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, control)
        return buffer.raw[:size]

    def spelling(self, token: int | None) -> str:
        return "" if token is None else self.piece(token, control=True).decode(errors="replace")

    def is_control(self, token: int) -> bool:
        return self._has(token, api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN)

    def swallows_space_after(self, token: int) -> bool:
        return self._has(token, api.LLAMA_TOKEN_ATTR_RSTRIP)

    def _encode(self, text: str, control: bool) -> list[int]:
        try:
            data, size = text.encode(), -len(text) - 8
        except UnicodeEncodeError as error:
            raise SpecdecError(
                f"the text holds {text[error.start]!a}, which is no character; remove it"
            ) from None
        while size < 0:
            tokens = (api.llama_token * -size)()
            size = api.llama_tokenize(self._vocabulary, data, len(data), tokens, len(tokens), False, control)
        return list(tokens[:size])

    def _ends_reply(self, token: int) -> bool:
        return bool(api.llama_vocab_is_eog(self._vocabulary, token))

    def _has(self, token: int, attributes: int) -> bool:
        return bool(api.llama_vocab_get_attr(self._vocabulary, token) & attributes)

    def _valid(self, token: int) -> int | None:
        return token if 0 <= token < self.size else None
