"""Decoding under a GBNF grammar. llama.cpp's own sampler says what is allowed, so it means the same here.

That sampler takes milliseconds over a whole vocabulary, so it is asked only about tokens that can matter.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..engine.protocols import Logits, Mask
from ..engine.sampling import top_tokens
from ..llama.grammar import GrammarSampler
from ..llama.tokenizer import Tokenizer

_NOT_SYNTAX = re.compile(r'"(\\.|[^"\\])*"|\[(\\.|[^\]\\])*\]|#.*')  # strings, classes and comments
_ASCII = 128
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
        self._first = np.array([piece[0] if piece else 0 for piece in pieces], np.uint8)
        self._first[tokenizer.end_tokens] = 0

    def starting_with(self, allowed: Mask) -> Mask:
        """The tokens that are not ruled out, given which of `tokens` are allowed."""
        possible = np.ones(256, bool)
        # The first byte of a longer character can be refused alone, and yet be allowed with the rest.
        possible[self.bytes] = allowed | (self.bytes >= _ASCII)
        return possible.take(self._first)

    def matcher(self, grammar: str) -> "GrammarMatcher":
        names_tokens = "<" in _NOT_SYNTAX.sub("", grammar)  # those are allowed by id, whatever they spell
        return GrammarMatcher(GrammarSampler.parse(self.tokenizer, grammar), self, not names_tokens)


class GrammarMatcher:
    def __init__(
        self, sampler: GrammarSampler, alphabet: Alphabet, by_text: bool, known: bytes = b""
    ) -> None:
        """`known` is text that an earlier matcher found must come next."""
        self._sampler, self._alphabet, self._by_text, self._known = sampler, alphabet, by_text, known

    @property
    def complete(self) -> bool:
        return bool(self.allows(self._alphabet.tokenizer.end_tokens[:1])[0])

    def allows(self, tokens: Sequence[int]) -> Mask:
        return self._sampler.allows(tokens)

    def restrict(self, logits: Logits, count: int) -> Logits:
        if self._by_text:
            logits = np.where(self._alphabet.starting_with(self._next_bytes), logits, -np.inf)
        asked = 4 * count
        while True:
            tokens = (
                top_tokens(logits, asked) if asked < len(logits) // 16 else np.flatnonzero(logits > -np.inf)
            )
            allowed = tokens[self._sampler.allows(tokens)]
            if len(allowed) >= count or len(tokens) != asked:
                break
            asked *= 16
        restricted = np.full_like(logits, -np.inf)
        restricted[allowed] = logits[allowed]
        return restricted

    def forced(self) -> int | None:
        tokens = self._alphabet.tokenizer.encode_continuation(self._forced_text.decode())
        # A last token is no sure guess: the model may prefer a longer one that runs on past the forced text.
        return tokens[0] if len(tokens) > 1 or len(self._forced_text) > 1 else None

    def after(self, token: int) -> "GrammarMatcher":
        piece, known = self._alphabet.tokenizer.pieces[token], vars(self).get("_forced_text", self._known)
        rest = known[len(piece) :] if known.startswith(piece) else b""
        return GrammarMatcher(self._sampler.after(token), self._alphabet, self._by_text, rest)

    @cached_property
    def _next_bytes(self) -> Mask:
        return self.allows(self._alphabet.tokens)

    @cached_property
    def _forced_text(self) -> bytes:
        if len(self._known) >= _LONGEST_FORCED // 2:
            return self._known
        alphabet, matcher, text = self._alphabet, self, b""
        while self._by_text and len(text) < _LONGEST_FORCED and matcher._next_bytes.sum() == 1:
            index = int(matcher._next_bytes.argmax())
            if alphabet.bytes[index] >= _ASCII or matcher.complete:
                break
            matcher, text = matcher.after(alphabet.tokens[index]), text + bytes([alphabet.bytes[index]])
        return text
