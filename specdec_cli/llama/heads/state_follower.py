"""What every head does beside the target's cache: it collects the hidden states of the target's passes."""

from collections.abc import Sequence

import numpy as np

from ...engine.protocols import Feed
from ..binding.context import Context, Row
from ..binding.library import api
from ..binding.model import Model
from ..cache.decoder import Follower
from .target_states import TargetStates


class StateFollower(Follower):
    def __init__(self, head: Model, target: Model, slots: int) -> None:
        self._last_layer = api.llama_model_n_layer(target.handle)
        self._read_layers = head.target_layers or [self._last_layer]  # The head reads their inputs.
        self.states = TargetStates(slots, target.hidden_size * len(self._read_layers))

    def context_made(self, context: Context) -> None:
        for layer in self._read_layers:
            if layer == self._last_layer:
                context.keep_hidden_states(of_all_rows=True)
            else:
                context.keep_layer_input(layer)

    def evaluated(self, context: Context, rows: list[Row], feeds: Sequence[Feed]) -> None:
        parts = []
        for layer in self._read_layers:
            if layer == self._last_layer:
                parts.append(context.hidden_states(len(rows)))
            else:
                parts.append(context.layer_input(layer, len(rows)))
        self.states.add(rows, feeds, np.hstack(parts))

    def committed(self, slot: int, accepted: list[int]) -> None:
        self.states.commit(slot, accepted)

    def emptied(self, slot: int) -> None:
        self.states.clear(slot)
