"""Tiles for quantised weights, which multiply bytes and have a row in each lane.

Weights unpack into registers once, then a loop takes the tokens in turn. Every token thus runs the very
same instructions whatever the width, and a wider pass costs only that inner loop.
"""

from abc import abstractmethod
from collections.abc import Callable

from .code import F32, I8, I16, I32, Value, vector
from .formats import BlockFormat, Format, SuperBlockFormat
from .isa import InstructionSet, paired
from .panel import EACH_BYTE, Panel, as_float
from .tile import AHEAD, CACHE_LINE, Call, Tile

Step = Callable[[Value, Value], Value]  # a token's record, and where its sums for one panel are: new sums


class IntegerTile(Tile):
    steps = 1  # loops over the tokens for each block

    def __init__(self, isa: InstructionSet, format_: Format, length: int) -> None:
        self.format, self.rows, self.block_weights = format_, isa.lanes * isa.panels, format_.block_weights
        self._floats = vector(F32, isa.lanes)
        super().__init__(isa, length)

    def _add_block(self, block: Value, call: Call, row_bytes: int) -> None:
        code, block_bytes = block.code, self.format.block_bytes
        first_rows = range(0, self.rows, self.isa.lanes)
        rows = [self._row(call, code.value(row), row_bytes) for row in range(self.rows)]
        blocks = [row + block * block_bytes for row in rows]
        panels = [Panel(self.isa, blocks[row : row + self.isa.lanes], block_bytes) for row in first_rows]
        lines = self._upcoming_lines(rows[:: self.strand_rows], block, row_bytes)
        for index in range(self.steps):
            for line in lines[index * len(lines) // self.steps : (index + 1) * len(lines) // self.steps]:
                code.prefetch(line)
            steps = [self._unpack(panel, index) for panel in panels]
            with code.loop(call.tokens) as token:
                places = [call.sums + token * self.sum_bytes + 4 * row for row in first_rows]
                record = call.records + token * self.record_bytes
                # Storing last lets the panels share their loads of the record.
                for place, total in [(place, step(record, place)) for place, step in zip(places, steps)]:
                    (place if total.is_float else self._integer_sums(place)).store(total)

    def _upcoming_lines(self, strands: list[Value], block: Value, row_bytes: int) -> list[Value]:
        """As much of each strand as one block takes, some way ahead and in the order of memory."""
        share = self.strand_rows * self.format.block_bytes
        # Several rows of a strand are read across, so all of them must have arrived before their tile.
        start = block * share + (self.strand_rows * row_bytes if self.strand_rows > 1 else AHEAD)
        return [strand + start + line for line in range(0, share, CACHE_LINE) for strand in strands]

    @abstractmethod
    def _unpack(self, panel: Panel, index: int) -> Step:
        """Unpack what one step needs, and return what each token then does with it."""

    def _integer_sums(self, place: Value) -> Value:
        return place + 4 * self.rows

    def _is_recentred(self, largest_weight: int) -> bool:
        """A signed dot product takes full bytes with their zero point of 128 already removed."""
        return self.isa.signed_weights and largest_weight > 127

    def _operands(self, words: list[Value], largest_weight: int) -> list[Value]:
        return [word ^ 0x80 * EACH_BYTE for word in words] if self._is_recentred(largest_weight) else words

    def _quantise(self, values: Value, record: Value, largest_weight: int) -> list[Value]:
        """Store a block as signed bytes followed by their scale; return the bytes' values, 32 at a time."""
        count = self.block_weights
        parts = [(values + 4 * start).load(vector(F32, 32)) for start in range(0, count, 32)]
        sizes = parts[0].like(0.0)
        for part in parts:
            sizes = part.abs().max(sizes)
            if self.isa.saturates and largest_weight > 127:
                # Scaling so that neighbours also sum to at most 128 keeps 255 times that within 16 bits.
                sizes = (part + part.shuffle([lane ^ 1 for lane in range(32)])).abs().max(sizes)
        largest = sizes.view(vector(I32, 32)).reduce("smax").view(F32)  # positive floats order as integers
        inverse = (largest > 1e-30).choose(largest.like(127.0) / largest, 0.0)
        levels = [(part * inverse.splat(32)).rounded().to(I32) for part in parts]
        for index, part in enumerate(levels):
            (record + 32 * index).store(part.to(I8))
        (record + count).store(largest * (1 / 127))
        return levels


class BlockTile(IntegerTile):
    """A record is 32 signed bytes, their scale, and their sum as the zero point or the offset needs it."""

    format: BlockFormat
    record_bytes = 40

    def _store_record(self, values: Value, record: Value) -> None:
        total = self._quantise(values, record, self.format.largest_weight)[0].reduce("add")
        zero = self.format.zero
        (record + 36).store(total * -zero if zero else total.to(F32) * (record + 32).load(F32))

    def _unpack(self, panel: Panel, index: int) -> Step:
        block, largest_weight = self.format.unpack(panel), self.format.largest_weight
        words, has_zero = (
            self._operands(block.words, largest_weight),
            self.format.zero and not self._is_recentred(largest_weight),
        )

        def step(record: Value, sums: Value) -> Value:
            *inputs, scale, input_sum = self.isa.spread(record, 10)
            total = sums.load(self._floats)
            if block.offset:
                total = block.offset.fma(as_float(input_sum), total)
            product = self.isa.dot(
                input_sum if has_zero else input_sum.like(0), words, inputs, largest_weight
            )
            return product.to(F32).fma(block.scale * as_float(scale), total)

        return step


class SuperBlockTile(IntegerTile):
    """A record is 256 signed bytes, their one scale, and a 16-bit sum for each run.

    Eight steps add up the parts in integers, and a ninth applies the floors and the scales.
    """

    format: SuperBlockFormat
    record_bytes, steps, sum_vectors = 292, 9, 2

    def _store_record(self, values: Value, record: Value) -> None:
        size, parts = 32 // self.format.runs, self._quantise(values, record, self.format.largest_weight)
        runs = [part.shuffle(range(start, start + size)) for part in parts for start in range(0, 32, size)]
        for index, run in enumerate(runs):
            (record + 260 + 2 * index).store(run.reduce("add").to(I16))

    def _unpack(self, panel: Panel, index: int) -> Step:
        return self._part(panel, index) if index < 8 else self._close(panel)

    def _part(self, panel: Panel, part: int) -> Step:
        largest_weight = self.format.largest_weight
        runs = [
            run._replace(words=self._operands(run.words, largest_weight))
            for run in self.format.unpack(panel, part)
        ]

        def step(record: Value, sums: Value) -> Value:
            inputs, zero = self.isa.spread(record + 32 * part, 8), runs[0].multiple.like(0)
            total = self._integer_sums(sums).load(zero.type) if part else zero
            for index, run in enumerate(runs):
                total = self.isa.scaled_dot(
                    total, run.words, inputs[4 * index :], largest_weight, run.multiple
                )
            return total

        return step

    def _close(self, panel: Panel) -> Step:
        floors = [run.floor for part in range(8) for run in self.format.unpack(panel, part)]
        pairs = [paired(*floors[index : index + 2]) for index in range(0, len(floors), 2)]
        scale, floor_scale = self.format.scales(panel)

        def step(record: Value, sums: Value) -> Value:
            input_scale, *input_sums = self.isa.spread(record + 256, 1 + len(pairs))
            floor = pairs[0].like(0)
            for pair, input_sum in (
                () if self._is_recentred(self.format.largest_weight) else zip(pairs, input_sums)
            ):
                floor += self.isa.pair_dot(pair, input_sum)
            product = self._integer_sums(sums).load(floor.type).to(F32) * scale
            product = floor.to(F32).fma(floor_scale * -1.0, product)
            return product.fma(as_float(input_scale), sums.load(self._floats))

        return step
