"""A GGUF file's header, read by ggml in milliseconds and without touching the weights."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.errors import BadFile
from .library import bind, log, native_call

_STRING = 8
ARRAY = 9
NUMBER_TYPES: dict[int, Any] = {
    0: ctypes.c_uint8,
    1: ctypes.c_int8,
    2: ctypes.c_uint16,
    3: ctypes.c_int16,
    4: ctypes.c_uint32,
    5: ctypes.c_int32,
    6: ctypes.c_float,
    7: ctypes.c_bool,
    10: ctypes.c_uint64,
    11: ctypes.c_int64,
    12: ctypes.c_double,
}
_LONGEST_ARRAY = 1024  # per-layer settings are kept, a tokenizer's tables are not
_SAMPLED_TOKENS = 512
END_OF_TURN_IN_LLAMA3 = 128009  # This token tells that tokenizer from others, so it is always sampled.


class _Options(ctypes.Structure):
    _fields_ = [("no_alloc", c_bool), ("context", c_void_p)]


@dataclass
class Header:
    metadata: dict[str, Any]
    tensor_bytes: dict[str, int]
    expected_size: int  # of the whole file
    vocabulary_size: int
    token_sample: dict[int, bytes]  # evenly spaced; reading every token would take most of the time
    embedding_rows: dict[str, int]  # by tensor


def read_header(path: Path) -> Header:
    with parsed(path) as file:
        return _Reader(file).header()


@contextlib.contextmanager
def parsed(path: Path) -> Iterator[int]:
    """ggml's handle on the header."""
    parse = bind("gguf_init_from_file", c_void_p, c_char_p, _Options)
    with native_call():
        file = parse(os.fsencode(path), _Options(no_alloc=True))
    if not file:
        raise BadFile(path, f"is a cut-off or damaged GGUF ({log.reason()}); download it again")
    try:
        yield file
    finally:
        bind("gguf_free", None, c_void_p)(file)


class _Reader:
    def __init__(self, file: int) -> None:
        self._file = file

    def header(self) -> Header:
        pairs, tensors = range(self._get("n_kv", c_int64)), range(self._get("n_tensors", c_int64))
        keys = {_text(self._get("key", c_char_p, index)): index for index in pairs}
        sizes = [self._get("tensor_size", c_size_t, index) for index in tensors]
        names = [_text(self._get("tensor_name", c_char_p, index)) for index in tensors]
        end = 0
        if sizes:
            last = self._get("data_offset", c_size_t) + self._get("tensor_offset", c_size_t, tensors[-1])
            end = last + sizes[-1]
        metadata = {key: self._value(index) for key, index in keys.items()}
        vocabulary_size, token_sample = self._tokens(keys.get("tokenizer.ggml.tokens"))
        embedding_rows = {
            name: self._get("tensor_ne", ctypes.POINTER(c_int64), index)[1]
            for index, name in enumerate(names)
            if name.endswith("token_embd.weight")
        }
        return Header(metadata, dict(zip(names, sizes)), end, vocabulary_size, token_sample, embedding_rows)

    def _tokens(self, key: int | None) -> tuple[int, dict[int, bytes]]:
        if (
            key is None
            or self._get("kv_type", c_int, key) != ARRAY
            or self._get("arr_type", c_int, key) != _STRING
        ):
            return 0, {}
        size = self._get("arr_n", c_size_t, key)
        stride = 1 << (size // _SAMPLED_TOKENS).bit_length()  # a power of two, so that samples overlap
        sampled = [token for token in (*range(0, size, stride), END_OF_TURN_IN_LLAMA3) if token < size]
        return size, {token: self._get("arr_str", c_char_p, key, token) for token in sampled}

    def _value(self, key: int) -> Any:
        kind = self._get("kv_type", c_int, key)
        if kind == _STRING:
            return _text(self._get("val_str", c_char_p, key))
        if kind != ARRAY:
            return NUMBER_TYPES[kind].from_address(self._get("val_data", c_void_p, key)).value
        kind, size = self._get("arr_type", c_int, key), self._get("arr_n", c_size_t, key)
        if kind not in NUMBER_TYPES or not 0 < size <= _LONGEST_ARRAY:
            return None
        return list((NUMBER_TYPES[kind] * size).from_address(self._get("arr_data", c_void_p, key)))

    def _get(self, name: str, result: Any, *indices: int) -> Any:
        return bind(f"gguf_get_{name}", result, c_void_p, *[c_int64] * len(indices))(self._file, *indices)


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
