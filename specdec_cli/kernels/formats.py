"""Weight formats: how a block of each ggml type unpacks, for a whole panel of rows at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .code import F32, Value
from .panel import EACH_BYTE, Panel, as_float, bits, field, half, merged


class Run(NamedTuple):
    """Weights that share a scale. Each byte stands for `scale * (byte - zero) + offset`."""

    words: list[Value]
    scale: Value
    offset: Value | None = None


@dataclass(frozen=True)
class Format:
    name: str
    ggml_type: int
    block_weights: int
    block_bytes: int

    def row_bytes(self, length: int) -> int:
        return length // self.block_weights * self.block_bytes


@dataclass(frozen=True)
class Quantised(Format):
    unpack: Callable[[Panel], Iterator[list[Run]]]  # the runs of each 32 weights in turn
    peak: int  # the largest unpacked byte
    zero: int = 0  # a format has a zero point or offsets, never both
    runs: int = 1


@dataclass(frozen=True)
class Floating(Format):
    unpack: Callable[[Panel], list[Value]]  # eight weights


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


def _scale_and_offset(panel: Panel, part: int) -> tuple[Value, Value]:
    """Q4_K's and Q5_K's header: two floats, then eight 6-bit multiples of each in twelve bytes."""
    floats, scales, minimums, shared = panel.words(0)
    shift = 8 * (part % 4)
    if part < 4:
        scale, minimum = field(scales, shift, 6), field(minimums, shift, 6)
    else:
        scale = field(shared, shift, 4) | field(scales, shift + 6, 2) << 4
        minimum = field(shared, shift + 4, 4) | field(minimums, shift + 6, 2) << 4
    return half(floats) * scale.to(F32), half(floats >> 16) * -1.0 * minimum.to(F32)


def _halves(words: list[Value], part: int) -> list[tuple[list[Value], int]]:
    """The two runs of 16 weights in a part, each with its number in the block."""
    return [(words[:4], 2 * part), (words[4:], 2 * part + 1)]


def q8_0(panel: Panel) -> Iterator[list[Run]]:
    yield [Run([word ^ 0x80 * EACH_BYTE for word in panel.words(2, 32)], half(panel.word(0)))]


def q4_0(panel: Panel) -> Iterator[list[Run]]:
    yield [Run(_nibbles(panel, 2), half(panel.word(0)))]


def q4_1(panel: Panel) -> Iterator[list[Run]]:
    yield [Run(_nibbles(panel, 4), half(panel.word(0)), half(panel.word(0) >> 16))]


def q5_0(panel: Panel) -> Iterator[list[Run]]:
    yield [Run(_five_bit(panel, 2), half(panel.word(0)))]


def q5_1(panel: Panel) -> Iterator[list[Run]]:
    yield [Run(_five_bit(panel, 4), half(panel.word(0)), half(panel.word(0) >> 16))]


def iq4_nl(panel: Panel) -> Iterator[list[Run]]:
    yield [Run(_levels(panel, 2, IQ4_LEVELS, 128), half(panel.word(0)))]


def mxfp4(panel: Panel) -> Iterator[list[Run]]:
    exponent = field(panel.word(0), 0, 8)
    yield [Run(_levels(panel, 1, FP4_LEVELS, 12), as_float(exponent << 23) * 0.5)]


def q2_k(panel: Panel) -> Iterator[list[Run]]:
    scale, offset = half(panel.word(80)), half(panel.word(80) >> 16) * -1.0
    for part in range(8):
        runs = []
        for words, run in _halves(bits(panel.words(16 + 32 * (part // 4), 32), 2 * (part % 4), 2), part):
            both = panel.words(0)[run // 4] >> 8 * (run % 4)
            runs.append(Run(words, scale * field(both, 0, 4).to(F32), offset * field(both, 4, 4).to(F32)))
        yield runs


def q3_k(panel: Panel) -> Iterator[list[Run]]:
    scale, packed = half(panel.word(108)), panel.words(92)[1:]

    def multiple(run: int) -> Value:
        group, shift = run // 4, 8 * (run % 4)
        low, high = field(packed[group % 2], shift + 4 * (group // 2), 4), field(packed[2], shift + 2 * group, 2)
        return ((low | high << 4) - 32).to(F32)

    for part in range(8):
        low = bits(panel.words(32 + 32 * (part // 4), 32), 2 * (part % 4), 2)
        words = merged(low, bits(panel.words(0, 32), part, 1, to=2))
        yield [Run(some, scale * multiple(run)) for some, run in _halves(words, part)]


def q4_k(panel: Panel) -> Iterator[list[Run]]:
    for part in range(8):
        words = bits(panel.words(16 + 32 * (part // 2), 32), 4 * (part % 2), 4)
        yield [Run(words, *_scale_and_offset(panel, part))]


def q5_k(panel: Panel) -> Iterator[list[Run]]:
    for part in range(8):
        low = bits(panel.words(48 + 32 * (part // 2), 32), 4 * (part % 2), 4)
        yield [Run(merged(low, bits(panel.words(16, 32), part, 1, to=4)), *_scale_and_offset(panel, part))]


def q6_k(panel: Panel) -> Iterator[list[Run]]:
    scale = half(panel.word(208))

    def multiple(run: int) -> Value:
        return (panel.words(192)[run // 4] << 24 - 8 * (run % 4)).signed_shift(24).to(F32)

    for part in range(8):
        side, quarter = divmod(part, 4)
        low = bits(panel.words(64 * side + 32 * (quarter % 2), 32), 4 * (quarter // 2), 4)
        words = merged(low, bits(panel.words(128 + 32 * side, 32), 2 * quarter, 2, to=4))
        yield [Run(some, scale * multiple(run)) for some, run in _halves(words, part)]


def iq4_xs(panel: Panel) -> Iterator[list[Run]]:
    head, low_bits = panel.words(0)[:2]
    for part in range(8):
        multiple = (field(low_bits, 4 * part, 4) | field(head, 16 + 2 * part, 2) << 4) - 32
        yield [Run(_levels(panel, 8 + 16 * part, IQ4_LEVELS, 128), half(head) * multiple.to(F32))]


def f32(panel: Panel) -> list[Value]:
    return [as_float(word) for word in panel.words(0, 32)]


def f16(panel: Panel) -> list[Value]:
    return [half(word >> shift) for word in panel.words(0) for shift in (0, 16)]


def bf16(panel: Panel) -> list[Value]:
    return [as_float(weight) for word in panel.words(0) for weight in (word << 16, word & 0xFFFF0000)]


_ALL: tuple[Quantised | Floating, ...] = (
    Floating("F32", 0, 8, 32, f32),
    Floating("F16", 1, 8, 16, f16),
    Floating("BF16", 30, 8, 16, bf16),
    Quantised("Q4_0", 2, 32, 18, q4_0, peak=15, zero=8),
    Quantised("Q4_1", 3, 32, 20, q4_1, peak=15),
    Quantised("Q5_0", 6, 32, 22, q5_0, peak=31, zero=16),
    Quantised("Q5_1", 7, 32, 24, q5_1, peak=31),
    Quantised("Q8_0", 8, 32, 34, q8_0, peak=255, zero=128),
    Quantised("Q2_K", 10, 256, 84, q2_k, peak=3, runs=2),
    Quantised("Q3_K", 11, 256, 110, q3_k, peak=7, zero=4, runs=2),
    Quantised("Q4_K", 12, 256, 144, q4_k, peak=15),
    Quantised("Q5_K", 13, 256, 176, q5_k, peak=31),
    Quantised("Q6_K", 14, 256, 210, q6_k, peak=63, zero=32, runs=2),
    Quantised("IQ4_NL", 20, 32, 18, iq4_nl, peak=255, zero=128),
    Quantised("IQ4_XS", 23, 256, 136, iq4_xs, peak=255, zero=128),
    Quantised("MXFP4", 39, 32, 17, mxfp4, peak=24, zero=12),
)
FORMATS = {each.name: each for each in _ALL}
