"""Timing several ways of decoding on one prompt. They take turns, so that noise slows them all alike."""

import contextlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ..api.reply import Reply
from ..api.request import Request
from ..api.session import Session
from ..engine.sampling import log_probabilities
from ..loading.pair import Loaded
from ..text.messages import Message
from .statistics import Stretch

_TURN_TOKENS = 6
_STRETCHES = 4


@dataclass(frozen=True, eq=False)
class Way:
    """One way of decoding."""

    name: str
    target: Loaded
    draft: Loaded | None = None
    plain: bool = False
    relaxed: float | None = None
    options: tuple[str, ...] = ()  # The words that select it in `specdec run`.


class Mark(NamedTuple):
    """How far a run had got after a round."""

    tokens: int
    seconds: float  # The turns of other runs are not counted.


@dataclass
class Run:
    """One way's reply to one prompt, timed round by round."""

    reply: Reply
    marks: list[Mark] = field(default_factory=list)
    log_probability: float = 0.0

    @property
    def first_token_seconds(self) -> float:
        return self.marks[0].seconds

    @property
    def tokens(self) -> int:
        return self.marks[-1].tokens if self.marks else 0

    @property
    def seconds(self) -> float:
        return self.marks[-1].seconds if self.marks else 0.0

    @property
    def speed(self) -> float:
        """Tokens a second, after the first token."""
        decode_seconds = self.seconds - self.first_token_seconds
        return (self.tokens - 1) / (decode_seconds or 1.0)

    def stretches(self) -> list[Stretch]:
        """Divide the reply after its first token into stretches of equally many tokens."""
        ends = np.linspace(1, self.tokens, _STRETCHES + 1)
        tokens, seconds = np.array(self.marks).T
        return list(zip(np.diff(ends), np.diff(np.interp(ends, tokens, seconds))))

    def advance_to(self, tokens: int) -> None:
        while not self.reply.finish_reason and self.tokens < tokens:
            started = perf_counter()
            picks = next(self.reply.rounds()).round.picks
            elapsed = perf_counter() - started
            self.marks.append(Mark(self.tokens + len(picks), self.seconds + elapsed))
            self.log_probability += sum(float(log_probabilities(pick.logits)[pick.token]) for pick in picks)


def race(
    ways: Sequence[Way], prompt: str | Sequence[Message], request: Request, first: int = 0
) -> dict[Way, Run]:
    """Answer the prompt in every way, a few tokens at a time. `first` picks the way that starts.

    Each way gets a new session, so that no cache or history carries over from an earlier run.
    """
    with contextlib.ExitStack() as stack:
        runs = {}
        for way in ways:
            session = stack.enter_context(contextlib.closing(Session(way.target, way.draft, way.plain)))
            runs[way] = Run(session.submit(replace(request, prompt=prompt, relaxed=way.relaxed)))
        order = deque(runs.values())
        order.rotate(-first)
        goal = 1
        while not all(run.reply.finish_reason for run in order):
            for run in order:
                run.advance_to(goal)
            order.reverse()
            goal += _TURN_TOKENS
    return runs
