"""A head with its own cache, whose slots follow those of the target's cache."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...engine.prefill import prefill
from ...engine.protocols import Feed
from ..binding.context import Context, Row
from ..binding.library import api
from ..binding.model import Model
from ..binding.shortlist import with_shortlist
from ..cache.decoder import Follower
from ..cache.llama_cache import LlamaCache
from ..cache.rollback import CHAIN, TREE, Rollback
from ..cache.sizing import Sizing
from .block_decoder import BlockDecoder
from .step_decoder import StepDecoder
from .step_layers import EagleLayers, MultiTokenLayers
from .target_states import TargetStates

_MOST_WAITING = 128  # The head reads a slot's states once it has this many, even if no drafter is asking.


class Head(Follower):
    """Give this to the target's cache as its follower. It keeps each sequence in the same slot."""

    def __init__(self, model: Model, target: Model, target_rollback: Rollback, sizing: Sizing) -> None:
        model = with_shortlist(model)
        self._last_layer = api.llama_model_n_layer(target.handle)
        self._read_layers = model.target_layers or [self._last_layer]  # The head reads their inputs.
        self._states = TargetStates(sizing.slots, target.hidden_size * len(self._read_layers))
        rollback = TREE if target_rollback.takes_trees else CHAIN
        self.decoder: StepDecoder | BlockDecoder
        match model.metadata("general.architecture"):
            case "dflash":
                self.decoder = BlockDecoder(model, target, self._states)
                sizing = replace(sizing, limit=sizing.limit + self.decoder.block)
                rollback = CHAIN
            case "eagle3":
                self.decoder = StepDecoder(EagleLayers(model, target), self._states)
            case _:
                self.decoder = StepDecoder(MultiTokenLayers(model), self._states)
        self.cache = LlamaCache(model, rollback, sizing, decoder=self.decoder)

    def read(self, slot: int, tokens: list[int]) -> None:
        """Bring the slot up to these tokens, which uses up the target's states for them."""
        reserved = self.cache.reserved(slot)
        is_behind = self.cache.length(slot) < len(tokens)
        if is_behind and self.cache.reserve({slot: max(reserved, len(tokens))}, len(tokens) // 2):
            prefill(self.cache, slot, tokens)
            self.cache.set_reserved({slot: reserved})
        self._states.keep_only(slot, len(tokens) - 1)

    def context_made(self, context: Context) -> None:
        for layer in self._read_layers:
            if layer == self._last_layer:
                context.keep_hidden_states(of_all_rows=True)
            else:
                context.keep_layer_input(layer)

    def between_rounds(self, texts: Sequence[list[int]], opening: bool) -> None:
        # A new sequence may start from the end of an earlier reply, which the head has not read yet.
        least = 2 if opening else _MOST_WAITING
        for slot, tokens in enumerate(texts):
            if self._states.count(slot) >= least:
                self.read(slot, tokens)

    def opened(self, slot: int, source: int, tokens: list[int], cached: int) -> None:
        if slot != source:
            self._states.clear(slot)
        self.cache.open_from(slot, source, tokens)
        self._states.keep_only(slot, self.cache.length(slot) - self.decoder.lag, cached)

    def evaluated(self, context: Context, rows: list[Row], feeds: Sequence[Feed]) -> None:
        parts = []
        for layer in self._read_layers:
            if layer == self._last_layer:
                parts.append(context.hidden_states(len(rows)))
            else:
                parts.append(context.layer_input(layer, len(rows)))
        self._states.add(rows, feeds, np.hstack(parts))

    def committed(self, slot: int, accepted: list[int]) -> None:
        self._states.commit(slot, accepted)
        # Even a right guess was read with the head's own state, and text must be read with the target's.
        self.cache.commit(slot, [])

    def released(self, slot: int) -> None:
        self.cache.release(slot)

    def emptied(self, slot: int) -> None:
        self.cache.rewind(slot, 0)
        self._states.clear(slot)
