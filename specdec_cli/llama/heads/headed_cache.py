"""A target that hands its hidden states to a head, of whichever kind."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...engine.protocols import Feed, Logits
from ..binding.context import Context, Hidden, Row, Shape
from ..binding.library import api
from ..binding.model import Model
from ..cache.model_cache import ModelCache, Sizing
from ..cache.rollback import Rollback
from .head import Head

_MOST_WAITING = 128  # hidden states held for a slot whose head is not being asked


class HeadedCache(ModelCache):
    """The head's slots mirror its own. A guess has its own state, which the head gets if it is accepted."""

    def __init__(
        self, model: Model, rollback: Rollback, sizing: Sizing, head: Head, cell_invariant: bool = False
    ) -> None:
        super().__init__(model, rollback, sizing, cell_invariant)
        self.head, self._last = head, api.llama_model_n_layer(model.handle)
        self._layers = head.model.target_layers or [self._last]  # whose inputs the head reads
        self._trees = defaultdict[int, dict[tuple[int, ...], tuple[int, Hidden]]](dict)  # by slot and path

    def open(self, tokens: list[int]) -> int:
        self._hand_over(least=2)  # the ends of earlier replies, which the head may not have been asked about
        slot, source = self._slot_for(tokens)
        self._start(slot, source, tokens)
        self.head.mirror(slot, source, tokens, self.length(slot))
        return slot

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        self._hand_over(_MOST_WAITING)
        return super().reserve(lengths, spare)

    def commit(self, slot: int, accepted: list[int]) -> None:
        super().commit(slot, accepted)
        tree = self._trees.pop(slot, {})
        paths = (tuple(accepted[:depth]) for depth in range(1, len(accepted) + 1))
        self.head.target_states[slot].update(tree[path] for path in paths if path in tree)

    def release(self, slot: int) -> None:
        super().release(slot)
        self.head.release(slot)

    def forget(self) -> None:
        super().forget()
        self.head.forget()

    def load(self, slot: int, path: Path, tokens: list[int]) -> bool:
        self.head.rewind(slot, 0)
        self.head.target_states[slot].clear()
        return super().load(slot, path, tokens)

    def _new_context(self, shape: Shape) -> Context:
        context = super()._new_context(shape)
        for layer in self._layers:
            if layer == self._last:
                context.keep_hidden_states(of_all_rows=True)
            else:
                context.keep_layer_input(layer)
        return context

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        logits, context = super()._decode(rows, feeds), self.context
        parts = (
            context.hidden_states(len(rows)) if each == self._last else context.layer_input(each, len(rows))
            for each in self._layers
        )
        # Each row is copied, so that one which is kept does not keep its whole batch.
        states = zip((row.position for row in rows), map(np.copy, np.hstack([*parts])))
        for feed in feeds:
            self.head.target_states[feed.slot].update(next(states) for _ in feed.text)
        for feed in feeds:
            for node, (position, state) in zip(feed.nodes, states):
                if node.parent:
                    self._trees[feed.slot][node.path] = position, state
                else:
                    self.head.target_states[feed.slot][position] = state
        return logits

    def _hand_over(self, least: int) -> None:
        for slot, states in enumerate(self.head.target_states):
            if len(states) >= least:
                self.head.follow(slot, self._slots[slot].tokens)
