"""The kernels against NumPy, on every instruction set. One that this CPU lacks is skipped."""

import ctypes
import operator
from typing import NamedTuple

import gguf
import numpy as np
import pytest
from ggml_nodes import tensor, weight_tensor
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import (
    NATIVE,
    QUANTISED,
    SCALE_OFFSETS,
    every_set,
    multiply,
    quick,
    random_operands,
    random_weights,
    seeds,
)
from llvmlite import ir

from specdec_cli.kernels import winograd
from specdec_cli.kernels.code import I64, Code
from specdec_cli.kernels.compiler import entry_address
from specdec_cli.kernels.formats import FORMATS
from specdec_cli.kernels.matmul import Matmul
from specdec_cli.kernels.schedule import Schedule, schedules_for


def exact_inputs(random, isa, name, *shape):
    """Values that 8 bits hold exactly, so that any error is the kernel's."""
    largest_level = winograd.largest_level(isa, FORMATS[name])
    levels = random.integers(-63, 64, (*shape[:-1], shape[-1] // 256, 256)).astype("f4")
    levels[..., ::32] = largest_level
    levels[..., 1::32] = 0
    return (levels * 2.0 ** random.integers(-8, 2, (*levels.shape[:-1], 1))).astype("f4").reshape(shape)


def assert_close(result, expected, tolerance=1e-5):
    assert np.abs(result - expected).max() <= tolerance * np.abs(expected).max()


@every_set
@pytest.mark.parametrize("name", FORMATS)
@quick
@given(
    seed=seeds,
    rows=st.integers(1, 100) | st.integers(100, 700),
    width=st.integers(1, 70),
    threads=st.sampled_from([1, 2, 3, 16]),
)
def test_product_matches_numpy_and_ignores_width(isa, name, seed, rows, width, threads):
    random = np.random.default_rng(seed)
    blocks, weights = random_weights(random, name, (rows,), 512)
    inputs = exact_inputs(random, isa, name, width, 512)
    assert_close(multiply(isa, name, blocks, inputs, threads), inputs @ weights.T, 1e-4)

    inputs = random.normal(0, 1, (width, 512)).astype("f4")
    together = multiply(isa, name, blocks, inputs, threads)
    assert np.array_equal(multiply(isa, name, blocks, inputs[-1:]), together[-1:])
    assert np.linalg.norm(together - inputs @ weights.T) < 0.02 * np.linalg.norm(weights) * width**0.5


@every_set
@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K", "F16"])
@quick
@given(seed=seeds, rows=st.integers(1, 700), width=st.integers(1, 140), threads=st.sampled_from([1, 3]))
def test_every_schedule_gives_the_same_bits(isa, name, seed, rows, width, threads):
    blocks, inputs = random_operands(seed, name, rows, width)
    expected = multiply(isa, name, blocks, inputs, threads)
    schedules = schedules_for("avx512-vnni", "znver5")
    assert schedules
    for schedule in schedules:
        assert np.array_equal(multiply(isa, name, blocks, inputs, threads, schedule=schedule), expected)


@every_set
@pytest.mark.parametrize("signs", [(1, 1), (-1, -1), (1, -1)])
@pytest.mark.parametrize("byte", [0x00, 0xFF, 0x0F])
def test_winograd_sums_fit_their_bytes_at_the_extremes(isa, signs, byte):
    blocks, _ = random_weights(np.random.default_rng(0), "Q4_K", (32,), 256)
    blocks[:, 4:16] = 0xFF
    blocks[:, 16:] = byte
    inputs = np.tile(np.repeat(signs, 4), (winograd.NARROW + 1, 32)).astype("f4")
    folded = multiply(isa, "Q4_K", blocks, inputs, schedule=Schedule(winograd=True))
    assert np.array_equal(folded, multiply(isa, "Q4_K", blocks, inputs))


@every_set
@pytest.mark.parametrize(("name", "length"), [("F32", 8), ("F16", 8), ("BF16", 40), ("F16", 1048)])
def test_unquantised_rows_that_whole_vectors_do_not_fill(isa, name, length):
    random = np.random.default_rng(0)
    blocks, weights = random_weights(random, name, (21,), length)
    inputs = random.normal(0, 1, (7, length)).astype("f4")
    assert_close(multiply(isa, name, blocks, inputs, threads=2), inputs @ weights.T)


@every_set
@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_K", "Q6_K"])
def test_rows_of_a_70b_model_on_16_threads(isa, name):
    random = np.random.default_rng(0)
    blocks, weights = random_weights(random, name, (70,), 28672)
    inputs = exact_inputs(random, isa, name, 40, 28672)
    assert_close(multiply(isa, name, blocks, inputs, threads=16), inputs @ weights.T, 1e-4)


@every_set
@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_values_do_not_saturate(isa, name, byte):
    blocks, _ = random_weights(np.random.default_rng(0), name, (4,), 512)
    cells = blocks.reshape(-1, FORMATS[name].block_bytes)
    scales = [offset + extra for offset in SCALE_OFFSETS.get(name, (0,)) for extra in (0, 1)] or [0]
    cells[:, np.setdiff1d(np.arange(cells.shape[1]), scales)] = byte
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]).astype("f8")
    inputs = np.outer([1, -1, 1e20, 1e-20, 0], np.ones(512)).astype("f4")
    bound = 0.01 * np.abs(inputs) @ np.abs(weights).T
    assert (np.abs(multiply(isa, name, blocks, inputs) - inputs @ weights.T) <= bound).all()


