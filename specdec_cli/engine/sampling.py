"""Sampling options, with llama.cpp's meanings, order and defaults.

"Adding things" in docs/architecture.md has the steps for a new one.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Never

# The command line reads the declarations for its help, which must not wait for NumPy.
lazy import numpy as np
lazy from numpy.typing import NDArray

from ..base.errors import SpecdecError
from ..base.limits import LARGEST_COUNT
from ..base.options import Options, option
from ..base.values import Range
lazy from .protocols import Logits

type Tokens = NDArray[np.intp]
_COLUMNS = 1024


@dataclass(frozen=True, kw_only=True)
class SamplingOptions[Unset](Options):
    """`Unset` is the type of an option that is left open: None in a request, and Never in `Sampling`."""

    temp: float | Unset = option(
        Range(float, 0, 1000),
        default=0.8,
        help="The temperature: a higher one gives more varied text, and 0 always takes the likeliest token. "
        "Default: the model's, or {default}.",
        aliases=("--temperature",),
        http="temperature",
        modelfile="temperature",
    )
    top_k: int | Unset = option(
        Range(int, -1, LARGEST_COUNT),
        default=40,
        help="Pick among the N likeliest tokens; 0 turns this off. Default: the model's, or {default}.",
        modelfile="top_k",
    )
    top_p: float | Unset = option(
        Range(float, 0, 1),
        default=0.95,
        help="Pick among the likeliest tokens whose probabilities add up to X; 1 turns this off. "
        "Default: the model's, or {default}.",
        modelfile="top_p",
    )
    min_p: float | Unset = option(
        Range(float, 0, 1),
        default=0.05,
        help="Leave out tokens that are less than X times as likely as the best; 0 turns this off. "
        "Default: the model's, or {default}.",
        modelfile="min_p",
    )
    repeat_penalty: float | Unset = option(
        Range(float, 0.001, 1000),
        default=1.0,
        help="A value above 1 makes recent tokens less likely to come again. "
        "Default: the model's, or {default}.",
        gguf="penalty_repeat",
        modelfile="repeat_penalty",
    )
    presence_penalty: float | Unset = option(
        Range(float, -1000, 1000),
        default=0.0,
        help="Lower the score of each recent token by X. Default: the model's, or {default}.",
        modelfile="presence_penalty",
    )
    frequency_penalty: float | Unset = option(
        Range(float, -1000, 1000),
        default=0.0,
        help="Lower the score of each recent token by X for every time that it came. "
        "Default: the model's, or {default}.",
        modelfile="frequency_penalty",
    )
    penalty_last_n: int | Unset = option(
        Range(int, -1, LARGEST_COUNT),
        default=64,
        help="The penalties count the last N tokens as recent; -1 counts all. "
        "Default: the model's, or {default}.",
        aliases=("--repeat-last-n",),
        http="repeat_last_n",
        modelfile="repeat_last_n",
    )


class Sampling(SamplingOptions[Never]):
    """The options with every value settled, and what they do to the model's logits."""

    @property
    def penalises(self) -> bool:
        return self.repeat_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    def penalised(self, logits: Logits, text: Sequence[int], path: Sequence[int] = ()) -> Logits:
        """The logits after the penalties, for the token that follows `text` and the guesses in `path`."""
        window = self.penalty_last_n if self.penalty_last_n >= 0 else len(text) + len(path)
        if not self.penalises or window == 0:
            return logits
        counts = Counter([*text[-window:], *path][-window:])
        tokens = list(counts)
        before = logits[tokens]
        logits = logits.copy()
        logits[tokens] = np.where(before > 0, before / self.repeat_penalty, before * self.repeat_penalty)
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
        in_whole_rows = len(logits) // _COLUMNS * _COLUMNS
        peaks = logits[:in_whole_rows].reshape(-1, _COLUMNS).max(axis=0)
        peaks.partition(-count)
        bound = float(peaks[-count])  # at least `count` logits reach this
    is_contender = logits >= bound if bound > -np.inf else logits > -np.inf
    [tokens] = is_contender.nonzero()
    best_first = (-logits[tokens]).argsort(kind="stable")
    return tokens[best_first[:count]]


def log_probabilities(logits: Logits) -> Logits:
    shifted = logits - logits.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))
