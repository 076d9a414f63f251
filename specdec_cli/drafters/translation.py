"""Between a target's tokens and a draft's. Where their vocabularies differ, the bytes are what they share."""

import contextlib
import math
from collections import Counter, defaultdict
from functools import cached_property, lru_cache

import numpy as np

from ..engine.protocols import Logits
from ..engine.sampling import top_tokens
from ..llama.binding.tokenizer import Tokenizer

_TRANSLATED = 24  # of the draft's best tokens
_BYTE_TOKENS_END = 1024  # vocabularies put their tokens for single bytes near the start
_MOST_PARTS = 8  # draft tokens for one of the target's

# For a draft token, the target's tokens in this text whose spelling begins with it, and how often each came.
type Seen = dict[int, Counter[int]]


class SameVocabulary:
    """Give or take padding, and a few renamed tokens."""

    differs = False

    def __init__(self, target_size: int) -> None:
        self._size = target_size

    def spell(self, token: int) -> tuple[int, ...]:
        """A target's token as one or more of the draft's."""
        return (token,)

    def target_logits(self, logits: Logits, seen: Seen) -> Logits:
        if len(logits) < self._size:
            return np.pad(logits, (0, self._size - len(logits)), constant_values=-np.inf)
        return logits[: self._size]


class Translation(SameVocabulary):
    """Tokens are translated as they come up, so nothing has to be prepared."""

    differs = True

    def __init__(self, target: Tokenizer, draft: Tokenizer) -> None:
        super().__init__(target.size)
        self._to_draft = lru_cache(maxsize=None)(_Speller(target, draft).spell)
        self._to_target = lru_cache(maxsize=None)(_Speller(draft, target).spell)

    def spell(self, token: int) -> tuple[int, ...]:
        return self._to_draft(token)

    def target_logits(self, logits: Logits, seen: Seen) -> Logits:
        """A draft's token stands for the target's first token of its text, or for a longer one seen here."""
        best = top_tokens(logits, _TRANSLATED)
        weights, result = defaultdict[int, float](float), np.full(self._size, -np.inf, np.float32)
        for token, logit in zip(best.tolist(), (logits[best] - logits[best[:1]]).tolist()):
            counts = seen.get(token, Counter()) + Counter(self._to_target(token)[:1])
            share = math.exp(max(logit, -80.0)) / counts.total()
            for each, count in counts.items():
                weights[each] += share * count
        result[list(weights)] = np.log(list(weights.values()))
        return result


class _Speller:
    def __init__(self, source: Tokenizer, destination: Tokenizer) -> None:
        self._source, self._destination = source, destination

    def spell(self, token: int) -> tuple[int, ...]:
        """Never empty. A poor spelling only costs a guess."""
        destination, piece = self._destination, self._source.piece(token, control=True)
        if self._source.ends_reply(token) and destination.eos is not None:
            return (destination.eos,)
        with contextlib.suppress(UnicodeDecodeError):
            if tokens := destination.encode_continuation(
                piece.decode(), control=self._source.is_control(token)
            ):
                return tuple(tokens[:_MOST_PARTS])
        return tuple(self._byte_tokens.get(byte, 0) for byte in piece[:_MOST_PARTS]) or (
            0,
        )  # part of a character

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = map(self._destination.piece, range(min(self._destination.size, _BYTE_TOKENS_END)))
        return {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
