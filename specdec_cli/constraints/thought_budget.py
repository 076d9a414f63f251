"""Ending a thought that has used up its budget of tokens. Until then, the reply is as it would have been."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..engine.constraint import Matcher
from ..engine.protocols import Logits, Mask
from ..llama.binding.tokenizer import Tokenizer
from ..text.thinking import ReplyFormat
from .marker import Marker
from .thought import starting_with


def within_budget(
    budget: int, reply: Matcher, tokenizer: Tokenizer, reply_format: ReplyFormat, in_thought: bool
) -> Matcher:
    """Return a matcher that follows `reply`, and closes a first thought after this many tokens."""
    unopened = b"" if in_thought else reply_format.opening.strip().encode()
    return _Counting(reply, Marker(reply_format.closing, tokenizer), budget, unopened).settled()


@dataclass
class _Counting:
    inner: Matcher
    closing: Marker
    tokens_left: int
    unopened: bytes  # the part of the opening marker that is still to come
    begun: bytes = b""  # the part of the closing marker that the thought so far ends with

    @property
    def complete(self) -> bool:
        return self.inner.complete

    def allows(self, tokens: Sequence[int]) -> Mask:
        return self.inner.allows(tokens)

    def restrict(self, logits: Logits, count: int) -> Logits:
        return self.inner.restrict(logits, count)

    def forced(self) -> int | None:
        return self.inner.forced()

    def after(self, token: int) -> Matcher:
        inner = self.inner.after(token)
        piece = self.closing.tokenizer.pieces[token]
        if self.unopened:
            if not self.unopened.startswith(piece.strip()):
                return inner  # The reply has no thought.
            return replace(
                self, inner=inner, unopened=self.unopened.removeprefix(piece.strip()).lstrip()
            ).settled()
        text = self.begun + piece
        if self.closing.text in text:
            return inner
        begun = self.closing.begun_at_end(text)
        return replace(self, inner=inner, tokens_left=self.tokens_left - 1, begun=begun).settled()

    def settled(self) -> Matcher:
        """Return this matcher or, if the budget is spent, one that forces the closing marker."""
        if self.unopened or self.begun or self.tokens_left > 0:
            return self
        tokenizer = self.closing.tokenizer
        closing = self.closing.text.decode()
        following = self.inner
        for token in tokenizer.encode_continuation(closing, control=True):
            following = following.after(token)
        return starting_with(closing, following, tokenizer)
