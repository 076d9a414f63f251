"""A model with its cache, as the engine's `Cache`: slots that share one llama.cpp context, which grows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

from ...base.errors import OutOfMemory
from ...engine.protocols import MAX_WIDTH, Feed, Logits
from ..binding.context import Context, Row, Shape, batch_rows
from ..binding.model import Model
from .branches import SpareIds
from .rollback import Rollback
from .slot import Slot, longest_full_window

_CELL_BLOCK = 256  # llama.cpp rounds a context up to this


@dataclass(frozen=True)
class Sizing:
    limit: int  # tokens in one sequence
    affordable: int = 0  # cells that memory holds, if that is known
    portable: bool = True  # whether cached tokens stay valid in a context of another size
    slots: int = 1
    least_cells: int = 0  # room in which sequences that have ended stay cached

    @property
    def most_cells(self) -> int:
        longest = min(self.limit, self.affordable or self.limit)
        return self.limit if self.slots == 1 else max(longest, self.affordable // 2)

    @property
    def comfortable_cells(self) -> int:
        """Sequences are admitted up to here, which leaves them room to grow and the machine to others."""
        return self.affordable // 4

    def can_copy(self, cells: int) -> bool:
        return self.portable and 2 * cells <= self.affordable


def context_shape(model: Model, rollback: Rollback, cells: int, slots: int = 1) -> Shape:
    """Branches would each need a window of their own, so a long text in a compact cache takes only chains."""
    outputs, compact = MAX_WIDTH * min(slots, 2), slots == 1 and cells > longest_full_window(model)
    ids = slots + (outputs - 1) * (rollback.takes_trees and not compact)
    return Shape(max(cells, _CELL_BLOCK), ids, rollback.snapshots, outputs, compact=compact)


class ModelCache:
    stepwise = False

    def __init__(
        self, model: Model, rollback: Rollback, sizing: Sizing, cell_invariant: bool = False
    ) -> None:
        """Only if logits do not depend on where cells lie can a branch stay cached, or slots be several."""
        self.model, self.rollback, self._sizing, self._cell_invariant = (
            model,
            rollback,
            sizing,
            cell_invariant,
        )
        self.slots, self.limit, self.takes_trees = sizing.slots, sizing.limit, rollback.takes_trees
        shape = context_shape(model, rollback, 0, self.slots)
        self.batch_rows, self.batch_nodes, self._most_cells = (
            batch_rows(model),
            shape.outputs,
            sizing.most_cells,
        )
        self._context: Context | None = None
        self._capacity = self._releases = 0
        self._holders: Counter[int] = Counter()
        spare_ids = SpareIds(range(self.slots, shape.sequences))
        self._slots = [
            Slot(each, spare_ids, model, rollback, self.recurrent, self._holders)
            for each in range(self.slots)
        ]

    @property
    def recurrent(self) -> bool:
        return self.model.recurrent

    @property
    def context(self) -> Context:
        assert self._context, "reserve() comes first"
        return self._context

    def length(self, slot: int) -> int:
        return len(self._slots[slot].tokens)

    def reusable(self, tokens: list[int]) -> int:
        return min(max(slot.reusable(tokens) for slot in self._slots), len(tokens) - 1)

    def chunk(self, slot: int, tokens: list[int]) -> int:
        return min(self._slots[slot].chunk(tokens), self.batch_rows)

    def guess_room(self, slot: int) -> int:
        most = min(self.rollback.most_guesses, self.limit - self._slots[slot].reserved)
        return most - self._slots[slot].branches.guesses

    def guess_budget(self) -> int:
        return min(self._free_cells(), self.batch_nodes - 1) - sum(
            slot.branches.guesses for slot in self._slots
        )

    def has_room_for(self, tokens: int) -> bool:
        in_use = set[int]().union(*(slot.cells for slot in self._slots if slot.reserved))
        return len(in_use) + tokens <= min(self._sizing.comfortable_cells, self._most_cells)

    def open(self, tokens: list[int]) -> int:
        slot, source = self._slot_for(tokens)
        self._start(slot, source, tokens)
        return slot

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        before = {slot: self._slots[slot].reserved for slot in lengths}
        self._set_reserved(lengths)
        if self._free_cells() < 0:
            for slot in sorted(self._slots, key=lambda each: each.released_at):
                if not slot.reserved and self._free_cells() < 0:
                    slot.rewind(0)
        needed = self._capacity - self._free_cells()
        if needed > self._most_cells:
            self._set_reserved(before)
            return False
        if needed > self._capacity:
            wanted = max(-(-(needed + spare) // _CELL_BLOCK) * _CELL_BLOCK, self._capacity * 3 // 2)
            self._grow(min(max(wanted, self._sizing.least_cells), self._most_cells), needed)
            self._set_reserved(before)
            return self.reserve(lengths, spare)  # it may have got less than it wanted, or lost shared cells
        return True

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        slots = [self._slots[feed.slot] for feed in feeds]
        try:
            texts, trees = zip(*(slot.rows(feed.text, feed.nodes) for slot, feed in zip(slots, feeds)))
            logits = self._decode([row for rows in (*texts, *trees) for row in rows], feeds)
        except BaseException:
            for slot in slots:
                slot.rewind(len(slot.tokens), interrupted=True)
            raise
        for slot, feed in zip(slots, feeds):
            slot.evaluated(feed.text, feed.nodes)
        return [logits[start:end] for start, end in pairwise([0, *accumulate(map(len, trees))])]

    def commit(self, slot: int, accepted: list[int]) -> None:
        self._slots[slot].commit(accepted, keep_branch=self._cell_invariant)

    def release(self, slot: int) -> None:
        if self._slots[slot].branches.in_round:
            self.commit(slot, [])
        self._releases += 1
        self._slots[slot].reserved, self._slots[slot].released_at = 0, self._releases

    def rewind(self, slot: int, length: int) -> None:
        self._slots[slot].rewind(length)

    def save(self, slot: int, path: Path) -> int:
        return self.context.save_file(slot, path, self._slots[slot].tokens)

    def load(self, slot: int, path: Path, tokens: list[int]) -> bool:
        """The slot must have reserved room for the tokens."""
        return self._slots[slot].load(path, tokens)

    def forget(self) -> None:
        for slot in self._slots:
            slot.rewind(0)

    def close(self) -> None:
        if self._context:
            self._context.close()

    def _slot_for(self, tokens: list[int]) -> tuple[int, int]:
        """The slot to take, and the one that has the most of these tokens."""
        idle = [slot for slot in self._slots if not slot.reserved]
        lengths = {slot: slot.reusable(tokens[:-1]) for slot in self._slots}
        slot = source = max(self._slots, key=lambda each: (lengths[each], not each.reserved))
        # A slot that holds much else is left as it is, in case its own sequence comes back.
        if source.reserved or (len(idle) > 1 and 2 * lengths[source] < len(source.tokens)):
            slot = min((each for each in idle if each is not source), key=lambda each: each.released_at)
        return slot.id, source.id

    def _start(self, slot: int, source: int, tokens: list[int]) -> None:
        if slot != source:
            self._slots[slot].share(self._slots[source], self._slots[source].reusable(tokens[:-1]))
        self._slots[slot].turn_to(tokens)

    def _new_context(self, shape: Shape) -> Context:
        return Context(self.model, shape)

    def _decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        """The last rows are the feeds' nodes."""
        return self.context.decode(rows, sum(len(feed.nodes) for feed in feeds))

    def _free_cells(self) -> int:
        """Those that are neither committed nor reserved."""
        reserved = sum(max(slot.reserved - len(slot.tokens), 0) for slot in self._slots)
        return self._capacity - len(self._holders) - reserved

    def _set_reserved(self, lengths: Mapping[int, int]) -> None:
        for slot, length in lengths.items():
            self._slots[slot].reserved = length

    def _grow(self, wanted: int, needed: int) -> None:
        """Move to a larger context. Guesses never cause that, so plain decoding does it at the same token.

        Where memory has gone to other programs since loading, it takes less, and never tries that size again.
        """
        for slot in self._slots if self._context else ():
            slot.branches.drop(self.context, 0)
        restore, before = self._saved(wanted), self._capacity
        self.close()
        self._context, self._capacity = None, 0
        try:
            for capacity in sorted({wanted, min(needed + _CELL_BLOCK, wanted), before} - {0}, reverse=True):
                try:
                    self._context = self._new_context(
                        context_shape(self.model, self.rollback, capacity, self.slots)
                    )
                except OutOfMemory as error:
                    failure, self._most_cells = error, max(capacity - _CELL_BLOCK - 1, before)
                else:
                    self._capacity, self._most_cells = capacity, max(self._most_cells, capacity)
                    self.takes_trees = self.rollback.takes_trees and not self._context.shape.compact
                    return
            raise failure
        finally:
            restored = bool(self._context and restore and restore(self._context))
            for slot in self._slots:
                slot.move_to(self._context, restored)

    def _saved(self, cells: int) -> Callable[[Context], bool] | None:
        """What puts the cached tokens into a new context, if memory allows a copy."""
        if not (self._holders and self._sizing.can_copy(cells)):
            return None
        if self.slots == 1:  # this leaves out what a sliding window has passed, so it fits a compact cache
            alone = self.context.save(0, whole=True)
            return lambda context: context.restore(alone, 0, whole=True)
        state = self.context.save_all()
        return lambda context: context.restore_all(state)
