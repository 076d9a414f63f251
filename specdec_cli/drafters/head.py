"""Guesses from a head that reads the target's hidden states."""

from collections.abc import Mapping
from time import perf_counter

from ..engine.drafter import Place
from ..engine.protocols import Feed, Logits
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities
from ..llama.heads.head import BlockHead
from .model import ModelDrafter
from .view import View


class HeadDrafter(ModelDrafter):
    """A head has each sequence in the slot that the target has it in."""

    _windowed = False

    def _view(self, sequence: Sequence) -> View:
        view = super()._view(sequence)
        view.slot = sequence.slot
        return view

    def _release(self, view: View) -> None:
        pass


class BlockDrafter(HeadDrafter):
    """Its first step in a round guesses at every depth, whatever the path, so that further steps are free."""

    _cache: BlockHead
    _blocks: Mapping[Sequence, Logits] = {}  # of this round

    @property
    def depths_a_step(self) -> int:
        return 1 if self._blocks else self._cache.block - 1

    def step_seconds(self, nodes: int) -> float:
        return 0.0 if self._blocks else nodes * self._costs.seconds(1)

    def affordable(self, places: list[Place]) -> list[Place]:
        if self._blocks:
            return [each for each in places if each.node.depth < len(self._blocks.get(each.sequence, ()))]
        return [each for each in places if not each.node.parent][
            : self._cache.batch_nodes // self._cache.block
        ]

    def propose(self, places: list[Place]) -> list[Probabilities]:
        if not self._blocks:
            texts = {sequence.slot: sequence.tokens for sequence, _ in places}
            feeds = [
                Feed(slot, text[self._cache.length(slot) : -1], [Node(text[-1])])
                for slot, text in texts.items()
            ]
            started = perf_counter()
            self._blocks = dict(zip((each.sequence for each in places), self._cache.evaluate(feeds)))
            self._costs.observe(1, (perf_counter() - started) / len(feeds))
        return [self._proposal(*each, self._blocks[each.sequence][each.node.depth]) for each in places]

    def commit(self, sequence: Sequence, accepted: list[int]) -> None:
        self._blocks = {}

    def forget(self, sequence: Sequence) -> None:
        super().forget(sequence)
        self._blocks = {}
