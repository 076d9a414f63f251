"""Translating between a target's tokens and a draft's.

Where their vocabularies differ, a token is translated through the bytes that it stands for.
"""

import contextlib
import math
from collections import Counter, defaultdict
from functools import cached_property, lru_cache

import numpy as np

from ..engine.protocols import Logits
from ..engine.sampling import Tokens, top_tokens
from ..llama.binding.tokenizer import Tokenizer

_TRANSLATED = 24  # Only this many of the draft's best tokens are translated.
_BYTE_TOKENS_END = 1024  # vocabularies put their tokens for single bytes near the start
_MOST_PARTS = 8  # the most tokens that one token is translated into
_LOWEST_LOGIT = -80.0  # Far below this, a token's weight would round to zero, which has no logarithm.

# For a draft token, the target's tokens in this text whose spelling begins with it, and how often each came.
type Seen = dict[int, Counter[int]]


class SameVocabulary:
    """The translation for vocabularies that differ only in padding, or in a few renamed tokens."""

    differs = False

    def __init__(self, target_size: int) -> None:
        self._size = target_size

    def spell(self, token: int) -> tuple[int, ...]:
        """Return a target's token as one or more of the draft's."""
        return (token,)

    def first_parts(self, tokens: Tokens) -> Tokens:
        """Return the draft's token with which each of these of the target's begins."""
        return tokens

    def target_logits(self, logits: Logits, seen: Seen) -> Logits:
        if len(logits) < self._size:
            return np.pad(logits, (0, self._size - len(logits)), constant_values=-np.inf)
        return logits[: self._size]


class Translation(SameVocabulary):
    """The translation for different vocabularies. Each token is translated when it first comes up."""

    differs = True

    def __init__(self, target: Tokenizer, draft: Tokenizer) -> None:
        super().__init__(target.size)
        self._to_draft = lru_cache(maxsize=None)(_Speller(target, draft).spell)
        self._to_target = lru_cache(maxsize=None)(_Speller(draft, target).spell)

    def spell(self, token: int) -> tuple[int, ...]:
        return self._to_draft(token)

    def first_parts(self, tokens: Tokens) -> Tokens:
        return np.array([self._to_draft(token)[0] for token in tokens.tolist()], np.intp)

    def target_logits(self, logits: Logits, seen: Seen) -> Logits:
        """A draft's token stands for the target's first token of its text, or for a longer one seen here."""
        best = top_tokens(logits, _TRANSLATED)
        relative_logits = logits[best] - logits[best[:1]]
        weights: defaultdict[int, float] = defaultdict(float)
        for draft_token, logit in zip(best.tolist(), relative_logits.tolist()):
            counts = seen.get(draft_token, Counter()) + Counter(self._to_target(draft_token)[:1])
            share = math.exp(max(logit, _LOWEST_LOGIT)) / counts.total()
            for target_token, count in counts.items():
                weights[target_token] += share * count
        result = np.full(self._size, -np.inf, np.float32)
        result[list(weights)] = np.log(list(weights.values()))
        return result


class _Speller:
    def __init__(self, source: Tokenizer, destination: Tokenizer) -> None:
        self._source = source
        self._destination = destination

    def spell(self, token: int) -> tuple[int, ...]:
        """Return at least one token of the destination's. A poor spelling only costs a guess."""
        if self._source.ends_reply(token) and self._destination.eos is not None:
            return (self._destination.eos,)
        piece = self._source.piece(token, control=True)
        with contextlib.suppress(UnicodeDecodeError):
            is_control = self._source.is_control(token)
            tokens = self._destination.encode_continuation(piece.decode(), control=is_control)
            if tokens:
                return tuple(tokens[:_MOST_PARTS])
        # The piece is empty, or only part of a character.
        byte_tokens = tuple(self._byte_tokens.get(byte, 0) for byte in piece[:_MOST_PARTS])
        return byte_tokens or (0,)

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        pieces = map(self._destination.piece, range(min(self._destination.size, _BYTE_TOKENS_END)))
        return {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
