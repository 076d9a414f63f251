"""Tiles that take two tokens at a time, with Arm's i8mm.

One of its instructions multiplies eight bytes of two tokens by eight bytes of two rows, which is twice the
work of a dot product. So a panel's sums here have eight lanes, for its rows `a` to `d` and two tokens:

    lane    0 1 2 3 4 5 6 7
    row     a b a b c d c d
    token   0 0 1 1 0 0 1 1

Each lane gets the arithmetic of the usual tile, so the results are the same to the bit.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from llvmlite import ir

from .code import F32, I32, I64, POINTER, Code, Value, vector
from .formats import Block, BlockFormat, Format, Run, SuperBlockFormat
from .integer_tile import BlockTile, IntegerTile, SuperBlockTile
from .isa import ArmMatrixProduct, InstructionSet, Words
from .panel import Panel, interleaved, joined
from .tile import TileArguments

FEWEST_TOKENS = 8  # Fewer do not earn back the turning of the weights, so the usual tile takes them.
_ROW_OF_LANE = (0, 1, 0, 1, 2, 3, 2, 3)
_TOKEN_OF_LANE = (0, 0, 1, 1, 0, 0, 1, 1)
_STRIPE = 8  # The activations of a pair lie in stripes of this many bytes, from each token in turn.


class _PairArithmetic(InstructionSet):
    """An instruction set whose sums and inputs have the lanes of a pair. Weights keep a lane for each row."""

    def __init__(self, isa: ArmMatrixProduct) -> None:
        self._isa = isa
        self.lanes = isa.lanes
        self.panels = isa.panels
        self.signed_weights = isa.signed_weights

    def spread(self, address: Value, count: int) -> list[Value]:
        spread = []
        for index in range(count):
            stripe, word = divmod(index, 2)
            both_tokens = (address + 2 * _STRIPE * stripe).load(vector(I32, 4))
            spread.append(both_tokens.shuffle([2 * token + word for token in _TOKEN_OF_LANE]))
        return spread

    def dot(self, total: Value, weights: Words, inputs: Words, largest_weight: int) -> Value:
        halves = [total.shuffle(range(4)), total.shuffle(range(4, 8))]
        for index in range(0, len(weights), 2):
            # This undoes `spread`, and LLVM drops both.
            both_tokens = inputs[index].shuffle([0, 8, 2, 10], inputs[index + 1])
            row_pairs = interleaved(weights[index], weights[index + 1], 1)
            halves = [self._isa.matrix_dot(half, both_tokens, rows) for half, rows in zip(halves, row_pairs)]
        return joined(halves)

    def pair_dot(self, left: Value, right: Value) -> Value:
        return self._isa.pair_dot(left, right)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self._isa.look_up(table, indices)


class _PairedTile(IntegerTile):
    """A pair keeps its first panel's sums in the first token's place, and its second's in the other's.

    An odd token is paired with whatever its neighbour's place holds, and that result is not used.
    """

    tokens_per_turn = 2
    usual_kind: type[IntegerTile]

    def __init__(
        self,
        isa: ArmMatrixProduct,
        format_: Format,
        length: int,
        strands: int,
        repacked: bool,
        largest_level: int,
    ) -> None:
        settings = (length, strands, repacked, largest_level)
        super().__init__(_PairArithmetic(isa), _with_lanes_of_a_pair(format_), *settings)
        self._usual = self.usual_kind(isa, format_, *settings)
        self.input_block_bytes += -self.input_block_bytes % _STRIPE
        self.token_bytes = self.blocks * self.input_block_bytes * 3 // 2  # with room for an odd token's pair

    def store_input(self, source: Value, activations: Value, token: Value, tokens: Value) -> None:
        code = source.code
        is_narrow = tokens < FEWEST_TOKENS
        with code.when(is_narrow):
            self._usual.store_input(source, activations, token, tokens)
        with code.when(~is_narrow), code.loop(self.blocks) as block:
            whole = _stack_memory(code, self.input_block_bytes)
            self._store_block(source + block * (4 * self.block_weights), whole)
            member = token & 1
            pair = activations + (block * _made_even(tokens) + token - member) * self.input_block_bytes
            with code.loop(self.input_block_bytes, step=_STRIPE) as offset:
                (pair + offset * 2 + member * _STRIPE).store((whole + offset).load(I64))

    def emit(self, module: Any, row_bytes: int) -> Any:
        usual = self._usual.emit(module, row_bytes)
        in_pairs = super().emit(module, row_bytes)
        code = Code(module, "either_tile", usual.function_type.args)
        call = TileArguments(*code.arguments)
        is_narrow = call.tokens < FEWEST_TOKENS
        with code.when(is_narrow):
            code.call(usual, *call)
        with code.when(~is_narrow):
            code.call(in_pairs, *call._replace(tokens=_made_even(call.tokens)))
            with code.loop(call.tokens, step=2) as token:
                self._part_tokens(call.sums + token * self.sum_bytes)
        return code.finish()

    def _places(self, sums: Value) -> list[Value]:
        return [sums, sums + self.sum_bytes]

    def _part_tokens(self, sums: Value) -> None:
        """Give each token of a pair its own sums, in the order of the rows."""
        places = self._places(sums)
        first, second = (place.load(vector(F32, self.rows)) for place in places)
        for token, place in enumerate(places):
            lanes = [lane for lane, owner in enumerate(_TOKEN_OF_LANE * 2) if owner == token]
            place.store(first.shuffle(lanes, second))


class PairedBlockTile(_PairedTile, BlockTile):
    usual_kind = BlockTile


class PairedSuperBlockTile(_PairedTile, SuperBlockTile):
    usual_kind = SuperBlockTile


def _with_lanes_of_a_pair(format_: Format) -> Format:
    """The same format, in which every scale comes once for each token."""

    def widened(by_row: Value) -> Value:
        return by_row.shuffle(_ROW_OF_LANE)

    if isinstance(format_, BlockFormat):

        def unpack_block(panel: Panel) -> Block:
            words, scale, offset = format_.unpack(panel)
            return Block(words, widened(scale), None if offset is None else widened(offset))

        return replace(format_, unpack=unpack_block)
    assert isinstance(format_, SuperBlockFormat)

    def unpack_part(panel: Panel, part: int) -> list[Run]:
        runs = format_.unpack(panel, part)
        return [Run(run.words, widened(run.multiple), widened(run.floor)) for run in runs]

    def scales(panel: Panel) -> tuple[Value, Value]:
        scale, floor_scale = format_.scales(panel)
        return widened(scale), widened(floor_scale)

    return replace(format_, unpack=unpack_part, scales=scales)


def _made_even(tokens: Value) -> Value:
    return tokens + (tokens & 1)


def _stack_memory(code: Code, size: int) -> Value:
    builder = code.builder
    with builder.goto_entry_block():
        builder.position_at_start(builder.block)
        memory = builder.alloca(ir.ArrayType(I64, size // 8))
    memory.type = POINTER  # llvmlite would allow only the whole array to be stored there.
    return Value(code, memory)
