"""Loading a GGUF with corrected metadata, without changing or copying its weights.

llama.cpp takes its metadata from the first file that it is given, and tensors from all of them. So the
corrected metadata goes first, in a small file with no tensors. Unlike `kv_overrides`, this can change arrays.
"""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...base.errors import SpecdecError
from . import symbols
from .header import ARRAY, NUMBER_TYPES, Header, parsed
from .library import native_call
from .ollama_layout import Corrections, corrections

_ELEMENT_TYPES = {int: 5, float: 6, bool: 7}  # GGUF's numbers for the types of an array's elements


@contextlib.contextmanager
def files_to_load(shards: Sequence[Path], header: Header) -> Iterator[Sequence[Path]]:
    """Yield the files to give to llama.cpp. `header` is the first shard's."""
    changes = corrections(header)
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
        copy = symbols.gguf_init_empty()
        try:
            symbols.gguf_set_kv(copy, original)
            for key, value in changes.metadata.items():
                _set(copy, key.encode(), value)
            for table in (b"tokens", b"scores", b"token_type"):
                _shorten(copy, original, b"tokenizer.ggml." + table, changes.vocabulary_size)
            written = symbols.gguf_write_to_file(copy, os.fsencode(destination), False)
        finally:
            symbols.gguf_free(copy)
    if not written:
        raise SpecdecError(f"cannot write to {destination.parent.parent}", "free some space there")


def _set(file: int, key: bytes, value: Any) -> None:
    match value:
        case bool():
            symbols.gguf_set_val_bool(file, key, value)
        case int():
            symbols.gguf_set_val_u32(file, key, value)
        case float():
            symbols.gguf_set_val_f32(file, key, value)
        case str():
            symbols.gguf_set_val_str(file, key, value.encode())
        case _:
            element_type = _ELEMENT_TYPES[type(value[0])]
            elements = (NUMBER_TYPES[element_type] * len(value))(*value)
            symbols.gguf_set_arr_data(file, key, element_type, elements, len(value))


def _shorten(copy: int, original: int, key: bytes, length: int) -> None:
    """If the original has a longer array under this key, give the copy only its first `length` elements."""
    index = symbols.gguf_find_key(original, key)
    if index < 0 or symbols.gguf_get_kv_type(original, index) != ARRAY:
        return
    if symbols.gguf_get_arr_n(original, index) <= length:
        return
    element_type = symbols.gguf_get_arr_type(original, index)
    if element_type in NUMBER_TYPES:
        elements = symbols.gguf_get_arr_data(original, index)
        symbols.gguf_set_arr_data(copy, key, element_type, elements, length)
    else:
        texts = [symbols.gguf_get_arr_str(original, index, token) for token in range(length)]
        symbols.gguf_set_arr_str(copy, key, (ctypes.c_char_p * length)(*texts), length)
