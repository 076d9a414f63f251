"""Tiles for quantised weights, which multiply bytes and have a row in each lane.

Weights unpack into registers once, then a loop takes the tokens in turn. Every token thus runs the very
same instructions whatever the width, and a wider pass costs only that inner loop.
"""

import ctypes
from abc import abstractmethod
from collections.abc import Callable

from .code import F32, I8, I16, I32, Value, vector
from .formats import BlockFormat, Format, SuperBlockFormat
from .isa import InstructionSet, paired
from .panel import EACH_BYTE, MappedPanel, Panel, RepackedPanel, as_float
from .tile import AHEAD, CACHE_LINE, Call, Tile

_REPACKED_AHEAD = 3072  # bytes past the next block
# From a token's quantised input, and where its sums for one panel are, to the new sums.
Step = Callable[[Value, Value], Value]


class _BlockInput(ctypes.Structure):
    """32 activations. `correction` is their sum, as the format's zero point or offset needs it."""

    _fields_ = [("levels", ctypes.c_int8 * 32), ("scale", ctypes.c_float), ("correction", ctypes.c_int32)]


class SuperBlockInput(ctypes.Structure):
    """256 activations, with the sum of the levels of each run."""

    _fields_ = [("levels", ctypes.c_int8 * 256), ("scale", ctypes.c_float), ("run_sums", ctypes.c_int16 * 16)]


