"""The little statistics that bench and verify need."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Stretch = tuple[float, float]  # A number of tokens, and the seconds that they took.

# Student's t quantile for 95% is this power series in one over the degrees of freedom.
_T_SERIES = (1.96, 2.37, 2.82, 2.56, 3.0)
_LEAST_EXPECTED = 5  # The chi-square test is unreliable for outcomes that are expected less often.


class Ratio(NamedTuple):
    """An estimated ratio. It is kept as a logarithm, whose error is close to normal."""

    log: float
    variance: float  # The variance of the logarithm.
    freedom: int  # The degrees of freedom of that variance.

    @property
    def value(self) -> float:
        return math.exp(self.log)

    @property
    def interval(self) -> list[float]:
        """The 95% confidence interval."""
        quantile = sum(term / self.freedom**power for power, term in enumerate(_T_SERIES))
        error = quantile * math.sqrt(self.variance)
        return [math.exp(self.log - error), math.exp(self.log + error)]


def speed_ratio(candidate: Sequence[Stretch], baseline: Sequence[Stretch]) -> Ratio:
    """How many times faster the candidate is.

    The stretches are compared in pairs, so whatever slowed the machine for both cancels.
    """
    candidate_log, candidate_residuals = _log_speed(candidate)
    baseline_log, baseline_residuals = _log_speed(baseline)
    pairs = len(candidate)
    variance = float(np.square(candidate_residuals - baseline_residuals).sum()) * pairs / (pairs - 1)
    return Ratio(candidate_log - baseline_log, variance, pairs - 1)


def _log_speed(stretches: Sequence[Stretch]) -> tuple[float, NDArray[np.float64]]:
    """The logarithm of the speed, and each stretch's share of the time less its share of the tokens."""
    tokens, seconds = np.array(stretches).T
    return math.log(tokens.sum() / seconds.sum()), seconds / seconds.sum() - tokens / tokens.sum()


def mean_ratio(ratios: Sequence[Ratio]) -> Ratio:
    """The geometric mean, with Welch's degrees of freedom."""
    variance = sum(ratio.variance for ratio in ratios)
    freedom = variance**2 / (sum(ratio.variance**2 / ratio.freedom for ratio in ratios) or 1.0)
    return Ratio(fmean(ratio.log for ratio in ratios), variance / len(ratios) ** 2, max(round(freedom), 1))


def chi_square_p(counts: NDArray[np.intp], probabilities: NDArray[np.float64]) -> float:
    """How often true samples would fit this badly or worse. Rare outcomes are pooled."""
    if counts[probabilities == 0].any():
        return 0.0
    expected = probabilities * counts.sum()
    rare = expected < _LEAST_EXPECTED
    seen = np.append(counts[~rare], counts[rare].sum())
    expected = np.append(expected[~rare], expected[rare].sum())
    if expected[-1] < _LEAST_EXPECTED and len(expected) > 1:  # The pool is still rare, so it joins another.
        seen = np.append(seen[:-2], seen[-2:].sum())
        expected = np.append(expected[:-2], expected[-2:].sum())
    freedom = len(expected) - 1
    if not freedom:
        return 1.0
    chi_square = ((seen - expected) ** 2 / expected).sum()
    # The cube root of a chi-square variable is close to normal (Wilson and Hilferty).
    root = (chi_square / freedom) ** (1 / 3)
    variance = 2 / (9 * freedom)
    return 1 - NormalDist(1 - variance, math.sqrt(variance)).cdf(root)
