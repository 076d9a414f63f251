"""A sequence's cache on disk: llama.cpp's own file, followed by what says whether it can be trusted."""

import contextlib
import mmap
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from ...base.errors import SpecdecError
from ...base.part_files import remove_abandoned_parts, temporary_path

MAGIC = b"qsgg"  # llama.cpp's file starts with these bytes.
HEADER = struct.Struct("<4sII")  # the magic bytes, llama.cpp's version, and how many tokens follow
_TOKEN = np.dtype("<i4")
_END_MARK = b"specdec prompt cache"
_TRAILER = struct.Struct(f"16s16s{len(_END_MARK)}s")  # digests of the maker and of the content, and the mark
_WINDOW_BYTES = 64 << 20  # A file is mapped a window at a time, or all of it would count as our memory.


class StoredState(NamedTuple):
    tokens: list[int]
    is_intact: Callable[[], bool]  # This reads the whole file.
    is_in_place: Callable[[], bool]  # false once another command has replaced it


def check_replaceable(path: Path) -> None:
    """Raise an error unless the path is free or holds a prompt cache.

    Either end of a file identifies a cache, so a damaged one is rebuilt and any other file is spared.
    """
    if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
        raise SpecdecError(f"{path} cannot be a prompt cache", "name a file in a folder that exists")
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        start = file.read(len(MAGIC))
        file.seek(max(path.stat().st_size - len(_END_MARK), 0))
        if not (MAGIC.startswith(start) or file.read() == _END_MARK):
            raise SpecdecError(f"{path} is not a prompt cache, and is left as it is", "name another file")


@contextlib.contextmanager
def open_state(path: Path, maker: str) -> Iterator[StoredState | None]:
    """Yield the stored state, or None unless it has the same `maker`, which describes the model and build."""
    remove_abandoned_parts(path.resolve().parent)
    if not path.exists() or path.stat().st_size < HEADER.size + _TRAILER.size:
        yield None
        return
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size - _TRAILER.size
        count = HEADER.unpack(file.read(HEADER.size))[-1]
        tokens = np.fromfile(file, _TOKEN, count).tolist() if count * _TOKEN.itemsize < size else []
        file.seek(size)
        made_by, digest, _ = _TRAILER.unpack(file.read(_TRAILER.size))
        state = StoredState(
            tokens,
            is_intact=lambda: _digest(file.fileno(), size) == digest,
            is_in_place=lambda: os.path.samestat(os.fstat(file.fileno()), path.stat()),
        )
        yield state if tokens and made_by == _maker_digest(maker) else None


def write_state(path: Path, maker: str, save: Callable[[Path], int]) -> None:
    """`save` writes llama.cpp's file, and returns its size. Only the owner can read the result."""
    path = path.resolve()
    with temporary_path(path.parent) as temporary:
        size = save(temporary)
        if not size or size != temporary.stat().st_size:
            raise OSError(0, "the disk may be full")
        with temporary.open("a+b") as file:
            file.write(_TRAILER.pack(_maker_digest(maker), _digest(file.fileno(), size), _END_MARK))
        check_replaceable(path)
        # There is no need to sync first: after a crash, the digest fails and the cache is rebuilt.
        temporary.replace(path)


def _maker_digest(maker: str) -> bytes:
    return xxh3_128_digest(os.fsencode(maker))


def _digest(descriptor: int, size: int) -> bytes:
    digest = xxh3_128()
    for start in range(0, size, _WINDOW_BYTES):
        length = min(_WINDOW_BYTES, size - start)
        with mmap.mmap(descriptor, length, access=mmap.ACCESS_READ, offset=start) as window:
            digest.update(window)
    return digest.digest()
