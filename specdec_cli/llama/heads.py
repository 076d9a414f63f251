"""Multi-token prediction: a head that continues from the target's hidden states.

The head reads each token together with the hidden state of the position before it: the target's for the
text, and its own for guesses.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..engine.protocols import Logits, Progress
from ..engine.tree import Node
from .cache import CachedModel, Rollback, Sizing
from .context import Context, Row, Shape
from .model import Model

Hidden = NDArray[np.float32]
_MOST_WAITING = 128  # hidden states held for a head that is not being asked


class Head(CachedModel):
    stepwise = True

    def __init__(self, model: Model, sizing: Sizing) -> None:
        super().__init__(model, Rollback.CHAIN, sizing)
        self.recurrent = False  # a hybrid's head is plain attention
        self.target_states: dict[int, Hidden] = {}  # by position, until they have been read
        self._own_states: dict[Node | None, Hidden] = {}
        self._text_rows = 0  # how many positions were read with the target's states

    def _new_context(self, shape: Shape) -> Context:
        context = Context(self.model, replace(shape, head=True))
        context.keep_hidden_states()
        return context

    def _reusable(self, cached: list[int], text: list[int]) -> int:
        # Even a right guess was read with the head's own state, where the text needs the target's.
        return min(super()._reusable(cached, text), max(self._text_rows - self._settled, 0))

    def _run(self, rows: list[Row], nodes: Sequence[Node]) -> Logits:
        guesses = [node for node in nodes if node.parent]
        text_rows, blank = rows[: len(rows) - len(guesses)], np.zeros(self.model.hidden_size, np.float32)
        if text_rows:
            self._own_states, self._text_rows = {}, text_rows[-1].position + 1
        states = [self.target_states.get(row.position - 1, blank) for row in text_rows]
        states += [self._own_states[node.parent] for node in guesses]
        logits = self.context.decode(rows, len(nodes), np.stack(states))
        self._own_states.update(zip(nodes, self.context.hidden_states(len(rows))[len(rows) - len(nodes) :]))
        for position in [each for each in self.target_states if each < self._text_rows - 2]:
            del self.target_states[position]
        return logits


class HeadedModel(CachedModel):
    """A target that hands its hidden states to a head. It verifies chains, so a position has one state."""

    def __init__(self, model: Model, rollback: Rollback, sizing: Sizing, head: Head) -> None:
        super().__init__(model, Rollback.CHAIN if rollback is Rollback.TREE else rollback, sizing)
        self.head = head

    def read(self, text: list[int], progress: Progress | None = None, whole: bool = False) -> None:
        self._hand_over()  # the end of the last reply, which the head may not have been asked about
        self.head.target_states.clear()
        super().read(text, progress, whole)

    def forget(self) -> None:
        super().forget()
        self.head.target_states.clear()

    def _new_context(self, shape: Shape) -> Context:
        context = super()._new_context(shape)
        context.keep_hidden_states()
        return context

    def _run(self, rows: list[Row], nodes: Sequence[Node]) -> Logits:
        if len(self.head.target_states) >= _MOST_WAITING:
            self._hand_over()
        logits = super()._run(rows, nodes)
        for row, state in zip(rows, self.context.hidden_states(len(rows))):
            self.head.target_states[row.position] = state
        return logits

    def _hand_over(self) -> None:
        if self.head.target_states and self._settled:
            self.head.read(self._cached[: self._settled], whole=True)
