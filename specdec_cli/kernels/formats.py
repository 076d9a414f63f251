"""Weight formats: how a block of each ggml type unpacks, for a whole panel of rows at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from .code import F16, F32, I8, I16, I32, Value, vector
from .panel import EACH_BYTE, Panel, as_float, bits, byte, field, half, merged


class Block(NamedTuple):
    """32 weights. A byte stands for `scale * (byte - zero) + offset`."""

    words: list[Value]
    scale: Value
    offset: Value | None = None


class Run(NamedTuple):
    """Part of a super-block. A byte stands for `scale * multiple * byte - floor_scale * floor`."""

    words: list[Value]
    multiple: Value
    floor: Value


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int
    block_bytes: int
    block_weights: ClassVar[int]

    @property
    def first_word(self) -> int:
        """The offset of a block's 32-bit words. One or two bytes may stand before or after them."""
        return 0

    def row_bytes(self, length: int) -> int:
        return length // self.block_weights * self.block_bytes


@dataclass(frozen=True)
class FloatFormat(Format):
    load: Callable[[Value, int], Value]  # so many weights from an address
    block_weights = 8

    @property
    def weight_bytes(self) -> int:
        return self.block_bytes // self.block_weights


@dataclass(frozen=True)
class BlockFormat(Format):
    unpack: Callable[[Panel], Block]
    largest_weight: int  # the largest unpacked byte
    zero: int = 0  # a format has a zero point or offsets, never both
    block_weights = 32

    @property
    def first_word(self) -> int:
        return self.block_bytes % 4


@dataclass(frozen=True)
class SuperBlockFormat(Format):
    unpack: Callable[[Panel, int], list[Run]]  # one of the eight parts of 32 weights
    scales: Callable[[Panel], tuple[Value, Value]]  # scale and floor_scale
    largest_weight: int
    runs: int  # in a part
    block_weights = 256


IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _nibbles(panel: Panel, offset: int) -> list[Value]:
    return bits(panel.words(offset), 0, 4) + bits(panel.words(offset), 4, 4)


def _five_bit(panel: Panel, offset: int) -> list[Value]:
    """Nibbles whose fifth bits are packed into the word before them."""
    fifth = panel.word(offset)
    # The product puts each of four adjacent bits at bit 4 of a byte of its own.
    spread = [field(fifth, 4 * index, 4) * 0x02040810 & 0x10 * EACH_BYTE for index in range(8)]
    return merged(_nibbles(panel, offset + 4), spread)


def _levels(panel: Panel, offset: int, levels: tuple[int, ...], zero: int) -> list[Value]:
    return [panel.isa.look_up([level + zero for level in levels], word) for word in _nibbles(panel, offset)]


def _two_floats(offset: int) -> Callable[[Panel], tuple[Value, Value]]:
    return lambda panel: (half(panel.word(offset)), half(panel.word(offset).shift_in_zeros(16)))


def _centred(offset: int, zero: int) -> Callable[[Panel], tuple[Value, Value]]:
    """A zero point is a floor of `zero` times each run's own multiple."""
    return lambda panel: (scale := panel.half(offset), scale * float(zero))


def _centred_halves(words: list[Value], multiples: list[Value]) -> list[Run]:
    return [Run(some, multiple, multiple) for some, multiple in zip((words[:4], words[4:]), multiples)]


def _six_bit_pair(panel: Panel, part: int) -> tuple[Value, Value]:
    """Q4_K and Q5_K pack eight multiples and eight floors into twelve bytes."""
    _, multiples, floors, shared = panel.words(0)
    if part >= 4:
        multiples, floors = merged(
            bits([shared, shared.shift_in_zeros(4)], 0, 4), bits([multiples, floors], 6, 2, to=4)
        )
    multiples, floors = bits([multiples, floors], 0, 6)
    return byte(multiples, part % 4), byte(floors, part % 4)


def q8_0(panel: Panel) -> Block:
    return Block([word ^ 0x80 * EACH_BYTE for word in panel.words(2, 32)], panel.half(0))


def q4_0(panel: Panel) -> Block:
    return Block(_nibbles(panel, 2), panel.half(0))


def q4_1(panel: Panel) -> Block:
    return Block(_nibbles(panel, 4), *_two_floats(0)(panel))


def q5_0(panel: Panel) -> Block:
    return Block(_five_bit(panel, 2), panel.half(0))


def q5_1(panel: Panel) -> Block:
    return Block(_five_bit(panel, 4), *_two_floats(0)(panel))


def iq4_nl(panel: Panel) -> Block:
    return Block(_levels(panel, 2, IQ4_LEVELS, 128), panel.half(0))


