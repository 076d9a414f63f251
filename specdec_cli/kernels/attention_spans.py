"""The two products of attention, for a span of cells and any number of queries.

Both multiply 16-bit integers, called levels. A CPU does twice as many of those as of floats, and their sums
are exact, so neither the order of the cells nor their neighbours can change a bit. Each row of keys or values
is scaled by itself, and is turned into levels once for all the queries.

A word is two levels. Each product is that of a matrix of [word][column] with inputs of [query][word].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import batched
from operator import add
from typing import Any, NamedTuple

from .cells import CellFormat, part_length
from .code import F32, I16, I32, I64, POINTER, Code, Value, Variable, vector
from .float_tile import SIDE, Grid, lane_totals
from .isa import InstructionSet, paired
from .panel import MappedPanel
from .tile import CACHE_LINE
from .visibility import SPAN

# A key's largest level times the sum of the sizes of a query's levels fits 32 bits.
_LARGEST_KEY = 8191.0
_QUERY_TOTAL = 261_000.0
# So does a span's sum of products of these two.
_LARGEST_VALUE = 1023.0
_LARGEST_LEVEL = 32_767.0
_ROUNDING = 1.5 * 2**23  # A float that this is added to has the nearest integer in its low bits.
_TINY = 1e-30
# This takes the place of infinity or NaN, so that a weight of zero still hides such a cell.
_LARGEST_CELL = 1e7


class _Span(NamedTuple):
    rows: Value  # the address of a head's first row
    stride: Value
    cells: Value  # the span's part of a list
    head: Value  # its index among the heads that take turns on each span
    heads: Value

    def row(self, index: Value) -> Value:
        return cell_row(self.rows, self.stride, self.cells, index)

    def prefetch(self, index: Value, row_bytes: int) -> None:
        """Fetch one row of the next span. Between them, the heads fetch it in the order in which it lies."""
        piece = self.head * SPAN + index
        cell = piece * index.like(1 << 20).ceil_div(self.heads) >> 20  # This spares a division in the loop.
        row = self.row(cell + SPAN) + (piece - cell * self.heads - self.head) * row_bytes
        for offset in range(0, row_bytes, CACHE_LINE):
            index.code.prefetch(row + offset)


_SPAN_TYPES = (POINTER, I64, POINTER, I64, I64)


@dataclass(frozen=True)
class Spans:
    """Emits the two products. Each takes the fields of a `_Span` first."""

    isa: InstructionSet
    cells: CellFormat
    key_size: int
    value_size: int

    @staticmethod
    def scratch_bytes(key_size: int, value_size: int, queries: int) -> int:
        """A span's scales, its matrix, and its untransposed keys or its weights."""
        return SPAN * (4 + 2 * max(key_size, value_size) + 2 * max(key_size, queries))

    def store_query(self, source: Value, destination: Value) -> Value:
        """Store a query's floats as levels in the order that keys have, and return their scale."""
        length = part_length(self.key_size)
        parts = [(source + 4 * start).load(vector(F32, length)) for start in range(0, self.key_size, length)]
        sizes = [part.abs() for part in parts]
        total = lane_totals([reduce(add, sizes)] * SIDE, add).lane(0)
        largest = reduce(Value.max, sizes).reduce("fmax")
        scale = (total / _QUERY_TOTAL).max(largest / _LARGEST_LEVEL)
        _store_levels([_levels(part, _inverse(scale)) for part in parts], destination)
        return scale

    def value_scale(self, row: Value) -> Value:
        """What one level of this row of values stands for."""
        return self.cells.largest([row] * SIDE, self.value_size, self.isa.lanes).lane(0) / _LARGEST_VALUE

    def emit_score(self, module: Any) -> Any:
        """`score(*keys, scratch, inputs, queries, scores, pitch)`

        It leaves each query's own scale out of its scores.
        """
        code = Code(module, "score", [*_SPAN_TYPES, POINTER, POINTER, I64, POINTER, I64])
        *keys, scratch, inputs, queries, scores, pitch = code.arguments
        scales, matrix, levels = self._divide(scratch)
        lanes = self.isa.lanes
        row_bytes = 2 * self.key_size

        for index, parts in self._levels_of(_Span(*keys), self.key_size, _LARGEST_KEY, scales):
            _store_levels(parts, levels + index * row_bytes)
        with code.loop(SPAN, step=lanes) as first, code.loop(row_bytes, step=16) as offset:
            pieces = [levels + (first + row) * row_bytes + offset for row in range(lanes)]
            for place, word in enumerate(MappedPanel(self.isa, pieces, 16).words(0)):
                (matrix + (offset + 4 * place) * SPAN + first * 4).store(word)

        for query, column, total in self._products(matrix, SPAN, inputs, self.key_size // 2, queries):
            scale = (scales + column * 4).load(vector(F32, lanes))
            (scores + query * pitch + column * 4).store(total.to(F32) * scale)
        return code.finish()

    def emit_blend(self, module: Any) -> Any:
        """`blend(*values, scratch, weights, pitch, gains, queries, sums)`

        A weight's level is its product with its cell's scale and its query's gain. Sums have 64 bits.
        """
        code = Code(module, "blend", [*_SPAN_TYPES, POINTER, POINTER, I64, POINTER, I64, POINTER])
        *values, scratch, weights, pitch, gains, queries, sums = code.arguments
        scales, matrix, weight_levels = self._divide(scratch)
        size = self.value_size

        rows = self._levels_of(_Span(*values), size, _LARGEST_VALUE, scales)
        for (even, lows), (_, highs) in batched(rows, 2, strict=True):
            for index, (low, high) in enumerate(zip(lows, highs)):
                (matrix + even * (2 * size) + 4 * index * low.lanes).store(paired(low, high))

        with code.loop(queries) as query:
            own_weights = weights + query * pitch
            gain = (gains + query * 4).load(F32)
            floats = vector(F32, SPAN)
            exact = own_weights.load(floats) * scales.load(floats) * gain.splat(SPAN)
            is_heavy = exact > _LARGEST_LEVEL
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

    def _levels_of(
        self, span: _Span, size: int, largest_level: float, scales: Value
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Yield each cell's index and levels, and store what a level of it stands for."""
        code = scales.code

        def largest_of(first: Value) -> Value:
            rows = [span.row(first + row) for row in range(SIDE)]
            return self.cells.largest(rows, size, self.isa.lanes).min(_LARGEST_CELL)

        # The sizes are found a turn ahead, so that the rest need not wait for them.
        upcoming = Variable(largest_of(code.value(0)))
        with code.loop(SPAN, step=SIDE) as first:
            (scales + first * 4).store(upcoming.get() * (1 / largest_level))
            inverses = _inverse(upcoming.get()) * largest_level
            upcoming.set(largest_of((first + SIDE).min(SPAN - SIDE)))
            for row in range(SIDE):
                span.prefetch(first + row, self.cells.format.row_bytes(size))
                parts = self.cells.load(span.row(first + row), size)
                yield first + row, [_levels(part, inverses.lane(row)) for part in parts]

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
                grid = Grid(
                    [[code.zeros(I32, isa.lanes)] * side for _ in bundle],
                    multiply_add=lambda entry, factor, total: total + isa.pair_dot(entry, factor),
                )
                with code.loop(words) as word:
                    factors = [isa.spread(inputs + (query * words + word) * 4, 1)[0] for query in bundle]
                    places = (matrix + (word * columns + column) * 4 for column in own_columns)
                    grid.add_products(factors, (place.load(vector(I32, isa.lanes)) for place in places))
                for query, row in zip(bundle, grid.get()):
                    for column, total in zip(own_columns, row):
                        yield query, column, total

    def _add_heavy(self, sums: Value, matrix: Value, cell: Value, weight: Value) -> None:
        lanes = self.isa.lanes
        shift = (cell & 1).equals(0).choose(cell.like(16), 0).to(I32).splat(lanes)
        with cell.code.loop(self.value_size, step=lanes) as column:
            words = (matrix + ((cell >> 1) * self.value_size + column) * 4).load(vector(I32, lanes))
            _add_to(sums + column * 8, (words << shift >> 16).to(I64) * weight.splat(lanes))


def cell_row(rows: Value, stride: Value, cells: Value, index: Value) -> Value:
    """The address of the row of the cell at this index of a list."""
    return rows + (cells + index * 4).load(I32).to(I64) * stride


def _levels(floats: Value, inverse: Value) -> Value:
    """Only the low 16 bits of each lane count."""
    return floats.fma(inverse.splat(floats.lanes), _ROUNDING).view(vector(I32, floats.lanes))


def _store_levels(parts: list[Value], destination: Value) -> None:
    """A word pairs a level from the first half of a part with one from the second, which needs no shuffle."""
    for index, part in enumerate(parts):
        half = part.lanes // 2
        words = paired(part.shuffle(range(half)), part.shuffle(range(half, part.lanes)))
        (destination + 2 * index * part.lanes).store(words)


def _inverse(scale: Value) -> Value:
    return (scale > _TINY).choose(scale.like(1.0) / scale, 0.0)


def _add_to(address: Value, amount: Value) -> None:
    address.store(address.load(amount.type) + amount)
