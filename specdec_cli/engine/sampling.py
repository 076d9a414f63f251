"""Sampling options, with llama.cpp's meanings, order and defaults."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..base.errors import SpecdecError
from ..base.limits import check_numbers
from .protocols import Logits

Tokens = NDArray[np.intp]
_COLUMNS = 1024


@dataclass(frozen=True)
class Sampling:
    temp: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    penalty_last_n: int = 64

    def __post_init__(self) -> None:
        check_numbers(self)

    @property
    def penalises(self) -> bool:
        return (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def penalised(self, logits: Logits, text: Sequence[int], path: Sequence[int] = ()) -> Logits:
        window = self.penalty_last_n if self.penalty_last_n >= 0 else len(text) + len(path)
        if not (self.penalises and window):
            return logits
        counts = Counter([*text[-window:], *path][-window:])
        tokens, seen = list(counts), logits[list(counts)]
        logits = logits.copy()
        logits[tokens] = np.where(seen > 0, seen / self.repeat_penalty, seen * self.repeat_penalty)
        logits[tokens] -= np.array(list(counts.values())) * self.frequency_penalty + self.presence_penalty
        return logits

    def candidates(self, logits: Logits) -> Tokens:
        """The tokens that pass top-k, top-p and min-p, in that order."""
        if not np.isfinite(logits.max()):
            raise SpecdecError("the model's output is not a number; its file is damaged, so fetch it again")
        tokens = top_tokens(logits, self.top_k) if self.top_k > 0 else np.arange(len(logits))
        weights = np.exp(logits[tokens] - logits[tokens].max(), dtype=np.float64)
        total = weights.sum()
        # Below the second bound a token cannot be within top-p; dropping those spares a long sort.
        least = max(self.min_p, (1 - self.top_p) * total / len(tokens))
        kept = np.flatnonzero((weights >= least) & (weights > 0))
        if self.top_p < 1:
            kept = kept[np.argsort(-weights[kept], kind="stable")]
            kept = kept[: np.searchsorted(weights[kept].cumsum(), self.top_p * total) + 1]
        return tokens[kept]


def top_tokens(logits: Logits, count: int) -> Tokens:
    """The best tokens, best first, several times faster than partitioning a whole vocabulary."""
    bound = -np.inf
    if count < _COLUMNS <= len(logits):
        peaks = logits[: len(logits) // _COLUMNS * _COLUMNS].reshape(-1, _COLUMNS).max(axis=0)
        peaks.partition(-count)
        bound = float(peaks[-count])  # at least `count` logits reach this
    [tokens] = (logits >= bound if bound > -np.inf else logits > bound).nonzero()
    return tokens[(-logits[tokens]).argsort(kind="stable")[:count]]


def log_probabilities(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