def mxfp4(panel: Panel) -> Block:
    return Block(
        _levels(panel, 1, FP4_LEVELS, 12), as_float(field(panel.narrow(0, I8).to(I32), 0, 8) << 23) * 0.5
    )


def q2_k(panel: Panel, part: int) -> list[Run]:
    words = bits(panel.words(16 + 32 * (part // 4), 32), 2 * (part % 4), 2)
    packed = panel.words(0)[part // 2].shift_in_zeros(16 * (part % 2))
    return [
        Run(words[4 * i : 4 * i + 4], field(packed, 8 * i, 4), field(packed, 8 * i + 4, 4)) for i in (0, 1)
    ]


def q3_k(panel: Panel, part: int) -> list[Run]:
    low = bits(panel.words(32 + 32 * (part // 4), 32), 2 * (part % 4), 2)
    group, (_, *nibbles, tops) = part // 2, panel.words(92)
    [packed] = merged(bits([nibbles[group % 2]], 4 * (group // 2), 4), bits([tops], 2 * group, 2, to=4))
    multiples = [field(packed, 16 * (part % 2) + shift, 6) - 32 for shift in (0, 8)]
    return _centred_halves(merged(low, bits(panel.words(0, 32), part, 1, to=2)), multiples)


def q4_k(panel: Panel, part: int) -> list[Run]:
    return [Run(bits(panel.words(16 + 32 * (part // 2), 32), 4 * (part % 2), 4), *_six_bit_pair(panel, part))]


def q5_k(panel: Panel, part: int) -> list[Run]:
    low = bits(panel.words(48 + 32 * (part // 2), 32), 4 * (part % 2), 4)
    return [Run(merged(low, bits(panel.words(16, 32), part, 1, to=4)), *_six_bit_pair(panel, part))]


def q6_k(panel: Panel, part: int) -> list[Run]:
    side, quarter = divmod(part, 4)
    low = bits(panel.words(64 * side + 32 * (quarter % 2), 32), 4 * (quarter // 2), 4)
    high = bits(panel.words(128 + 32 * side, 32), 2 * quarter, 2, to=4)
    packed = panel.words(192)[part // 2]
    multiples = [packed << 24 - 16 * (part % 2) - shift >> 24 for shift in (0, 8)]
    return _centred_halves(merged(low, high), multiples)


def iq4_xs(panel: Panel, part: int) -> list[Run]:
    head, low_bits = panel.words(0)[:2]
    multiple = (field(low_bits, 4 * part, 4) | field(head, 16 + 2 * part, 2) << 4) - 32
    return [Run(_levels(panel, 8 + 16 * part, IQ4_LEVELS, 128), multiple, multiple)]


def f32(address: Value, count: int) -> Value:
    return address.load(vector(F32, count))


def f16(address: Value, count: int) -> Value:
    return address.load(vector(F16, count)).to(F32)


def bf16(address: Value, count: int) -> Value:
    return as_float(address.load(vector(I16, count)).to(I32) << 16)


HALVES = FloatFormat("F16", 1, 16, f16)
_ALL: tuple[Format, ...] = (
    FloatFormat("F32", 0, 32, f32),
    HALVES,
    FloatFormat("BF16", 30, 16, bf16),
    BlockFormat("Q4_0", 2, 18, q4_0, largest_weight=15, zero=8),
    BlockFormat("Q4_1", 3, 20, q4_1, largest_weight=15),
    BlockFormat("Q5_0", 6, 22, q5_0, largest_weight=31, zero=16),
    BlockFormat("Q5_1", 7, 24, q5_1, largest_weight=31),
    BlockFormat("Q8_0", 8, 34, q8_0, largest_weight=255, zero=128),
    BlockFormat("IQ4_NL", 20, 18, iq4_nl, largest_weight=255, zero=128),
    BlockFormat("MXFP4", 39, 17, mxfp4, largest_weight=24, zero=12),
    SuperBlockFormat("Q2_K", 10, 84, q2_k, _two_floats(80), largest_weight=3, runs=2),
    SuperBlockFormat("Q3_K", 11, 110, q3_k, _centred(108, zero=4), largest_weight=7, runs=2),
    SuperBlockFormat("Q4_K", 12, 144, q4_k, _two_floats(0), largest_weight=15, runs=1),
    SuperBlockFormat("Q5_K", 13, 176, q5_k, _two_floats(0), largest_weight=31, runs=1),
    SuperBlockFormat("Q6_K", 14, 210, q6_k, _centred(208, zero=32), largest_weight=63, runs=2),
    SuperBlockFormat("IQ4_XS", 23, 136, iq4_xs, _centred(0, zero=128), largest_weight=255, runs=1),
)
FORMATS = {each.name: each for each in _ALL}
