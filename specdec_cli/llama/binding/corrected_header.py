"""Loading a GGUF with corrected metadata, without changing or copying its weights.

llama.cpp takes its metadata from the first file that it is given, and tensors from all of them. So the
corrected metadata goes first, in a small file with no tensors. Unlike `kv_overrides`, this can change arrays.
"""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from ...base.errors import SpecdecError
from .header import ARRAY, NUMBER_TYPES, Header, parsed, read_header
from .library import bind, native_call
from .ollama_layout import Corrections, corrections

_SETTERS: dict[type, tuple[str, Any]] = {
    bool: ("bool", c_bool),
    int: ("u32", ctypes.c_uint32),
    float: ("f32", ctypes.c_float),
    str: ("str", c_char_p),
}
_ELEMENT_TYPES = {int: 5, float: 6, bool: 7}  # as GGUF numbers them


@contextlib.contextmanager
def files_to_load(shards: Sequence[Path], header: Header | None = None) -> Iterator[Sequence[Path]]:
    """`header` is the first shard's, if the caller has read it already."""
    changes = corrections(header or read_header(shards[0]))
    if not changes:
        yield shards
        return
    # Windows cannot delete a file that is still mapped.
    with tempfile.TemporaryDirectory(prefix="specdec-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "metadata.gguf")
        _write(shards[0], changes, path)
        yield [path, *shards]


def _write(source: Path, changes: Corrections, destination: Path) -> None:
    with parsed(source) as original, native_call():
        copy = bind("gguf_init_empty", c_void_p)()
        try:
            bind("gguf_set_kv", None, c_void_p, c_void_p)(copy, original)
            for key, value in changes.metadata.items():
                _set(copy, key.encode(), value)
            for table in (b"tokens", b"scores", b"token_type"):
                _shorten(copy, original, b"tokenizer.ggml." + table, changes.vocabulary_size)
            write = bind("gguf_write_to_file", c_bool, c_void_p, c_char_p, c_bool)
            written = write(copy, os.fsencode(destination), False)
        finally:
            bind("gguf_free", None, c_void_p)(copy)
    if not written:
        raise SpecdecError(f"cannot write to {destination.parent.parent}", "free some space there")


def _set(file: int, key: bytes, value: Any) -> None:
    if isinstance(value, list):
        element_type = _ELEMENT_TYPES[type(value[0])]
        elements = (NUMBER_TYPES[element_type] * len(value))(*value)
        _set_numbers(file, key, element_type, ctypes.addressof(elements), len(value))
    else:
        name, c_type = _SETTERS[type(value)]
        setter = bind(f"gguf_set_val_{name}", None, c_void_p, c_char_p, c_type)
        setter(file, key, value.encode() if isinstance(value, str) else value)


def _set_numbers(file: int, key: bytes, element_type: int, address: int, count: int) -> None:
    setter = bind("gguf_set_arr_data", None, c_void_p, c_char_p, c_int, c_void_p, c_size_t)
    setter(file, key, element_type, address, count)


def _shorten(copy: int, original: int, key: bytes, length: int) -> None:
    index = bind("gguf_find_key", c_int64, c_void_p, c_char_p)(original, key)
    if index < 0 or bind("gguf_get_kv_type", c_int, c_void_p, c_int64)(original, index) != ARRAY:
        return
    if bind("gguf_get_arr_n", c_size_t, c_void_p, c_int64)(original, index) <= length:
        return
    element_type = bind("gguf_get_arr_type", c_int, c_void_p, c_int64)(original, index)
    if element_type in NUMBER_TYPES:
        address = bind("gguf_get_arr_data", c_void_p, c_void_p, c_int64)(original, index)
        _set_numbers(copy, key, element_type, address, length)
    else:
        address_of = bind("gguf_get_arr_str", c_void_p, c_void_p, c_int64, c_size_t)
        texts = (c_void_p * length)(*(address_of(original, index, token) for token in range(length)))
        bind("gguf_set_arr_str", None, c_void_p, c_char_p, c_void_p, c_size_t)(copy, key, texts, length)
