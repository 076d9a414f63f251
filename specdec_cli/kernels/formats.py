"""Weight formats: how a block of each ggml type unpacks, for a whole panel of rows at once.

Unpacked weights are unsigned bytes, four to a word. A block of 32 weights has one scale. A super-block has
eight parts of 32 weights, each of one or two runs, and each run has a small multiple of the block's scale.
Each function's docstring lists the block's fields in order, with their sizes in bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from .code import F16, F32, I8, I16, I32, Value, vector
from .panel import EVERY_BYTE, Panel, as_float, bit_field, bits, byte, low_f16, merged


class Block(NamedTuple):
    """32 weights. A byte stands for `scale * (byte - zero) + offset`."""

    words: list[Value]
    scale: Value
    offset: Value | None = None


class Run(NamedTuple):
    """16 or 32 weights. A byte stands for `scale * multiple * byte - floor_scale * floor`."""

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
    load: Callable[[Value, int], Value]  # loads that many weights from an address, as 32-bit floats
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
    unpack: Callable[[Panel, int], list[Run]]  # unpacks one of the eight parts
    scales: Callable[[Panel], tuple[Value, Value]]  # reads `scale` and `floor_scale`
    largest_weight: int
    runs: int  # in a part
    block_weights = 256


IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _nibbles(panel: Panel, offset: int) -> list[Value]:
    """32 weights from 16 bytes: all the low four bits, and then all the high four."""
    return bits(panel.words(offset), 0, 4) + bits(panel.words(offset), 4, 4)


def _five_bit(panel: Panel, offset: int) -> list[Value]:
    """Nibbles whose fifth bits are packed into the word before them."""
    fifth = panel.word(offset)
    # The product puts each of four adjacent bits at bit 4 of a byte of its own.
    spread = [(bit_field(fifth, 4 * index, 4) * 0x02040810) & (0x10 * EVERY_BYTE) for index in range(8)]
    return merged(_nibbles(panel, offset + 4), spread)


def _levels(panel: Panel, offset: int, levels: tuple[int, ...], zero: int) -> list[Value]:
    """Nibbles that are indices into a table of levels. Adding `zero` makes those unsigned."""
    table = [level + zero for level in levels]
    return [panel.isa.look_up(table, word) for word in _nibbles(panel, offset)]


def _two_floats(panel: Panel, offset: int) -> tuple[Value, Value]:
    first = low_f16(panel.word(offset))
    second = low_f16(panel.word(offset).shift_in_zeros(16))
    return first, second


def _stored_scales(offset: int) -> Callable[[Panel], tuple[Value, Value]]:
    """Read a super-block's scale and floor scale, which stand side by side."""
    return lambda panel: _two_floats(panel, offset)


def _centred_scales(offset: int, zero: int) -> Callable[[Panel], tuple[Value, Value]]:
    """Read a super-block's only scale. Its zero point acts as a floor of `zero` times a run's multiple."""

    def scales(panel: Panel) -> tuple[Value, Value]:
        scale = panel.f16(offset)
        return scale, scale * float(zero)

    return scales


def _two_centred_runs(words: list[Value], multiples: list[Value]) -> list[Run]:
    first, second = multiples
    return [Run(words[:4], multiple=first, floor=first), Run(words[4:], multiple=second, floor=second)]


def _six_bit_pair(panel: Panel, part: int) -> tuple[Value, Value]:
    """A part's multiple and floor. Q4_K and Q5_K pack eight of each into twelve bytes."""
    _, multiples, floors, shared = panel.words(0)
    if part >= 4:
        low = bits([shared, shared.shift_in_zeros(4)], 0, 4)
        high = bits([multiples, floors], 6, 2, to=4)
        multiples, floors = merged(low, high)
    multiples, floors = bits([multiples, floors], 0, 6)
    return byte(multiples, part % 4), byte(floors, part % 4)


def q8_0(panel: Panel) -> Block:
    """Scale (2), signed bytes (32)."""
    return Block([word ^ (0x80 * EVERY_BYTE) for word in panel.words(2, 32)], panel.f16(0))


def q4_0(panel: Panel) -> Block:
    """Scale (2), nibbles (16)."""
    return Block(_nibbles(panel, 2), panel.f16(0))


def q4_1(panel: Panel) -> Block:
    """Scale (2), offset (2), nibbles (16)."""
    return Block(_nibbles(panel, 4), *_two_floats(panel, 0))


def q5_0(panel: Panel) -> Block:
    """Scale (2), fifth bits (4), nibbles (16)."""
    return Block(_five_bit(panel, 2), panel.f16(0))


def q5_1(panel: Panel) -> Block:
    """Scale (2), offset (2), fifth bits (4), nibbles (16)."""
    return Block(_five_bit(panel, 4), *_two_floats(panel, 0))


def iq4_nl(panel: Panel) -> Block:
    """Scale (2), indices of levels (16)."""
    return Block(_levels(panel, 2, IQ4_LEVELS, 128), panel.f16(0))


def mxfp4(panel: Panel) -> Block:
    """The scale's exponent (1), indices of levels (16)."""
    words = _levels(panel, 1, FP4_LEVELS, 12)
    exponent = bit_field(panel.narrow(0, I8).to(I32), 0, 8)
    return Block(words, as_float(exponent << 23) * 0.5)  # the levels are doubled to make them integers


