"""The target's hidden states, held from the pass that made them until a head has read them."""

import math
from collections.abc import Sequence

import numpy as np

from ...engine.protocols import Feed
from ..binding.context import Hidden, Row
from ..binding.memory import Memory


class TargetStates:
    def __init__(self, slots: int, width: int) -> None:
        self.blank: Hidden = np.zeros(width, np.float32)
        self._of_text: list[dict[int, Hidden]] = [{} for _ in range(slots)]  # by position
        # A guess's state joins the text's if the guess is accepted. These are by path, with the position.
        self._of_guesses: list[dict[tuple[int, ...], tuple[int, Hidden]]] = [{} for _ in range(slots)]

    def count(self, slot: int) -> int:
        return len(self._of_text[slot])

    def at(self, slot: int, position: int) -> Hidden:
        """A state that was never computed, as before the first token, reads as zeros."""
        return self._of_text[slot].get(position, self.blank)

    def add(self, rows: list[Row], feeds: Sequence[Feed], states: Hidden) -> None:
        """The rows are those of all the feeds' texts, and then those of all their nodes."""
        # Each state is copied, so that one which is kept does not keep its whole batch in memory.
        remaining = ((row.position, state.copy()) for row, state in zip(rows, states))
        for feed in feeds:
            for _, (position, state) in zip(feed.text, remaining):
                self._of_text[feed.slot][position] = state
        for feed in feeds:
            for node, (position, state) in zip(feed.nodes, remaining):
                if node.parent:
                    self._of_guesses[feed.slot][node.path] = (position, state)
                else:
                    self._of_text[feed.slot][position] = state

    def commit(self, slot: int, accepted: list[int]) -> None:
        guesses = self._of_guesses[slot]
        for depth in range(1, len(accepted) + 1):
            if found := guesses.get(tuple(accepted[:depth])):
                position, state = found
                self._of_text[slot][position] = state
        guesses.clear()

    def keep_only(self, slot: int, start: int, end: float = math.inf) -> None:
        states = self._of_text[slot].items()
        self._of_text[slot] = {position: state for position, state in states if start <= position < end}

    def keep_last(self, slot: int) -> None:
        self.keep_only(slot, max(self._of_text[slot], default=0))

    def clear(self, slot: int) -> None:
        self._of_text[slot].clear()

    def take_for_text(
        self, memory: Memory, rows: list[Row], feeds: Sequence[Feed], lag: int, starts_blank: bool = False
    ) -> tuple[list[Row], Hidden]:
        """Return the text rows that a head can read, and for each the state from `lag` positions before.

        A head's sequence begins at the first row that has a state, which after a prompt cache is not the
        first of the text. With `starts_blank`, the first of the text needs none. A later gap gets zeros.
        """
        readable = []
        states = []
        remaining = iter(rows)
        for feed in feeds:
            has_begun = memory.first_position(feed.slot) >= 0
            for _, row in zip(feed.text, remaining):
                has_state = row.position - lag in self._of_text[feed.slot]
                has_begun = has_begun or has_state or (starts_blank and row.position == 0)
                if has_begun:
                    readable.append(row)
                    states.append(self.at(feed.slot, row.position - lag))
                self._of_text[feed.slot].pop(row.position - lag, None)
        return readable, np.array(states)
