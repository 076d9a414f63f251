"""Tiles for quantised weights, which multiply bytes and have a row in each lane.

Weights unpack into registers once, then a loop takes the tokens in turn. Every token thus runs the very
same instructions whatever the width, and a wider pass costs only that inner loop.

Activations are quantised too: a block of them becomes signed bytes, called levels, and one scale.
"""

import ctypes
from abc import abstractmethod
from collections.abc import Callable

from .code import F32, I8, I16, I32, Value, vector
from .formats import BlockFormat, Format, SuperBlockFormat
from .isa import InstructionSet, paired
from .panel import EVERY_BYTE, MappedPanel, Panel, RepackedPanel, as_float
from .tile import AHEAD, CACHE_LINE, Tile, TileArguments

_REPACKED_AHEAD = 3072  # bytes past the next block
# An update takes the addresses of a token's activations and of its sums for one panel, and returns new sums.
type Update = Callable[[Value, Value], Value]


class _BlockInput(ctypes.Structure):
    """32 activations. `correction` is their sum, as the format's zero point or offset needs it."""

    _fields_ = [("levels", ctypes.c_int8 * 32), ("scale", ctypes.c_float), ("correction", ctypes.c_int32)]


class SuperBlockInput(ctypes.Structure):
    """256 activations, with the sum of the levels of each run."""

    _fields_ = [("levels", ctypes.c_int8 * 256), ("scale", ctypes.c_float), ("run_sums", ctypes.c_int16 * 16)]


