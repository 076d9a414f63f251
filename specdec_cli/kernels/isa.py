"""Instruction sets: vector width, tile shape and the 8-bit dot product."""

from collections.abc import Sequence
from functools import reduce
from operator import add

from .code import I8, I16, I32, Value, vector


class InstructionSet:
    name: str
    features: tuple[str, ...]  # LLVM's names for what the CPU must have
    lanes: int  # 32-bit lanes in a vector; a panel has one weight row a lane
    panels: int  # panels in a tile: each keeps eight weight vectors in registers
    signed_weights = False  # whether `dot` reads weight bytes as signed
    saturates = False  # whether `dot` clips sums of two products to 16 bits

    @property
    def rows(self) -> int:
        return self.lanes * self.panels

    def spread(self, address: Value, count: int) -> list[Value]:
        """Each of `count` consecutive 32-bit words, in every lane."""
        return [(address + 4 * index).load(I32).splat(self.lanes) for index in range(count)]

    def dot(self, total: Value, weights: Sequence[Value], inputs: Sequence[Value], peak: int) -> Value:
        """Add to each lane the products of its weight bytes (at most `peak`) and signed input bytes."""
        raise NotImplementedError

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte, which is below 16, by that entry of the table."""
        raise NotImplementedError

    def as_bytes(self, words: Value) -> Value:
        return words.view(vector(I8, 4 * self.lanes))


class X86(InstructionSet):
    byte_shuffle = "x86.avx2.pshuf.b"

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        index_bytes = self.as_bytes(indices)
        entries = indices.code.value(list(table) * (self.lanes // 4), index_bytes.type)
        return indices.code.intrinsic(self.byte_shuffle, entries.type, entries, index_bytes).view(indices.type)


class Avx2(X86):
    name, lanes, panels, saturates = "avx2", 8, 1, True
    features = ("avx2", "fma", "f16c")

    def dot(self, total: Value, weights: Sequence[Value], inputs: Sequence[Value], peak: int) -> Value:
        code, shorts = total.code, vector(I16, 16)
        pairs = [
            code.intrinsic("x86.avx2.pmadd.ub.sw", shorts, self.as_bytes(weight), self.as_bytes(value))
            for weight, value in zip(weights, inputs)
        ]
        # Widening takes the multiplier too, so narrow weights stay in 16 bits for as long as they fit.
        fit = max(1, 32767 // (2 * peak * 127))
        for start in range(0, len(pairs), fit):
            partial = reduce(add, pairs[start : start + fit])
            total += code.intrinsic("x86.avx2.pmadd.wd", total.type, partial, partial.like(1))
        return total


class AvxVnni(X86):
    name, lanes, panels = "avx-vnni", 8, 1
    features: tuple[str, ...] = (*Avx2.features, "avxvnni")

    def dot(self, total: Value, weights: Sequence[Value], inputs: Sequence[Value], peak: int) -> Value:
        instruction = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
        for weight, value in zip(weights, inputs):
            total = total.code.intrinsic(instruction, total.type, total, *map(self.as_bytes, (weight, value)))
        return total


class Avx512Vnni(AvxVnni):
    name, lanes, panels = "avx512-vnni", 16, 2
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    byte_shuffle = "x86.avx512.pshuf.b.512"


INSTRUCTION_SETS = {each.name: each for each in (Avx512Vnni(), AvxVnni(), Avx2())}  # the best first
