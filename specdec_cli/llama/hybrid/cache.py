"""The cache for a hybrid whose memory is ours. It takes trees, and shares passes between sequences."""

from collections import Counter
from collections.abc import Sequence

from ...base.errors import OutOfMemory
from ...engine.prefill import common_length
from ...engine.protocols import Feed, Logits
from ..binding.context import Context, Row
from ..binding.memory import StateFiles
from ..binding.model import Model
from ..cache.branches import Branches, SpareIds
from ..cache.checkpoints import checkpoint_lengths
from ..cache.decoder import Follower
from ..cache.model_cache import ModelCache
from ..cache.rollback import REPLAY
from ..cache.sizing import Sizing
from ..cache.slot import Slot
from .context import HybridContext
from .memory import HybridMemory

_WORTH_A_CHECKPOINT = 8  # tokens that it would save the next prompt


class HybridSlot(Slot[HybridMemory]):
    def __init__(self, sequence_id: int, spare_ids: SpareIds, holders: Counter[int], model: Model) -> None:
        super().__init__(sequence_id, Branches(sequence_id, spare_ids, windowed=False), holders)
        self._ends_turn = model.tokenizer.ends_reply

    def reusable(self, tokens: list[int]) -> int:
        length = common_length(self.tokens, tokens)
        if not length:
            return 0
        if self.reserved:
            return self.memory.shareable(self.id, length)
        return self.memory.resumable(self.id, length)

    def turn_to(self, tokens: list[int], parting: int) -> None:
        self.rewind(common_length(self.tokens, tokens[:-1]))
        lengths = checkpoint_lengths(tokens, len(self.tokens), self._ends_turn, parting, _WORTH_A_CHECKPOINT)
        self.memory.want_checkpoints(self.id, lengths)
        self.reserved = len(tokens)

    def share(self, source: Slot[HybridMemory], length: int) -> None:
        if length and (length := self.memory.shareable(source.id, length)):
            self.memory.keep_state(source.id, length)
        super().share(source, length)

    def _truncate_memory(self, length: int, interrupted: bool) -> int:
        reached = self.memory.resumable(self.id, length)
        self.memory.truncate(self.id, reached)
        return reached


class HybridCache(ModelCache):
    recurrent = True

    def __init__(self, model: Model, sizing: Sizing, follower: Follower | None = None) -> None:
        super().__init__(model, REPLAY, sizing, cell_invariant=True, follower=follower)
        self._hybrid = HybridContext(model, self.slots, self.batch_nodes)
        self._follower.context_made(self.context)
        self._slots = [
            HybridSlot(number, self._spare_ids, self._holders, model) for number in range(self.slots)
        ]
        for slot in self._slots:
            slot.memory = self._hybrid.memory

    @property
    def context(self) -> Context:
        return self._hybrid.context

    @property
    def most_slots(self) -> float:
        return max(self._sizing.comfortable_cells // self._hybrid.memory.slot_cells, 1)

    def close(self) -> None:
        self._hybrid.close()

    @property
    def _files(self) -> StateFiles:
        return self._hybrid.memory

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        is_guess = [node.parent is not None for feed in feeds for node in feed.nodes]
        is_text = [False] * (len(rows) - len(is_guess))
        return self._hybrid.decode(rows, is_text + is_guess, outputs=len(is_guess))

    def _grow(self, wanted: int, needed: int) -> None:
        try:
            self._hybrid.memory.grow(wanted)
        except MemoryError:
            if not self._capacity:
                raise OutOfMemory(f"no cache of {wanted} tokens could be made") from None
            self._most_cells = max(self._capacity, (needed + wanted) // 2 - 1)
        else:
            self._capacity = wanted
