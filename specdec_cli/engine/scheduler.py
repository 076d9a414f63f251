"""Which sequences run, and which of their uncached tokens go into the next batch."""

from collections import deque
from dataclasses import dataclass

from .prefill import common_length
from .protocols import Cache, Feed
from .sequence import Sequence
from .tree import Node

_WORTH_SHARING = 8  # A sequence waits for another to compute a common prefix, if it saves this many tokens.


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

    def schedule(self) -> list[Plan]:
        """Start the waiting sequences that can run now, and plan the next batch."""
        self.outgrown = []
        admitted = self._admit()
        self._reserve()
        for sequence in admitted:
            if sequence in self.running and not sequence.has_run:
                sequence.has_run = True
                sequence.reused = self._cache.length(sequence.slot) - sequence.prefilled
        return self._fill_batch()

    def _fill_batch(self) -> list[Plan]:
        """Sequences that are decoding get their rows first. Prompts fill the rest of the batch, in order."""
        cache = self._cache
        free_rows = cache.batch_rows
        plans = []
        for sequence in sorted(self.running, key=self._needs_several_rows):
            tokens = sequence.tokens
            start = cache.length(sequence.slot)
            count = min(cache.chunk(sequence.slot, tokens), free_rows)
            if start + count == len(tokens):
                plans.append(Plan(sequence, tokens[start:-1], [Node(tokens[-1])]))
            elif count:
                plans.append(Plan(sequence, tokens[start : start + count], []))
            free_rows -= count
        return plans

    def _admit(self) -> list[Sequence]:
        admitted = []
        while self.waiting and len(self.running) < self._cache.slots and self._is_ready(self.waiting[0]):
            sequence = self.waiting.popleft()
            sequence.slot = self._cache.open(sequence.tokens)
            self.running.append(sequence)
            admitted.append(sequence)
        return admitted

    def _is_ready(self, sequence: Sequence) -> bool:
        """A sequence waits for room in the batch and in memory, and for a prefix that another computes."""
        if not self.running:
            return True
        cache = self._cache
        uncached = sum(map(self._uncached, self.running))
        if uncached >= cache.batch_rows:
            return False
        reusable = cache.reusable(sequence.tokens)
        prompt = sequence.tokens[:-1]
        prefilling = (other for other in self.running if not other.started)
        if any(common_length(other.tokens, prompt) >= reusable + _WORTH_SHARING for other in prefilling):
            return False
        headroom = self._headroom([*self.running, sequence])
        return cache.has_room_for(uncached + len(sequence.tokens) - reusable + headroom)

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

    def _needs_several_rows(self, sequence: Sequence) -> bool:
        return self._uncached(sequence) > 1

    def _uncached(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._cache.length(sequence.slot)
