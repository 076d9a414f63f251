"""Guesses from the text itself: what followed the last few tokens before."""

from ..engine.drafter import Drafter
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities
from ..engine.tuning import TUNING

_LENGTHS = (24, 12, 7, 4, 3, 2, 1)  # the lengths of match that are looked for, longest first
_LONGEST = max(_LENGTHS)
_FOLLOWERS = 6  # A context keeps only this many, so that a lookup costs the same however long the text is.


class LookupDrafter(Drafter):
    source = "lookup"

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        # A context is a run of tokens. These two tables are keyed by its hash.
        self._followers: dict[int, dict[int, float]] = {}  # how often each token came after it
        self._sightings: dict[int, float] = {}  # how often it occurred
        self._indexed = 1  # The tokens before this position are in the tables.
        self._doubts = {length: getattr(TUNING, f"doubt_{length}") for length in _LENGTHS}

    def propose(self, node: Node) -> Probabilities:
        self._index(self.sequence.tokens)
        return self._predict((*self.sequence.tokens[-_LONGEST:], *node.path))

    def _predict(self, context: tuple[int, ...]) -> Probabilities:
        """Each match takes its share of the probability that longer ones left over."""
        probabilities: Probabilities = {}
        left_over = 1.0
        longer_sightings = 0.0
        for length, doubt in self._doubts.items():
            key = hash(context[-length:])
            sightings = self._sightings.get(key, 0.0)
            if sightings > longer_sightings:  # Otherwise these are the longer match's sightings again.
                share = left_over / (sightings + doubt)
                for token, count in self._followers[key].items():
                    probabilities[token] = probabilities.get(token, 0.0) + share * count
                left_over = share * doubt
                longer_sightings = sightings
        return probabilities

    def _index(self, text: list[int]) -> None:
        for position in range(self._indexed, len(text)):
            context = tuple(text[max(position - _LONGEST, 0) : position])
            for length in _LENGTHS:
                if length <= position:
                    self._record(context[-length:], text[position])
        self._indexed = len(text)

    def _record(self, context: tuple[int, ...], token: int) -> None:
        key = hash(context)
        self._sightings[key] = self._sightings.get(key, 0.0) + 1
        followers = self._followers.setdefault(key, {})
        if token not in followers and len(followers) == _FOLLOWERS:
            rarest = min(followers, key=followers.__getitem__)
            del followers[rarest]
        followers[token] = followers.get(token, 0.0) + 1
