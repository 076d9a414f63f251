"""From drafters' own probabilities to the probability that the target agrees, learnt during the reply."""

import math
from collections import defaultdict

from .tree import Node, Probabilities
from .tuning import TUNING

_BANDS = 4  # probabilities are calibrated separately by size
_RECOVERY = 0.002  # a round


class _History:
    """How one drafter's proposals have turned out."""

    def __init__(self, acceptance_rate: float = 1.0) -> None:
        self.acceptance_rate, self._samples = acceptance_rate, 10
        self._hits, self._expected = [0.0] * _BANDS, [0.0] * _BANDS
        self._factors = [1.0] * _BANDS

    def calibrated(self, proposal: Probabilities) -> Probabilities:
        scaled = {token: each * self._factors[_band(each)] for token, each in proposal.items()}
        total, most = sum(scaled.values()), 1 - TUNING.least_doubt
        return scaled if total <= most else {token: each * most / total for token, each in scaled.items()}

    def update(self, proposal: Probabilities, picked: int) -> None:
        kept, prior = 1 - TUNING.calibration_forgetting, TUNING.prior_hits
        self._hits = [each * kept for each in self._hits]
        self._expected = [each * kept for each in self._expected]
        for token, probability in proposal.items():
            self._expected[_band(probability)] += probability
            self._hits[_band(probability)] += token == picked
        overall = (sum(self._hits) + prior) / (sum(self._expected) + prior)
        self._factors = [
            (hits + prior * overall) / (expected + prior)
            for hits, expected in zip(self._hits, self._expected)
        ]
        right = max(proposal, key=proposal.__getitem__, default=None) == picked
        self._samples = min(self._samples + 1, 25)
        self.acceptance_rate += (right - self.acceptance_rate) / self._samples


class Calibration:
    def __init__(self, acceptance_rates: dict[str, float]) -> None:
        self._first_rates = acceptance_rates
        self._histories = defaultdict(
            _History, {name: _History(rate) for name, rate in acceptance_rates.items()}
        )

    def acceptance_rate(self, source: str) -> float:
        """How often the drafter's first choice has lately been right."""
        return self._histories[source].acceptance_rate

    def recover(self, source: str) -> None:
        """Let the rate drift back up to its first estimate, so that a dropped drafter gets another try."""
        history = self._histories[source]
        history.acceptance_rate += max(self._first_rates[source] - history.acceptance_rate, 0.0) * _RECOVERY

    def add_proposal(self, node: Node, source: str, proposal: Probabilities) -> None:
        node.proposals[source] = proposal
        if proposal:
            calibrated = self._histories[source].calibrated(proposal)
            node.probabilities = (
                _combined(calibrated, node.probabilities) if node.probabilities else calibrated
            )

    def learn(self, node: Node, picked: int) -> None:
        for source, proposal in node.proposals.items():
            self._histories[source].update(proposal, picked)


def softmax(tokens: list[int], scores: list[float], temperature: float, total: float) -> Probabilities:
    """Probabilities that add up to `total`."""
    best = max(scores, default=0.0)
    weights = [math.exp((score - best) / temperature) for score in scores]
    share = total / (sum(weights) or 1.0)
    return {token: weight * share for token, weight in zip(tokens, weights)}


def _band(probability: float) -> int:
    return min(int(probability * _BANDS), _BANDS - 1)


def _combined(new: Probabilities, old: Probabilities) -> Probabilities:
    """Agreement raises a token's odds, and what `new` leaves open is shared out as `old` says."""
    undecided = 1 - sum(new.values())
    weights = dict(new)
    for token, probability in old.items():
        support = (1 + TUNING.agreement_scale * probability / (1 - probability)) ** TUNING.agreement_power
        weights[token] = weights.get(token, 0.0) * support + undecided * probability
    total = (sum(weights.values()) + undecided * (1 - sum(old.values()))) / (1 - TUNING.least_doubt)
    return {token: weight / total for token, weight in weights.items()}
