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

_START, _END = b"qsgg", b"specdec prompt cache"  # the first is llama.cpp's
_HEAD = struct.Struct("<4sII")  # the start, llama.cpp's version, and how many tokens follow
_TAIL = struct.Struct(f"16s16s{len(_END)}s")  # digests of the maker and of the content, and the end


class StoredState(NamedTuple):
    tokens: list[int]
    is_intact: Callable[[], bool]  # reads all of it
    is_in_place: Callable[[], bool]  # false once another command has replaced it


def check_replaceable(path: Path) -> None:
    """Either end identifies a cache, so that a damaged one is rebuilt and any other file is spared."""
    if not path.resolve().parent.is_dir() or (path.exists() and not path.is_file()):
        raise SpecdecError(f"{path} cannot be a prompt cache; name a file in a folder that exists")
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        start = file.read(len(_START))
        file.seek(max(path.stat().st_size - len(_END), 0))
        if not (_START.startswith(start) or file.read() == _END):
            raise SpecdecError(f"{path} is not a prompt cache, and is left as it is; name another file")


@contextlib.contextmanager
def open_state(path: Path, maker: str) -> Iterator[StoredState | None]:
    """None unless it was written under the same description of the model and the build."""
    remove_abandoned_parts(path.resolve().parent)
    if not path.exists() or path.stat().st_size < _HEAD.size + _TAIL.size:
        yield None
        return
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size - _TAIL.size
        count = _HEAD.unpack(file.read(_HEAD.size))[-1]
        tokens = np.fromfile(file, "<i4", count).tolist() if 4 * count < size else []
        file.seek(size)
        made_by, digest, _ = _TAIL.unpack(file.read(_TAIL.size))
        state = StoredState(
            tokens,
            lambda: _digest(file.fileno(), size) == digest,
            lambda: os.path.samestat(os.fstat(file.fileno()), path.stat()),
        )
        yield state if tokens and made_by == xxh3_128_digest(os.fsencode(maker)) else None


def write_state(path: Path, maker: str, save: Callable[[Path], int]) -> None:
    """`save` writes llama.cpp's file, and returns its size. Only the owner can read the result."""
    path = path.resolve()
    with temporary_path(path.parent) as temporary:
        size = save(temporary)
        if not size or size != temporary.stat().st_size:
            raise OSError(0, "the disk may be full")
        with temporary.open("a+b") as file:
            file.write(_TAIL.pack(xxh3_128_digest(os.fsencode(maker)), _digest(file.fileno(), size), _END))
        check_replaceable(path)
        temporary.replace(path)  # not flushed first: after a crash, the digest fails and it is rebuilt


def _digest(descriptor: int, size: int) -> bytes:
    digest, window = xxh3_128(), 64 << 20  # a window at a time, or the whole file would count as our memory
    for start in range(0, size, window):
        with mmap.mmap(descriptor, min(window, size - start), access=mmap.ACCESS_READ, offset=start) as part:
            digest.update(part)
    return digest.digest()
