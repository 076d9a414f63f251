"""Heads that guess one token at a time: a model's multi-token (NextN) layers, and EAGLE-3."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ...engine.protocols import Feed, Logits
from ...engine.tree import Node
from ..binding.context import Context, ContextSize, Hidden, Row
from ..binding.memory import CopyableMemory
from .target_states import TargetStates

_MOST_TEXT_BESIDE_GUESSES = 4


class StepLayers(Protocol):
    """The layers of one kind of head. Each row comes with a state for the position before it."""

    context: Context
    starts_blank: bool  # whether the head was trained to read a text's first token with a state of zeros

    def open(self, size: ContextSize) -> CopyableMemory: ...

    def from_target(self, states: Hidden) -> Hidden:
        """Turn the target's states into the kind that the head itself gives."""

    def read(self, rows: list[Row], states: Hidden) -> None:
        """Put rows of text into the cache."""

    def guess(self, rows: list[Row], states: Hidden, depths: list[int]) -> tuple[Logits, Hidden]:
        """Return each row's logits, and its state for the next step."""

    def close(self) -> None: ...


class StepDecoder:
    """Text and roots are read with the target's states. A guess goes on from the head's own state."""

    stepwise = True
    recurrent = False  # Even a hybrid's head is plain attention.
    lag = 1  # A token is read with the target's state from this many positions before it.

    def __init__(self, layers: StepLayers, target_states: TargetStates) -> None:
        self._layers = layers
        self._target_states = target_states
        self._own_states: dict[int, dict[Node, Hidden]] = {}  # for each slot, after each node of this round

    @property
    def context(self) -> Context:
        return self._layers.context

    def open(self, size: ContextSize) -> CopyableMemory:
        return self._layers.open(size)

    def close(self) -> None:
        self._layers.close()

    def decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        text_rows, text_states = self._target_states.take_for_text(
            self.context.memory, rows, feeds, self.lag, self._layers.starts_blank
        )
        nodes = [(feed.slot, node) for feed in feeds for node in feed.nodes]
        # llama.cpp mixes up the states when only some rows are outputs. So a few rows of text get logits
        # that nobody reads, and more get a pass of their own.
        room = min(_MOST_TEXT_BESIDE_GUESSES, self.context.size.outputs - len(nodes)) if nodes else 0
        if len(text_rows) > room:
            self._layers.read(text_rows, self._layers.from_target(text_states))
            text_rows = []
        if not nodes:
            return np.empty((0, 0), np.float32)
        node_rows = rows[-len(nodes) :]
        depths = [0] * len(text_rows) + [node.depth for _, node in nodes]
        inputs = self._inputs(node_rows, nodes)
        if text_rows:
            inputs = np.vstack([self._layers.from_target(text_states), inputs])
        logits, states = self._layers.guess(text_rows + node_rows, inputs, depths)
        for (slot, node), state in zip(nodes, states[len(text_rows) :]):
            if not node.parent:
                self._own_states[slot] = {}
            self._own_states[slot][node] = state
        return logits[len(text_rows) :]

    def _inputs(self, rows: list[Row], nodes: list[tuple[int, Node]]) -> Hidden:
        of_roots = [
            self._target_states.at(slot, row.position - self.lag)
            for row, (slot, node) in zip(rows, nodes)
            if not node.parent
        ]
        converted = iter(self._layers.from_target(np.array(of_roots)) if of_roots else ())
        return np.array(
            [self._own_states[slot][node.parent] if node.parent else next(converted) for slot, node in nodes]
        )
