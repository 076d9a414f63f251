"""Timing several ways of decoding on one prompt. They take turns, so that all meet the same machine."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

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
    name: str
    target: Loaded
    draft: Loaded | None = None
    plain: bool = False
    relaxed: float | None = None
    options: tuple[str, ...] = ()  # what selects it in `specdec run`


@dataclass
class Run:
    reply: Reply
    marks: list[tuple[int, float]] = field(default_factory=list)  # tokens picked, and this run's own seconds
    log_probability: float = 0.0

    @property
    def first_token_seconds(self) -> float:
        return self.marks[0][1]

    @property
    def tokens(self) -> int:
        return self.marks[-1][0] if self.marks else 0

    @property
    def speed(self) -> float:
        return (self.tokens - 1) / (self.marks[-1][1] - self.first_token_seconds or 1.0)

    def stretches(self) -> list[Stretch]:
        """The time after the first token, in parts of equal length."""
        ends = np.linspace(1, self.tokens, _STRETCHES + 1)
        tokens, seconds = np.array(self.marks).T
        return list(zip(np.diff(ends), np.diff(np.interp(ends, tokens, seconds))))

    def advance_to(self, tokens: int) -> None:
        while not self.reply.finish_reason and self.tokens < tokens:
            started = perf_counter()
            picks = next(self.reply.rounds()).round.picks
            seconds = perf_counter() - started + (self.marks[-1][1] if self.marks else 0.0)
            self.marks.append((self.tokens + len(picks), seconds))
            self.log_probability += sum(float(log_probabilities(pick.logits)[pick.token]) for pick in picks)


def race(
    ways: Sequence[Way], prompt: str | Sequence[Message], request: Request, first: int = 0
) -> dict[Way, Run]:
    """Each way gets a new session, so that no cache or history carries over from an earlier run."""
    with contextlib.ExitStack() as stack:
        runs = {}
        for way in ways:
            session = stack.enter_context(contextlib.closing(Session(way.target, way.draft, way.plain)))
            runs[way] = Run(session.submit(replace(request, prompt=prompt, relaxed=way.relaxed)))
        order, goal = [*runs.values()], 1
        order = order[first % len(order) :] + order[: first % len(order)]
        while not all(run.reply.finish_reason for run in order):
            for run in order:
                run.advance_to(goal)
            order.reverse()
            goal += _TURN_TOKENS
    return runs
