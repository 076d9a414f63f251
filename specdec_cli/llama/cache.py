"""A model with its cache, as the engine's `LanguageModel`.

It remembers which tokens it has cached and trims them to the text that it is given. Rolling back, a
draft's catching up and reuse between the turns of a chat are all that one mechanism.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from ..engine.protocols import MAX_WIDTH, Logits, Progress
from ..engine.tree import Node
from .branches import Branches
from .context import Context, Row, Shape, State
from .model import Model

SNAPSHOTS = 7
_HEADROOM = 512  # cells beyond the text in a new context; each costs time and memory at once
_MOST_RESERVED = 4096  # for an answer whose limit is known, since growing later copies the whole cache
_REPLY_MARGIN = 8  # a template may spell the end of a prompt differently once the reply is history
_CELL_BLOCK = 256  # llama.cpp rounds a context up to this


class Rollback(StrEnum):
    """How a model's cache forgets rejected guesses, from the cheapest way down."""

    TREE = "tree"
    CHAIN = "chain"
    SNAPSHOTS = "snapshots"
    CHECKPOINT = "checkpoint"
    NONE = "none"


@dataclass
class Sizing:
    limit: int  # the most tokens that the context may grow to
    copied_up_to: int = 0  # a context that grows past this many tokens reads its text again
    max_tokens: int | None = None  # of the answer at hand

    def capacity(self, length: int) -> int:
        headroom = min(self.max_tokens, _MOST_RESERVED) if self.max_tokens else max(_HEADROOM, length // 2)
        wanted = -(-(length + headroom) // _CELL_BLOCK) * _CELL_BLOCK
        return min(wanted, self.limit)


class CachedModel:
    stepwise = False

    def __init__(self, model: Model, rollback: Rollback, sizing: Sizing) -> None:
        self.model, self.rollback, self.sizing = model, rollback, sizing
        self.branches = rollback is Rollback.TREE
        self.recurrent = model.recurrent
        self.reused = 0  # tokens of the last text read that were cached already
        self._context: Context | None = None
        self._capacity = 0
        self._text: list[int] = []  # the engine's own list, so it includes what was picked since
        self._cached: list[int] = []  # sequence 0, guesses included
        self._settled = 0  # how many of those are known to be `_text`
        self._checkpoints: dict[str, tuple[int, State]] = {}
        self._busy = False  # still set if a call was cut short, by Ctrl-C for one

    @property
    def context(self) -> Context:
        assert self._context, "read() comes first"
        return self._context

    def read(self, text: list[int], progress: Progress | None = None, whole: bool = False) -> None:
        if self._busy:
            self._recover()
        self._busy, end = True, len(text) if whole else len(text) - 1
        known = _common_length(self._text[:-1], text[:end])
        self._text, self._settled = text, 0
        self._align(text[:known])
        self._fit(len(text))
        self.reused = len(self._cached)
        # Catching up with the last reply apart leaves the same chunks with and without speculation.
        self._feed(text, known, progress)
        if self.recurrent and end - _REPLY_MARGIN > len(self._cached):
            self._feed(text, end - _REPLY_MARGIN, progress)
            self._checkpoint("reply")
        left = 0 if whole else (end - len(self._cached)) % self.context.batch_size
        self._feed(text, end - left, progress)
        if progress and left > 2 * MAX_WIDTH:
            progress(end - left - self.reused, len(text) - self.reused)
        self._busy = False

    def backlog(self, text: list[int]) -> int:
        if text is not self._text:
            return len(text) - 1 - _common_length(self._cached, text[:-1])
        if len(text) - 1 >= self._settled:
            self._align(text, len(text) - 1)
        return max(len(text) - 1 - len(self._cached), 0)

    def room(self, text: list[int]) -> int:
        capacity = self._capacity if len(text) <= self._capacity else self.sizing.capacity(len(text))
        most = {Rollback.NONE: 0, Rollback.SNAPSHOTS: SNAPSHOTS}.get(self.rollback, MAX_WIDTH - 1)
        return min(capacity - len(text), most)

    def evaluate(self, text: list[int], nodes: Sequence[Node]) -> Logits:
        rows: list[Row] = []
        self._busy = True
        if not nodes[0].parent:
            self._text = text
            self._align(text, len(text) - 1)
            self._fit(len(text))
            if len(text) - 1 - len(self._cached) + len(nodes) > self.context.batch_size:
                self._feed(text, len(text) - 1)
            rows = self._rows(text, len(text) - 1)
        if nodes[-1].parent and self._needs_checkpoint(text, len(rows) + len(nodes)):
            self._checkpoint("round")
        joining = [row.token for row in rows] + self._branches.add(rows, nodes, len(text) - 1)
        logits = self._run(rows, nodes)
        self._cached += joining
        self._settled, self._busy = len(text), False
        return logits

    def forget(self) -> None:
        self._text = []
        self._clear()

    def close(self) -> None:
        if self._context:
            self._context.close()
        self._context, self._capacity = None, 0
        self.forget()

    def _new_context(self, shape: Shape) -> Context:
        return Context(self.model, shape)

    def _run(self, rows: list[Row], nodes: Sequence[Node]) -> Logits:
        """Evaluate rows, the last of which are these nodes."""
        return self.context.decode(rows, len(nodes))

    def _rows(self, text: list[int], end: int) -> list[Row]:
        return [Row(text[position], position, [0]) for position in range(len(self._cached), end)]

    def _feed(self, text: list[int], end: int, progress: Progress | None = None) -> None:
        while len(self._cached) < end:
            if progress:
                progress(len(self._cached) - self.reused, len(text) - self.reused)
            rows = self._rows(text, min(end, len(self._cached) + self.context.batch_size))
            self._run(rows, ())
            self._cached += (row.token for row in rows)
            self._settled = len(self._cached)

    def _align(self, text: list[int], end: int | None = None) -> None:
        """Drop branches, and whatever is cached but not in `text[:end]`."""
        if not self._context:
            return
        settled = min(self._settled, len(text) if end is None else end)
        length = settled + self._reusable(self._cached[settled:], text[settled:end])
        self._branches.drop(length)
        if length < len(self._cached):
            self._rewind(length)
        self._checkpoints.pop("round", None)
        self._settled = len(self._cached)

    def _reusable(self, cached: list[int], text: list[int]) -> int:
        """How much of what is cached past the settled part can stay."""
        return _common_length(cached, text)

    def _recover(self) -> None:
        """Keep only what was settled before the call that was cut short."""
        if self._context:
            for sequence in range(1, MAX_WIDTH if self.branches else 1):
                self._context.truncate(sequence, 0)
            self._branches = Branches(self._context)
            self._rewind(min(self._settled, len(self._cached)), torn=True)

    def _rewind(self, length: int, torn: bool = False) -> None:
        """Go back to `length` tokens or, where the cache cannot, to the latest point before."""
        self._checkpoints = {name: each for name, each in self._checkpoints.items() if each[0] <= length}
        replays = self.rollback in (Rollback.CHECKPOINT, Rollback.NONE) or (torn and self.recurrent)
        if replays or not self._truncate(length):
            length, state = max(self._checkpoints.values(), key=lambda each: each[0], default=(0, None))
            if state is None or not (
                self.context.restore(state, partial=True) and self.context.truncate(0, length)
            ):
                self._clear()
                return
        del self._cached[length:]

    def _truncate(self, length: int) -> bool:
        window = self.model.window
        if window and not self.recurrent and self.context.first_position() > max(length - window, 0):
            return False  # cells that would come back into the window were recycled
        return bool(length) and self.context.truncate(0, length)

    def _needs_checkpoint(self, text: list[int], width: int) -> bool:
        if self.rollback is Rollback.SNAPSHOTS:
            return width > self.context.snapshots + 1
        return self.rollback is Rollback.CHECKPOINT and len(self._cached) <= len(text)

    def _checkpoint(self, name: str) -> None:
        if self._cached:
            self._checkpoints[name] = len(self._cached), self.context.save(partial=True)

    def _clear(self) -> None:
        self._cached, self._settled, self._checkpoints = [], 0, {}
        if self._context:
            self._context.clear()
            self._branches = Branches(self._context)

    def _fit(self, length: int) -> None:
        """Move to a larger context when the text outgrows this one. Guesses never cause that."""
        if length <= self._capacity:
            return
        capacity = max(self.sizing.capacity(length), min(self._capacity * 3 // 2, self.sizing.limit))
        cached, text, checkpoints = self._cached, self._text, self._checkpoints
        state = self.context.save(partial=False) if cached and capacity <= self.sizing.copied_up_to else None
        self.close()
        sequences = MAX_WIDTH if self.branches else 1
        snapshots = SNAPSHOTS if self.rollback is Rollback.SNAPSHOTS else 0
        self._context = self._new_context(Shape(max(capacity, _CELL_BLOCK), sequences, snapshots))
        self._capacity, self._text = capacity, text
        self._clear()
        if state is not None and self._context.restore(state, partial=False):
            self._cached, self._settled, self._checkpoints = cached, len(cached), checkpoints


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))
