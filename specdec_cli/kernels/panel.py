"""Reading one block from each of a panel's rows, turned so that lane r holds row r.

A panel is as many rows of weights as a vector has 32-bit lanes. A word is four bytes of a row.
"""

from abc import ABC, abstractmethod

from .code import F16, F32, I8, I16, I32, Type, Value, vector
from .isa import InstructionSet

EVERY_BYTE = 0x01010101  # a byte times this is that byte in all four places of a word


class Panel(ABC):
    """One block of each row. Offsets count bytes from the start of the block."""

    isa: InstructionSet

    @abstractmethod
    def word(self, offset: int) -> Value:
        """Four bytes of each row."""

    @abstractmethod
    def narrow(self, offset: int, element: Type) -> Value:
        """One or two bytes of each row."""

    def words(self, offset: int, size: int = 16) -> list[Value]:
        """`size` bytes of each row, as one vector for every four."""
        return [self.word(start) for start in range(offset, offset + size, 4)]

    def f16(self, offset: int) -> Value:
        """A 16-bit float of each row. Where no word around it is needed, this is faster than `word`."""
        return self.narrow(offset, I16).view(vector(F16, self.isa.lanes)).to(F32)


class MappedPanel(Panel):
    """Rows as the file has them, which are transposed 16 bytes at a time."""

    def __init__(self, isa: InstructionSet, blocks: list[Value], block_bytes: int) -> None:
        self.isa = isa
        self._blocks = blocks  # the block's address in each row
        self._block_bytes = block_bytes
        self._loaded: dict[int, list[Value]] = {}  # four words, by the offset of the first

    def words(self, offset: int, size: int = 16) -> list[Value]:
        return [word for start in range(offset, offset + size, 16) for word in self._transposed(start)]

    def word(self, offset: int) -> Value:
        start = min(offset, offset + (self._block_bytes - 16 - offset) // 4 * 4)  # not past the block's end
        return self._transposed(start)[(offset - start) // 4]

    def narrow(self, offset: int, element: Type) -> Value:
        values = self._blocks[0].code.zeros(element, self.isa.lanes)
        for row, block in enumerate(self._blocks):
            values = values.with_lane(row, (block + offset).load(element))
        return values

    def _transposed(self, offset: int) -> list[Value]:
        if offset not in self._loaded:
            rows = [(block + offset).load(vector(I32, 4)) for block in self._blocks]
            a, b, c, d = (joined(rows[first::4]) for first in range(4))
            ab_low, ab_high = interleaved(a, b, 1)
            cd_low, cd_high = interleaved(c, d, 1)
            self._loaded[offset] = interleaved(ab_low, cd_low, 2) + interleaved(ab_high, cd_high, 2)
        return self._loaded[offset]


class RepackedPanel(Panel):
    """A block stored as [word][row], so that a load gets a whole vector. Bytes in no word come last."""

    def __init__(self, isa: InstructionSet, address: Value, block_bytes: int, first_word: int) -> None:
        self.isa = isa
        self._address = address
        self._spare = block_bytes % 4  # how many bytes are in no word
        self._words = range(first_word, first_word + block_bytes - self._spare, 4)  # their offsets
        self._spare_offset = 0 if first_word else self._words.stop

    def word(self, offset: int) -> Value:
        return self._place(self._words.index(offset)).load(vector(I32, self.isa.lanes))

    def narrow(self, offset: int, element: Type) -> Value:
        if offset != self._spare_offset:
            return self.word(offset).to(element)
        return self._place(len(self._words)).load(vector(element, self.isa.lanes))

    def fill(self, source: Panel) -> None:
        """Store the source's block in this layout."""
        fours = len(self._words) // 4
        words = source.words(self._words.start, 16 * fours)
        words += [source.word(offset) for offset in self._words[4 * fours :]]
        if self._spare:
            words.append(source.narrow(self._spare_offset, I8 if self._spare == 1 else I16))
        for index, word in enumerate(words):
            self._place(index).store(word)

    def _place(self, index: int) -> Value:
        return self._address + 4 * self.isa.lanes * index


def joined(parts: list[Value]) -> Value:
    """The vectors end to end. Their number must be a power of two."""
    while len(parts) > 1:
        parts = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2])]
    return parts[0]


def interleaved(first: Value, second: Value, run: int) -> list[Value]:
    """The low and the high halves of each 128 bits, alternating `run` words from each vector."""
    lanes = first.lanes
    pattern = (0, lanes, 1, lanes + 1) if run == 1 else (0, 1, lanes, lanes + 1)
    low = [start + index for start in range(0, lanes, 4) for index in pattern]
    high = [index + 2 for index in low]
    return [first.shuffle(low, second), first.shuffle(high, second)]


def low_f16(word: Value) -> Value:
    """The 16-bit float in the low half of each lane."""
    return word.to(I16).view(vector(F16, word.lanes)).to(F32)


def as_float(word: Value) -> Value:
    return word.view(vector(F32, word.lanes))


def bit_field(word: Value, shift: int, width: int) -> Value:
    """One bit field from each lane."""
    return word.shift_in_zeros(shift) & ((1 << width) - 1)


def byte(word: Value, index: int) -> Value:
    """One byte from each lane. As a shuffle, it merges with whatever moves it next."""
    count = 4 * word.lanes
    order = [count if place % 4 else place + index for place in range(count)]  # lane `count` is a zero
    return word.view(vector(I8, count)).shuffle(order, word.code.zeros(I8, count)).view(word.type)


def bits(words: list[Value], shift: int, width: int, to: int = 0) -> list[Value]:
    """The same bit field of every byte, moved to bit `to`."""
    mask = (((1 << width) - 1) << to) * EVERY_BYTE
    if shift >= to:
        return [word.shift_in_zeros(shift - to) & mask for word in words]
    return [(word << (to - shift)) & mask for word in words]


def merged(low: list[Value], high: list[Value]) -> list[Value]:
    """Words that have the bits of both."""
    return [low_word | high_word for low_word, high_word in zip(low, high)]