class IntegerTile(Tile):
    layout: type[_BlockInput | SuperBlockInput]
    steps = 1  # loops over the tokens for each block

    def __init__(
        self,
        isa: InstructionSet,
        format_: Format,
        length: int,
        strands: int,
        repacked: bool,
        largest_level: int,
    ) -> None:
        self.format, self.rows, self.block_weights = format_, isa.lanes * isa.panels, format_.block_weights
        self._floats = vector(F32, isa.lanes)
        self.input_block_bytes = ctypes.sizeof(self.layout)
        self._repacked, self._largest_level = repacked, largest_level
        super().__init__(isa, length, isa.panels if repacked else strands)

    def _add_block(self, block: Value, call: Call, row_bytes: int) -> None:
        code, block_bytes = block.code, self.format.block_bytes
        first_rows = range(0, self.rows, self.isa.lanes)
        rows = [self._row(call, code.value(row), row_bytes) for row in range(self.rows)]
        panels = [self._panel(rows[row : row + self.isa.lanes], block * block_bytes) for row in first_rows]
        lines = self._upcoming_lines(rows[:: self.strand_rows], block, row_bytes)
        spare = call.sums + call.tokens * self.sum_bytes
        for index in range(self.steps):
            for line in lines[index * len(lines) // self.steps : (index + 1) * len(lines) // self.steps]:
                code.prefetch(line, level=1 if self._repacked else 2)
            steps = [self._unpack(panel, index, spare + 4 * row) for panel, row in zip(panels, first_rows)]
            with code.loop(call.tokens) as token:
                places = [call.sums + token * self.sum_bytes + 4 * row for row in first_rows]
                input_block = call.activations + token * self.input_block_bytes
                # Storing last lets the panels share their loads of the input_block.
                for place, total in [(place, step(input_block, place)) for place, step in zip(places, steps)]:
                    (place if total.is_float else self._integer_sums(place)).store(total)

    def _panel(self, rows: list[Value], offset: Value) -> Panel:
        size = self.format.block_bytes
        if self._repacked:
            return RepackedPanel(self.isa, rows[0] + offset * len(rows), size, self.format.first_word)
        return MappedPanel(self.isa, [row + offset for row in rows], size)

    def _upcoming_lines(self, strands: list[Value], block: Value, row_bytes: int) -> list[Value]:
        """As much of each strand as one block takes, some way ahead and in the order of memory."""
        share = self.strand_rows * self.format.block_bytes
        # Several rows of a strand are read across, so all of them must have arrived before their tile.
        ahead = self.strand_rows * row_bytes if self.strand_rows > 1 else AHEAD
        start = block * share + (share + _REPACKED_AHEAD if self._repacked else ahead)
        return [strand + start + line for line in range(0, share, CACHE_LINE) for strand in strands]

    @abstractmethod
    def _unpack(self, panel: Panel, index: int, spare: Value) -> Step:
        """Unpack what one step needs, and return what each token then does with it.

        `spare` has room for a vector, which lasts through the block's steps.
        """

    def _integer_sums(self, place: Value) -> Value:
        return place + 4 * self.rows

    def _is_recentred(self, largest_weight: int) -> bool:
        """A signed dot product takes full bytes with their zero point of 128 already removed."""
        return self.isa.signed_weights and largest_weight > 127

    def _operands(self, words: list[Value], largest_weight: int) -> list[Value]:
        return [word ^ 0x80 * EACH_BYTE for word in words] if self._is_recentred(largest_weight) else words

    def _quantise(self, values: Value, input_block: Value, largest_weight: int) -> list[Value]:
        """Store a block's levels and their scale, and return the levels, 32 at a time."""
        count = self.block_weights
        parts = [(values + 4 * start).load(vector(F32, 32)) for start in range(0, count, 32)]
        sizes = parts[0].like(0.0)
        for part in parts:
            sizes = part.abs().max(sizes)
            if self.isa.saturates and largest_weight > 127:
                # Scaling so that neighbours also sum to at most 128 keeps 255 times that within 16 bits.
                sizes = (part + part.shuffle([lane ^ 1 for lane in range(32)])).abs().max(sizes)
        largest = sizes.view(vector(I32, 32)).reduce("smax").view(F32)  # positive floats order as integers
        inverse = (largest > 1e-30).choose(largest.like(float(self._largest_level)) / largest, 0.0)
        levels = [(part * inverse.splat(32)).rounded().to(I32) for part in parts]
        for index, part in enumerate(levels):
            (input_block.field(self.layout.levels) + 32 * index).store(part.to(I8))
        input_block.field(self.layout.scale).store(largest * (1 / self._largest_level))
        return levels


class BlockTile(IntegerTile):
    format: BlockFormat
    layout = _BlockInput

    def _store_block(self, values: Value, input_block: Value) -> None:
        total = self._quantise(values, input_block, self.format.largest_weight)[0].reduce("add")
        zero = self.format.zero
        scale = input_block.field(_BlockInput.scale).load(F32)
        input_block.field(_BlockInput.correction).store(total * -zero if zero else total.to(F32) * scale)

    def _unpack(self, panel: Panel, index: int, spare: Value) -> Step:
        block, largest_weight = self.format.unpack(panel), self.format.largest_weight
        words, has_zero = (
            self._operands(block.words, largest_weight),
            self.format.zero and not self._is_recentred(largest_weight),
        )

        def step(input_block: Value, sums: Value) -> Value:
            *inputs, scale, input_sum = self.isa.spread(input_block, self.input_block_bytes // 4)
            total = sums.load(self._floats)
            if block.offset is not None:
                total = block.offset.fma(as_float(input_sum), total)
            product = self.isa.dot(
                input_sum if has_zero else input_sum.like(0), words, inputs, largest_weight
            )
            return product.to(F32).fma(block.scale * as_float(scale), total)

        return step


class SuperBlockTile(IntegerTile):
    """Eight steps add up the parts in integers, and a ninth applies the floors and the scales."""

    format: SuperBlockFormat
    layout: type[SuperBlockInput] = SuperBlockInput
    steps, sum_vectors = 9, 2

    def _store_block(self, values: Value, input_block: Value) -> None:
        size, parts = 32 // self.format.runs, self._quantise(values, input_block, self.format.largest_weight)
        runs = [part.shuffle(range(start, start + size)) for part in parts for start in range(0, 32, size)]
        for index, run in enumerate(runs):
            (input_block.field(SuperBlockInput.run_sums) + 2 * index).store(run.reduce("add").to(I16))

    def _unpack(self, panel: Panel, index: int, spare: Value) -> Step:
        return self._part(panel, index, spare) if index < 8 else self._close(panel, spare)

    def _part(self, panel: Panel, part: int, spare: Value) -> Step:
        largest_weight = self.format.largest_weight
        runs = [
            run._replace(words=self._operands(run.words, largest_weight))
            for run in self.format.unpack(panel, part)
        ]

        def step(input_block: Value, sums: Value) -> Value:
            inputs, zero = self.isa.spread(input_block + 32 * part, 8), runs[0].multiple.like(0)
            total = self._integer_sums(sums).load(zero.type) if part else zero
            for index, run in enumerate(runs):
                total = self.isa.scaled_dot(
                    total, run.words, inputs[4 * index :], largest_weight, run.multiple
                )
            return total

        return step

    def _block_total(self, sums: Value, spare: Value) -> Value:
        return self._integer_sums(sums).load(vector(I32, self.isa.lanes))

    def _close(self, panel: Panel, spare: Value) -> Step:
        floors = [run.floor for part in range(8) for run in self.format.unpack(panel, part)]
        pairs = [paired(*floors[index : index + 2]) for index in range(0, len(floors), 2)]
        scale, floor_scale = self.format.scales(panel)

        def step(input_block: Value, sums: Value) -> Value:
            input_scale, *input_sums = self.isa.spread(
                input_block.field(SuperBlockInput.scale), 1 + len(pairs)
            )
            floor = pairs[0].like(0)
            for pair, input_sum in (
                () if self._is_recentred(self.format.largest_weight) else zip(pairs, input_sums)
            ):
                floor += self.isa.pair_dot(pair, input_sum)
            product = self._block_total(sums, spare).to(F32) * scale
            product = floor.to(F32).fma(floor_scale * -1.0, product)
            return product.fma(as_float(input_scale), sums.load(self._floats))

        return step
