"""How the cache stores the keys or the values of a cell."""

import math
from abc import ABC, abstractmethod
from functools import reduce

from .code import F16, F32, I8, I16, I32, Value, vector
from .float_tile import SIDE, lane_totals
from .formats import F16_FORMAT, FORMATS, Format, f16
from .panel import low_f16

_ALL_BUT_SIGN = 0x7FFF  # Without its sign, a 16-bit float orders as an integer does.


class CellFormat(ABC):
    format: Format
    run: int  # A head's size must be a multiple of this many numbers.

    def load(self, row: Value, size: int) -> list[Value]:
        """A row of `size` numbers, as vectors of floats that all have one length."""
        length = part_length(size)
        return [self._load(row + self.format.row_bytes(start), length) for start in range(0, size, length)]

    @abstractmethod
    def largest(self, rows: list[Value], size: int, lanes: int) -> Value:
        """For each of `SIDE` rows, a float that none of its numbers exceeds in size."""

    @abstractmethod
    def store(self, address: Value, floats: Value) -> None:
        """Store one run."""

    @abstractmethod
    def _load(self, address: Value, length: int) -> Value: ...


class _HalfFloats(CellFormat):
    format = F16_FORMAT
    run = 16

    def largest(self, rows: list[Value], size: int, lanes: int) -> Value:
        length = math.gcd(size, 2 * lanes)

        def sizes(row: Value) -> Value:
            parts = [(row + 2 * start).load(vector(I16, length)) for start in range(0, size, length)]
            return reduce(Value.max, [part & _ALL_BUT_SIGN for part in parts]).view(vector(I32, length // 2))

        pairs = lane_totals(map(sizes, rows), _larger_halves)
        return low_f16(_larger_halves(pairs, pairs >> 16))

    def store(self, address: Value, floats: Value) -> None:
        address.store(floats.to(F16))

    def _load(self, address: Value, length: int) -> Value:
        return f16(address, length)


class _ScaledBytes(CellFormat):
    """A run is a 16-bit scale, and then 32 signed bytes."""

    format = FORMATS["Q8_0"]
    run = 32

    def largest(self, rows: list[Value], size: int, lanes: int) -> Value:
        starts = range(0, self.format.row_bytes(size), self.format.block_bytes)
        scales = rows[0].code.zeros(I16, SIDE)
        for index, row in enumerate(rows):
            sizes = [(row + start).load(I16) & _ALL_BUT_SIGN for start in starts]
            scales = scales.with_lane(index, reduce(Value.max, sizes))
        return scales.view(vector(F16, SIDE)).to(F32) * 128.0

    def store(self, address: Value, floats: Value) -> None:
        scale = floats.abs().reduce("fmax") / 127.0
        inverse = (scale > 1e-30).choose(scale.like(1.0) / scale, 0.0)
        address.store(scale.to(F16))
        (address + 2).store((floats * inverse.splat(self.run)).rounded().to(I32).to(I8))

    def _load(self, address: Value, length: int) -> Value:
        levels = (address + 2).load(vector(I8, length)).to(I32).to(F32)
        return levels * address.load(F16).to(F32).splat(length)


def part_length(size: int) -> int:
    """How many numbers of a row are taken at a time. Queries must be cut up as keys are."""
    return 32 if size % 32 == 0 else 16


def _larger_halves(first: Value, second: Value) -> Value:
    halves = vector(I16, 2 * first.lanes)
    return first.view(halves).max(second.view(halves)).view(first.type)


CELL_FORMATS = {cells.format.ggml_type: cells for cells in (_HalfFloats(), _ScaledBytes())}
