"""A tile that trades multiplications for additions, by Winograd's inner product (1968).

With `fold(w, x) = (w0 + x1) * (w1 + x0)`, the two products `w0 * x0 + w1 * x1` are

    fold(w, x) - fold(w, 0) - fold(0, x) + fold(0, 0)

and only the first term depends on both the row and the token. In integers the result is exactly the usual
one. It is faster on a core that has twice as many vector adders as multipliers.
"""

import ctypes

from .code import I8, I32, Value, vector
from .formats import FORMATS, Format
from .integer_tile import Step, SuperBlockInput, SuperBlockTile
from .isa import Avx512Vnni, InstructionSet
from .panel import EACH_BYTE, Panel
from .schedule import Schedule

NARROW = 16  # up to this many tokens, the usual tile is faster on weights that are not repacked
_LARGEST_LEVEL = 120  # of an activation, so that a byte still holds its sum with a weight of up to 15
_FOLDED = 6  # of a part's eight words; folding all would leave the multipliers idle
# Even words go into the dot product's signed operand, and odd ones into its unsigned one.
_BIASES = [-8, _LARGEST_LEVEL] * (_FOLDED // 2) + [0] * (8 - _FOLDED)


class _FoldedInput(SuperBlockInput):
    """Its levels include the biases. A part's term is `fold(0, 0) - fold(0, x)`."""

    _fields_ = [("terms", ctypes.c_int32 * 8)]


def runs_on(isa: InstructionSet) -> bool:
    return isinstance(isa, Avx512Vnni)


def is_faster(format_: Format, schedule: Schedule, repacked: bool, width: int = 1) -> bool:
    """Whether a matmul of `width` tokens should use this tile in place of the usual one."""
    return schedule.winograd and _can_fold(format_) and (repacked or width > NARROW)


def largest_level(isa: InstructionSet, format_: Format) -> int:
    """The level to which a block's largest activation is scaled.

    Wherever this tile could run, the usual one rounds as it does, so that the choice changes no bit.
    """
    return _LARGEST_LEVEL if runs_on(isa) and _can_fold(format_) else 127


def _can_fold(format_: Format) -> bool:
    return format_ is FORMATS["Q4_K"]


class WinogradTile(SuperBlockTile):
    layout = _FoldedInput

    def _store_block(self, values: Value, input_block: Value) -> None:
        super()._store_block(values, input_block)
        biases = values.code.value([bias for bias in _BIASES for _ in range(4)], vector(I32, 32))
        evens, odds = ([at for at in range(4 * _FOLDED) if at // 4 % 2 == odd] for odd in (0, 1))

        def fold(inputs: Value) -> Value:
            return (inputs.shuffle(evens) * inputs.shuffle(odds)).reduce("add")

        for part in range(8):
            place = input_block.field(_FoldedInput.levels) + 32 * part
            biased = place.load(vector(I8, 32)).to(I32) + biases
            place.store(biased.to(I8))
            (input_block.field(_FoldedInput.terms) + 4 * part).store(fold(biases) - fold(biased))

    def _part(self, panel: Panel, part: int, spare: Value) -> Step:
        [(words, multiple, _)] = self.format.unpack(panel, part)
        zeros = [multiple.like((bias & 0xFF) * EACH_BYTE) for bias in _BIASES]
        # `fold(w, 0)` adds up in memory. Otherwise LLVM puts it off, and spills all the weights until then.
        row_term = self._fold(multiple.like(0), words, zeros) * multiple
        spare.store(spare.load(row_term.type) + row_term if part else row_term)

        def step(input_block: Value, sums: Value) -> Value:
            inputs = self.isa.spread(input_block + 32 * part, 8)
            [token_term] = self.isa.spread(input_block.field(_FoldedInput.terms) + 4 * part, 1)
            total = self._fold(token_term, words, inputs)
            total = self.isa.dot(total, words[_FOLDED:], inputs[_FOLDED:], self.format.largest_weight)
            total *= multiple
            return total + self._integer_sums(sums).load(total.type) if part else total

        return step

    def _block_total(self, sums: Value, spare: Value) -> Value:
        total = super()._block_total(sums, spare)
        return total - spare.load(total.type)

    def _fold(self, total: Value, weights: list[Value], inputs: list[Value]) -> Value:
        as_bytes = self.isa.as_bytes
        both = [(as_bytes(weights[at]) + as_bytes(inputs[at ^ 1])).view(total.type) for at in range(_FOLDED)]
        return self.isa.dot(total, both[::2], both[1::2], 255)
