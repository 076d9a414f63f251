"""A hybrid's memory of its sequences: their cells, with keys and values, and their recurrent states."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...kernels.visibility import CELLS
from ..binding.context import Row
from ..cache.checkpoints import MOST_PER_PROMPT
from ..cache.state_file import HEADER, MAGIC
from .graph import Cells, HybridGraph, PassInputs
from .states import PassPlan, RecurrentStates, WalkRow


class HybridMemory:
    """It cuts and shares cells as llama.cpp's memory does, but only some lengths can be resumed from."""

    def __init__(self, graph: HybridGraph, slots: int, window: int) -> None:
        self._slots = slots  # The ids below this are the trunks of slots, and the others are branches.
        self._window = window
        self._state_bytes = graph.state_bytes
        self._states = RecurrentStates(graph.state_bytes, graph.record_bytes)
        self._sequences = defaultdict[int, array[int]](partial(array, "i"))  # the cell at each position
        self._wanted_checkpoints: dict[int, set[int]] = {}  # lengths, by sequence
        self._users = np.zeros(0, np.int16)  # for each cell, how many sequences have it
        self._positions = np.zeros(0, np.int32)  # for each cell
        self.tokens = np.zeros(0, np.int32)  # for each cell
        self.cells: dict[str, Cells] = {
            name: np.empty((0, size), np.uint8) for name, size in graph.row_bytes.items()
        }

    @property
    def slot_cells(self) -> float:
        """As how many cells a slot's own state and its checkpoint count."""
        cell_bytes = sum(layer.shape[1] for layer in self.cells.values())
        return 2 * self._state_bytes / max(cell_bytes, 1)

    def grow(self, capacity: int) -> None:
        """New cells take no memory until they are used. Layers move one by one, so little is held twice."""
        capacity = -(-capacity // CELLS) * CELLS
        used = self._used_extent()
        for name, old in self.cells.items():
            new = np.empty((capacity, old.shape[1]), np.uint8)
            new[:used] = old[:used]
            self.cells[name] = new
        self._positions = np.pad(self._positions, (0, capacity - len(self._positions)))
        self.tokens = np.pad(self.tokens, (0, capacity - len(self.tokens)))
        self._users = np.pad(self._users, (0, capacity - len(self._users)))

    def close(self) -> None:
        """Give the memory back now, as its cache may be referred to for longer."""
        self.cells = {}
        self._states = RecurrentStates(0, 0)

    def truncate(self, sequence: int, length: int) -> bool:
        cells = self._sequences[sequence]
        if length < len(cells):
            self._users[_indices(cells[length:])] -= 1
            del cells[length:]
        return True

    def share(self, source: int, destination: int, start: int, end: int) -> None:
        cells = self._sequences[destination]
        assert start <= len(cells), "a sequence has no gaps"
        shared = self._sequences[source][len(cells) : end]
        self._users[_indices(shared)] += 1
        cells.extend(shared)

    def first_position(self, sequence: int) -> int:
        return 0 if self._sequences[sequence] else -1

    def erase(self, sequence: int) -> None:
        self.truncate(sequence, 0)

    def resumable(self, sequence: int, length: int) -> int:
        """The greatest length up to this one from which the sequence itself can go on."""
        if self._states.replay_start(self._sequences[sequence], length) is None:
            return self.shareable(sequence, length)
        return length

    def shareable(self, sequence: int, length: int) -> int:
        """The greatest length up to this one from which another sequence can go on."""
        return self._states.latest_stored(self._sequences[sequence], length)

    def keep_state(self, sequence: int, length: int) -> None:
        """Make the stored state at this length a checkpoint, so that several sequences can go on from it."""
        cell = self._sequences[sequence][length - 1]
        state = self._states.stored.pop(cell)
        state.is_checkpoint = True
        self._states.stored[cell] = state  # It now counts as the newest.

    def want_checkpoints(self, sequence: int, lengths: set[int]) -> None:
        """Keep the state at these lengths, when passes get there."""
        self._wanted_checkpoints[sequence] = lengths

    def begin_pass(self, rows: Sequence[Row], is_guess: Sequence[bool]) -> tuple[PassInputs, PassPlan]:
        """Give each row a cell, and work out what it sees and how the recurrent states get to it."""
        self._drop_unneeded_states()
        new_cells = self._take_free_cells(len(rows))
        positions = np.array([row.position for row in rows], np.int32)
        self._positions[new_cells] = positions
        self.tokens[new_cells] = [row.token for row in rows]
        self._users[new_cells] = [len(row.sequences) for row in rows]
        columns = -(-self._used_extent() // CELLS) * CELLS
        mask = np.empty((len(rows), columns), np.float16)

        walks: list[tuple[array[int], list[WalkRow]]] = []
        in_batch: dict[int | None, tuple[int, list[WalkRow]]] = {}  # by cell, the row's index and its walk
        for index, (row, cell) in enumerate(zip(rows, new_cells.tolist())):
            before = self._sequences[row.sequences[0]]
            assert len(before) == row.position, "a row goes at the end of its sequence"
            parent = before[-1] if before else None
            if parent in in_batch:
                parent_index, walk = in_batch[parent]
                mask[index] = mask[parent_index]
            else:
                walk = []
                walks.append((before, walk))
                mask[index] = -np.inf
                mask[index, _indices(before)] = 0
            mask[index, cell] = 0
            length = row.position + 1
            is_wanted = length in self._wanted_checkpoints.get(row.sequences[0], ())
            walk.append(WalkRow(index, cell, parent, length, is_guess[index], is_wanted))
            in_batch[cell] = (index, walk)
            for sequence in row.sequences:
                self._sequences[sequence].append(cell)

        plan = PassPlan()
        for cells, walk in walks:
            self._states.plan_walk(plan, cells, walk)
        window_mask = None
        if self._window:
            too_old = self._positions[:columns] <= positions[:, None] - self._window
            window_mask = np.where(too_old, np.float16(-np.inf), mask)
        steps = np.array(plan.steps, np.int64)
        return PassInputs(positions, new_cells, mask, window_mask, steps, np.array(plan.walk_bounds)), plan

    def paths(self, rows: Sequence[Row]) -> list[NDArray[np.int32]]:
        """For each row of the pass that has begun, the cells of its text in order, up to its own."""
        sequences = {row.sequences[0] for row in rows}
        cells = {sequence: _indices(self._sequences[sequence]) for sequence in sequences}
        return [cells[row.sequences[0]][: row.position + 1] for row in rows]

    def end_pass(self, plan: PassPlan) -> None:
        self._states.finish(plan)

    def save_file(self, sequence: int, path: Path, tokens: list[int]) -> int:
        """The file starts as llama.cpp's does. Return its size, or 0 if the sequence has no stored state."""
        cells = self._sequences[sequence]
        if not tokens or self.shareable(sequence, len(tokens)) != len(tokens):
            return 0
        with path.open("wb") as file:
            file.write(_file_start(tokens))
            file.write(self._states.stored[cells[len(tokens) - 1]].buffer.data)
            for layer in self.cells.values():
                file.write(layer[_indices(cells[: len(tokens)])].data)
            return file.tell()

    def load_file(self, sequence: int, path: Path, tokens: list[int]) -> bool:
        """Fill an empty sequence from a file that `save_file` wrote for these tokens."""
        self._drop_unneeded_states()
        cells = self._take_free_cells(len(tokens))
        self._users[cells] = 1
        self._positions[cells] = np.arange(len(tokens))
        self.tokens[cells] = tokens
        self._sequences[sequence].extend(cells.tolist())
        state = self._states.add(int(cells[-1]), len(tokens))
        start = _file_start(tokens)
        with path.open("rb") as file:
            if file.read(len(start)) != start or file.readinto(state.data) != state.nbytes:
                return False
            for layer in self.cells.values():
                rows = np.empty((len(tokens), layer.shape[1]), np.uint8)
                if file.readinto(rows.data) != rows.nbytes:
                    return False
                layer[cells] = rows
        return True

    def _take_free_cells(self, count: int) -> NDArray[np.int32]:
        """The lowest ones, so that masks stay narrow and little memory is touched."""
        free = np.flatnonzero(self._users == 0)[:count]
        assert len(free) == count, "the cache reserves cells before it uses them"
        return free.astype(np.int32)

    def _used_extent(self) -> int:
        """One more than the highest cell that is in use."""
        used = np.flatnonzero(self._users)
        return int(used[-1]) + 1 if len(used) else 0

    def _drop_unneeded_states(self) -> None:
        self._states.drop_freed(lambda cell: bool(self._users[cell]))
        needed = set()
        for slot in range(self._slots):
            cells = self._sequences[slot]
            if start := self._states.replay_start(cells, len(cells)):
                needed.add(cells[start - 1])
        # This keeps all the checkpoints of the latest prompt, and one for each other slot.
        self._states.drop_oldest(needed, most_others=MOST_PER_PROMPT + self._slots - 1)


def _indices(cells: array[int]) -> NDArray[np.int32]:
    return np.array(cells, np.int32)


def _file_start(tokens: list[int]) -> bytes:
    return HEADER.pack(MAGIC, 0, len(tokens)) + np.array(tokens, "<i4").tobytes()
