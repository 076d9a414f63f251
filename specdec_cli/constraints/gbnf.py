"""Decoding under a GBNF grammar. llama.cpp's own sampler says what is allowed, so it means the same here.

That sampler takes milliseconds over a whole vocabulary, so it is asked only about tokens that can matter.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..engine.protocols import Logits, Mask
from ..engine.sampling import Tokens, top_tokens
from ..llama.grammar import GrammarSampler
from ..llama.tokenizer import Tokenizer

_QUOTED = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*')  # strings, classes and comments
_EXCLUDES_NON_ASCII = re.compile(r"(?s)\[\^.*([^\0-\x7f]|\\[uU]|\\x[89a-fA-F])")
_ASCII = 128
_FEW = 256  # tokens that it is quicker to ask about than to rank
_LONGEST_FORCED = 24  # characters that are looked ahead at a time


class Alphabet:
    """A vocabulary by first character: if the token "a" is not allowed, no token that starts with it is."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, pieces = tokenizer, tokenizer.pieces
        single = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self.bytes = np.array(
            [byte for byte in single if byte and not tokenizer.ends_reply(single[byte])], int
        )
        self.tokens = [single[byte] for byte in self.bytes]
        first = np.array([piece[0] if piece else 0 for piece in pieces], np.uint8)
        first[tokenizer.end_tokens] = 0
        self._by_first_byte = [np.flatnonzero(first == byte) for byte in range(256)]

    def starting_with(self, allowed: Mask, telling: int) -> Tokens:
        """The tokens that are not ruled out, given which of `tokens` are allowed."""
        possible = np.ones(256, bool)
        possible[self.bytes] = allowed | (self.bytes >= telling)
        return np.concatenate([self._by_first_byte[byte] for byte in np.flatnonzero(possible)])

    def matcher(self, grammar: str) -> GrammarMatcher:
        telling = 256
        if "<" in _QUOTED.sub("", grammar):  # it names tokens, which are allowed whatever they spell
            telling = 0
        elif any(map(_EXCLUDES_NON_ASCII.match, _QUOTED.findall(grammar))):
            telling = _ASCII  # with [^é], the first byte of "è" is refused alone, yet allowed with the rest
        return GrammarMatcher(GrammarSampler.parse(self.tokenizer, grammar), self, telling)


class GrammarMatcher:
    def __init__(self, sampler: GrammarSampler, alphabet: Alphabet, telling: int, known: bytes = b"") -> None:
        """A first byte below `telling` tells whether a token can be allowed. `known` text must come next."""
        self._sampler, self._alphabet, self._telling, self._known = sampler, alphabet, telling, known

    @property
    def complete(self) -> bool:
        return bool(self.allows(self._alphabet.tokenizer.end_tokens[:1])[0])

    def allows(self, tokens: Sequence[int]) -> Mask:
        return self._sampler.allows(tokens)

    def restrict(self, logits: Logits, count: int) -> Logits:
        tokens = self._alphabet.starting_with(self._next_bytes, self._telling)
        scores, asked = logits[tokens], 2 * count
        while True:
            best = tokens[top_tokens(scores, asked)] if max(4 * asked, _FEW) < len(tokens) else tokens
            allowed = best[self._sampler.allows(best)]
            if len(allowed) >= count or len(best) != asked or best is tokens:
                break
            asked *= 8
        restricted = np.full_like(logits, -np.inf)
        restricted[allowed] = logits[allowed]
        return restricted

    def forced(self) -> int | None:
        tokens = self._alphabet.tokenizer.encode_continuation(self._forced_text.decode())
        # A last token is no sure guess: the model may prefer a longer one that runs on past the forced text.
        return tokens[0] if len(tokens) > 1 or len(self._forced_text) > 1 else None

    def after(self, token: int) -> GrammarMatcher:
        piece, known = self._alphabet.tokenizer.pieces[token], vars(self).get("_forced_text", self._known)
        rest = known[len(piece) :] if known.startswith(piece) else b""
        return GrammarMatcher(self._sampler.after(token), self._alphabet, self._telling, rest)

    @cached_property
    def _next_bytes(self) -> Mask:
        return self.allows(self._alphabet.tokens)

    @cached_property
    def _forced_text(self) -> bytes:
        if len(self._known) >= _LONGEST_FORCED // 2:
            return self._known
        alphabet, matcher, text = self._alphabet, self, b""
        while self._telling and len(text) < _LONGEST_FORCED and matcher._next_bytes.sum() == 1:
            index = int(matcher._next_bytes.argmax())
            if alphabet.bytes[index] >= _ASCII or matcher.complete:
                break
            matcher, text = matcher.after(alphabet.tokens[index]), text + bytes([alphabet.bytes[index]])
        return text
