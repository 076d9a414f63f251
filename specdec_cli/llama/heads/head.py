"""A head with its own cache, whose slots follow those of the target's cache."""

from collections.abc import Sequence
from dataclasses import replace

from ...engine.prefill import prefill
from ..binding.model import Model
from ..cache.llama_cache import LlamaCache
from ..cache.rollback import CHAIN, TREE, Rollback
from ..cache.sizing import Sizing
from .block_decoder import BlockDecoder
from .state_follower import StateFollower
from .step_decoder import StepDecoder
from .step_layers import EagleLayers, MultiTokenLayers

_MOST_WAITING = 128  # The head reads a slot's states once it has this many, even if no drafter is asking.


class Head(StateFollower):
    """Give this to the target's cache as its follower. It keeps each sequence in the same slot."""

    def __init__(self, model: Model, target: Model, target_rollback: Rollback, sizing: Sizing) -> None:
        super().__init__(model, target, sizing.slots)
        self.model = model
        # The layer of Qwen4's head has sparse attention, whose blocks llama.cpp cannot form along a tree.
        takes_trees = target_rollback.takes_trees and model.architecture != "qwen4exp"
        rollback = TREE if takes_trees else CHAIN
        self.decoder: StepDecoder | BlockDecoder
        match model.architecture:
            case "dflash":
                self.decoder = BlockDecoder(model, target, self.states)
                sizing = replace(sizing, limit=sizing.limit + self.decoder.block)
                rollback = CHAIN
            case "eagle3":
                self.decoder = StepDecoder(EagleLayers(model, target), self.states)
            case _:
                self.decoder = StepDecoder(MultiTokenLayers(model), self.states)
        self.cache = LlamaCache(model, rollback, sizing, decoder=self.decoder)

    def read(self, slot: int, tokens: list[int]) -> None:
        """Bring the slot up to these tokens, which uses up the target's states for them."""
        reserved = self.cache.reserved(slot)
        is_behind = self.cache.length(slot) < len(tokens)
        if is_behind and self.cache.reserve({slot: max(reserved, len(tokens))}, len(tokens) // 2):
            prefill(self.cache, slot, tokens)
            self.cache.set_reserved({slot: reserved})
        self.states.keep_only(slot, len(tokens) - 1)

    def close(self) -> None:
        self.cache.close()

    def between_rounds(self, texts: Sequence[list[int]], opening: bool) -> None:
        # A new sequence may start from the end of an earlier reply, which the head has not read yet.
        least = 2 if opening else _MOST_WAITING
        for slot, tokens in enumerate(texts):
            if self.states.count(slot) >= least:
                self.read(slot, tokens)

    def opened(self, slot: int, source: int, tokens: list[int], cached: int) -> None:
        if slot != source:
            self.states.clear(slot)
        self.cache.open_from(slot, source, tokens)
        self.states.keep_only(slot, self.cache.length(slot) - self.decoder.lag, cached)

    def committed(self, slot: int, accepted: list[int]) -> None:
        super().committed(slot, accepted)
        # Even a right guess was read with the head's own state, and text must be read with the target's.
        self.cache.commit(slot, [])

    def released(self, slot: int) -> None:
        self.cache.release(slot)

    def emptied(self, slot: int) -> None:
        self.cache.rewind(slot, 0)
        super().emptied(slot)
