"""What goes before a constrained answer: a free thought, and the markers that must surround it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..engine.constraint import MaskMatcher, Matcher
from ..engine.protocols import Logits, Mask
from ..llama.binding.tokenizer import Tokenizer
from ..text.thinking import ReplyFormat


def after_thought(
    answer: Matcher, tokenizer: Tokenizer, reply_format: ReplyFormat, in_thought: bool
) -> Matcher:
    """A model that opens its own thought may also go straight to the answer, unless that needs a header."""
    then = starting_with(reply_format.gap, answer, tokenizer)
    thought = _Thought(_Ending(reply_format.closing.encode(), then, tokenizer), b"")
    if in_thought:
        return thought
    opened = starting_with(reply_format.opening, thought, tokenizer)
    return opened if reply_format.header else Either(opened, answer)


def starting_with(text: str, then: Matcher, tokenizer: Tokenizer) -> Matcher:
    for token in reversed(tokenizer.encode_continuation(text, control=True)):
        then = _Fixed(token, then)
    return then


def overrunning(marker: bytes, begun: bytes, tokenizer: Tokenizer) -> list[int]:
    """The tokens that, after this start of a marker, would complete it and run on."""
    return [token for token, piece in enumerate(tokenizer.pieces) if marker in (begun + piece)[:-1]]


def begun_at_end(marker: bytes, text: bytes) -> bytes:
    """The longest start of the marker that the text ends with."""
    return next(text[start:] for start in range(len(text) + 1) if marker.startswith(text[start:]))


class Anything:
    """No constraint at all."""

    complete = True

    def allows(self, tokens: Sequence[int]) -> Mask:
        return np.ones(len(tokens), bool)

    def restrict(self, logits: Logits, count: int) -> Logits:
        return logits

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Matcher:
        return self


@dataclass
class _Fixed:
    token: int
    then: Matcher
    complete = False

    def allows(self, tokens: Sequence[int]) -> Mask:
        return np.asarray(np.equal(tokens, self.token))

    def restrict(self, logits: Logits, count: int) -> Logits:
        restricted = np.full_like(logits, -np.inf)
        restricted[self.token] = max(logits[self.token], -1e9)
        return restricted

    def forced(self) -> int:
        return self.token

    def after(self, token: int) -> Matcher:
        return self.then


@dataclass
class Either:
    first: Matcher
    second: Matcher

    @property
    def complete(self) -> bool:
        return self.second.complete

    def allows(self, tokens: Sequence[int]) -> Mask:
        return self.first.allows(tokens) | self.second.allows(tokens)

    def restrict(self, logits: Logits, count: int) -> Logits:
        return np.maximum(self.first.restrict(logits, count), self.second.restrict(logits, count))

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Matcher:
        return (self.first if self.first.allows([token])[0] else self.second).after(token)


@dataclass
class _Ending:
    """The marker that ends a thought. It counts however the model spells it, as in the text stream."""

    marker: bytes
    then: Matcher
    tokenizer: Tokenizer
    masks: dict[bytes, Mask] = field(default_factory=dict)

    def mask(self, begun: bytes) -> Mask:
        """All tokens but those that end the reply, or that run on past the marker and so into the answer."""
        if begun not in self.masks:
            mask = np.ones(self.tokenizer.size, bool)
            mask[overrunning(self.marker, begun, self.tokenizer)] = False
            mask[self.tokenizer.end_tokens] = False
            self.masks[begun] = mask
        return self.masks[begun]


@dataclass
class _Thought(MaskMatcher):
    ending: _Ending
    begun: bytes  # the part of the ending marker that the thought so far ends with
    complete = False

    @property
    def mask(self) -> Mask:
        return self.ending.mask(self.begun)

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Matcher:
        text, marker = self.begun + self.ending.tokenizer.pieces[token], self.ending.marker
        if text.endswith(marker):
            return self.ending.then
        return _Thought(self.ending, begun_at_end(marker, text))
