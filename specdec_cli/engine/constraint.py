"""Which tokens may come next: after the reply so far, and after any path of guesses beyond it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from .protocols import Logits, Mask


class Matcher(Protocol):
    """One point in a constrained reply. It never changes, so guesses leave no trace."""

    @property
    def complete(self) -> bool:
        """Whether the reply may end here."""

    def allows(self, tokens: Sequence[int]) -> Mask: ...

    def restrict(self, logits: Logits, count: int) -> Logits:
        """Set all that is not allowed to minus infinity. Allowed tokens past the best `count` may go too."""

    def forced(self) -> int | None:
        """The token that begins the text that must follow, if there is such text."""

    def after(self, token: int) -> Matcher:
        """Return the matcher that follows this token, which must be an allowed one."""


class MaskMatcher:
    """A base class for matchers that know all their allowed tokens at once."""

    @property
    def mask(self) -> Mask:
        raise NotImplementedError

    def allows(self, tokens: Sequence[int]) -> Mask:
        return self.mask[list(tokens)]

    def restrict(self, logits: Logits, count: int) -> Logits:
        return np.where(self.mask, logits, -np.inf)


class Constraint:
    """The matchers of one reply, by the path of guesses that leads to each from the reply's end."""

    def __init__(self, start: Matcher) -> None:
        self._matchers: dict[tuple[int, ...], Matcher] = {(): start}

    def at(self, path: tuple[int, ...] = ()) -> Matcher:
        if path not in self._matchers:
            self._matchers[path] = self.at(path[:-1]).after(path[-1])
        return self._matchers[path]

    def advance(self, token: int) -> None:
        """Add a picked token to the reply, and keep only the paths that begin with it."""
        self.at((token,))
        self._matchers = {
            path[1:]: matcher for path, matcher in self._matchers.items() if path[:1] == (token,)
        }
