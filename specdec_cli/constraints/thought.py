"""What goes before a constrained answer: a free thought, and the markers that must surround it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from ..engine.constraint import MaskMatcher, Matcher
from ..engine.protocols import Logits, Mask
from ..llama.binding.tokenizer import Tokenizer
from ..text.thinking import ReplyFormat
from .marker import Marker

_LOWEST_LOGIT = -1e9  # A token that is forced must not be at minus infinity, or nothing could be picked.


def after_thought(
    answer: Matcher, tokenizer: Tokenizer, reply_format: ReplyFormat, in_thought: bool
) -> Matcher:
    """Return a matcher for a free thought and then the answer. `in_thought` says that the prompt opened it.

    A model that opens its own thought may also go straight to the answer, unless that needs a header.
    """
    thought = rest_of_thought(answer, tokenizer, reply_format)
    if in_thought:
        return thought
    opened = starting_with(reply_format.opening, thought, tokenizer)
    return opened if reply_format.header else Either(opened, answer)


def rest_of_thought(answer: Matcher, tokenizer: Tokenizer, reply_format: ReplyFormat) -> Matcher:
    """Return a matcher for a thought that is already open, and then the answer."""
    then = starting_with(reply_format.gap, answer, tokenizer)
    return _Thought(_Ending(Marker(reply_format.closing, tokenizer), then), b"")


def starting_with(text: str, then: Matcher, tokenizer: Tokenizer) -> Matcher:
    """Return a matcher that forces the tokens of this text, and goes on with `then`."""
    for token in reversed(tokenizer.encode_continuation(text, control=True)):
        then = _Fixed(token, then)
    return then


class Anything:
    """Allows every token."""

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
    """Allows one token, and goes on with `then`."""

    token: int
    then: Matcher
    complete = False

    def allows(self, tokens: Sequence[int]) -> Mask:
        return np.asarray(np.equal(tokens, self.token))

    def restrict(self, logits: Logits, count: int) -> Logits:
        restricted = np.full_like(logits, -np.inf)
        restricted[self.token] = max(logits[self.token], _LOWEST_LOGIT)
        return restricted

    def forced(self) -> int:
        return self.token

    def after(self, token: int) -> Matcher:
        return self.then


@dataclass
class Either:
    """Allows what either matcher allows. The next token chooses one, and the first is preferred."""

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
        chosen = self.first if self.first.allows([token])[0] else self.second
        return chosen.after(token)


@dataclass(eq=False, repr=False)  # One of the choices may lead back here.
class AnyOf:
    """Allows what any of its choices allows. Each stays in play until a token rules it out."""

    choices: list[Matcher]

    @property
    def complete(self) -> bool:
        return any(choice.complete for choice in self.choices)

    def allows(self, tokens: Sequence[int]) -> Mask:
        return reduce(np.logical_or, [choice.allows(tokens) for choice in self.choices])

    def restrict(self, logits: Logits, count: int) -> Logits:
        return reduce(np.maximum, [choice.restrict(logits, count) for choice in self.choices])

    def forced(self) -> int | None:
        tokens = {choice.forced() for choice in self.choices}
        return tokens.pop() if len(tokens) == 1 else None

    def after(self, token: int) -> Matcher:
        fitting = [choice for choice in self.choices if choice.allows([token])[0]] or self.choices[:1]
        following = [choice.after(token) for choice in fitting]
        return following[0] if len(following) == 1 else AnyOf(following)


@dataclass
class _Ending:
    """How a thought ends, and what follows it. All the states of one thought share this."""

    marker: Marker
    then: Matcher
    masks: dict[bytes, Mask] = field(default_factory=dict)

    def mask(self, begun: bytes) -> Mask:
        """Allow all tokens but those that end the reply, or that run on past the marker."""
        if begun not in self.masks:
            tokenizer = self.marker.tokenizer
            mask = np.ones(tokenizer.size, bool)
            mask[self.marker.overruns(begun)] = False
            mask[tokenizer.end_tokens] = False
            self.masks[begun] = mask
        return self.masks[begun]


@dataclass
class _Thought(MaskMatcher):
    """Leaves the text free until the marker that ends a thought."""

    ending: _Ending
    begun: bytes  # the part of the ending marker that the thought so far ends with
    complete = False

    @property
    def mask(self) -> Mask:
        return self.ending.mask(self.begun)

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Matcher:
        marker = self.ending.marker
        text = self.begun + marker.tokenizer.pieces[token]
        if text.endswith(marker.text):
            return self.ending.then
        return _Thought(self.ending, marker.begun_at_end(text))
