"""The tile for unquantised weights, whose lanes run along a row, so that nothing has to be transposed."""

import math
from collections.abc import Iterable, Iterator

from .code import F32, Value, Variable, vector
from .formats import FloatFormat
from .isa import InstructionSet
from .panel import interleaved
from .tile import AHEAD, CACHE_LINE, Call, Tile

SIDE = 4  # vectors that each token multiplies in one turn of a loop
_ROWS = 8
_LONGEST_BLOCK = 512  # so that the rows' block stays in the L1 cache while the tokens take turns
_FOLLOWED = 2048  # bytes in a stretch of a row that the CPU fetches better by itself


class FloatTile(Tile):
    def __init__(self, isa: InstructionSet, format_: FloatFormat, length: int) -> None:
        self._lanes = math.gcd(isa.lanes, length)  # narrower vectors, where whole ones do not fill a row
        sizes = range(self._lanes, _LONGEST_BLOCK + 1, self._lanes)
        self.format, self.block_weights = format_, max(size for size in sizes if length % size == 0)
        self.rows, self.input_block_bytes = _ROWS, 4 * self.block_weights
        super().__init__(isa, length, strands=_ROWS)

    def _store_block(self, values: Value, input_block: Value) -> None:
        values.code.copy(input_block, values, values.code.value(self.input_block_bytes), 4 * self._lanes)

    def _add_block(self, block: Value, call: Call, row_bytes: int) -> None:
        stretch = self.block_weights * self.format.weight_bytes
        with block.code.loop(self.rows, step=SIDE) as first_row:
            rows = [self._row(call, first_row + each, row_bytes) + block * stretch for each in range(SIDE)]
            upcoming = [row + max(AHEAD, stretch) for row in rows] if stretch < _FOLLOWED else []
            operands = (rows, upcoming, call.activations, call.tokens)
            for token, products in dot_products(self.isa, self.format, self.block_weights, *operands):
                place = call.sums + token * self.sum_bytes + first_row * 4
                place.store(place.load(products.type) + products)


def dot_products(
    isa: InstructionSet,
    format_: FloatFormat,
    length: int,
    rows: list[Value],
    upcoming: list[Value],
    inputs: Value,
    tokens: Value,
) -> Iterator[tuple[Value, Value]]:
    """Each token's index, with the products of its floats and `SIDE` rows. `upcoming` rows are prefetched."""
    code, lanes, size = inputs.code, math.gcd(isa.lanes, length), format_.weight_bytes
    turn = math.gcd(length, CACHE_LINE // size)  # columns in one turn of the inner loop
    for group in code.bundles(tokens, Grid.height(isa)):
        # Only the first tokens prefetch. A second time would push the data out of L1.
        fetched = [group[0].equals(0).choose(ahead, row) for ahead, row in zip(upcoming, rows)]
        grid = Grid([[code.zeros(F32, lanes)] * SIDE for _ in group])
        with code.loop(length, step=turn) as first:
            for row in fetched:
                code.prefetch(row + first * size)
            for column in (first + offset for offset in range(0, turn, lanes)):
                values = [
                    (inputs + (token * length + column) * 4).load(vector(F32, lanes)) for token in group
                ]
                grid.add_products(values, (format_.load(row + column * size, lanes) for row in rows))
        for token, vectors in zip(group, grid.get()):
            yield token, _totals(*vectors)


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


def _totals(a: Value, b: Value, c: Value, d: Value) -> Value:
    """The sum of each vector's lanes."""
    (ab_low, ab_high), (cd_low, cd_high) = interleaved(a, b, 1), interleaved(c, d, 1)
    low, high = interleaved(ab_low + ab_high, cd_low + cd_high, 2)
    total = low + high
    while (half := total.lanes // 2) >= SIDE:
        total = total.shuffle(range(half)) + total.shuffle(range(half, 2 * half))
    return total