@every_set
@quick
@given(seed=seeds, width=st.integers(1, 50), used=st.integers(1, 3), own_inputs=st.booleans())
def test_expert_matmuls(isa, seed, width, used, own_inputs):
    random = np.random.default_rng(seed)
    blocks, weights = random_weights(random, "Q4_K", (3, 37), 512)
    inputs = exact_inputs(random, isa, "Q4_K", width, used if own_inputs else 1, 512)
    ids = random.integers(-1, 3, (width, used), np.int32)
    expected = np.einsum("turk,tuk->tur", weights[ids], inputs.repeat(used // inputs.shape[1], 1))
    expected[ids < 0] = 0
    assert_close(multiply(isa, "Q4_K", blocks, inputs, 3, ids), expected, 1e-4)


@every_set
def test_stacked_matrices_are_broadcast(isa):
    random = np.random.default_rng(0)
    blocks, weights = random_weights(random, "Q8_0", (2, 20), 512)
    inputs = exact_inputs(random, isa, "Q8_0", 4, 5, 512)
    expected = inputs @ weights.repeat(2, 0).transpose(0, 2, 1)
    assert_close(multiply(isa, "Q8_0", blocks, inputs, 2), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "allowed", "width", "mapped", "repacked"),
    [
        ("Q4_K", True, winograd.NARROW, False, True),
        ("Q4_K", True, winograd.NARROW + 1, True, True),
        ("Q4_K", False, winograd.NARROW + 1, False, False),
        ("Q5_K", True, winograd.NARROW + 1, False, False),
    ],
)
def test_winograds_tile_is_chosen_only_where_it_is_faster(name, allowed, width, mapped, repacked):
    blocks, inputs = random_operands(0, name, 8, width)
    node = tensor(np.zeros((width, 8), "f4"), weight_tensor(blocks, FORMATS[name]), tensor(inputs))
    kernel = Matmul.serving(node, False, Schedule(winograd=allowed))
    assert kernel.uses_winograd == mapped
    assert kernel.on_copy.uses_winograd == repacked


def test_products_that_are_not_understood_are_declined():
    blocks, _ = random_weights(np.random.default_rng(0), "Q8_0", (8,), 64)

    def node(inputs, params=()):
        weights = weight_tensor(blocks, FORMATS["Q8_0"])
        return tensor(np.zeros((2, 8), "f4"), weights, tensor(inputs), params=params)

    assert Matmul.serving(node(np.zeros((2, 64), "f4")), False)
    assert not Matmul.serving(node(np.zeros((2, 64), "f2")), False)
    assert not Matmul.serving(node(np.zeros((64, 2), "f4").T), False)
    assert not Matmul.serving(node(np.zeros((2, 64), "f4"), params=(0, 1)), False)


class Operation(NamedTuple):
    name: str

    def emit(self, module, isa):
        code = Code(module, "entry", [I64, I64], I64)
        code.finish(getattr(operator, self.name)(*code.arguments))


@pytest.mark.parametrize("name", ["floordiv", "mod", "rshift"])
def test_the_kernel_language_treats_negative_numbers_as_python_does(name):
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(entry_address(Operation(name), NATIVE[0]))
    assert [function(n, 3) for n in range(-7, 8)] == [getattr(operator, name)(n, 3) for n in range(-7, 8)]


def test_python_cannot_branch_on_a_generated_value():
    [value] = Code(ir.Module(), "entry", [I64]).arguments
    for mistake in (lambda: 1 if value > 0 else 2, lambda: value == 0, lambda: max(value, value + 1)):
        with pytest.raises(TypeError):
            mistake()
