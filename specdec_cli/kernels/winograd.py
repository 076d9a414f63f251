"""A tile that trades multiplications for additions, by Winograd's inner product (1968).

With `fold(w, x) = (w0 + x1) * (w1 + x0)`, the two products `w0 * x0 + w1 * x1` are

    fold(w, x) - fold(w, 0) - fold(0, x) + fold(0, 0)

and only the first term depends on both the row and the token. In integers the result is exactly the usual
one. It is faster on a core that has twice as many vector adders as multipliers.
"""

import ctypes

from .code import I8, I32, Value, vector
from .formats import FORMATS, Format
from .integer_tile import SuperBlockInput, SuperBlockTile, Update
from .isa import Avx512Vnni, InstructionSet
from .panel import EVERY_BYTE, Panel
from .schedule import Schedule

NARROW = 16  # up to this many tokens, the usual tile is faster on weights that are not repacked
_LARGEST_LEVEL = 120  # of an activation, so that a byte still holds its sum with a weight of up to 15
_FOLDED = 6  # how many of a part's eight words are folded; folding all would leave the multipliers idle
# Even words go into the dot product's signed operand, and odd ones into its unsigned one.
_BIASES = [-8, _LARGEST_LEVEL] * (_FOLDED // 2) + [0] * (8 - _FOLDED)


class _FoldedInput(SuperBlockInput):
    """256 activations whose levels include the biases. A part's term is `fold(0, 0) - fold(0, x)`."""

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
        evens = [lane for lane in range(4 * _FOLDED) if lane // 4 % 2 == 0]  # the bytes of the even words
        odds = [lane + 4 for lane in evens]

        def fold(inputs: Value) -> Value:
            return (inputs.shuffle(evens) * inputs.shuffle(odds)).reduce("add")

        for part in range(8):
            place = input_block.field(_FoldedInput.levels) + 32 * part
            biased = place.load(vector(I8, 32)).to(I32) + biases
            place.store(biased.to(I8))
            (input_block.field(_FoldedInput.terms) + 4 * part).store(fold(biases) - fold(biased))

    def _part(self, panel: Panel, part: int, spare: Value) -> Update:
        [(words, multiple, _)] = self.format.unpack(panel, part)
        zeros = [multiple.like((bias & 0xFF) * EVERY_BYTE) for bias in _BIASES]
        # `fold(w, 0)` adds up in memory. Otherwise LLVM puts it off, and spills all the weights until then.
        row_term = self._fold(multiple.like(0), words, zeros) * multiple
        if part > 0:
            row_term = spare.load(row_term.type) + row_term
        spare.store(row_term)

        def update(input_block: Value, sums: Value) -> Value:
            inputs = self.isa.spread(input_block + 32 * part, 8)
            [token_term] = self.isa.spread(input_block.field(_FoldedInput.terms) + 4 * part, 1)
            total = self._fold(token_term, words, inputs)
            total = self.isa.dot(total, words[_FOLDED:], inputs[_FOLDED:], self.format.largest_weight)
            total *= multiple
            if part > 0:
                total += self._integer_sums(sums).load(total.type)
            return total

        return update

    def _block_total(self, sums: Value, spare: Value) -> Value:
        total = super()._block_total(sums, spare)
        return total - spare.load(total.type)

    def _fold(self, total: Value, weights: list[Value], inputs: list[Value]) -> Value:
        """Add `fold(w, x)` to the total, for each pair of neighbouring words."""
        factors = []
        for index in range(_FOLDED):
            neighbour = index ^ 1
            factor = self.isa.as_bytes(weights[index]) + self.isa.as_bytes(inputs[neighbour])
            factors.append(factor.view(total.type))
        return self.isa.dot(total, factors[::2], factors[1::2], 255)
