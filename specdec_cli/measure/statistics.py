"""The little statistics that bench and verify need."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Stretch = tuple[float, float]  # tokens, and the seconds that they took


class Ratio(NamedTuple):
    log: float
    variance: float  # of the logarithm
    freedom: int

    @property
    def value(self) -> float:
        return math.exp(self.log)

    @property
    def interval(self) -> list[float]:
        """At 95%, by Student's t, whose quantile has this series in the degrees of freedom."""
        quantile = sum(term / self.freedom**power for power, term in enumerate((1.96, 2.37, 2.82, 2.56, 3.0)))
        return [math.exp(self.log + sign * quantile * math.sqrt(self.variance)) for sign in (-1, 1)]


def speed_ratio(candidate: Sequence[Stretch], baseline: Sequence[Stretch]) -> Ratio:
    """From stretches measured in pairs, so that what slowed the machine for both cancels."""
    logs, residuals = [], []
    for tokens, seconds in (np.array(each).T for each in (candidate, baseline)):
        logs.append(math.log(tokens.sum() / seconds.sum()))
        residuals.append(seconds / seconds.sum() - tokens / tokens.sum())
    pairs = len(candidate)
    variance = float(np.square(residuals[0] - residuals[1]).sum()) * pairs / (pairs - 1)
    return Ratio(logs[0] - logs[1], variance, pairs - 1)


def mean_ratio(ratios: Sequence[Ratio]) -> Ratio:
    """The geometric mean, with Welch's degrees of freedom."""
    variance = sum(each.variance for each in ratios)
    freedom = variance**2 / (sum(each.variance**2 / each.freedom for each in ratios) or 1.0)
    return Ratio(fmean(each.log for each in ratios), variance / len(ratios) ** 2, max(round(freedom), 1))


def chi_square_p(counts: NDArray[np.intp], probabilities: NDArray[np.float64]) -> float:
    """How often true samples would fit this badly or worse. Rare outcomes are pooled."""
    if counts[probabilities == 0].any():
        return 0.0
    expected = probabilities * counts.sum()
    rare = expected < 5
    seen, expected = (np.append(each[~rare], each[rare].sum()) for each in (counts, expected))
    if expected[-1] < 5 and len(expected) > 1:
        seen, expected = (np.append(each[:-2], each[-2:].sum()) for each in (seen, expected))
    if not (freedom := len(expected) - 1):
        return 1.0
    # The cube root of a chi-square variable is close to normal (Wilson and Hilferty).
    root, variance = (((seen - expected) ** 2 / expected).sum() / freedom) ** (1 / 3), 2 / (9 * freedom)
    return 1 - NormalDist(1 - variance, math.sqrt(variance)).cdf(root)
