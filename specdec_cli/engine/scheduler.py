"""Which sequences run, and which of their uncached tokens go into the next batch."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .prefill import common_length
from .protocols import Cache, Feed
from .sequence import Sequence
from .tree import Node

_WORTH_SHARING = 8  # A sequence waits for another to compute a common prefix, if it saves this many tokens.


class PromptRows(NamedTuple):
    """The most rows that long prompts get in a pass, where replies are awaited."""

    beside_replies: int
    alone: int  # A request that arrives has to wait for the end of that pass.


@dataclass
class Plan:
    """A sequence's part in one step. It has no nodes while more of its prompt is to come."""

    sequence: Sequence
    text: list[int]
    nodes: list[Node]

    @property
    def rows(self) -> int:
        return len(self.text) + len(self.nodes)

    @property
    def feed(self) -> Feed:
        return Feed(self.sequence.slot, self.text, self.nodes)


class Scheduler:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        # The sequences that the last call of `schedule` found too long for memory, even when alone.
        self.outgrown: list[Sequence] = []

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._cache.release(sequence.slot)
            sequence.slot = -1
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self, prompt_rows: Callable[[], PromptRows]) -> list[Plan]:
        """Start the waiting sequences that can run now, and plan the next batch."""
        self.outgrown = []
        admitted = self._admit()
        self._reserve()
        for sequence in admitted:
            if sequence in self.running and not sequence.has_run:
                sequence.has_run = True
                sequence.reused = self._cache.length(sequence.slot) - sequence.prefilled
        return self._fill_batch(prompt_rows)

    def _fill_batch(self, prompt_rows: Callable[[], PromptRows]) -> list[Plan]:
        """Sequences that are decoding get their rows first, and then prompts that fit a batch.

        Longer prompts fill the rest. They share it evenly if they are awaited, and otherwise go in order.
        """
        cache = self._cache
        free_rows = cache.batch_rows
        long = [sequence for sequence in self.running if self._uncached(sequence) > cache.batch_rows]
        short = [sequence for sequence in self.running if sequence not in long]
        share = self._share_of_each(long, short, prompt_rows()) if long else 0
        plans = []
        for sequence in sorted(short, key=self._uncached) + long:
            tokens = sequence.tokens
            start = cache.length(sequence.slot)
            count = min(cache.chunk(sequence.slot, tokens), free_rows)
            if sequence in long:
                count = min(count, share)
            if start + count == len(tokens):
                plans.append(Plan(sequence, tokens[start:-1], [Node(tokens[-1])]))
            elif count:
                plans.append(Plan(sequence, tokens[start : start + count], []))
            free_rows -= count
        return plans

    def _share_of_each(self, long: list[Sequence], short: list[Sequence], prompt_rows: PromptRows) -> int:
        """The most rows that each long prompt gets in this pass."""
        is_awaited = any(sequence.is_awaited for sequence in long)
        rows = self._cache.batch_rows
        if any(sequence.is_awaited for sequence in short):
            rows = prompt_rows.beside_replies
        elif is_awaited and self._cache.slots > 1:
            rows = min(prompt_rows.alone, rows)
        return max(rows // len(long), 1) if is_awaited else rows

    def _admit(self) -> list[Sequence]:
        admitted = []
        for sequence in list(self.waiting):
            if len(self.running) == self._cache.slots:
                break
            if self._gains_by_waiting(sequence):
                if sequence.is_awaited:
                    continue
                break
            if not self._has_room_for(sequence):  # Nothing overtakes it, or it might never get room.
                break
            self.waiting.remove(sequence)
            sequence.slot = self._cache.open(sequence.tokens, sequence.owner)
            self.running.append(sequence)
            admitted.append(sequence)
        return admitted

    def _gains_by_waiting(self, sequence: Sequence) -> bool:
        """It does while another computes its prefix or, unless it is awaited, while the batch is full."""
        cache = self._cache
        if not sequence.is_awaited and sum(map(self._uncached, self.running)) >= cache.batch_rows:
            return True
        for other in self.running:
            if not other.started and other.owner == sequence.owner:
                common = common_length(other.tokens, sequence.tokens[:-1])
                is_to_come = common > cache.length(other.slot)
                if is_to_come and common >= cache.reusable(sequence.tokens, sequence.owner) + _WORTH_SHARING:
                    return True
        return False

    def _has_room_for(self, sequence: Sequence) -> bool:
        if not self.running:
            return True
        own = len(sequence.tokens) - self._cache.reusable(sequence.tokens, sequence.owner)
        uncached = own + sum(map(self._uncached, self.running))
        return self._cache.has_room_for(uncached + self._headroom([*self.running, sequence]))

    def _reserve(self) -> None:
        """If memory runs out, the newest sequence goes back to waiting, and is later evaluated again."""
        cache = self._cache
        free_slots = cache.slots - len(self.running)
        upcoming = list(self.waiting)[:free_slots]
        spare = self._headroom([*self.running, *upcoming])
        spare += sum(min(len(sequence.tokens), cache.batch_rows) for sequence in upcoming)
        while self.running:
            lengths = {sequence.slot: len(sequence.tokens) for sequence in self.running}
            if cache.reserve(lengths, spare):
                return
            newest = self.running[-1]
            self.remove(newest)
            if self.running:
                self.waiting.appendleft(newest)
            else:
                self.outgrown.append(newest)

    def _headroom(self, sequences: list[Sequence]) -> int:
        return sum(sequence.headroom(self._cache.slots) for sequence in sequences)

    def _uncached(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._cache.length(sequence.slot)
