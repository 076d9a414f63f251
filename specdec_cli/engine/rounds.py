"""What a round did, and the totals over many."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from .protocols import Logits
from .tree import Node

TARGET = "target"


class Pick(NamedTuple):
    token: int
    guess: Node | None  # the guess that it confirmed
    changed: bool  # relaxed acceptance took it in place of the target's own token
    logits: Logits  # what it was picked from; valid until the next round

    @property
    def source(self) -> str:
        return self.guess.source if self.guess else TARGET


class Round(NamedTuple):
    guesses: list[Node]
    picks: list[Pick]
    draft_seconds: float
    verify_seconds: float
    pick_seconds: float


@dataclass
class Statistics:
    rounds: int = 0
    changed: int = 0
    drafted_by_source: Counter[str] = field(default_factory=Counter)
    accepted_by_source: Counter[str] = field(default_factory=Counter)
    tried_by_depth: Counter[int] = field(default_factory=Counter)  # rounds with a guess that deep
    accepted_by_depth: Counter[int] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("draft", "verify", "pick"), 0.0))

    @property
    def drafted(self) -> int:
        return self.drafted_by_source.total()

    @property
    def accepted(self) -> int:
        return self.accepted_by_source.total()

    def add(self, round_: Round) -> None:
        if self.rounds:  # the first round's time is the prompt's
            self.seconds["draft"] += round_.draft_seconds
            self.seconds["verify"] += round_.verify_seconds
            self.seconds["pick"] += round_.pick_seconds
        self.rounds += 1
        for guess in round_.guesses:
            self.drafted_by_source[guess.source] += 1
        self.tried_by_depth.update({guess.depth for guess in round_.guesses})
        for pick in round_.picks:
            self.changed += pick.changed
            if pick.guess:
                self.accepted_by_source[pick.source] += 1
                self.accepted_by_depth[pick.guess.depth] += 1
