"""Copies of weights that are already turned into panels, so that a pass need not transpose them again.

A copy holds the same bytes in another order, so no result changes, and a matrix can go over to its copy
between any two passes. New memory is cheap on most machines and very slow on some virtual ones, so copying
goes on only while the passes are likely to earn it back. Copies that are stored in a file cost nothing.
"""

import contextlib
import ctypes
import math
import mmap
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from time import perf_counter
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base import machine
from .code import I64, POINTER, Code
from .compiler import entry_address
from .formats import FORMATS
from .ggml import Copy, Tensor
from .isa import InstructionSet
from .matmul import Matmul
from .panel import MappedPanel, RepackedPanel
from .tile import CACHE_LINE

type Bytes = NDArray[np.uint8]
_Run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_PIECE_BYTES = 1 << 21  # the most that one thread copies at a time
_BURST_BYTES = 1 << 24  # the most that is copied between two looks at the clock
_EXPECTED_PASSES = 20  # a short answer; we expect these still to come, and half as many as there have been


@dataclass(frozen=True)
class _Repack:
    """`entry(source, destination, rows, row_bytes)` repacks whole panels."""

    format: str

    def emit(self, module: Any, isa: InstructionSet) -> None:
        format_ = FORMATS[self.format]
        block_bytes = format_.block_bytes
        code = Code(module, "entry", [POINTER, POINTER, I64, I64])
        source, destination, rows, row_bytes = code.arguments
        with code.loop(rows, step=isa.lanes) as first_row, code.loop(row_bytes, step=block_bytes) as offset:
            blocks = [source + (first_row + row) * row_bytes + offset for row in range(isa.lanes)]
            place = destination + first_row * row_bytes + offset * isa.lanes
            panel = RepackedPanel(isa, place, block_bytes, format_.first_word)
            panel.fill(MappedPanel(isa, blocks, block_bytes))
        code.finish()


