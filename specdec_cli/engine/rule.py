"""The one rule that picks every token: the best of the target's candidates under the position's noise.

That is an exact sample from the target, and no guess enters into it.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.errors import SpecdecError
from .constraint import Constraint
from .noise import gumbel
from .protocols import Logits
from .sampling import Sampling, Tokens

_RELAXED_CANDIDATES = 64


class LogitBias(NamedTuple):
    """What a request adds to the logits of some tokens. No token is listed twice."""

    tokens: Tokens
    amounts: Logits


@dataclass
class TokenRule:
    sampling: Sampling
    seed: int
    reply: int  # each reply of a conversation has noise of its own
    prompt_tokens: int
    constraint: Constraint | None = None
    relaxed: float | None = None
    suppressed: Sequence[int] = ()  # tokens that the model's file rules out
    bias: LogitBias | None = None

    def adjusted(self, logits: Logits, text: list[int], path: tuple[int, ...] = (), count: int = 0) -> Logits:
        """Return the logits after the bias, penalties and constraint that hold after `text` and `path`.

        Only the best `count` are sure to be there; by default, those that picking can depend on.
        """
        if self.bias:
            logits = logits.copy()
            logits[self.bias.tokens] += self.bias.amounts
        logits = self.sampling.penalised(logits, text, path)
        if self.suppressed:
            logits = logits.copy()
            logits[self.suppressed] = -np.inf
        if not self.constraint:
            return logits
        return self.constraint.at(path).restrict(logits, count or self._candidate_count(len(logits)))

    def _candidate_count(self, vocabulary_size: int) -> int:
        """Return how many of the best tokens a pick can depend on."""
        count = self.sampling.top_k if self.sampling.temp else 1
        if count <= 0:
            return vocabulary_size
        if self.relaxed is not None:
            return max(count, _RELAXED_CANDIDATES)
        return count

    def noise(self, position: int, tokens: Tokens) -> NDArray[np.float64]:
        """Return what sampling adds to these tokens' logits.

        Multiplying the noise by the temperature picks the same token as dividing the logits by it.
        """
        return self.sampling.temp * gumbel(self.seed, self.reply, position - self.prompt_tokens, tokens)

    def pick(self, logits: Logits, position: int) -> int:
        """Return the target's own token, given adjusted logits."""
        best = int(logits.argmax())
        if not self.sampling.temp and math.isfinite(logits[best]):
            return best
        if self.constraint and logits[best] == -np.inf:
            raise SpecdecError("the schema or grammar allows none of the model's tokens here", "loosen it")
        if self.bias and logits[best] == -np.inf:
            raise SpecdecError("logit_bias rules out every token")
        tokens = self.sampling.candidates(logits)
        scores = logits[tokens] + self.noise(position, tokens)
        return int(tokens[scores.argmax()])

    def relax(self, logits: Logits, picked: int, guesses: Collection[int]) -> int:
        """Return the pick itself, unless relaxed acceptance takes a guess in its place."""
        if self.relaxed is None or not guesses or picked in guesses:
            return picked
        best = max(guesses, key=lambda token: float(logits[token]))
        return best if logits[best] >= logits.max() + math.log(self.relaxed) else picked

    def advance(self, token: int) -> None:
        if self.constraint:
            self.constraint.advance(token)
