"""The two products of attention, for a span of cells and any number of queries.

Both multiply 16-bit integers, called levels. A CPU does twice as many of those as of floats, and their sums
are exact, so neither the order of the cells nor their neighbours can change a bit. Each row of keys or values
is scaled by itself, and is turned into levels once for all the queries.

A word is two levels. Each product is that of a matrix of [word][column] with inputs of [query][word].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from .cells import CellFormat
from .code import F32, I16, I32, I64, POINTER, Code, Value, Variable, vector
from .float_tile import SIDE, lane_totals
from .isa import InstructionSet, paired
from .panel import MappedPanel
from .tile import CACHE_LINE
from .visibility import SPAN

# Keys and queries are scaled to this length, at which no level overflows, and no dot product either.
_LENGTH = 32_700.0
# A span's products of these two fit 32 bits.
_LARGEST_VALUE = 1023.0
_LARGEST_WEIGHT = 32_767.0
_ROUNDING = 1.5 * 2**23  # A float that this is added to has the nearest integer in its low bits.
_TINY = 1e-30


@dataclass(frozen=True)
class Spans:
    """Emits the two products. Each takes the address of a head's first row, the rows' stride and a list."""

    isa: InstructionSet
    cells: CellFormat
    key_size: int
    value_size: int

    @staticmethod
    def scratch_bytes(key_size: int, value_size: int, queries: int) -> int:
        """A span's scales, its matrix, and its keys before they are transposed or its queries' weights."""
        return SPAN * (4 + 2 * max(key_size, value_size) + 2 * max(key_size, queries))

    def store_query(self, source: Value, destination: Value) -> Value:
        """Store a query's floats as levels in the order that keys have, and return their scale."""
        length = 32 if self.key_size % 32 == 0 else 16
        parts = [(source + 4 * start).load(vector(F32, length)) for start in range(0, self.key_size, length)]
        scale = _square_root(lane_totals([self._squares(parts)] * SIDE, add).lane(0)) / _LENGTH
        _store_levels(parts, _inverse(scale), destination)
        return scale

    def value_scale(self, row: Value) -> Value:
        """What one level of this row of values stands for."""
        return self._sizes(self.cells.load(row, self.value_size)).reduce("fmax") / _LARGEST_VALUE

    def emit_score(self, module: Any) -> Any:
        """`score(keys, stride, cells, scratch, inputs, queries, scores, pitch)`

        It leaves each query's own scale out of its scores.
        """
        code = Code(module, "score", [POINTER, I64, POINTER, POINTER, POINTER, I64, POINTER, I64])
        keys, stride, cells, scratch, inputs, queries, scores, pitch = code.arguments
        scales, matrix, levels = self._divide(scratch)
        lanes = self.isa.lanes
        row_bytes = 2 * self.key_size

        for first, rows in self._rows(keys, stride, cells, self.key_size):
            scale = _square_root(lane_totals(map(self._squares, rows), add)) * (1 / _LENGTH)
            (scales + first * 4).store(scale)
            inverse = _inverse(scale)
            for index, parts in enumerate(rows):
                _store_levels(parts, inverse.lane(index), levels + (first + index) * row_bytes)
        with code.loop(SPAN, step=lanes) as first, code.loop(row_bytes, step=16) as offset:
            pieces = [levels + (first + row) * row_bytes + offset for row in range(lanes)]
            for index, word in enumerate(MappedPanel(self.isa, pieces, 16).words(0)):
                (matrix + (offset + 4 * index) * SPAN + first * 4).store(word)

        for query, column, total in self._products(matrix, SPAN, inputs, self.key_size // 2, queries):
            scale = (scales + column * 4).load(vector(F32, lanes))
            (scores + query * pitch + column * 4).store(total.to(F32) * scale)
        return code.finish()

    def emit_blend(self, module: Any) -> Any:
        """`blend(values, stride, cells, scratch, weights, pitch, gains, queries, sums)`

        A weight's level is its product with its cell's scale and its query's gain. Sums have 64 bits.
        """
        code = Code(module, "blend", [POINTER, I64, POINTER, POINTER, POINTER, I64, POINTER, I64, POINTER])
        values, stride, cells, scratch, weights, pitch, gains, queries, sums = code.arguments
        scales, matrix, weight_levels = self._divide(scratch)
        size = self.value_size

        for first, rows in self._rows(values, stride, cells, size):
            scale = (lane_totals(map(self._sizes, rows), Value.max) * (1 / _LARGEST_VALUE)).min(1e6)
            (scales + first * 4).store(scale)
            inverse = _inverse(scale)
            for even in range(0, SIDE, 2):
                words = matrix + (first + even) * (2 * size)
                for index, (low, high) in enumerate(zip(rows[even], rows[even + 1])):
                    pair = paired(_levels(low, inverse.lane(even)), _levels(high, inverse.lane(even + 1)))
                    (words + 4 * index * low.lanes).store(pair)

        with code.loop(queries) as query:
            own_weights = weights + query * pitch
            gain = (gains + query * 4).load(F32)
            floats = vector(F32, SPAN)
            exact = own_weights.load(floats) * scales.load(floats) * gain.splat(SPAN)
            is_heavy = exact > _LARGEST_WEIGHT
            light = is_heavy.choose(exact.like(0.0), exact) + _ROUNDING
            (weight_levels + query * (2 * SPAN)).store(light.view(vector(I32, SPAN)).to(I16))
            # The few weights that 16 bits cannot hold are added one by one.
            with code.true_lanes(is_heavy) as cell:
                weight = (own_weights + cell * 4).load(F32) * (scales + cell * 4).load(F32) * gain
                self._add_heavy(sums + query * (8 * size), matrix, cell, weight.min(2.0**50).to(I64))

        for query, column, total in self._products(matrix, size, weight_levels, SPAN // 2, queries):
            _add_to(sums + (query * size + column) * 8, total.to(I64))
        return code.finish()

    def _divide(self, scratch: Value) -> tuple[Value, Value, Value]:
        matrix = scratch + 4 * SPAN
        return scratch, matrix, matrix + 2 * SPAN * max(self.key_size, self.value_size)

    def _rows(
        self, rows: Value, stride: Value, cells: Value, size: int
    ) -> Iterator[tuple[Value, list[list[Value]]]]:
        """Yield the floats of a span's cells, `SIDE` at a time, after the index of the first."""
        code = rows.code
        with code.loop(SPAN, step=SIDE) as first:
            # Cells lie too far apart for the CPU to fetch the next ones unasked.
            for index in range(SIDE):
                upcoming = cell_row(rows, stride, cells, first + index + SPAN)
                for offset in range(0, self.cells.format.row_bytes(size), CACHE_LINE):
                    code.prefetch(upcoming + offset)
            addresses = [cell_row(rows, stride, cells, first + index) for index in range(SIDE)]
            yield first, [self.cells.load(address, size) for address in addresses]

    def _products(
        self, matrix: Value, columns: int, inputs: Value, words: int, queries: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Yield a query, a column, and a vector of their sums from that column on."""
        code = matrix.code
        isa = self.isa
        side = max(count for count in range(1, SIDE + 1) if columns // isa.lanes % count == 0)
        # Each query has `SIDE` sums and its input in registers, beside the matrix's word and a product.
        for bundle in code.bundles(queries, (isa.registers - 2) // (SIDE + 1)):
            with code.loop(columns, step=side * isa.lanes) as first:
                own_columns = [first + index * isa.lanes for index in range(side)]
                totals = [[Variable(code.zeros(I32, isa.lanes)) for _ in own_columns] for _ in bundle]
                with code.loop(words) as word:
                    factors = [isa.spread(inputs + (query * words + word) * 4, 1)[0] for query in bundle]
                    for index, column in enumerate(own_columns):
                        entry = (matrix + (word * columns + column) * 4).load(vector(I32, isa.lanes))
                        for row, factor in zip(totals, factors):
                            row[index].set(row[index].get() + isa.pair_dot(entry, factor))
                for query, row in zip(bundle, totals):
                    for column, total in zip(own_columns, row):
                        yield query, column, total.get()

    def _add_heavy(self, sums: Value, matrix: Value, cell: Value, weight: Value) -> None:
        lanes = self.isa.lanes
        shift = (cell & 1).equals(0).choose(cell.like(16), 0).to(I32).splat(lanes)
        with cell.code.loop(self.value_size, step=lanes) as column:
            words = (matrix + ((cell >> 1) * self.value_size + column) * 4).load(vector(I32, lanes))
            _add_to(sums + column * 8, (words << shift >> 16).to(I64) * weight.splat(lanes))

    def _squares(self, parts: list[Value]) -> Value:
        """A vector whose lanes add up to the sum of the squares."""
        first, *others = self._vectors(parts)
        return reduce(lambda total, other: other.fma(other, total), others, first * first)

    def _sizes(self, parts: list[Value]) -> Value:
        """A vector that has the greatest absolute value in one of its lanes."""
        return reduce(Value.max, map(Value.abs, self._vectors(parts)))

    def _vectors(self, parts: list[Value]) -> list[Value]:
        lanes = self.isa.lanes
        starts = range(0, parts[0].lanes, lanes)
        return [part.shuffle(range(start, start + lanes)) for part in parts for start in starts]


def cell_row(rows: Value, stride: Value, cells: Value, index: Value) -> Value:
    """The address of the row of the cell at this index of a list."""
    return rows + (cells + index * 4).load(I32).to(I64) * stride


def _levels(floats: Value, inverse: Value) -> Value:
    """Only the low 16 bits of each lane count."""
    return floats.fma(inverse.splat(floats.lanes), _ROUNDING).view(vector(I32, floats.lanes))


def _store_levels(parts: list[Value], inverse: Value, destination: Value) -> None:
    """A word pairs a level from the first half of a part with one from the second, which needs no shuffle."""
    for index, part in enumerate(parts):
        levels = _levels(part, inverse)
        half = part.lanes // 2
        words = paired(levels.shuffle(range(half)), levels.shuffle(range(half, part.lanes)))
        (destination + 2 * index * part.lanes).store(words)


def _inverse(scale: Value) -> Value:
    return (scale > _TINY).choose(scale.like(1.0) / scale, 0.0)


def _square_root(value: Value) -> Value:
    return value.code.intrinsic("sqrt", value.type, value)


def _add_to(address: Value, amount: Value) -> None:
    address.store(address.load(amount.type) + amount)
