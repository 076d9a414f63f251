"""Which sequences run, and which of their uncached tokens go into the next batch."""

from collections import deque
from dataclasses import dataclass

from .prefill import common_length
from .protocols import Cache, Feed
from .sequence import Sequence
from .tree import Node

_WORTH_SHARING = 8  # tokens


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
        self.outgrown: list[Sequence] = []  # in the last `schedule`, memory held no more of them, even alone

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._cache.release(sequence.slot)
            sequence.slot = -1
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Plan]:
        """Those that are decoding get their rows first. Prompts fill the rest of the batch, in order."""
        admitted, self.outgrown = self._admit(), []
        self._reserve()
        cache, plans, rows = self._cache, [], self._cache.batch_rows
        for sequence in admitted:
            if sequence in self.running and not sequence.has_run:
                sequence.has_run = True
                sequence.reused = cache.length(sequence.slot) - sequence.prefilled
        for sequence in sorted(self.running, key=lambda each: self._uncached(each) > 1):
            start, tokens = cache.length(sequence.slot), sequence.tokens
            count = min(cache.chunk(sequence.slot, tokens), rows)
            if start + count == len(tokens):
                plans.append(Plan(sequence, tokens[start:-1], [Node(tokens[-1])]))
            elif count:
                plans.append(Plan(sequence, tokens[start : start + count], []))
            rows -= count
        return plans

    def _admit(self) -> list[Sequence]:
        cache, admitted = self._cache, []
        while self.waiting and len(self.running) < cache.slots and self._is_ready(self.waiting[0]):
            admitted.append(sequence := self.waiting.popleft())
            sequence.slot = cache.open(sequence.tokens)
            self.running.append(sequence)
        return admitted

    def _is_ready(self, sequence: Sequence) -> bool:
        """It waits for room in the batch and in memory, and for a prefix that another is about to compute."""
        if not self.running:
            return True
        cache, uncached = self._cache, sum(map(self._uncached, self.running))
        if uncached >= cache.batch_rows:
            return False
        reusable, prompt = cache.reusable(sequence.tokens), sequence.tokens[:-1]
        prefilling = (other for other in self.running if not other.started)
        if any(common_length(other.tokens, prompt) >= reusable + _WORTH_SHARING for other in prefilling):
            return False
        headroom = sum(each.headroom(cache.slots) for each in (*self.running, sequence))
        return cache.has_room_for(uncached + len(sequence.tokens) - reusable + headroom)

    def _reserve(self) -> None:
        """If memory runs out, the newest sequence goes back to waiting, and is later evaluated again."""
        cache = self._cache
        upcoming = list(self.waiting)[: cache.slots - len(self.running)]
        spare = sum(each.headroom(cache.slots) for each in (*self.running, *upcoming))
        spare += sum(min(len(each.tokens), cache.batch_rows) for each in upcoming)
        while self.running and not cache.reserve(
            {each.slot: len(each.tokens) for each in self.running}, spare
        ):
            self.remove(newest := self.running[-1])
            if self.running:
                self.waiting.appendleft(newest)
            else:
                self.outgrown.append(newest)

    def _uncached(self, sequence: Sequence) -> int:
        return len(sequence.tokens) - self._cache.length(sequence.slot)
