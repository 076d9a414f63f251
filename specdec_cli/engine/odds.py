"""From what drafters claim to the probability that the target agrees, learnt during the reply."""

import math

from .tree import Chances, Node

_BANDS = 4  # claims are calibrated separately by size
_PRIOR = 6.0  # the weight, in hits, of taking a claim at face value
_MEMORY = 0.98
_CERTAIN = 0.99
_AGREEMENT_POWER = 0.2
_AGREEMENT_SCALE = 4.0


class _Record:
    """How one drafter's claims have turned out."""

    def __init__(self, skill: float) -> None:
        self.skill, self._evidence = skill, 10
        self.hits, self.claimed = [0.0] * _BANDS, [0.0] * _BANDS
        self.trust = [1.0] * _BANDS

    def calibrated(self, claims: Chances) -> Chances:
        chances = {token: claim * self.trust[_band(claim)] for token, claim in claims.items()}
        total = sum(chances.values())
        return chances if total <= _CERTAIN else {token: c * _CERTAIN / total for token, c in chances.items()}

    def update(self, claims: Chances, picked: int) -> None:
        self.hits = [each * _MEMORY for each in self.hits]
        self.claimed = [each * _MEMORY for each in self.claimed]
        for token, claim in claims.items():
            self.claimed[_band(claim)] += claim
            self.hits[_band(claim)] += token == picked
        overall = (sum(self.hits) + _PRIOR) / (sum(self.claimed) + _PRIOR)
        self.trust = [
            (hit + _PRIOR * overall) / (claim + _PRIOR) for hit, claim in zip(self.hits, self.claimed)
        ]
        right = max(claims, key=claims.__getitem__, default=None) == picked
        self._evidence = min(self._evidence + 1, 25)
        self.skill += (right - self.skill) / self._evidence


class Odds:
    def __init__(self, skills: dict[str, float]) -> None:
        self._records = {source: _Record(skill) for source, skill in skills.items()}

    def skill(self, source: str) -> float:
        """How often the drafter's first choice has lately been right."""
        return self._records[source].skill

    def doubt_less(self, source: str, skill: float) -> None:
        """Drift back towards `skill`, so that a drafter that was given up on gets another try."""
        record = self._records[source]
        record.skill += max(skill - record.skill, 0.0) * 0.002

    def add_opinion(self, node: Node, source: str, claims: Chances) -> None:
        node.opinions[source] = claims
        if claims:
            chances = self._records[source].calibrated(claims)
            node.chances = _combined(chances, node.chances) if node.chances else chances

    def learn(self, node: Node, picked: int) -> None:
        for source, claims in node.opinions.items():
            self._records[source].update(claims, picked)


def softened(tokens: list[int], scores: list[float], spread: float, total: float) -> Chances:
    """Share out `total` by a softmax of scores that may be off by about `spread`."""
    best = max(scores, default=0.0)
    weights = [math.exp((score - best) / spread) for score in scores]
    share = total / (sum(weights) or 1.0)
    return {token: weight * share for token, weight in zip(tokens, weights)}


def _band(claim: float) -> int:
    return min(int(claim * _BANDS), _BANDS - 1)


def _combined(new: Chances, old: Chances) -> Chances:
    """Agreement raises a token's odds, and what `new` leaves open is shared out as `old` says."""
    undecided = 1 - sum(new.values())
    weights = dict(new)
    for token, chance in old.items():
        support = (1 + _AGREEMENT_SCALE * chance / (1 - chance)) ** _AGREEMENT_POWER
        weights[token] = weights.get(token, 0.0) * support + undecided * chance
    total = (sum(weights.values()) + undecided * (1 - sum(old.values()))) / _CERTAIN
    return {token: weight / total for token, weight in weights.items()}
