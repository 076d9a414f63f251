"""Turning a drafter's own probabilities into the probability that the target agrees.

The correction is learnt during the reply, from how the drafter's earlier proposals turned out.
"""

import math
from collections import defaultdict

from .tree import Node, Probabilities
from .tuning import TUNING

_BANDS = 4  # Small and large probabilities are corrected separately, in this many bands.
_TOP_BAND = _BANDS - 1
_RECOVERY = 0.002  # the share of its loss that an acceptance rate wins back in each round
_FIRST_SAMPLES = 10  # The first estimate of an acceptance rate counts as this many tokens.
_MOST_SAMPLES = 25  # An acceptance rate is an average over about this many recent tokens.


class _History:
    """How one drafter's proposals have turned out."""

    def __init__(self, acceptance_rate: float = 1.0) -> None:
        self.acceptance_rate = acceptance_rate
        self._samples = _FIRST_SAMPLES
        # For each band: how many proposed tokens were picked, how many should have been, and the correction.
        self._hits = [0.0] * _BANDS
        self._expected = [0.0] * _BANDS
        self._factors = [1.0] * _BANDS
        # The same two totals for the misses of the top band.
        self._misses = 0.0
        self._expected_misses = 0.0

    def calibrated(self, proposal: Probabilities) -> Probabilities:
        # A factor alone would soon call a likely token certain, and a chain of them multiplies that error.
        prior = TUNING.prior_misses
        doubt = min((self._misses + prior) / (self._expected_misses + prior), 1.0)
        scaled = {}
        for token, probability in proposal.items():
            band = _band(probability)
            scaled[token] = probability * self._factors[band]
            if band == _TOP_BAND:
                scaled[token] = min(scaled[token], 1 - (1 - probability) * doubt)
        total = sum(scaled.values())
        most = 1 - TUNING.least_doubt
        if total <= most:
            return scaled
        return {token: probability * most / total for token, probability in scaled.items()}

    def update(self, proposal: Probabilities, picked: int) -> None:
        self._update_factors(proposal, picked)
        first_choice = max(proposal, key=proposal.__getitem__, default=None)
        outcome = 1.0 if first_choice == picked else 0.0
        self._samples = min(self._samples + 1, _MOST_SAMPLES)
        self.acceptance_rate += (outcome - self.acceptance_rate) / self._samples

    def _update_factors(self, proposal: Probabilities, picked: int) -> None:
        kept = 1 - TUNING.calibration_forgetting
        self._hits = [hits * kept for hits in self._hits]
        self._expected = [expected * kept for expected in self._expected]
        self._misses *= kept
        self._expected_misses *= kept
        for token, probability in proposal.items():
            band = _band(probability)
            self._expected[band] += probability
            if band == _TOP_BAND:
                self._expected_misses += 1 - probability
                self._misses += 0 if token == picked else 1
            if token == picked:
                self._hits[band] += 1
        # A band with few samples leans on the factor of all bands together.
        prior = TUNING.prior_hits
        overall = (sum(self._hits) + prior) / (sum(self._expected) + prior)
        self._factors = [
            (hits + prior * overall) / (expected + prior)
            for hits, expected in zip(self._hits, self._expected)
        ]


class Calibration:
    """The histories of all the drafters of one sequence."""

    def __init__(self, acceptance_rates: dict[str, float]) -> None:
        self._first_rates = acceptance_rates
        self._histories: defaultdict[str, _History] = defaultdict(_History)
        for source, rate in acceptance_rates.items():
            self._histories[source] = _History(rate)

    def acceptance_rate(self, source: str) -> float:
        """How often the drafter's first choice has lately been right."""
        return self._histories[source].acceptance_rate

    def lower(self, source: str, factor: float) -> None:
        """Expect less of a drafter from now on."""
        self._first_rates[source] *= factor
        self._histories[source].acceptance_rate *= factor

    def recover(self, source: str) -> None:
        """Let the rate drift back up to its first estimate, so that a dropped drafter gets another try."""
        history = self._histories[source]
        history.acceptance_rate += max(self._first_rates[source] - history.acceptance_rate, 0.0) * _RECOVERY

    def add_proposal(self, node: Node, source: str, proposal: Probabilities) -> None:
        node.proposals[source] = proposal
        if not proposal:
            return
        calibrated = self._histories[source].calibrated(proposal)
        if node.probabilities:
            node.probabilities = _combined(calibrated, node.probabilities)
        else:
            node.probabilities = calibrated

    def learn(self, node: Node, picked: int) -> None:
        for source, proposal in node.proposals.items():
            self._histories[source].update(proposal, picked)


def softmax(tokens: list[int], scores: list[float], temperature: float, total: float) -> Probabilities:
    """Turn the tokens' scores into probabilities that add up to `total`."""
    best = max(scores, default=0.0)
    weights = [math.exp((score - best) / temperature) for score in scores]
    share = total / (sum(weights) or 1.0)
    return {token: weight * share for token, weight in zip(tokens, weights)}


def _band(probability: float) -> int:
    return min(int(probability * _BANDS), _TOP_BAND)


def _combined(new: Probabilities, old: Probabilities) -> Probabilities:
    """Merge two drafters' probabilities.

    A token that both propose gains. The probability that `new` gives to no token is shared out as `old` says.
    """
    undecided = 1 - sum(new.values())
    weights = dict(new)
    for token, probability in old.items():
        support = (1 + TUNING.agreement_scale * probability / (1 - probability)) ** TUNING.agreement_power
        weights[token] = weights.get(token, 0.0) * support + undecided * probability
    total = (sum(weights.values()) + undecided * (1 - sum(old.values()))) / (1 - TUNING.least_doubt)
    return {token: weight / total for token, weight in weights.items()}
