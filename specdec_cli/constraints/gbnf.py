"""Decoding under a GBNF grammar.

A whole vocabulary takes milliseconds to walk, so the grammar is asked only about tokens that can matter.
"""

import contextlib
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..base.errors import SpecdecError
from ..engine.constraint import Matcher
from ..engine.protocols import Logits, Mask
from ..engine.sampling import Tokens, top_tokens
from ..llama.binding.tokenizer import Tokenizer
from . import gbnf_syntax
from .gbnf_automaton import MAX_STEPS, Automaton, State, TooMuchWork

_ASCII = 128
_FEW = 256  # With no more tokens than this, asking about them all is quicker than ranking them.
_LONGEST_FORCED = 24  # Forced text is read ahead by at most this many characters.


class Alphabet:
    """A vocabulary by first byte: if "a" is not allowed, no token that starts with it is."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.end_tokens = set(tokenizer.end_tokens)
        first = np.array([piece[0] if piece else 0 for piece in tokenizer.pieces], np.uint8)
        first[tokenizer.end_tokens] = 0
        self._by_first_byte = [np.flatnonzero(first == byte) for byte in range(256)]

    def starting_with(self, first_bytes: list[int]) -> Tokens:
        """Return the tokens that start with one of these bytes, and those that end a reply."""
        return np.concatenate([self._by_first_byte[byte] for byte in (0, *first_bytes)])

    def matcher(self, source: str) -> GrammarMatcher:
        grammar = gbnf_syntax.parse(source, self.tokenizer)
        automaton = Automaton()
        try:
            start = automaton.start(grammar.root)
        except TooMuchWork:
            raise SpecdecError(
                f"the grammar can begin in so many ways that it passes the limit of {MAX_STEPS:,} steps",
                "take out what its alternatives have in common",
            ) from None
        return GrammarMatcher(_Reader(grammar, automaton, self), start)


class _Reader:
    """Reads one model's tokens by one grammar."""

    def __init__(self, grammar: gbnf_syntax.Grammar, automaton: Automaton, alphabet: Alphabet) -> None:
        self.automaton = automaton
        self.alphabet = alphabet
        self._pieces = alphabet.tokenizer.pieces
        self._grammar = grammar

    def allows(self, state: State, token: int) -> bool:
        if token in self.alphabet.end_tokens:
            return state.complete
        if not self._pieces[token]:
            return False
        return self._as_text(state, token) is not None or (state.awaits_token and state.takes_token(token))

    def after(self, state: State, token: int) -> State | None:
        if token in self.alphabet.end_tokens:
            return state
        return state.after_token(token, self._as_text(state, token))

    def _as_text(self, state: State, token: int) -> State | None:
        if self._grammar.has_token_rules and self._grammar.named_tokens.has_any(token, token):
            return None
        return state.after_text(self._pieces[token])


class GrammarMatcher:
    """One point in a grammar. Where that takes too much work, nothing is allowed, and the reply fails."""

    def __init__(self, reader: _Reader, state: State | None) -> None:
        self._reader = reader
        self._state = state
        self.complete = state is not None and state.complete

    def allows(self, tokens: Sequence[int]) -> Mask:
        self._reader.automaton.begin_question()
        try:
            return self._allows(np.asarray(tokens, np.intp))
        except TooMuchWork:
            return np.zeros(len(tokens), bool)

    def restrict(self, logits: Logits, count: int) -> Logits:
        self._reader.automaton.begin_question()
        restricted = np.full_like(logits, -np.inf)
        try:
            allowed = self._best_allowed(logits, count)
        except TooMuchWork:
            return restricted
        restricted[allowed] = logits[allowed]
        return restricted

    def forced(self) -> int | None:
        text = self._forced_text
        # One character is a poor guess, since the model may prefer a longer token that starts with it.
        if len(text) < 2:
            return None
        tokens = self._reader.alphabet.tokenizer.encode_continuation(text.decode())
        return tokens[0] if tokens else None

    def after(self, token: int) -> Matcher:
        self._reader.automaton.begin_question()
        try:
            state = None if self._state is None else self._reader.after(self._state, token)
        except TooMuchWork:
            state = None
        return GrammarMatcher(self._reader, state)

    def _allows(self, tokens: Tokens) -> Mask:
        if self._state is None:
            return np.zeros(len(tokens), bool)
        return np.array([self._reader.allows(self._state, token) for token in tokens.tolist()], bool)

    def _best_allowed(self, logits: Logits, count: int) -> Tokens:
        """Return at least the best `count` allowed tokens, by asking about ever more of the likeliest."""
        if self._state is None:
            return np.empty(0, np.intp)
        if self._state.awaits_token:
            tokens = np.arange(len(logits))
        else:
            tokens = self._reader.alphabet.starting_with(self._state.next_bytes)
        scores = logits[tokens]
        asked = 2 * count
        while True:
            ask_all = len(tokens) <= max(4 * asked, _FEW)
            best = tokens if ask_all else tokens[top_tokens(scores, asked)]
            allowed: Tokens = best[self._allows(best)]
            if ask_all or len(allowed) >= count or len(best) != asked:
                return allowed
            asked *= 8

    @cached_property
    def _forced_text(self) -> bytes:
        self._reader.automaton.begin_question()
        state = self._state
        text = b""
        with contextlib.suppress(TooMuchWork):
            while state is not None and len(text) < _LONGEST_FORCED:
                if state.complete or state.awaits_token or len(state.next_bytes) != 1:
                    break
                [byte] = state.next_bytes
                if byte >= _ASCII:
                    break
                text += bytes([byte])
                state = state[byte]
        return text
