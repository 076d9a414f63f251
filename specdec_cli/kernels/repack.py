"""Copies of weights that are already turned into panels, so that a pass need not transpose them again.

A copy holds the same bytes in another order, so no result changes, and a matrix can go over to its copy
between any two passes. New memory is cheap on most machines and very slow on some virtual ones, so copying
goes on only while the passes are likely to earn it back.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, takewhile
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base import machine
from .code import I64, POINTER, Code
from .compiler import entry_address
from .formats import FORMATS, FloatFormat
from .ggml import Copy, Tensor
from .isa import InstructionSet
from .matmul import Matmul
from .panel import MappedPanel, RepackedPanel
from .tile import CACHE_LINE

Bytes = NDArray[np.uint8]
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_PIECE_BYTES = 1 << 21  # at most, for one thread at a time
_STEP_BYTES = 1 << 24  # between two looks at the clock; the first steps are smaller, as they may not pay
_EXPECTED_PASSES = 20  # still to come, besides half as many as there have been: a short answer


@dataclass(frozen=True)
class _Repack:
    """`entry(source, destination, rows, row_bytes)` repacks whole panels."""

    format: str

    def emit(self, module: Any, isa: InstructionSet) -> None:
        code, format_ = Code(module, "entry", [POINTER, POINTER, I64, I64]), FORMATS[self.format]
        (source, destination, rows, row_bytes), size = code.arguments, format_.block_bytes
        with code.loop(rows, step=isa.lanes) as first, code.loop(row_bytes, step=size) as offset:
            blocks = [source + (first + row) * row_bytes + offset for row in range(isa.lanes)]
            place = destination + first * row_bytes + offset * isa.lanes
            RepackedPanel(isa, place, size, format_.first_word).fill(MappedPanel(isa, blocks, size))
        code.finish()


class _Matrix(NamedTuple):
    rows: Bytes
    kernel: Matmul
    copy: Copy


class _Piece(NamedTuple):
    """Some whole tiles of a matrix."""

    matrix: _Matrix
    source: Bytes
    destination: Bytes
    is_last: bool


class Repacker:
    """Makes and holds the copies for one model."""

    def __init__(self, isa: InstructionSet, threads: int, saving: float) -> None:
        """`saving` is the share of a pass that the copies save."""
        self._isa, self._threads, self._saving, self._lock = isa, threads, saving, threading.Lock()
        self._matrices: dict[int, _Matrix] = {}  # by the address of their rows
        self._unplaced: list[_Matrix] = []
        self._pieces: deque[_Piece] = deque()
        self._memory: list[Bytes] = []
        self.copied_bytes = 0
        self._copy_seconds = self._pass_seconds = self._worth = 0.0

    def enrol(self, weights: Tensor, kernel: Matmul) -> Copy | None:
        """Where the copy of these weights will be announced, if they are of a kind that gains by one."""
        if kernel.routed or weights.ne[2] > 1 or isinstance(FORMATS[kernel.format], FloatFormat):
            return None
        with self._lock:
            if weights.data not in self._matrices:
                rows = (ctypes.c_uint8 * weights.nb[1] * weights.ne[1]).from_address(weights.data)
                self._matrices[weights.data] = _Matrix(np.asarray(rows), kernel, Copy())
                self._unplaced.append(self._matrices[weights.data])
            return self._matrices[weights.data].copy

    def after_pass(self, seconds: float) -> None:
        """Copy for about as long as the pass took, so that text keeps coming."""
        self._pass_seconds += seconds
        self._worth = self._saving * (self._pass_seconds / 2 + _EXPECTED_PASSES * seconds)
        self._copy_until(perf_counter() + seconds)

    def settle(self) -> None:
        """Make the copies that pay by now, and no others, so that later passes can be timed."""
        self._copy_until(math.inf)
        self._pieces.clear()

    def finish(self) -> None:
        """Make all copies, whatever they cost."""
        while self._copy_some():
            pass

    def close(self) -> None:
        """Close the model's contexts first."""
        self._pieces.clear()
        self._memory.clear()

    def _copy_until(self, deadline: float) -> None:
        while self._whole_seconds <= self._worth and self._copy_some() and perf_counter() < deadline:
            pass

    def _copy_some(self) -> bool:
        """False if nothing is left, or other programs have taken the memory."""
        with self._lock:
            if self._unplaced:
                with contextlib.suppress(MemoryError):  # those matrices then stay as they are
                    self._place()
            # The file's pages should stay cached too, for the next command.
            if not self._pieces or machine.available_memory() < 2 * self._total_bytes - self.copied_bytes:
                return False
            step = min(max(self.copied_bytes, _PIECE_BYTES), _STEP_BYTES)
            starts = accumulate((each.destination.nbytes for each in self._pieces), initial=0)
            pieces = [each for each, _ in zip(self._pieces, takewhile(lambda start: start < step, starts))]
            entries = [entry_address(_Repack(each.matrix.kernel.format), self._isa) for each in pieces]
            started = perf_counter()
            with ThreadPoolExecutor(self._threads) as pool:
                list(pool.map(_copy, map(_Run, entries), pieces))
            self._copy_seconds += perf_counter() - started
            for (_, kernel, copy), _, _, is_last in pieces:
                if is_last:
                    copy.kernel = entry_address(kernel.on_copy, self._isa)
                self.copied_bytes += self._pieces.popleft().destination.nbytes
            return True

    @property
    def _total_bytes(self) -> int:
        return sum(map(len, self._memory))

    @property
    def _whole_seconds(self) -> float:
        """What all the copying takes, at its speed so far."""
        return self._copy_seconds * self._total_bytes / max(self.copied_bytes, 1)

    def _place(self) -> None:
        """Give the new matrices one block of memory, which NumPy backs with huge pages as it is touched."""
        matrices, self._unplaced, tile = self._unplaced, [], self._isa.lanes * self._isa.panels
        sizes = [-(-len(each.rows) // tile) * tile * each.rows.shape[1] for each in matrices]
        self._memory.append(memory := np.empty(sum(sizes) + CACHE_LINE, np.uint8))
        start = -memory.ctypes.data % CACHE_LINE
        for matrix, size in zip(matrices, sizes):
            row_bytes = matrix.rows.shape[1]
            copy, start = memory[start : start + size].reshape(-1, row_bytes), start + size
            matrix.copy.weights, step = copy.ctypes.data, max(_PIECE_BYTES // (tile * row_bytes), 1) * tile
            self._pieces += (
                _Piece(matrix, matrix.rows[row : row + step], copy[row : row + step], row + step >= len(copy))
                for row in range(0, len(copy), step)
            )


def _copy(repack: Any, piece: _Piece) -> None:
    source, shape = piece.source, piece.destination.shape
    padded = source if source.shape == shape else np.resize(source, shape)  # the last tile is read whole
    repack(padded.ctypes.data, piece.destination.ctypes.data, *shape)
    _unmap_pages(source)


def _unmap_pages(rows: Bytes) -> None:
    """Take a mapped file's pages out of this process's memory. They come back if they are read again."""
    skipped = -rows.ctypes.data % mmap.PAGESIZE
    if sys.platform != "win32" and (pages := (rows.nbytes - skipped) // mmap.PAGESIZE) > 0:
        start, size = ctypes.c_void_p(rows.ctypes.data + skipped), ctypes.c_size_t(pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
