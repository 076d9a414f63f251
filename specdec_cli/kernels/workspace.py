"""Scratch memory for the kernels of one context, and the counters by which threads share out work."""

import ctypes
from typing import NamedTuple

import numpy as np

PAGE = 4096
TOUCHED_BITS = 18  # of the hash under which a matrix is noted as touched


class Scratch(NamedTuple):
    """Bytes that a kernel needs for one node."""

    shared: int
    per_thread: int


class Layout(ctypes.Structure):
    """What a kernel's last argument points to. The counters of work are zero between ops."""

    _fields_ = [
        ("shared", ctypes.c_void_p),
        ("private", ctypes.c_void_p),  # the first thread's memory
        ("private_stride", ctypes.c_int64),  # bytes from one thread's memory to the next's
        ("_next_cache_line", ctypes.c_byte * 104),  # keeps the busy counters away from the fields above
        ("claimed", ctypes.c_int64),  # items of `Team.prepare` that a thread has taken
        ("prepared", ctypes.c_int64),  # items of `Team.prepare` that are done
        ("finished", ctypes.c_int64),  # threads that have found no task left
        ("expert_bytes", ctypes.c_int64),  # of the experts that routed matmuls have read since it was cleared
        ("clock", ctypes.c_void_p),  # a function that writes the nanoseconds to the address that it is given
        ("now", ctypes.c_int64),  # where it writes them
        ("attention_nanoseconds", ctypes.c_int64),  # since it was cleared
        ("touched", ctypes.c_int64 * (2**TOUCHED_BITS // 64)),  # a bit for each hash; see `pages.py`
    ]


CURSOR_BYTES = 128  # a thread's private memory starts with its task cursor, on cache lines of its own


class Workspace:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.layout = Layout(clock=ctypes.cast(ctypes.pythonapi.PyTime_PerfCounterRaw, ctypes.c_void_p))
        self._size = Scratch(-1, -1)  # Even a kernel that needs no scratch needs the cursors.

    @property
    def address(self) -> int:
        return ctypes.addressof(self.layout)

    def reserve(self, need: Scratch) -> None:
        """Grow to hold `need`. Only call this while no kernel runs."""
        size = Scratch(max(self._size.shared, need.shared), max(self._size.per_thread, need.per_thread))
        if size == self._size:
            return
        shared_bytes = _whole_pages(size.shared)
        private_bytes = _whole_pages(CURSOR_BYTES + size.per_thread)
        # The extra page leaves room to start at a page boundary.
        self._memory = np.zeros(PAGE + shared_bytes + self.threads * private_bytes, np.uint8)
        self._size = size
        start = _whole_pages(self._memory.ctypes.data)
        self.layout.shared = start
        self.layout.private = start + shared_bytes
        self.layout.private_stride = private_bytes


def _whole_pages(size: int) -> int:
    """The size, rounded up to a multiple of the page size."""
    return -(-size // PAGE) * PAGE
