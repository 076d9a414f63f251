"""Keeping a drafter's shortlist on the tokens that the target is likely to pick."""

import numpy as np

from ..engine.protocols import Logits
from ..engine.sampling import top_tokens
from ..engine.sequence import Sequence
from ..llama.binding.shortlist import Shortlist
from .translation import SameVocabulary

_FAVOURITES = 64  # of the target's best tokens, after each round
_FAVOURITES_AFTER_A_MISS = 1000  # A token that the list lacked suggests another script or subject.
_LATEST_TEXT = 8192  # tokens of a prompt that are listed


class ShortlistKeeper:
    def __init__(self, shortlist: Shortlist | None, vocabulary: SameVocabulary) -> None:
        self._shortlist = shortlist
        self._vocabulary = vocabulary
        self._followed: dict[Sequence, int] = {}  # how many of its tokens have been listed

    def observe(self, sequence: Sequence, logits: Logits) -> None:
        """List the sequence's new tokens, and the best by the target's logits."""
        if not self._shortlist:
            return
        start = max(self._followed.get(sequence, 0), len(sequence.tokens) - _LATEST_TEXT)
        self._followed[sequence] = len(sequence.tokens)
        text = self._vocabulary.first_parts(np.array(sequence.tokens[start:], np.intp))
        count = _FAVOURITES_AFTER_A_MISS if self._shortlist.lacks(text) else _FAVOURITES
        favourites = self._vocabulary.first_parts(top_tokens(logits, count))
        self._shortlist.include(np.concatenate([text, favourites]))

    def forget(self, sequence: Sequence) -> None:
        self._followed.pop(sequence, None)