def q2_k(panel: Panel, part: int) -> list[Run]:
    """Four-bit multiples and floors (16), two-bit weights (64), scale (2), floor scale (2)."""
    words = bits(panel.words(16 + 32 * (part // 4), 32), 2 * (part % 4), 2)
    packed = panel.words(0)[part // 2].shift_in_zeros(16 * (part % 2))
    first = Run(words[:4], multiple=bit_field(packed, 0, 4), floor=bit_field(packed, 4, 4))
    second = Run(words[4:], multiple=bit_field(packed, 8, 4), floor=bit_field(packed, 12, 4))
    return [first, second]


def q3_k(panel: Panel, part: int) -> list[Run]:
    """Third bits (32), low two bits (64), the multiples' nibbles (8) and top bits (4), scale (2)."""
    low = bits(panel.words(32 + 32 * (part // 4), 32), 2 * (part % 4), 2)
    _, *nibbles, tops = panel.words(92)
    word = part // 2  # a word holds the four multiples of two parts
    [packed] = merged(bits([nibbles[word % 2]], 4 * (word // 2), 4), bits([tops], 2 * word, 2, to=4))
    multiples = [bit_field(packed, 16 * (part % 2) + shift, 6) - 32 for shift in (0, 8)]
    high = bits(panel.words(0, 32), part, 1, to=2)
    return _two_centred_runs(merged(low, high), multiples)


def q4_k(panel: Panel, part: int) -> list[Run]:
    """Scale (2), floor scale (2), multiples and floors (12), nibbles (128)."""
    words = bits(panel.words(16 + 32 * (part // 2), 32), 4 * (part % 2), 4)
    return [Run(words, *_six_bit_pair(panel, part))]


def q5_k(panel: Panel, part: int) -> list[Run]:
    """Scale (2), floor scale (2), multiples and floors (12), fifth bits (32), nibbles (128)."""
    low = bits(panel.words(48 + 32 * (part // 2), 32), 4 * (part % 2), 4)
    high = bits(panel.words(16, 32), part, 1, to=4)
    return [Run(merged(low, high), *_six_bit_pair(panel, part))]


def q6_k(panel: Panel, part: int) -> list[Run]:
    """Nibbles (128), top two bits (64), signed multiples (16), scale (2)."""
    side, quarter = divmod(part, 4)
    low = bits(panel.words(64 * side + 32 * (quarter % 2), 32), 4 * (quarter // 2), 4)
    high = bits(panel.words(128 + 32 * side, 32), 2 * quarter, 2, to=4)
    packed = panel.words(192)[part // 2]
    # Moving a byte to the top of its word and back extends its sign.
    multiples = [(packed << (24 - 16 * (part % 2) - shift)) >> 24 for shift in (0, 8)]
    return _two_centred_runs(merged(low, high), multiples)


def iq4_xs(panel: Panel, part: int) -> list[Run]:
    """Scale (2), the multiples' top bits (2) and nibbles (4), indices of levels (128)."""
    head, nibbles = panel.words(0)[:2]
    low = bit_field(nibbles, 4 * part, 4)
    high = bit_field(head, 16 + 2 * part, 2) << 4
    multiple = (low | high) - 32
    return [Run(_levels(panel, 8 + 16 * part, IQ4_LEVELS, 128), multiple, floor=multiple)]


def f32(address: Value, count: int) -> Value:
    return address.load(vector(F32, count))


def f16(address: Value, count: int) -> Value:
    return address.load(vector(F16, count)).to(F32)


def bf16(address: Value, count: int) -> Value:
    return as_float(address.load(vector(I16, count)).to(I32) << 16)


F16_FORMAT = FloatFormat("F16", 1, 16, f16)
_ALL: tuple[Format, ...] = (
    FloatFormat("F32", 0, 32, f32),
    F16_FORMAT,
    FloatFormat("BF16", 30, 16, bf16),
    BlockFormat("Q4_0", 2, 18, q4_0, largest_weight=15, zero=8),
    BlockFormat("Q4_1", 3, 20, q4_1, largest_weight=15),
    BlockFormat("Q5_0", 6, 22, q5_0, largest_weight=31, zero=16),
    BlockFormat("Q5_1", 7, 24, q5_1, largest_weight=31),
    BlockFormat("Q8_0", 8, 34, q8_0, largest_weight=255, zero=128),
    BlockFormat("IQ4_NL", 20, 18, iq4_nl, largest_weight=255, zero=128),
    BlockFormat("MXFP4", 39, 17, mxfp4, largest_weight=24, zero=12),
    SuperBlockFormat("Q2_K", 10, 84, q2_k, _stored_scales(80), largest_weight=3, runs=2),
    SuperBlockFormat("Q3_K", 11, 110, q3_k, _centred_scales(108, zero=4), largest_weight=7, runs=2),
    SuperBlockFormat("Q4_K", 12, 144, q4_k, _stored_scales(0), largest_weight=15, runs=1),
    SuperBlockFormat("Q5_K", 13, 176, q5_k, _stored_scales(0), largest_weight=31, runs=1),
    SuperBlockFormat("Q6_K", 14, 210, q6_k, _centred_scales(208, zero=32), largest_weight=63, runs=2),
    SuperBlockFormat("IQ4_XS", 23, 136, iq4_xs, _centred_scales(0, zero=128), largest_weight=255, runs=1),
)
FORMATS = {format_.name: format_ for format_ in _ALL}
