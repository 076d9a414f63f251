"""A model with its cache, as the engine's `Cache`. Its slots share the cells, which grow in number."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from ...engine.prefill import common_length
from ...engine.protocols import Feed, Logits
from ..binding.context import Context, Row, batch_rows
from ..binding.memory import StateFiles
from ..binding.model import Model
from .branches import SpareIds
from .decoder import Follower
from .rollback import Rollback
from .sizing import CELL_BLOCK, Sizing, context_size
from .slot import Slot


class ModelCache(ABC):
    """`engine/protocols.py` says what each public method promises. Subclasses bring the memory."""

    stepwise = False
    expert_bytes = 0
    attention_seconds = 0.0
    recurrent: bool
    _slots: Sequence[Slot[Any]]

    def __init__(
        self,
        model: Model,
        rollback: Rollback,
        sizing: Sizing,
        cell_invariant: bool,
        follower: Follower | None,
    ) -> None:
        """`cell_invariant` says that the logits do not depend on where a sequence's cells lie.

        Only then can an accepted branch stay cached, and only then may there be several slots.
        """
        self.model = model
        self.rollback = rollback
        self._sizing = sizing
        self._cell_invariant = cell_invariant
        self._follower = follower or Follower()

        smallest = context_size(model, rollback, 0, sizing.slots)
        self.slots = sizing.slots
        self.limit = sizing.limit
        self.batch_rows = batch_rows(model)
        self.batch_nodes = smallest.outputs
        self.takes_trees = rollback.takes_trees

        self._capacity = 0  # There is no context until the first `reserve`.
        self._most_cells = sizing.most_cells
        self._releases = 0
        self._holders = Counter[int]()  # for each cell with a committed token, how many slots have it
        self._spare_ids = SpareIds(range(self.slots, smallest.sequences))

    @property
    @abstractmethod
    def context(self) -> Context: ...

    @property
    def most_slots(self) -> float:
        """How many slots the memory comfortably holds, if each takes some even when it has few tokens."""
        return math.inf

    def length(self, slot: int) -> int:
        return len(self._slots[slot].tokens)

    def reserved(self, slot: int) -> int:
        """The length that the slot may reach without asking. It is 0 unless the slot is open."""
        return self._slots[slot].reserved

    def reusable(self, tokens: list[int], owner: str = "") -> int:
        lengths = (slot.reusable(tokens[:-1]) for slot in self._slots if slot.owner == owner)
        return max(lengths, default=0)

    def chunk(self, slot: int, tokens: list[int]) -> int:
        return min(self._slots[slot].chunk(tokens), self.batch_rows)

    def guess_room(self, slot: int) -> int:
        most = min(self.rollback.most_guesses, self.limit - self._slots[slot].reserved)
        return most - self._slots[slot].branches.guesses

    def guess_budget(self) -> int:
        guesses = sum(slot.branches.guesses for slot in self._slots)
        return min(self._free_cells(), self.batch_nodes - 1) - guesses

    def has_room_for(self, tokens: int) -> bool:
        cells_in_use = set[int]().union(*(slot.cells for slot in self._slots if slot.reserved))
        return len(cells_in_use) + tokens <= min(self._sizing.comfortable_cells, self._most_cells)

    def open(self, tokens: list[int], owner: str = "") -> int:
        self._follower.between_rounds([slot.tokens for slot in self._slots], opening=True)
        slot, source = self._choose_slot(tokens, owner)
        if self._slots[slot].owner != owner:
            self._empty(self._slots[slot])
            self._slots[slot].owner = owner
        self.open_from(slot, source, tokens)
        self._follower.opened(slot, source, tokens, self.length(slot))
        return slot

    def open_from(self, slot: int, source: int, tokens: list[int]) -> None:
        """Open this very slot, with as many of the tokens as the slot `source` has."""
        start = tokens[:-1]
        kindred = (other for other in self._slots if other.owner == self._slots[slot].owner)
        parting = max(common_length(other.tokens, start) for other in kindred)
        if slot != source:
            self._slots[slot].share(self._slots[source], self._slots[source].shareable(start))
        self._slots[slot].turn_to(tokens, parting)

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        self._follower.between_rounds([slot.tokens for slot in self._slots], opening=False)
        before = {slot: self._slots[slot].reserved for slot in lengths}
        self.set_reserved(lengths)
        self._evict_idle_slots()
        needed = self._capacity - self._free_cells()
        if needed <= min(self._capacity, self._most_cells):
            return True
        self.set_reserved(before)
        if needed > self._most_cells:
            return False
        with_spare = -(-(needed + spare) // CELL_BLOCK) * CELL_BLOCK
        wanted = max(with_spare, self._capacity * 3 // 2, self._sizing.least_cells)
        self._grow(min(wanted, self._most_cells), needed)
        return self.reserve(lengths, spare)  # It may have got less than it wanted, or lost shared cells.

    def set_reserved(self, lengths: Mapping[int, int]) -> None:
        """Unlike `reserve`, this makes no room."""
        for slot, length in lengths.items():
            self._slots[slot].reserved = length

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        slots = [self._slots[feed.slot] for feed in feeds]
        text_rows: list[Row] = []
        node_rows: list[Row] = []
        try:
            for slot, feed in zip(slots, feeds):
                of_text, of_nodes = slot.rows(feed.text, feed.nodes)
                text_rows += of_text
                node_rows += of_nodes
            rows = text_rows + node_rows
            logits = self._decode(rows, feeds)
            self._follower.evaluated(self.context, rows, feeds)
        except BaseException:
            for slot in slots:
                slot.rewind(len(slot.tokens), interrupted=True)
            raise
        if hook := self.context.hook:
            self.expert_bytes = hook.take_expert_bytes()
            self.attention_seconds = hook.take_attention_seconds()
        for slot, feed in zip(slots, feeds):
            slot.evaluated(feed.text, feed.nodes)
        bounds = accumulate((len(feed.nodes) for feed in feeds), initial=0)
        return [logits[start:end] for start, end in pairwise(bounds)]

    def commit(self, slot: int, accepted: list[int]) -> None:
        if self._slots[slot].branches.in_round:
            self._slots[slot].commit(accepted, keep_branch=self._cell_invariant)
            self._follower.committed(slot, accepted)

    def release(self, slot: int) -> None:
        self.commit(slot, [])
        self._releases += 1
        self._slots[slot].reserved = 0
        self._slots[slot].released_at = self._releases
        self._follower.released(slot)

    def rewind(self, slot: int, length: int) -> None:
        """Go back to this many tokens or, where the model cannot, to the latest point before."""
        self._slots[slot].rewind(length)

    def save(self, slot: int, path: Path) -> int:
        """Write the slot's state to a file. Return its size, or 0 after a failure."""
        return self._files.save_file(slot, path, self._slots[slot].tokens)

    def load(self, slot: int, path: Path, tokens: list[int]) -> bool:
        """Start the slot again from a file that `save` wrote. It must have reserved room for the tokens."""
        self._follower.emptied(slot)
        return self._slots[slot].load(tokens, lambda: self._files.load_file(slot, path, tokens))

    def forget(self) -> None:
        """Empty every slot."""
        for slot in self._slots:
            self._empty(slot)

    @abstractmethod
    def close(self) -> None: ...

    @property
    @abstractmethod
    def _files(self) -> StateFiles: ...

    @abstractmethod
    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        """The rows are those of all the feeds' texts, and then those of all their nodes."""

    @abstractmethod
    def _grow(self, wanted: int, needed: int) -> None:
        """Raise the capacity to `wanted` or, if memory does not allow that, lower `_most_cells`."""

    def _empty(self, slot: Slot[Any]) -> None:
        slot.rewind(0)
        self._follower.emptied(slot.id)

    def _choose_slot(self, tokens: list[int], owner: str) -> tuple[int, int]:
        """Return the slot to open, and the one that has the most of these tokens."""
        idle = [slot for slot in self._slots if not slot.reserved]
        shared = {slot: slot.reusable(tokens[:-1]) for slot in self._slots if slot.owner == owner}
        if not shared:
            oldest = min(idle, key=lambda slot: slot.released_at)
            return oldest.id, oldest.id
        source = max(shared, key=lambda slot: (shared[slot], not slot.reserved))
        # A slot that holds much else is left as it is, in case its own sequence comes back.
        holds_much_else = 2 * shared[source] < len(source.tokens)
        if source.reserved or (holds_much_else and len(idle) > 1):
            others = (slot for slot in idle if slot is not source)
            return min(others, key=lambda slot: slot.released_at).id, source.id
        return source.id, source.id

    def _free_cells(self) -> int:
        """Count the cells that are neither committed nor reserved. It is negative if too many are."""
        reserved = sum(max(slot.reserved - len(slot.tokens), 0) for slot in self._slots)
        return self._capacity - len(self._holders) - reserved

    def _evict_idle_slots(self) -> None:
        """Empty idle slots, the oldest first, until the open ones have their room."""
        for slot in sorted(self._slots, key=lambda slot: slot.released_at):
            if self._free_cells() >= 0:
                return
            if not slot.reserved:
                slot.rewind(0)