class IntegerTile(Tile):
    layout: type[_BlockInput | SuperBlockInput]
    stages = 1  # for each block; a stage unpacks what fits in registers, and then loops over the tokens
    tokens_per_turn = 1  # of that loop

    def __init__(
        self,
        isa: InstructionSet,
        format_: Format,
        length: int,
        strands: int,
        repacked: bool,
        largest_level: int,
    ) -> None:
        self.format = format_
        self.rows = isa.lanes * isa.panels
        self.block_weights = format_.block_weights
        self.input_block_bytes = ctypes.sizeof(self.layout)
        self._floats = vector(F32, isa.lanes * self.tokens_per_turn)
        self._integers = vector(I32, isa.lanes * self.tokens_per_turn)
        self._repacked = repacked
        self._largest_level = largest_level
        # A copy interleaves the rows of a panel, so there each panel is one strand.
        super().__init__(isa, length, isa.panels if repacked else strands)

    def _add_block(self, block: Value, call: TileArguments, row_bytes: int) -> None:
        code = block.code
        block_bytes = self.format.block_bytes
        first_rows = range(0, self.rows, self.isa.lanes)  # the first row of each panel
        rows = [self._row(call, code.value(row), row_bytes) for row in range(self.rows)]
        panels = [self._panel(rows[row : row + self.isa.lanes], block * block_bytes) for row in first_rows]
        lines = self._upcoming_lines(rows[:: self.strand_rows], block, row_bytes)
        spare = call.sums + call.tokens * self.sum_bytes
        for stage in range(self.stages):
            first_line = stage * len(lines) // self.stages
            end_line = (stage + 1) * len(lines) // self.stages
            for line in lines[first_line:end_line]:
                code.prefetch(line, level=1 if self._repacked else 2)
            updates = [self._unpack(panel, stage, spare + 4 * row) for panel, row in zip(panels, first_rows)]
            with code.loop(call.tokens, step=self.tokens_per_turn) as token:
                places = self._places(call.sums + token * self.sum_bytes)
                input_block = call.activations + token * self.input_block_bytes
                # Storing last lets the panels share their loads of the activations.
                totals = [update(input_block, place) for update, place in zip(updates, places)]
                for place, total in zip(places, totals):
                    destination = place if total.is_float else self._integer_sums(place)
                    destination.store(total)

    def _places(self, sums: Value) -> list[Value]:
        """Where each panel keeps its part of a token's sums."""
        return [sums + 4 * row for row in range(0, self.rows, self.isa.lanes)]

    def _inputs(self, input_block: Value, offset: int, count: int) -> list[Value]:
        """Spread `count` words of a token's activations, from this offset in their layout."""
        return self.isa.spread(input_block + offset * self.tokens_per_turn, count)

    def _panel(self, rows: list[Value], offset: Value) -> Panel:
        size = self.format.block_bytes
        if self._repacked:
            return RepackedPanel(self.isa, rows[0] + offset * len(rows), size, self.format.first_word)
        return MappedPanel(self.isa, [row + offset for row in rows], size)

    def _upcoming_lines(self, strands: list[Value], block: Value, row_bytes: int) -> list[Value]:
        """The cache lines to prefetch: as much of each strand as one block takes, from some way ahead."""
        share = self.strand_rows * self.format.block_bytes
        if self._repacked:
            ahead = share + _REPACKED_AHEAD
        elif self.strand_rows > 1:
            # Several rows of a strand are read across, so all of them must have arrived before their tile.
            ahead = self.strand_rows * row_bytes
        else:
            ahead = AHEAD
        start = block * share + ahead
        return [strand + start + line for line in range(0, share, CACHE_LINE) for strand in strands]

    @abstractmethod
    def _unpack(self, panel: Panel, stage: int, spare: Value) -> Update:
        """Unpack what one stage needs, and return what each token then does with it.

        `spare` has room for a vector, which lasts through the block's stages.
        """

    def _integer_sums(self, place: Value) -> Value:
        """The address of a super-block's integer sums, which follow a token's float sums."""
        return place + 4 * self.rows

    def _is_recentred(self, largest_weight: int) -> bool:
        """Whether weights lose their zero point of 128 first, as full bytes must for a signed dot product."""
        return self.isa.signed_weights and largest_weight > 127

    def _operands(self, words: list[Value], largest_weight: int) -> list[Value]:
        if self._is_recentred(largest_weight):
            return [word ^ (0x80 * EVERY_BYTE) for word in words]
        return words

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
        scale = input_block.field(_BlockInput.scale).load(F32)
        correction = input_block.field(_BlockInput.correction)
        if self.format.zero:
            correction.store(total * -self.format.zero)
        else:
            correction.store(total.to(F32) * scale)

    def _unpack(self, panel: Panel, stage: int, spare: Value) -> Update:
        block = self.format.unpack(panel)
        largest_weight = self.format.largest_weight
        words = self._operands(block.words, largest_weight)
        has_zero = self.format.zero != 0 and not self._is_recentred(largest_weight)

        def update(input_block: Value, sums: Value) -> Value:
            *inputs, scale, correction = self._inputs(input_block, 0, self.input_block_bytes // 4)
            total = sums.load(self._floats)
            if block.offset is not None:
                total = block.offset.fma(as_float(correction), total)
            start = correction if has_zero else correction.like(0)
            product = self.isa.dot(start, words, inputs, largest_weight)
            return product.to(F32).fma(block.scale * as_float(scale), total)

        return update


class SuperBlockTile(IntegerTile):
    """Eight stages add up the parts in integers, and a ninth applies the floors and the scales."""

    format: SuperBlockFormat
    layout: type[SuperBlockInput] = SuperBlockInput
    stages = 9
    sum_vectors = 2  # floats for the whole row, and integers for the current super-block

    def _store_block(self, values: Value, input_block: Value) -> None:
        size = 32 // self.format.runs
        parts = self._quantise(values, input_block, self.format.largest_weight)
        runs = [part.shuffle(range(start, start + size)) for part in parts for start in range(0, 32, size)]
        for index, run in enumerate(runs):
            (input_block.field(SuperBlockInput.run_sums) + 2 * index).store(run.reduce("add").to(I16))

    def _unpack(self, panel: Panel, stage: int, spare: Value) -> Update:
        return self._part(panel, stage, spare) if stage < 8 else self._scale_block(panel, spare)

    def _part(self, panel: Panel, part: int, spare: Value) -> Update:
        largest_weight = self.format.largest_weight
        runs = self.format.unpack(panel, part)
        runs = [run._replace(words=self._operands(run.words, largest_weight)) for run in runs]

        def update(input_block: Value, sums: Value) -> Value:
            inputs = self._inputs(input_block, 32 * part, 8)
            zero = runs[0].multiple.like(0)
            total = self._integer_sums(sums).load(zero.type) if part > 0 else zero
            for index, run in enumerate(runs):
                run_inputs = inputs[4 * index :]
                total = self.isa.scaled_dot(total, run.words, run_inputs, largest_weight, run.multiple)
            return total

        return update

    def _block_total(self, sums: Value, spare: Value) -> Value:
        return self._integer_sums(sums).load(self._integers)

    def _scale_block(self, panel: Panel, spare: Value) -> Update:
        floors = [run.floor for part in range(8) for run in self.format.unpack(panel, part)]
        pairs = [paired(*floors[index : index + 2]) for index in range(0, len(floors), 2)]
        scale, floor_scale = self.format.scales(panel)

        def update(input_block: Value, sums: Value) -> Value:
            input_scale, *input_sums = self._inputs(input_block, SuperBlockInput.scale.offset, 1 + len(pairs))
            floor = pairs[0].like(0)
            if not self._is_recentred(self.format.largest_weight):
                for pair, input_sum in zip(pairs, input_sums):
                    floor += self.isa.pair_dot(pair, input_sum)
            product = self._block_total(sums, spare).to(F32) * scale
            product = floor.to(F32).fma(floor_scale * -1.0, product)
            return product.fma(as_float(input_scale), sums.load(self._floats))

        return update
