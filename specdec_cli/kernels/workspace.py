"""Scratch memory for the kernels of one context, and the counters by which threads share out work."""

import ctypes
from typing import NamedTuple

import numpy as np

_PAGE = 4096


class Scratch(NamedTuple):
    """Bytes that a kernel needs for one node."""

    shared: int
    per_thread: int


class Layout(ctypes.Structure):
    """What a kernel's last argument points to. All counters are zero between ops."""

    _fields_ = [
        ("shared", ctypes.c_void_p),
        ("private", ctypes.c_void_p),
        ("private_stride", ctypes.c_int64),
        ("_next_cache_line", ctypes.c_byte * 104),
        ("claimed", ctypes.c_int64),
        ("prepared", ctypes.c_int64),
        ("finished", ctypes.c_int64),
    ]


CURSOR_BYTES = 128  # a thread's private memory starts with its task cursor, on cache lines of its own


class Workspace:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.layout = Layout()
        self._size = Scratch(0, 0)

    @property
    def address(self) -> int:
        return ctypes.addressof(self.layout)

    def reserve(self, need: Scratch) -> None:
        """Grow to hold `need`. Only call this while no kernel runs."""
        size = Scratch(*map(max, self._size, need, strict=True))
        if size == self._size:
            return
        shared, stride = _whole_pages(size.shared), _whole_pages(CURSOR_BYTES + size.per_thread)
        self._size, self._memory = size, np.zeros(_PAGE + shared + self.threads * stride, np.uint8)
        start = _whole_pages(self._memory.ctypes.data)
        self.layout.shared, self.layout.private, self.layout.private_stride = start, start + shared, stride


def _whole_pages(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
