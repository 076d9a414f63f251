"""One sequence's place in a cache: the tokens that it has committed, and the ways back from them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count

from ...engine.tree import Node
from ..binding.context import Row
from ..binding.memory import Memory
from .branches import Branches

_cell_numbers = count()


class Slot[M: Memory](ABC):
    memory: M  # The cache sets this before there is anything to hold.

    def __init__(self, sequence_id: int, branches: Branches, holders: Counter[int]) -> None:
        """`holders` counts, for each cell with a committed token, the slots that have it."""
        self.id = sequence_id
        self.branches = branches
        self.tokens: list[int] = []
        self.cells: list[int] = []  # a number of our own for each token's cell
        self.reserved = 0  # the length that it may reach without asking, or 0 unless it is open
        self.released_at = 0
        self.owner = ""  # of the sequence whose tokens it has
        self._holders = holders
        self._uncached: list[int] = []  # accepted in the last round, but not kept in the cache

    @abstractmethod
    def reusable(self, tokens: list[int]) -> int:
        """How many of these tokens a sequence would find cached here, at most."""

    def shareable(self, tokens: list[int]) -> int:
        """The same, for a sequence in another slot."""
        return self.reusable(tokens)

    @abstractmethod
    def turn_to(self, tokens: list[int], parting: int) -> None:
        """Open the slot for these tokens. It keeps what it can of all but the last.

        `parting` is the length at which they part from the most similar text in any slot.
        """

    def chunk(self, tokens: list[int]) -> int:
        return len(tokens) - len(self.tokens)

    def share(self, source: Slot[M], length: int) -> None:
        """Start again from the first cells of another slot."""
        self.rewind(0)
        if length:
            self.memory.share(source.id, self.id, 0, length)
            self._extend(source.tokens[:length], source.cells[:length])

    def load(self, tokens: list[int], read_file: Callable[[], bool]) -> bool:
        """Start again from a stored state of these tokens, if `read_file` succeeds."""
        self.rewind(0)
        try:
            if read_file():
                self._extend(tokens)
        finally:
            if not self.tokens:
                self.memory.erase(self.id)
        return bool(self.tokens)

    def rows(self, text: Sequence[int], nodes: Sequence[Node]) -> tuple[list[Row], list[Row]]:
        """Return the text's rows and the nodes' rows."""
        start = len(self.tokens)
        text_rows = [Row(token, position, [self.id]) for position, token in enumerate(text, start)]
        if not nodes:
            return text_rows, []
        root_position = start - 1 if nodes[0].parent else start + len(text)
        return text_rows, self.branches.add(self.memory, text_rows, nodes, root_position)

    def evaluated(self, text: Sequence[int], nodes: Sequence[Node]) -> None:
        """Commit the text and the root, which are not guesses."""
        root = [nodes[0].token] if nodes and not nodes[0].parent else []
        self._extend([*text, *root])
        self._uncached = []

    def commit(self, accepted: list[int], keep_branch: bool) -> None:
        """End the round. Without `keep_branch`, only the accepted guesses on the trunk stay cached."""
        start = len(self.tokens)
        path_ids = self.branches.path(accepted)
        on_trunk = path_ids.count(self.id)
        self._extend(accepted[:on_trunk])
        lost = self._roll_back(start + on_trunk) if self.branches.trunk_guesses > on_trunk else []
        kept = len(path_ids) if keep_branch and not lost else on_trunk
        if kept > on_trunk:
            self.memory.share(path_ids[-1], self.id, start + on_trunk, start + kept)
            self._extend(accepted[on_trunk:kept])
        self._uncached = lost + accepted[kept:]
        self.branches.drop(self.memory, min(start, len(self.tokens)))

    def rewind(self, length: int, interrupted: bool = False) -> None:
        """Go back to `length` tokens or, where the model cannot, to the latest point before.

        After an `interrupted` batch, the memory may hold any part of it.
        """
        self._uncached = []
        if interrupted or length < len(self.tokens):
            self._roll_back(length, interrupted)
            self.branches.drop(self.memory, len(self.tokens))

    def _roll_back(self, length: int, interrupted: bool = False) -> list[int]:
        """Make the trunk end at `length`, and return the tokens before that which had to go as well."""
        reached = self._truncate_memory(length, interrupted)
        lost = self.tokens[reached:length]
        self._cut(reached)
        return lost

    @abstractmethod
    def _truncate_memory(self, length: int, interrupted: bool) -> int:
        """Take the trunk back to this length or to the latest possible before it, and return which."""

    def _extend(self, tokens: list[int], cells: list[int] | None = None) -> None:
        cells = cells or [next(_cell_numbers) for _ in tokens]
        self.tokens += tokens
        self.cells += cells
        self._holders.update(cells)

    def _cut(self, length: int) -> None:
        for cell in self.cells[length:]:
            self._holders[cell] -= 1
            if not self._holders[cell]:
                del self._holders[cell]
        del self.tokens[length:]
        del self.cells[length:]
