"""The attention kernel against NumPy, on every instruction set."""

import gguf
import numpy as np
import pytest
from ggml_nodes import guarded, run, tensor, weight_tensor
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import every_set, quick, seeds

from specdec_cli.kernels.attention import Attention
from specdec_cli.kernels.formats import FORMATS

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def assert_close(result, expected):
    """Values are rounded to 11 bits."""
    assert np.abs(result - expected).max() <= 2e-3 * np.abs(expected).max()


def exact_attention(queries, keys, values, mask, soft_cap=0.0, sinks=None):
    sharing = queries.shape[1] // keys.shape[1]
    scores = np.einsum("thd,chd->thc", queries.astype("f8"), keys.repeat(sharing, 1)) * 0.125
    weights = np.exp((np.tanh(scores / soft_cap) * soft_cap if soft_cap else scores) + mask[:, None])
    weights /= (weights.sum(-1) + (0 if sinks is None else np.exp(sinks)))[..., None]
    return np.einsum("thc,chd->thd", weights, values.repeat(sharing, 1))


def cache_tensor(array):
    by_head = guarded(array).transpose(1, 0, 2)
    return weight_tensor(by_head, FORMATS["Q8_0"]) if array.dtype == np.uint8 else tensor(by_head)


def attend(isa, queries, keys, values, mask, soft_cap=0.0, sinks=None, threads=1):
    """Arrays are [token or cell, head, dimension], as llama.cpp stores them. Bytes are Q8_0's."""
    sources = [tensor(guarded(queries).transpose(1, 0, 2)), cache_tensor(keys), cache_tensor(values)]
    sources.append(tensor(guarded(mask)))
    if sinks is not None:
        sources.append(tensor(sinks))
    result = guarded(np.zeros((*queries.shape[:2], sources[2].ne[0]), "f4"))
    node = tensor(result, *sources, params=(0.125, 0, soft_cap))
    return run(Attention.serving(node), isa, node, threads)


@every_set
@pytest.mark.parametrize(
    ("size", "value_size", "heads", "sharing", "soft_cap", "sinks"),
    [
        (64, 64, 8, 1, 0, False),
        (64, 64, 3, 3, 0, True),
        (80, 80, 2, 2, 0, False),
        (128, 128, 2, 7, 0, False),
        (192, 128, 1, 80, 0, False),
        (256, 256, 1, 4, 5, False),
    ],
)
@quick
@given(seed=seeds, width=st.integers(1, 40), window=st.integers(1, 300), threads=st.sampled_from([1, 2, 16]))
def test_attention_matches_numpy_and_ignores_where_cells_lie(
    isa, size, value_size, heads, sharing, soft_cap, sinks, seed, width, window, threads
):
    random = np.random.default_rng(seed)
    queries = random.normal(0, 3, (width, heads * sharing, size)).astype("f4")
    keys = random.normal(0, 1, (256, heads, size)).astype("f2")
    values = random.normal(0, 1, (256, heads, value_size)).astype("f2")
    sinks = random.normal(0, 5, heads * sharing).astype("f4") if sinks else None
    last = random.integers(0, 256, (width, 1))
    cells = np.arange(256)
    visible = (cells == last) | (cells < last) & (cells > last - window) & (random.random((width, 256)) < 0.8)
    mask = np.where(visible, 0, -np.inf).astype("f2")
    result = attend(isa, queries, keys, values, mask, soft_cap, sinks, threads)

    assert_close(result, exact_attention(queries, keys, values, mask, soft_cap, sinks))

    packed = random.permutation(256)
    alone = attend(isa, queries[-1:], keys[packed], values[packed], mask[-1:, packed], soft_cap, sinks)
    assert np.array_equal(alone, result[-1:])


