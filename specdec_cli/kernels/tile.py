"""The tile: a few rows of weights times any number of tokens.

Weights unpack into registers once, then one loop takes the tokens in turn. Every token thus runs the very
same instructions whatever the width, and a wider pass costs only that inner loop.

Inputs are stored as records, [step of the row][token], which is the order in which the tile reads them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .code import F32, I8, I32, I64, POINTER, Code, Value, vector
from .formats import Floating, Quantised, Run
from .isa import InstructionSet
from .panel import EACH_BYTE, Panel, as_float

CACHE_LINE = 64
Step = Callable[[Value, list[Value]], list[Value]]  # a token's record and its sums, one a panel, to new sums


class Tile(ABC):
    step_weights: int
    record_bytes: int

    def __init__(self, isa: InstructionSet, format_: Quantised | Floating, length: int) -> None:
        self.isa, self.format, self.length = isa, format_, length
        self.sum_bytes = 4 * isa.rows

    @staticmethod
    def of(isa: InstructionSet, format_: Quantised | Floating, length: int) -> "Tile":
        return (IntegerTile if isinstance(format_, Quantised) else FloatTile)(isa, format_, length)

    @property
    def token_bytes(self) -> int:
        return self.length // self.step_weights * self.record_bytes

    def store_input(self, source: Value, records: Value, token: Value, tokens: Value) -> None:
        """Write one token's row of floats into records that hold `tokens` of them."""
        with source.code.loop(self.length // self.step_weights) as step:
            values = (source + step * (4 * self.step_weights)).load(vector(F32, self.step_weights))
            self._store_record(values, records + (step * tokens + token) * self.record_bytes)

    def emit(self, module: Any, row_bytes: int, streaming: bool) -> Any:
        """`tile(weights, records, tokens, sums)` fills `sums[token][row]`. `streaming` fetches the next tile."""
        code = Code(module, "tile", [POINTER, POINTER, I64, POINTER])
        weights, records, tokens, sums = code.arguments
        code.assume(tokens > 0)
        isa, block_bytes, floats = self.isa, self.format.block_bytes, vector(F32, self.isa.lanes)
        steps = self.format.block_weights // self.step_weights
        with code.loop(tokens) as token:
            (sums + token * self.sum_bytes).store(code.value(0.0, vector(F32, isa.rows)))
        with code.loop(self.length // self.format.block_weights) as block:
            starts = (weights + block * block_bytes + row * row_bytes for row in range(0, isa.rows, isa.lanes))
            panels = [Panel(isa, start, row_bytes, block_bytes) for start in starts]
            # Rows are read across, but memory streams best front to back, so fetch the next tile that way.
            upcoming = weights + isa.rows * row_bytes + block * (isa.rows * block_bytes)
            lines = range(0, isa.rows * block_bytes if streaming else 0, CACHE_LINE)
            for index, step in enumerate(self._steps(panels)):
                for line in lines[index * len(lines) // steps : (index + 1) * len(lines) // steps]:
                    code.prefetch(upcoming + line)
                first = records + (block * steps + index) * tokens * self.record_bytes
                with code.loop(tokens) as token:
                    places = [sums + token * self.sum_bytes + 4 * row for row in range(0, isa.rows, isa.lanes)]
                    totals = step(first + token * self.record_bytes, [place.load(floats) for place in places])
                    for place, total in zip(places, totals):
                        place.store(total)
        return code.finish()

    @abstractmethod
    def _store_record(self, values: Value, record: Value) -> None: ...

    @abstractmethod
    def _steps(self, panels: list[Panel]) -> Iterator[Step]:
        """Unpack the panels' block a step at a time, yielding what each token then does with it."""


class FloatTile(Tile):
    format: Floating
    step_weights, record_bytes = 8, 32

    def _store_record(self, values: Value, record: Value) -> None:
        record.store(values)

    def _steps(self, panels: list[Panel]) -> Iterator[Step]:
        yield partial(self._multiply, [self.format.unpack(panel) for panel in panels])

    def _multiply(self, panels: list[list[Value]], record: Value, sums: list[Value]) -> list[Value]:
        inputs = [as_float(word) for word in self.isa.spread(record, 8)]
        return [total + _sum_of_products(list(zip(weights, inputs))) for weights, total in zip(panels, sums)]


class IntegerTile(Tile):
    """A record is 32 signed bytes, their scale, and for each run what its zero point or offset needs."""

    format: Quantised
    step_weights = 32
    SCALE, SUMS = 32, 36

    def __init__(self, isa: InstructionSet, format_: Quantised, length: int) -> None:
        super().__init__(isa, format_, length)
        self.record_bytes = self.SUMS + 4 * format_.runs
        self._recentre = isa.signed_weights and format_.peak > 127
        self._zero = format_.zero - 128 * self._recentre

    def _store_record(self, values: Value, record: Value) -> None:
        sizes = values.abs()
        if self.isa.saturates and self.format.peak > 127:
            # Scaling so that neighbours also sum to at most 128 keeps 255 times that within 16 bits.
            sizes = sizes.max((values + values.shuffle([lane ^ 1 for lane in range(32)])).abs())
        largest = sizes.view(vector(I32, 32)).reduce("smax").view(F32)  # positive floats order as integers
        inverse = (largest > 1e-30).choose(largest.like(127.0) / largest, 0.0)
        levels = (values * inverse.splat(32)).rounded().to(I32)
        record.store(levels.to(I8))
        (record + self.SCALE).store(largest * (1 / 127))
        size = 32 // self.format.runs
        for run in range(self.format.runs):
            total = levels.shuffle(range(run * size, (run + 1) * size)).reduce("add")
            (record + self.SUMS + 4 * run).store(total * -self._zero if self.format.zero else total.to(F32))

    def _steps(self, panels: list[Panel]) -> Iterator[Step]:
        for runs in zip(*map(self.format.unpack, panels)):
            yield partial(self._multiply, runs)

    def _multiply(self, panels: tuple[list[Run], ...], record: Value, sums: list[Value]) -> list[Value]:
        inputs, size = self.isa.spread(record, 8), 8 // self.format.runs
        scale, *input_sums = self.isa.spread(record + self.SCALE, 1 + self.format.runs)
        totals = []
        for runs, total in zip(panels, sums):
            terms = []
            for index, (run, input_sum) in enumerate(zip(runs, input_sums)):
                words = [word ^ 0x80 * EACH_BYTE for word in run.words] if self._recentre else run.words
                start = input_sum if self._zero else input_sum.like(0)
                product = self.isa.dot(start, words, inputs[index * size :], self.format.peak)
                terms.append((product.to(F32), run.scale))
                if run.offset:
                    terms.append((as_float(input_sum), run.offset))
            totals.append(_sum_of_products(terms).fma(as_float(scale), total))
        return totals


def _sum_of_products(terms: list[tuple[Value, Value]]) -> Value:
    total = terms[0][0] * terms[0][1]
    for left, right in terms[1:]:
        total = left.fma(right, total)
    return total
