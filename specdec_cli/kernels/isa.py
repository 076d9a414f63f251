"""Instruction sets: vector width, tile shape and the 8-bit dot product."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from .code import I8, I16, I32, Value, vector

type Words = Sequence[Value]  # vectors with four bytes in each 32-bit lane


class InstructionSet:
    name: str
    features: tuple[str, ...]  # LLVM's names for what the CPU must have
    lanes: int  # 32-bit lanes in a vector; a panel has one weight row a lane
    panels: int  # panels in a tile: each keeps eight weight vectors in registers
    byte_dot: str  # the intrinsic that adds four products of bytes to each lane, if there is one
    registers = 16
    is_timed = True  # otherwise the first-use check races its kernels against llama.cpp's
    signed_weights = False  # whether `dot` reads weight bytes as signed
    saturates = False  # whether `dot` clips sums of two products to 16 bits

    def spread(self, address: Value, count: int) -> list[Value]:
        """Load `count` consecutive 32-bit words, each into all the lanes of a vector of its own."""
        return [(address + 4 * index).load(I32).splat(self.lanes) for index in range(count)]

    def dot(self, total: Value, weights: Words, inputs: Words, largest_weight: int) -> Value:
        """Add to each lane the products of its unsigned weight bytes and signed input bytes."""
        for pair in zip(weights, inputs):
            total = total.code.intrinsic(self.byte_dot, total.type, total, *map(self.as_bytes, pair))
        return total

    def scaled_dot(
        self, total: Value, weights: Words, inputs: Words, largest_weight: int, multiple: Value
    ) -> Value:
        """Do as `dot` does, but first multiply the products by a small integer for each lane."""
        return total + self.dot(total.like(0), weights, inputs, largest_weight) * multiple

    def pair_dot(self, left: Value, right: Value) -> Value:
        """For each lane, the sum of the products of its two signed 16-bit halves."""
        raise NotImplementedError

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte, which is below 16, by that entry of the table."""
        raise NotImplementedError

    def as_bytes(self, words: Value) -> Value:
        return words.view(vector(I8, 4 * self.lanes))


class X86(InstructionSet):
    byte_shuffle = "x86.avx2.pshuf.b"
    pair_product = "x86.avx2.pmadd.wd"

    def pair_dot(self, left: Value, right: Value) -> Value:
        shorts = vector(I16, 2 * self.lanes)
        left = left.view(shorts)
        right = right.view(shorts)
        return left.code.intrinsic(self.pair_product, vector(I32, self.lanes), left, right)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        index_bytes = self.as_bytes(indices)
        entries = indices.code.value(list(table) * (self.lanes // 4), index_bytes.type)
        found = indices.code.intrinsic(self.byte_shuffle, entries.type, entries, index_bytes)
        return found.view(indices.type)


class Avx2(X86):
    name = "avx2"
    lanes = 8
    panels = 1
    saturates = True
    features: tuple[str, ...] = ("avx2", "fma", "f16c")
    byte_pair_product = "x86.avx2.pmadd.ub.sw"

    def dot(self, total: Value, weights: Words, inputs: Words, largest_weight: int) -> Value:
        return self.scaled_dot(total, weights, inputs, largest_weight, total.like(1))

    def scaled_dot(
        self, total: Value, weights: Words, inputs: Words, largest_weight: int, multiple: Value
    ) -> Value:
        code = total.code
        shorts = vector(I16, 2 * self.lanes)
        pairs = [
            code.intrinsic(self.byte_pair_product, shorts, self.as_bytes(weight), self.as_bytes(value))
            for weight, value in zip(weights, inputs)
        ]
        # Widening takes the multiplier too, so narrow weights stay in 16 bits for as long as they fit.
        fit = max(1, 32767 // (2 * largest_weight * 127))
        for start in range(0, len(pairs), fit):
            total += self.pair_dot(reduce(add, pairs[start : start + fit]), paired(multiple, multiple))
        return total


class Avx512(Avx2):
    """The arithmetic of AVX2 on wider vectors, for CPUs that have AVX-512 but no byte dot product."""

    name = "avx512"
    lanes = 16
    panels = 2
    registers = 32
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl")
    byte_pair_product = "x86.avx512.pmaddubs.w.512"
    byte_shuffle = "x86.avx512.pshuf.b.512"
    pair_product = "x86.avx512.pmaddw.d.512"


class AvxVnni(X86):
    name = "avx-vnni"
    lanes = 8
    panels = 1
    features = (*Avx2.features, "avxvnni")
    byte_dot = "x86.avx512.vpdpbusd.256"


class Avx512Vnni(X86):
    name = "avx512-vnni"
    lanes = 16
    panels = 2
    registers = 32
    features = (*Avx512.features, "avx512vnni")
    byte_dot = "x86.avx512.vpdpbusd.512"
    byte_shuffle = Avx512.byte_shuffle
    pair_product = Avx512.pair_product


class ArmDotProduct(InstructionSet):
    name = "arm-dotprod"
    lanes = 4
    panels = 2
    registers = 32
    signed_weights = True
    features: tuple[str, ...] = ("neon", "lse", "dotprod")
    byte_dot = "aarch64.neon.sdot"
    is_timed = False

    def spread(self, address: Value, count: int) -> list[Value]:
        # The dot product and the multiply-add take any one lane, so a load serves four words.
        loaded = []
        for start in range(0, count, 4):
            words = min(4, count - start)
            loaded.append((address + 4 * start).load(vector(I32, words)))
        return [loaded[index // 4].shuffle([index % 4] * 4) for index in range(count)]

    def pair_dot(self, left: Value, right: Value) -> Value:
        def half(words: Value, index: int) -> Value:
            count = 2 * words.lanes
            return words.view(vector(I16, count)).shuffle(range(index, count, 2)).to(I32)

        # Written like this, each product becomes one multiply-add of 16-bit numbers.
        return half(left, 0) * half(right, 0) + half(left, 1) * half(right, 1)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        entries = indices.code.value(list(table), vector(I8, 16))
        found = indices.code.intrinsic("aarch64.neon.tbl1", entries.type, entries, self.as_bytes(indices))
        return found.view(indices.type)


class ArmMatrixProduct(ArmDotProduct):
    """It can also take two tokens at a time, which `paired_tile.py` does."""

    name = "arm-i8mm"
    features = (*ArmDotProduct.features, "i8mm")

    def matrix_dot(self, total: Value, left: Value, right: Value) -> Value:
        """Add to lane 2i + j the products of the eight signed bytes in half i of `left` and j of `right`."""
        operands = (self.as_bytes(left), self.as_bytes(right))
        return total.code.intrinsic("aarch64.neon.smmla", total.type, total, *operands)


def paired(low: Value, high: Value) -> Value:
    """Two small signed integers as the 16-bit halves of each lane."""
    return (low & 0xFFFF) | (high << 16)


_BEST_FIRST = (Avx512Vnni(), AvxVnni(), Avx512(), Avx2(), ArmMatrixProduct(), ArmDotProduct())
INSTRUCTION_SETS = {isa.name: isa for isa in _BEST_FIRST}
