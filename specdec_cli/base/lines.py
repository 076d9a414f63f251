"""Writing lines so that a file never ends in a part of one."""

import contextlib
import os
import stat

from .signals import holding

PRIVATE = 0o600


def is_regular_file(descriptor: int) -> bool:
    return stat.S_ISREG(os.fstat(descriptor).st_mode)


def open_private(path: str, flags: int) -> int:
    """An opener for `open`. If it creates the file, only the owner can read it."""
    return os.open(path, flags, PRIVATE)


def write_line(descriptor: int, text: str) -> None:
    write_whole(descriptor, f"{text}\n".encode())


def write_whole(descriptor: int, data: bytes) -> None:
    """Write it in one piece, which Ctrl-C cannot cut. If the disk takes only a part, that is removed."""
    written = 0
    with holding():
        try:
            while written < len(data):
                written += os.write(descriptor, data[written:])
        except OSError:
            with contextlib.suppress(OSError):
                _take_back(descriptor, written)
            raise


def _take_back(descriptor: int, count: int) -> None:
    if not count or not is_regular_file(descriptor):
        return
    end = os.lseek(descriptor, 0, os.SEEK_CUR)
    if end == os.fstat(descriptor).st_size:  # Otherwise this would also cut what someone else wrote.
        os.ftruncate(descriptor, end - count)
        os.lseek(descriptor, end - count, os.SEEK_SET)
