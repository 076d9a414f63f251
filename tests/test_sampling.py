"""The token rule against llama.cpp's sampler chain, and its noise."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from specdec_cli.base.errors import SpecdecError
from specdec_cli.engine.noise import gumbel
from specdec_cli.engine.rule import TokenRule
from specdec_cli.engine.sampling import Sampling, top_tokens
from specdec_cli.llama.binding.sampler import reference_distribution
from specdec_cli.measure.statistics import chi_square_p

LOGITS = np.random.default_rng(0).normal(0, 2, 2000).astype(np.float32)
TEXT = [*np.argsort(-LOGITS)[[0, 1, 1, 1, 4, 9]].tolist(), 7]
SAMPLINGS = [
    Sampling(),
    Sampling(temp=1.5, top_k=0, top_p=1, min_p=0),
    Sampling(temp=0.5, top_k=0, top_p=0.4, min_p=0),
    Sampling(temp=1.0, top_k=600, top_p=0.9, min_p=0.2),
    Sampling(repeat_penalty=1.1, presence_penalty=0.3, frequency_penalty=0.2, penalty_last_n=5),
]


class BiasedRule(TokenRule):
    def noise(self, position, tokens):
        return 0.85 * super().noise(position, tokens)


def fit(rule_class, sampling):
    rules = [rule_class(sampling, seed, 0, len(TEXT)) for seed in range(8000)]
    adjusted = rules[0].adjusted(LOGITS, TEXT)
    counts = np.bincount([rule.pick(adjusted, len(TEXT)) for rule in rules], minlength=len(LOGITS))
    return chi_square_p(counts, reference_distribution(LOGITS, sampling, TEXT))


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_frequencies_fit_llama_cpps_distribution(sampling):
    kept = sampling.candidates(sampling.penalised(LOGITS, TEXT))
    assert set(kept) == set(np.flatnonzero(reference_distribution(LOGITS, sampling, TEXT)))
    assert fit(TokenRule, sampling) > 0.001


def test_a_biased_rule_fails_that_test():
    assert fit(BiasedRule, Sampling()) < 1e-6


def test_chi_square_agrees_with_scipy():
    counts, probabilities = np.array([30, 50, 70, 50]), np.full(4, 0.25)
    assert chi_square_p(counts, probabilities) == pytest.approx(stats.chisquare(counts).pvalue, abs=5e-4)


@pytest.mark.parametrize("axis", range(4), ids=["seed", "reply", "index", "token"])
def test_noise_is_gumbel_and_independent_along(axis):
    def sample(step, *place):
        seed, reply, index, token = np.add(place, np.eye(4, dtype=int)[axis] * step).tolist()
        return gumbel(seed, reply, index, np.array([token]))[0]

    line = np.array([sample(step, 0, 0, 0, 0) for step in range(5000)])
    assert stats.kstest(line, "gumbel_r").pvalue > 0.001
    assert abs(np.corrcoef(line[1:], line[:-1])[0, 1]) < 0.05
    for neighbour in np.delete(np.eye(4, dtype=int), axis, 0):
        beside = np.array([sample(step, *neighbour) for step in range(5000)])
        assert abs(np.corrcoef(line, beside)[0, 1]) < 0.05
        assert not np.intersect1d(line, beside).size


@given(seed=st.integers(0, 999), size=st.integers(1, 3000), count=st.integers(1, 700), masked=st.floats(0, 1))
def test_top_tokens_equals_a_sort(seed, size, count, masked):
    random = np.random.default_rng(seed)
    logits = np.where(random.random(size) < masked, -np.inf, random.integers(0, 99, size)).astype(np.float32)
    order = np.argsort(-logits, kind="stable")[:count]
    assert top_tokens(logits, count).tolist() == order[np.isfinite(logits[order])].tolist()


@pytest.mark.parametrize("temp", [0, 0.8])
def test_logits_that_are_not_numbers_are_an_error(temp):
    with pytest.raises(SpecdecError, match="not a number"):
        TokenRule(Sampling(temp=temp), 0, 0, 0).pick(np.array([1, np.nan], np.float32), 0)
