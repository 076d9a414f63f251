"""The tile for unquantised weights, whose lanes run along a row, so that nothing has to be transposed."""

import math
from collections.abc import Callable, Iterable, Iterator
from operator import add

from .code import F32, Value, Variable, vector
from .formats import FloatFormat
from .isa import InstructionSet
from .panel import interleaved
from .tile import AHEAD, CACHE_LINE, Tile, TileArguments

SIDE = 4  # vectors that each token multiplies in one turn of a loop
_ROWS = 8
_LONGEST_BLOCK = 512  # so that the rows' block stays in the L1 cache while the tokens take turns
_LONG_STRETCH = 2048  # bytes; the CPU fetches a stretch of a row this long better by itself


class FloatTile(Tile):
    def __init__(self, isa: InstructionSet, format_: FloatFormat, length: int) -> None:
        self._lanes = math.gcd(isa.lanes, length)  # narrower vectors, where whole ones do not fill a row
        sizes = range(self._lanes, _LONGEST_BLOCK + 1, self._lanes)
        self.format = format_
        self.block_weights = max(size for size in sizes if length % size == 0)
        self.rows = _ROWS
        self.input_block_bytes = 4 * self.block_weights
        super().__init__(isa, length, strands=_ROWS)

    def _store_block(self, values: Value, input_block: Value) -> None:
        values.code.copy(input_block, values, values.code.value(self.input_block_bytes), 4 * self._lanes)

    def _add_block(self, block: Value, call: TileArguments, row_bytes: int) -> None:
        stretch = self.block_weights * self.format.weight_bytes
        with block.code.loop(self.rows, step=SIDE) as first_row:
            rows = [self._row(call, first_row + row, row_bytes) + block * stretch for row in range(SIDE)]
            upcoming = [row + max(AHEAD, stretch) for row in rows] if stretch < _LONG_STRETCH else []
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
    """Yield each token's index, with a vector of the dot products of its floats and `SIDE` rows.

    `inputs` is [token][length]. The `upcoming` rows are prefetched meanwhile.
    """
    code = inputs.code
    lanes = math.gcd(isa.lanes, length)
    floats = vector(F32, lanes)
    weight_bytes = format_.weight_bytes
    turn = math.gcd(length, CACHE_LINE // weight_bytes)  # columns in one turn of the inner loop
    for bundle in code.bundles(tokens, Grid.height(isa)):
        # Only the first tokens prefetch. A second time would push the data out of L1.
        fetched = [bundle[0].equals(0).choose(ahead, row) for ahead, row in zip(upcoming, rows)]
        grid = Grid([[code.zeros(F32, lanes)] * SIDE for _ in bundle])
        with code.loop(length, step=turn) as first:
            for row in fetched:
                code.prefetch(row + first * weight_bytes)
            for offset in range(0, turn, lanes):
                column = first + offset
                values = [(inputs + (token * length + column) * 4).load(floats) for token in bundle]
                weights = (format_.load(row + column * weight_bytes, lanes) for row in rows)
                grid.add_products(values, weights)
        for token, vectors in zip(bundle, grid.get()):
            yield token, lane_totals(vectors, add)


class Grid:
    """Sums that stay in registers: up to `SIDE` vectors for each of a few tokens."""

    def __init__(
        self, initial: list[list[Value]], multiply_add: Callable[[Value, Value, Value], Value] = Value.fma
    ) -> None:
        self._multiply_add = multiply_add
        self._sums = [[Variable(value) for value in row] for row in initial]

    @staticmethod
    def height(isa: InstructionSet) -> int:
        """As many tokens as leave a register for each one's input, and one for the weights."""
        return (isa.registers - 1) // (SIDE + 1)

    def add_products(self, inputs: list[Value], weights: Iterable[Value]) -> None:
        """Add each input times each weight. Weights from a generator are loaded only as they are used."""
        for column, weight in enumerate(weights):
            for row, value in zip(self._sums, inputs):
                row[column].set(self._multiply_add(weight, value, row[column].get()))

    def get(self) -> list[list[Value]]:
        return [[total.get() for total in row] for row in self._sums]


def lane_totals(vectors: Iterable[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes of each of four vectors, all in the same order, into one lane of the result."""
    a, b, c, d = vectors
    total = combine(*interleaved(combine(*interleaved(a, b, 1)), combine(*interleaved(c, d, 1)), 2))
    while total.lanes > SIDE:
        middle = total.lanes // 2
        total = combine(total.shuffle(range(middle)), total.shuffle(range(middle, total.lanes)))
    return total
