"""Keeping a failure in one reply's constraint or sampling from ending the pass that it shares with others.

The engine calls both in the middle of a step. So they are wrapped: a failure is noted on the reply, the
engine gets a harmless value, and the pool throws that reply's round away when the step is over.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..base.errors import SpecdecError
from ..engine.constraint import Constraint, Matcher
from ..engine.protocols import Logits, Mask
from ..engine.rule import TokenRule
from .failures import UnfitOutput, as_failure
from .reply import Reply


def attempt[T](reply: Reply, work: Callable[[], T], otherwise: T) -> T:
    """Return the result of some of a reply's own work, or `otherwise` if the reply has failed or now does."""
    if reply.failure:
        return otherwise
    try:
        return work()
    except KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # A panic in a Rust library is no Exception.
        reply.fail(as_failure(error))
        return otherwise


def isolate(reply: Reply) -> None:
    """Wrap the reply's constraint and token rule. Call this before the engine gets its sequence."""
    rule = reply.rule
    if rule.constraint:
        rule.constraint = Constraint(_IsolatedMatcher(rule.constraint.at(), reply))
    reply.sequence.rule = _IsolatedRule(reply)


class _IsolatedMatcher:
    def __init__(self, matcher: Matcher, reply: Reply) -> None:
        self._matcher = matcher
        self._reply = reply

    @property
    def complete(self) -> bool:
        return attempt(self._reply, lambda: self._matcher.complete, False)

    def allows(self, tokens: Sequence[int]) -> Mask:
        return attempt(self._reply, lambda: self._matcher.allows(tokens), np.zeros(len(tokens), np.bool_))

    def restrict(self, logits: Logits, count: int) -> Logits:
        return attempt(self._reply, lambda: self._matcher.restrict(logits, count), logits)

    def forced(self) -> int | None:
        return attempt(self._reply, self._matcher.forced, None)

    def after(self, token: int) -> Matcher:
        following = attempt(self._reply, lambda: self._matcher.after(token), self._matcher)
        return _IsolatedMatcher(following, self._reply)


class _IsolatedRule(TokenRule):
    def __init__(self, reply: Reply) -> None:
        super().__init__(**vars(reply.rule))
        self._owner = reply

    def adjusted(self, logits: Logits, text: list[int], path: tuple[int, ...] = (), count: int = 0) -> Logits:
        rule = self._owner.rule
        return attempt(self._owner, lambda: rule.adjusted(logits, text, path, count), logits)

    def pick(self, logits: Logits, position: int) -> int:
        token = attempt(self._owner, lambda: self._pick(logits, position), 0)
        if self._owner.failure:
            raise self._owner.failure  # The engine ends just this sequence on a SpecdecError from here.
        return token

    def _pick(self, logits: Logits, position: int) -> int:
        try:
            return self._owner.rule.pick(logits, position)
        except SpecdecError as error:
            if self.constraint and logits.max() == -np.inf:
                raise UnfitOutput(error.cause, *error.remedies) from None
            raise
