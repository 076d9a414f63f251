"""Instruction sets and random operands that the tests of the kernels share."""

import gguf
import numpy as np
import pytest
from ggml_nodes import EXAMPLES, guarded, run, tensor, weight_tensor
from hypothesis import settings
from hypothesis import strategies as st

from specdec_cli.kernels.compiler import runnable_instruction_sets
from specdec_cli.kernels.formats import FORMATS, FloatFormat
from specdec_cli.kernels.isa import INSTRUCTION_SETS, Avx2, Avx512Vnni
from specdec_cli.kernels.matmul import Matmul
from specdec_cli.kernels.schedule import DEFAULT_SCHEDULE


class WideOnAvx2(Avx512Vnni):
    """AVX-512's tile shape with its special instructions spelt out, for hosts that lack them."""

    name = "wide-on-avx2"
    features = Avx2.features

    def dot(self, total, weights, inputs, largest_weight):
        for weight, value in zip(weights, inputs):
            for shift in (0, 8, 16, 24):
                total += ((weight >> shift) & 255) * ((value << (24 - shift)) >> 24)
        return total

    def pair_dot(self, left, right):
        return by_halves(Avx2().pair_dot, left, right)

    def look_up(self, table, indices):
        return by_halves(lambda half: Avx2().look_up(table, half), indices)


def by_halves(operation, *vectors):
    low = operation(*(vector.shuffle(range(8)) for vector in vectors))
    high = operation(*(vector.shuffle(range(8, 16)) for vector in vectors))
    return low.shuffle(range(16), high)


def set_parameters():
    """Every instruction set, with a skip on those that cannot run here."""
    parameters = []
    for isa in INSTRUCTION_SETS.values():
        skip = pytest.mark.skipif(isa not in NATIVE, reason=f"this CPU lacks {isa.name}")
        parameters.append(pytest.param(isa, id=isa.name, marks=skip))
    names = {isa.name for isa in NATIVE}
    needs_stand_in = "avx2" in names and "avx512-vnni" not in names
    skip = pytest.mark.skipif(not needs_stand_in, reason="only for a CPU with AVX2 and without AVX-512")
    parameters.append(pytest.param(WideOnAvx2(), id=WideOnAvx2.name, marks=skip))
    return parameters


NATIVE = runnable_instruction_sets()
QUANTISED = [name for name, format_ in FORMATS.items() if not isinstance(format_, FloatFormat)]
every_set = pytest.mark.parametrize("isa", set_parameters())
quick = settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**32)

# Where a block has its 16-bit scales, for the formats that do not have just one, at the start.
SCALE_OFFSETS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82)}
SCALE_OFFSETS |= {"Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()}


def random_weights(random, name, shape, length):
    """Raw blocks with every bit pattern but sane scales, and what they stand for."""
    format_ = FORMATS[name]
    kind = gguf.GGMLQuantizationType[name]
    if isinstance(format_, FloatFormat):
        blocks = gguf.quantize(random.normal(0, 1, (*shape, length)).astype("f4"), kind).view("u1")
    else:
        grid = (*shape, length // format_.block_weights)
        blocks = random.integers(0, 256, (*grid, format_.block_bytes), np.uint8)
        for offset in SCALE_OFFSETS.get(name, (0,)):
            blocks[..., offset : offset + 2] = random.normal(0, 0.01, (*grid, 1)).astype("f2").view("u1")
        if name == "MXFP4":
            blocks[..., 0] = random.integers(118, 126, grid)
        blocks = blocks.reshape(*shape, -1)
    return guarded(blocks), gguf.dequantize(blocks, kind).astype("f8")


def random_operands(seed, name, rows, width):
    random = np.random.default_rng(seed)
    blocks, _ = random_weights(random, name, (rows,), 512)
    inputs = random.normal(0, 1, (width, 512)).astype("f4")
    return blocks, inputs


def multiply(isa, name, blocks, inputs, threads=1, ids=None, schedule=DEFAULT_SCHEDULE):
    routed = ids is not None
    sources = [weight_tensor(blocks, FORMATS[name]), tensor(guarded(inputs))]
    if routed:
        sources.append(tensor(ids))
    products = ids.shape if routed else inputs.shape[:-1]
    result = guarded(np.zeros((*products, blocks.shape[-2]), "f4"))
    node = tensor(result, *sources)
    return run(Matmul.serving(node, routed, schedule), isa, node, threads)
