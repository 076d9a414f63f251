"""What a round did, and the totals over many."""

from collections import Counter
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from ..base.errors import SpecdecError
from .protocols import Logits
from .tree import Node

TARGET = "target"


class Pick(NamedTuple):
    token: int
    guess: Node | None  # the guess that it confirmed
    changed: bool  # relaxed acceptance took it in place of the target's own token
    logits: Logits  # what it was picked from; valid until the next round
    raw_logits: Logits  # the same before penalties and constraints

    @property
    def source(self) -> str:
        return self.guess.source if self.guess else TARGET


class Seconds(NamedTuple):
    """The time that each part of a step took. All the sequences in the step share it."""

    draft: float = 0.0
    verify: float = 0.0
    pick: float = 0.0


class Round(NamedTuple):
    """What one step did for one sequence."""

    root: Node
    guesses: list[Node]
    picks: list[Pick]
    first: bool  # whether this round evaluated the end of the prompt
    seconds: Seconds = Seconds()
    error: SpecdecError | None = None  # why nothing more can be picked

    @property
    def accepted(self) -> list[int]:
        """The picks that a cache should now hold. The last one is the next round's root."""
        return [pick.token for pick in self.picks[:-1]]


@dataclass
class Statistics:
    rounds: int = 0
    changed: int = 0
    drafted_by_source: Counter[str] = field(default_factory=Counter)
    accepted_by_source: Counter[str] = field(default_factory=Counter)
    tried_by_depth: Counter[int] = field(default_factory=Counter)  # rounds with a guess that deep
    accepted_by_depth: Counter[int] = field(default_factory=Counter)
    seconds: Seconds = field(default_factory=Seconds)

    @property
    def drafted(self) -> int:
        return self.drafted_by_source.total()

    @property
    def accepted(self) -> int:
        return self.accepted_by_source.total()

    def add(self, round_: Round) -> None:
        if not round_.first:  # The first round's time counts as the prompt's.
            self.seconds = Seconds(*map(add, self.seconds, round_.seconds, strict=True))
        self.rounds += 1
        for guess in round_.guesses:
            self.drafted_by_source[guess.source] += 1
        self.tried_by_depth.update({guess.depth for guess in round_.guesses})
        for pick in round_.picks:
            if pick.changed:
                self.changed += 1
            if pick.guess:
                self.accepted_by_source[pick.source] += 1
                self.accepted_by_depth[pick.guess.depth] += 1
