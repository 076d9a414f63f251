"""Multi-token prediction: a head that continues from the target's hidden states, for one sequence.

The head takes each token together with the hidden state of the position before it: the target's for the
text, and its own for guesses.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..engine.prefill import common_length, prefill
from ..engine.protocols import Feed, Logits
from ..engine.tree import Node
from .cache import ModelCache, Sizing
from .context import Context, Row, Shape
from .model import Model
from .rollback import CHAIN, Rollback

Hidden = NDArray[np.float32]
_MOST_WAITING = 128  # hidden states held for a head that is not being asked


class Head(ModelCache):
    stepwise = True
    recurrent = False  # a hybrid's head is plain attention

    def __init__(self, model: Model, sizing: Sizing) -> None:
        super().__init__(model, CHAIN, sizing)
        self.target_states: dict[int, Hidden] = {}  # by position, until they have been used
        self._own_states: dict[Node | None, Hidden] = {}

    def follow(self, tokens: list[int]) -> None:
        """Use up the target's states for these tokens, whether or not a drafter has the slot."""
        slot, reserved = self._slots[0], self._slots[0].reserved
        if (length := common_length(slot.tokens, tokens)) < len(tokens):
            slot.rewind(length)
            self.reserve({0: len(tokens)}, len(tokens) // 2)
            slot.reserved = reserved
            prefill(self, 0, tokens)

    def commit(self, slot: int, accepted: list[int]) -> None:
        super().commit(slot, [])  # even a right guess had the head's own state, where text needs the target's

    def _new_context(self, shape: Shape) -> Context:
        context = Context(self.model, replace(shape, head=True))
        context.keep_hidden_states()
        return context

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        nodes, blank = feeds[0].nodes, np.zeros(self.model.hidden_size, np.float32)
        guesses = [node for node in nodes if node.parent]
        text_rows = rows[: len(rows) - len(guesses)]
        states = [self.target_states.get(row.position - 1, blank) for row in text_rows]
        states += [self._own_states[node.parent] for node in guesses]
        logits = self.context.decode(rows, len(nodes), np.stack(states))
        if text_rows:
            self._own_states = {}
            for position in [each for each in self.target_states if each < text_rows[-1].position - 1]:
                del self.target_states[position]
        self._own_states.update(zip(nodes, self.context.hidden_states(len(rows))[len(rows) - len(nodes) :]))
        return logits


class HeadedCache(ModelCache):
    """A target that hands its hidden states to a head. It verifies chains, so a position has one state."""

    def __init__(self, model: Model, rollback: Rollback, sizing: Sizing, head: Head) -> None:
        super().__init__(model, CHAIN if rollback.takes_trees else rollback, sizing)
        self.head = head

    def open(self, tokens: list[int]) -> int:
        self._hand_over()  # the end of the last reply, which the head may not have been asked about
        self.head.target_states.clear()
        return super().open(tokens)

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        if len(self.head.target_states) >= _MOST_WAITING:
            self._hand_over()
        return super().reserve(lengths, spare)

    def _new_context(self, shape: Shape) -> Context:
        context = super()._new_context(shape)
        context.keep_hidden_states()
        return context

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        logits = super()._decode(rows, feeds)
        for row, state in zip(rows, self.context.hidden_states(len(rows))):
            self.head.target_states[row.position] = state
        return logits

    def _hand_over(self) -> None:
        if self.head.target_states:
            self.head.follow(self._slots[0].tokens)