@every_set
@quick
@given(seed=seeds, slices=st.integers(1, 4), width=st.integers(1, 5), scale=st.sampled_from([1e-3, 1, 1e4]))
def test_attention_through_lists_of_cells_equals_attention_under_a_mask(isa, seed, slices, width, scale):
    random = np.random.default_rng(seed)
    tokens = slices * width
    queries = random.normal(0, 1, (slices, width, 4, 32)).astype("f4")
    keys = random.normal(0, 1, (512, 2, 32)).astype("f2")
    values = random.normal(0, scale, (512, 2, 32)).astype("f2")
    cells = np.stack([random.permutation(512)[:256] for _ in range(slices)]).astype("i4")
    mask = np.where(random.random((slices, 1, width, 256)) < 0.7, 0, -np.inf).astype("f2")
    mask[..., 200:] = -np.inf
    cells[:, 200:] = -1
    sources = [
        tensor(queries.transpose(0, 2, 1, 3)),
        tensor(keys.transpose(1, 0, 2)),
        tensor(values.transpose(1, 0, 2)),
        tensor(mask),
        None,  # no sinks
        tensor(cells),
    ]
    node = tensor(guarded(np.zeros_like(queries)), *sources, params=(0.125, 0, 0))
    listed = run(Attention.serving(node), isa, node, threads=2)

    whole = np.full((slices, width, 512), -np.inf, "f2")
    for index in range(slices):
        whole[index][:, cells[index, :200]] = mask[index, 0, :, :200]
    masked = attend(isa, queries.reshape(tokens, 4, 32), keys, values, whole.reshape(tokens, 512))
    assert np.array_equal(listed.reshape(masked.shape), masked)
    assert 0 < np.abs(masked).mean() < scale


@every_set
@quick
@given(seed=seeds, width=st.integers(1, 20), size=st.sampled_from([64, 96]))
def test_a_quantised_cache_gives_the_attention_of_what_it_stands_for(isa, seed, width, size):
    random = np.random.default_rng(seed)
    queries = random.normal(0, 2, (width, 4, size)).astype("f4")
    keys, values = gguf.quantize(random.normal(0, 1, (2, 160, 2, size)).astype("f4"), Q8_0)
    mask = np.where(random.random((width, 160)) < 0.8, 0, -np.inf).astype("f2")
    result = attend(isa, queries, keys, values, mask, threads=2)
    exact = exact_attention(queries, gguf.dequantize(keys, Q8_0), gguf.dequantize(values, Q8_0), mask)
    assert_close(result, exact)
    assert np.array_equal(attend(isa, queries[:1], keys[::-1], values[::-1], mask[:1, ::-1]), result[:1])


@every_set
@pytest.mark.parametrize("first_values", [0, 0.05, 30])
@pytest.mark.parametrize("first_share", [0.001, 0.5, 0.95])
def test_many_faint_cells_count_beside_one_that_takes_most_of_the_weight(isa, first_values, first_share):
    """Trained models give much of their weight to the first token, whose values are close to zero."""
    cells = 8192
    random = np.random.default_rng(0)
    queries = np.ones((1, 3, 64), "f4")
    keys = random.normal(0, 1.5, (cells, 1, 64)).astype("f2")
    values = random.normal(0.5, 1, (cells, 1, 64)).astype("f2")
    others = np.exp(keys[1:].astype("f8").sum(-1) * 0.125).sum()
    keys[0] = np.log(others * first_share / (1 - first_share)) / 8
    values[0] *= first_values
    mask = np.zeros((1, cells), "f2")
    expected = exact_attention(queries, keys, values, mask)
    assert np.abs(attend(isa, queries, keys, values, mask) - expected).max() < 4e-3 * np.abs(expected).max()


@every_set
def test_a_neighbours_damaged_cell_does_not_reach_a_token_that_cannot_see_it(isa):
    random = np.random.default_rng(0)
    queries = random.normal(0, 1, (2, 3, 64)).astype("f4")
    keys, values = random.normal(0, 1, (2, 32, 1, 64)).astype("f2")
    mask = np.zeros((2, 32), "f2")
    mask[0, 5:7] = -np.inf
    sound = attend(isa, queries, keys, values, mask)
    for array in (keys, values):
        array[5] = np.nan
        array[6] = np.inf
    assert np.array_equal(attend(isa, queries, keys, values, mask)[0], sound[0])
