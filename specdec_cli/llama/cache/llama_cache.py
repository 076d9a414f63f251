"""A cache in llama.cpp's own memory, which grows by moving to a larger context."""

from collections.abc import Callable, Sequence

from ...base.errors import OutOfMemory
from ...engine.protocols import Feed, Logits
from ..binding.context import Context, Row
from ..binding.memory import CopyableMemory, StateFiles
from ..binding.model import Model
from .decoder import Decoder, Follower, TokenDecoder
from .llama_slot import LlamaSlot
from .model_cache import ModelCache
from .rollback import Rollback
from .sizing import CELL_BLOCK, Sizing, context_size


class LlamaCache(ModelCache):
    _slots: list[LlamaSlot]

    def __init__(
        self,
        model: Model,
        rollback: Rollback,
        sizing: Sizing,
        cell_invariant: bool = False,
        *,
        decoder: Decoder | None = None,
        follower: Follower | None = None,
    ) -> None:
        super().__init__(model, rollback, sizing, cell_invariant, follower)
        self._decoder = decoder or TokenDecoder(model)
        self._memory: CopyableMemory | None = None
        self.stepwise = self._decoder.stepwise
        self.recurrent = self._decoder.recurrent
        self._slots = [
            LlamaSlot(number, self._spare_ids, self._holders, model, rollback, self.recurrent)
            for number in range(self.slots)
        ]

    @property
    def context(self) -> Context:
        assert self._memory, "reserve() comes first"
        return self._decoder.context

    def guess_budget(self) -> int:
        """llama.cpp gives recurrent sequences of unlike lengths a pass each, so only a lone one guesses."""
        open_slots = [slot for slot in self._slots if slot.reserved]
        return 0 if self.recurrent and len(open_slots) > 1 else super().guess_budget()

    def close(self) -> None:
        if self._memory:
            self._decoder.close()

    @property
    def _files(self) -> StateFiles:
        return self.context.memory

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        return self._decoder.decode(rows, feeds)

    def _grow(self, wanted: int, needed: int) -> None:
        """Move to a larger context. Guesses never cause that, so plain decoding does it at the same token."""
        restore = self._copy_out(wanted)
        old_capacity = self._capacity
        self.close()
        self._memory = None
        self._capacity = 0
        try:
            self._open_largest({wanted, min(needed + CELL_BLOCK, wanted), old_capacity} - {0}, old_capacity)
        finally:
            restored = bool(self._memory and restore and restore(self._memory))
            for slot in self._slots:
                slot.move_to(self._memory, restored)

    def _open_largest(self, capacities: set[int], old_capacity: int) -> None:
        """Other programs may have taken memory since loading. A size that fails is never tried again."""
        for capacity in sorted(capacities, reverse=True):
            size = context_size(self.model, self.rollback, capacity, self.slots)
            try:
                self._memory = self._decoder.open(size)
            except OutOfMemory:
                self._most_cells = max(capacity - CELL_BLOCK - 1, old_capacity)
                if capacity == min(capacities):
                    raise
            else:
                self._follower.context_made(self.context)
                self._capacity = capacity
                self._most_cells = max(self._most_cells, capacity)
                self.takes_trees = self.rollback.takes_trees and not size.compact
                return

    def _copy_out(self, cells: int) -> Callable[[CopyableMemory], bool] | None:
        """Return a function that puts the cached tokens into a new context, if memory allows a copy."""
        if not self._memory:
            return None
        for slot in self._slots:
            slot.branches.drop(self._memory, 0)
        if not (self._holders and self._sizing.can_copy(cells)):
            return None
        if self.slots == 1:  # This leaves out what a sliding window has passed, so it fits a compact cache.
            only_sequence = self._memory.save(0, whole=True)
            return lambda memory: memory.restore(only_sequence, 0, whole=True)
        all_sequences = self._memory.save_all()
        return lambda memory: memory.restore_all(all_sequences)
