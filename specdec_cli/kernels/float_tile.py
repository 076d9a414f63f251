"""The tile for unquantised weights, whose lanes run along a row, so that nothing has to be transposed."""

import math
from collections.abc import Iterable

from .code import F32, Operand, Value, Variable, vector
from .formats import FloatFormat
from .isa import InstructionSet
from .panel import interleaved
from .tile import AHEAD, CACHE_LINE, STRANDS, Call, Tile

SIDE = 4  # vectors that each token multiplies in one turn of a loop
_LONGEST_BLOCK = 512  # so that the rows' block stays in the L1 cache while the tokens take turns
_FOLLOWED = 2048  # bytes in a stretch of a row that the CPU fetches better by itself


class FloatTile(Tile):
    def __init__(self, isa: InstructionSet, format_: FloatFormat, length: int, rows: int = STRANDS) -> None:
        self._lanes = math.gcd(isa.lanes, length)  # narrower vectors, where whole ones do not fill a row
        sizes = range(self._lanes, _LONGEST_BLOCK + 1, self._lanes)
        self.format, self.block_weights = format_, max(size for size in sizes if length % size == 0)
        self.rows, self.record_bytes = rows, 4 * self.block_weights
        super().__init__(isa, length)

    def _store_record(self, values: Value, record: Value) -> None:
        values.code.copy(record, values, values.code.value(self.record_bytes), 4 * self._lanes)

    def _add_block(self, block: Value, call: Call, row_bytes: int) -> None:
        code, lanes, size = block.code, self._lanes, self.format.weight_bytes
        stretch = self.block_weights * size
        spaced = row_bytes > self.blocks * stretch  # as keys are, by other heads'
        ahead = self.rows * row_bytes if spaced else max(AHEAD, stretch)
        turn = math.gcd(self.block_weights, CACHE_LINE // size)  # columns in one turn of the inner loop
        with code.loop(self.rows, step=SIDE) as first_row:
            rows = [self._row(call, first_row + each, row_bytes) + block * stretch for each in range(SIDE)]
            for group in code.groups(call.tokens, Grid.height(self.isa)):
                inputs = [call.records + token * self.record_bytes for token in group]
                grid = Grid([[code.zeros(F32, lanes)] * SIDE for _ in group])
                with code.loop(self.block_weights, step=turn) as first:
                    for row in rows if stretch < _FOLLOWED else ():
                        code.prefetch(row + first * size + once(group, ahead))
                    for column in (first + offset for offset in range(0, turn, lanes)):
                        values = [(each + column * 4).load(vector(F32, lanes)) for each in inputs]
                        weights = (self.format.load(row + column * size, lanes) for row in rows)
                        grid.add_products(values, weights)
                for token, vectors in zip(group, grid.get()):
                    place = call.sums + token * self.sum_bytes + first_row * 4
                    place.store(place.load(vector(F32, SIDE)) + _totals(*vectors))


class Grid:
    """Sums that stay in registers: up to `SIDE` vectors for each of a few tokens."""

    def __init__(self, initial: list[list[Value]]) -> None:
        self._sums = [[Variable(each) for each in row] for row in initial]

    @staticmethod
    def height(isa: InstructionSet) -> int:
        """As many tokens as leave a register for each one's input, and one for the weights."""
        return (isa.registers - 1) // (SIDE + 1)

    def add_products(self, inputs: list[Value], weights: Iterable[Value]) -> None:
        for column, weight in enumerate(weights):
            for row, value in zip(self._sums, inputs):
                row[column].set(weight.fma(value, row[column].get()))

    def get(self) -> list[list[Value]]:
        return [[each.get() for each in row] for row in self._sums]


def once(group: list[Value], ahead: Operand) -> Value:
    """How far ahead this group of tokens prefetches. More than one would push its data out of L1."""
    return group[0].equals(0).choose(group[0].like(ahead), 0)


def _totals(a: Value, b: Value, c: Value, d: Value) -> Value:
    """The sum of each vector's lanes."""
    (ab_low, ab_high), (cd_low, cd_high) = interleaved(a, b, 1), interleaved(c, d, 1)
    low, high = interleaved(ab_low + ab_high, cd_low + cd_high, 2)
    total = low + high
    while (half := total.lanes // 2) >= SIDE:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total