class _Matrix(NamedTuple):
    name: str
    rows: Bytes  # [row][byte], where the file is mapped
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
        self._isa = isa
        self._threads = threads
        self._saving = saving
        self._lock = threading.Lock()
        self._matrices: dict[int, _Matrix] = {}  # by the address of their rows
        self._unplaced: list[_Matrix] = []  # those whose copies have no memory yet
        self._pieces: deque[_Piece] = deque()  # those still to be copied
        self._memory: list[Bytes] = []
        self._stored = np.empty(0, np.uint8)
        self._stored_offsets: dict[str, int] = {}  # by a matrix's name
        self._is_stopped = False
        self._tile_rows = isa.lanes * isa.panels
        self.copied_bytes = 0
        self._copy_seconds = 0.0
        self._pass_seconds = 0.0

    def enrol(self, weights: Tensor, kernel: Matmul) -> Copy | None:
        """Plan a copy of these weights, and return its record, or None if they would not gain by one."""
        if not kernel.gains_by_repacking or weights.ne[2] > 1:
            return None
        with self._lock:
            if weights.data not in self._matrices:
                name = f"{weights.label} {kernel.format} {weights.ne[0]}x{weights.ne[1]}"
                matrix = _Matrix(name, weights.row_bytes(), kernel, Copy())
                self._matrices[weights.data] = matrix
                if not self._switch_to_stored(matrix):
                    self._unplaced.append(matrix)
            return self._matrices[weights.data].copy

    @property
    def bytes_to_write(self) -> int:
        return sum(_copy_bytes(matrix, self._tile_rows) for matrix in self._matrices.values())

    def write(self, file: BinaryIO, progress: Callable[[int], None]) -> dict[str, int]:
        """Write a copy of each matrix that has been enrolled, and return where each starts."""
        offsets = {}
        buffer = np.empty(0, np.uint8)
        for matrix in self._matrices.values():
            offsets[matrix.name] = file.tell()
            function = _Run(entry_address(_Repack(matrix.kernel.format), self._isa))
            size = _copy_bytes(matrix, self._tile_rows)
            # Only the shapes of these pieces count, so the array under them never takes any memory.
            for piece in _cut_into_pieces(matrix, np.empty(size, np.uint8), self._tile_rows):
                if buffer.shape != piece.destination.shape:
                    buffer = np.empty_like(piece.destination)
                _copy(function, piece._replace(destination=buffer))
                file.write(buffer.data)
            file.write(bytes(-size % CACHE_LINE))
            progress(file.tell())
        return offsets

    def use_stored(self, memory: Bytes, offsets: dict[str, int]) -> None:
        """Take copies from what `write` wrote. Call this before the first pass."""
        self._stored = memory
        self._stored_offsets = offsets
        self._unplaced = [matrix for matrix in self._unplaced if not self._switch_to_stored(matrix)]

    def release_if_copied(self, rows: Bytes) -> None:
        """Take a matrix's mapped pages out of memory again, if passes read its copy."""
        matrix = self._matrices.get(rows.ctypes.data)
        if matrix and matrix.copy.kernel:
            _unmap_pages(rows)

    def after_pass(self, seconds: float) -> None:
        """Copy for about as long as the pass took, so that text keeps coming."""
        self._pass_seconds += seconds
        seconds_to_come = self._pass_seconds / 2 + _EXPECTED_PASSES * seconds
        expected_gain = self._saving * seconds_to_come
        deadline = perf_counter() + seconds
        while not self._is_stopped and self._expected_cost <= expected_gain:
            if not self._copy_burst() or perf_counter() >= deadline:
                return

    def stop(self) -> None:
        """Make no more copies between passes."""
        self._is_stopped = True

    def finish(self, despite_short_memory: bool = False) -> None:
        """Make all copies, however long they take."""
        while self._copy_burst(despite_short_memory):
            pass

    def close(self) -> None:
        """Free the copies. The model's contexts read them, and so must be closed first."""
        self._pieces.clear()
        self._memory.clear()
        self._stored = np.empty(0, np.uint8)

    def _switch_to_stored(self, matrix: _Matrix) -> bool:
        if matrix.name not in self._stored_offsets:
            return False
        stored = self._stored[self._stored_offsets[matrix.name] :][: _copy_bytes(matrix, self._tile_rows)]
        _unmap_pages(matrix.rows)
        stored[:: mmap.PAGESIZE].max()  # A CPU ignores prefetches into pages that have not been touched.
        matrix.copy.weights = stored.ctypes.data
        matrix.copy.kernel = entry_address(matrix.kernel.on_copy, self._isa)
        return True

    def _copy_burst(self, despite_short_memory: bool = False) -> bool:
        """Copy the next few pieces. Return False if none is left, or other programs have taken the memory."""
        with self._lock:
            if self._unplaced:
                with contextlib.suppress(MemoryError):  # those matrices then stay as they are
                    self._place()
            # The file's pages should stay cached too, for the next command.
            needed_bytes = 2 * self._total_bytes - self.copied_bytes
            memory_is_short = not despite_short_memory and machine.available_memory() < needed_bytes
            if not self._pieces or memory_is_short:
                return False
            pieces = self._next_burst()
            programs = [_Repack(piece.matrix.kernel.format) for piece in pieces]
            functions = [_Run(entry_address(program, self._isa)) for program in programs]
            started = perf_counter()
            with ThreadPoolExecutor(self._threads) as pool:
                list(pool.map(_copy, functions, pieces))
            self._copy_seconds += perf_counter() - started
            for piece in pieces:
                if piece.is_last:
                    piece.matrix.copy.kernel = entry_address(piece.matrix.kernel.on_copy, self._isa)
                self._pieces.popleft()
                self.copied_bytes += piece.destination.nbytes
            return True

    def _next_burst(self) -> list[_Piece]:
        """The pieces to copy next. The first bursts are small, since copying may turn out not to pay."""
        bytes_left = min(max(self.copied_bytes, _PIECE_BYTES), _BURST_BYTES)
        burst = []
        for piece in self._pieces:
            burst.append(piece)
            bytes_left -= piece.destination.nbytes
            if bytes_left <= 0:
                break
        return burst

    @property
    def _total_bytes(self) -> int:
        return sum(map(len, self._memory))

    @property
    def _expected_cost(self) -> float:
        """The seconds that all the copying takes, at its speed so far."""
        return self._copy_seconds * self._total_bytes / max(self.copied_bytes, 1)

    def _place(self) -> None:
        """Give the new matrices one block of memory, which NumPy backs with huge pages as it is touched."""
        matrices = self._unplaced
        self._unplaced = []
        sizes = [_copy_bytes(matrix, self._tile_rows) for matrix in matrices]
        memory = np.empty(sum(sizes) + CACHE_LINE, np.uint8)
        self._memory.append(memory)
        start = -memory.ctypes.data % CACHE_LINE
        for matrix, size in zip(matrices, sizes):
            destination = memory[start : start + size]
            matrix.copy.weights = destination.ctypes.data
            self._pieces += _cut_into_pieces(matrix, destination, self._tile_rows)
            start += size


def _copy_bytes(matrix: _Matrix, tile_rows: int) -> int:
    """The size of a matrix's copy, which is padded to whole tiles."""
    rows, row_bytes = matrix.rows.shape
    return int(math.ceil(rows / tile_rows) * tile_rows * row_bytes)


def _cut_into_pieces(matrix: _Matrix, destination: Bytes, tile_rows: int) -> list[_Piece]:
    row_bytes = matrix.rows.shape[1]
    copied_rows = destination.reshape(-1, row_bytes)
    piece_rows = max(_PIECE_BYTES // (tile_rows * row_bytes), 1) * tile_rows
    pieces = []
    for start in range(0, len(copied_rows), piece_rows):
        end = start + piece_rows
        is_last = end >= len(copied_rows)
        pieces.append(_Piece(matrix, matrix.rows[start:end], copied_rows[start:end], is_last))
    return pieces


def _copy(repack: Any, piece: _Piece) -> None:
    source = piece.source
    shape = piece.destination.shape
    if source.shape != shape:
        source = np.resize(source, shape)  # the last tile is read whole
    repack(source.ctypes.data, piece.destination.ctypes.data, *shape)
    _unmap_pages(piece.source)


def _unmap_pages(rows: Bytes) -> None:
    """Take a mapped file's pages out of this process's memory. They come back if they are read again."""
    skipped = -rows.ctypes.data % mmap.PAGESIZE
    pages = (rows.nbytes - skipped) // mmap.PAGESIZE
    if sys.platform != "win32" and pages > 0:
        start = ctypes.c_void_p(rows.ctypes.data + skipped)
        size = ctypes.c_size_t(pages * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
