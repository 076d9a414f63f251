"""A GGUF file's header, read by ggml in milliseconds and without touching the weights."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.errors import BadFile
from . import symbols
from .library import log, native_call

# GGUF's numbers for the types of a value.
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
_LONGEST_ARRAY = 1024  # This keeps settings for each layer, and leaves out a tokenizer's tables.
_SAMPLED_TOKENS = 512
END_OF_TURN_IN_LLAMA3 = 128009  # This token tells that tokenizer from others, so it is always sampled.


@dataclass
class Header:
    metadata: dict[str, Any]
    tensor_bytes: dict[str, int]
    expected_size: int  # the bytes that the whole file should have
    vocabulary_size: int
    token_sample: dict[int, bytes]  # evenly spaced; reading every token would take most of the time
    embedding_rows: dict[str, int]  # by the name of each tensor of embeddings


def read_header(path: Path) -> Header:
    with parsed(path) as file:
        keys = {_text(symbols.gguf_get_key(file, key)): key for key in range(symbols.gguf_get_n_kv(file))}
        tensors = {
            _text(symbols.gguf_get_tensor_name(file, tensor)): tensor
            for tensor in range(symbols.gguf_get_n_tensors(file))
        }
        vocabulary_size, token_sample = _vocabulary(file, keys.get("tokenizer.ggml.tokens"))
        embeddings = [name for name in tensors if name.endswith("token_embd.weight")]
        return Header(
            metadata={name: _value(file, key) for name, key in keys.items()},
            tensor_bytes={name: symbols.gguf_get_tensor_size(file, tensors[name]) for name in tensors},
            expected_size=_end_of_tensors(file),
            vocabulary_size=vocabulary_size,
            token_sample=token_sample,
            embedding_rows={name: symbols.gguf_get_tensor_ne(file, tensors[name])[1] for name in embeddings},
        )


@contextlib.contextmanager
def parsed(path: Path) -> Iterator[int]:
    """Have ggml parse the header, and yield its handle on it."""
    with native_call():
        file = symbols.gguf_init_from_file(os.fsencode(path), symbols.GgufInitParams(no_alloc=True))
    if not file:
        raise BadFile(path, f"is a cut-off or damaged GGUF ({log.reason()}); download it again")
    try:
        yield file
    finally:
        symbols.gguf_free(file)


def _end_of_tensors(file: int) -> int:
    last = symbols.gguf_get_n_tensors(file) - 1
    if last < 0:
        return 0
    start = symbols.gguf_get_data_offset(file) + symbols.gguf_get_tensor_offset(file, last)
    return int(start + symbols.gguf_get_tensor_size(file, last))


def _vocabulary(file: int, key: int | None) -> tuple[int, dict[int, bytes]]:
    """Return the number of tokens under this key, and a sample of them."""
    is_array = key is not None and symbols.gguf_get_kv_type(file, key) == ARRAY
    if not is_array or symbols.gguf_get_arr_type(file, key) != _STRING:
        return 0, {}
    size = symbols.gguf_get_arr_n(file, key)
    stride = 1 << (size // _SAMPLED_TOKENS).bit_length()  # A power of two makes two files' samples overlap.
    sampled = [token for token in (*range(0, size, stride), END_OF_TURN_IN_LLAMA3) if token < size]
    return size, {token: symbols.gguf_get_arr_str(file, key, token) for token in sampled}


def _value(file: int, key: int) -> Any:
    """Return a string, a number or a short list of numbers. Any other array gives None."""
    value_type = symbols.gguf_get_kv_type(file, key)
    if value_type == _STRING:
        return _text(symbols.gguf_get_val_str(file, key))
    if value_type != ARRAY:
        return NUMBER_TYPES[value_type].from_address(symbols.gguf_get_val_data(file, key)).value
    element_type = symbols.gguf_get_arr_type(file, key)
    length = symbols.gguf_get_arr_n(file, key)
    if element_type not in NUMBER_TYPES or not 0 < length <= _LONGEST_ARRAY:
        return None
    array_type = NUMBER_TYPES[element_type] * length
    return list(array_type.from_address(symbols.gguf_get_arr_data(file, key)))


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")
