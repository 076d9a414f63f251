"""The recurrent states of a hybrid's sequences, and the steps that take them through a batch.

States and records belong to cells. The state after any token is the nearest stored state before it, with
the records of the tokens between replayed. See `kernels/recurrence.py` for the terms.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...kernels.recurrence import LEVELS, REPLAY

type Buffer = NDArray[np.uint8]

_CACHE_LINE = 64


@dataclass
class StoredState:
    buffer: Buffer
    length: int  # of the text that it follows
    is_checkpoint: bool  # A checkpoint is never written to again. Any other state moves on with its text.


class WalkRow(NamedTuple):
    number: int  # in the batch
    cell: int
    parent: int | None  # the cell of the token before it
    length: int  # of the text up to and including it
    is_guess: bool
    is_checkpoint: bool


@dataclass
class PassPlan:
    """The steps of a pass, and what will have been stored once it has succeeded."""

    steps: list[tuple[int, int, int, int]] = field(default_factory=list)
    walk_bounds: list[int] = field(default_factory=lambda: [0])
    states: dict[int, StoredState] = field(default_factory=dict)
    records: dict[int, Buffer] = field(default_factory=dict)
    replayed: list[Buffer] = field(default_factory=list)  # records that the pass reads for the last time


class _Buffers:
    """Buffers of one size. Freed ones are used again, since the first touch of new memory is slow."""

    def __init__(self, size: int, most_spare: int) -> None:
        self._size = size
        self._most_spare = most_spare
        self._spare: list[Buffer] = []

    def take(self) -> Buffer:
        if self._spare:
            return self._spare.pop()
        memory = np.empty(self._size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        return memory[start : start + self._size]

    def give_back(self, buffer: Buffer) -> None:
        if len(self._spare) < self._most_spare:
            self._spare.append(buffer)


class RecurrentStates:
    def __init__(self, state_bytes: int, record_bytes: int) -> None:
        self.stored: dict[int, StoredState] = {}  # by the cell of the last token, with the oldest first
        self._records: dict[int, Buffer] = {}  # by cell
        self._zeros = np.zeros(state_bytes, np.uint8)  # It is only ever read, so it takes no memory.
        self._state_buffers = _Buffers(state_bytes, most_spare=2)
        self._record_buffers = _Buffers(record_bytes, most_spare=2 * LEVELS)

    def replay_start(self, cells: Sequence[int], length: int) -> int | None:
        """The length from which records lead to the state after `length` tokens, or None if it is lost."""
        while length and cells[length - 1] in self._records:
            length -= 1
        return length if not length or cells[length - 1] in self.stored else None

    def latest_stored(self, cells: Sequence[int], length: int) -> int:
        """The greatest length up to this one that has a stored state."""
        lengths = (
            state.length
            for cell, state in self.stored.items()
            if state.length <= length and cells[state.length - 1] == cell
        )
        return max(lengths, default=0)

    def add(self, cell: int, length: int) -> Buffer:
        """Return the buffer of a new checkpoint, for the caller to fill."""
        self.stored[cell] = StoredState(self._state_buffers.take(), length, is_checkpoint=True)
        return self.stored[cell].buffer

    def drop_freed(self, is_in_use: Callable[[int], bool]) -> None:
        for cell in [cell for cell in self.stored if not is_in_use(cell)]:
            self._state_buffers.give_back(self.stored.pop(cell).buffer)
        for cell in [cell for cell in self._records if not is_in_use(cell)]:
            self._record_buffers.give_back(self._records.pop(cell))

    def drop_oldest(self, needed: Collection[int], most_others: int) -> None:
        others = [cell for cell in self.stored if cell not in needed]
        for cell in others[: max(len(others) - most_others, 0)]:
            self._state_buffers.give_back(self.stored.pop(cell).buffer)

    def plan_walk(self, plan: PassPlan, cells: Sequence[int], rows: list[WalkRow]) -> None:
        """Add the steps for one tree of rows, whose text rows come first. `cells` lead to the first row."""
        length = rows[0].length - 1
        start = self.replay_start(cells, length)
        assert start is not None, "a slot goes back only to where a state is known"
        base = self.stored[cells[start - 1]] if start else None
        source = (base.buffer if base else self._zeros).ctypes.data
        replayed = cells[start:length]
        text = [row for row in rows if not row.is_guess]
        if text:
            # These are given up now, since a pass that fails may leave a state half updated.
            own = self.stored.pop(cells[start - 1]).buffer if base and not base.is_checkpoint else None
            source = self._plan_text(plan, source, own, replayed, text)
        else:
            for cell in replayed:
                plan.steps.append((REPLAY, self._records[cell].ctypes.data, source, 0))
                source = 0
        self._plan_guesses(plan, source, rows[len(text) :])
        plan.walk_bounds.append(len(plan.steps))

    def finish(self, plan: PassPlan) -> None:
        """Call this after the pass has succeeded."""
        self.stored |= plan.states
        self._records |= plan.records
        for record in plan.replayed:
            self._record_buffers.give_back(record)

    def _plan_text(
        self, plan: PassPlan, source: int, own: Buffer | None, replayed: Sequence[int], rows: list[WalkRow]
    ) -> int:
        """Take a stored state through accepted guesses and new text. Return the address of the result."""
        buffer = self._state_buffers.take() if own is None else own
        target: int = buffer.ctypes.data
        for cell in replayed:
            plan.replayed.append(self._records.pop(cell))
            plan.steps.append((REPLAY, plan.replayed[-1].ctypes.data, source, target))
            source = target
        for row in rows:
            plan.steps.append((row.number, 0, source, target))
            source = target
            if row.is_checkpoint or row is rows[-1]:
                plan.states[row.cell] = StoredState(buffer, row.length, row.is_checkpoint)
            if row.is_checkpoint and row is not rows[-1]:
                buffer = self._state_buffers.take()
                target = buffer.ctypes.data
        return target

    def _plan_guesses(self, plan: PassPlan, start: int, rows: list[WalkRow]) -> None:
        """A state's last child overwrites its level, so that a walk touches few levels."""
        children = Counter(row.parent for row in rows)
        state_after: dict[int | None, int] = {}
        free_levels = [level for level in reversed(range(LEVELS)) if level != start]
        for row in rows:
            source = state_after.get(row.parent, start)
            children[row.parent] -= 1
            is_last_reader = not children[row.parent] and source < LEVELS
            target = source if is_last_reader else free_levels.pop()
            record = plan.records[row.cell] = self._record_buffers.take()
            plan.steps.append((row.number, record.ctypes.data, source, target))
            if children[row.cell]:
                state_after[row.cell] = target
            else:
                free_levels.append(target)
