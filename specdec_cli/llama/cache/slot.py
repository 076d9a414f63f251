"""One sequence's place in a cache: the tokens that it has committed, and the ways back from them."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from ...engine.prefill import common_length
from ...engine.tree import Node
from ..binding.context import Row
from ..binding.memory import Memory, State
from ..binding.model import Model
from .branches import Branches, SpareIds
from .rollback import Rollback
from .sizing import longest_full_window

# A template may spell a prompt's last few tokens differently once the reply is history, so the checkpoint
# that the next turn goes back to is made this far before the end.
_PROMPT_MARGIN = 8
_cell_numbers = count()


class _Checkpoint(NamedTuple):
    length: int
    state: State


class Slot:
    memory: Memory  # The cache sets this before there is anything to hold.

    def __init__(
        self,
        sequence_id: int,
        spare_ids: SpareIds,
        model: Model,
        rollback: Rollback,
        recurrent: bool,
        holders: Counter[int],
    ) -> None:
        """`holders` counts, for each cell with a committed token, the slots that have it."""
        self.id = sequence_id
        self.tokens: list[int] = []
        self.cells: list[int] = []  # a number of our own for each token's cell
        self.branches = Branches(sequence_id, spare_ids, bool(model.window))
        self.reserved = 0  # the length that it may reach without asking, or 0 unless it is open
        self.released_at = 0
        self._window = model.window
        self._rollback = rollback
        self._recurrent = recurrent
        self._holders = holders
        self._uncached: list[int] = []  # accepted in the last round, but not kept in the cache
        self._pauses: list[int] = []  # lengths at which a chunk of the prompt must end
        self._checkpoint_at = 0
        self._checkpoints: dict[str, _Checkpoint] = {}
        # A sliding window needs a checkpoint only once it starts to recycle cells.
        self._longest_without_checkpoint = 0 if recurrent else longest_full_window(model) / 2

    def reusable(self, tokens: list[int]) -> int:
        length = common_length(self.tokens, tokens)
        return length if self._window_reaches(length) else 0

    def chunk(self, tokens: list[int]) -> int:
        pauses = [pause for pause in self._pauses if pause > len(self.tokens)]
        return min([len(tokens), *pauses]) - len(self.tokens)

    def turn_to(self, tokens: list[int]) -> None:
        """Keep what all but the last of these tokens share with the slot, and plan the chunks of the rest."""
        known = common_length(self.tokens + self._uncached, tokens[:-1])
        self.rewind(known)
        needs_checkpoint = len(tokens) > self._longest_without_checkpoint
        self._checkpoint_at = len(tokens) - 1 - _PROMPT_MARGIN if needs_checkpoint else 0
        # With the end of the last reply in a chunk of its own, the other chunks are those of plain decoding.
        self._pauses = [known, self._checkpoint_at]
        self.reserved = len(tokens)

    def share(self, source: Slot, length: int) -> None:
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

    def move_to(self, memory: Memory | None, with_tokens: bool) -> None:
        """Call this after the old context is closed. Without a new one, the slot waits empty."""
        if memory:
            self.memory = memory
        if not with_tokens:
            self._cut(0)
            self._checkpoints = {}

    def rows(self, text: Sequence[int], nodes: Sequence[Node]) -> tuple[list[Row], list[Row]]:
        """Return the text's rows and the nodes' rows, and prepare for undoing the guesses among them."""
        start = len(self.tokens)
        has_first_guesses = nodes and nodes[-1].parent and not self.branches.guesses
        if has_first_guesses and self._rollback.needs_checkpoint(len(text) + len(nodes)):
            self._save_checkpoint("round")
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
        if len(self.tokens) == self._checkpoint_at and not nodes:
            self._save_checkpoint("prompt")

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
        self._checkpoints.pop("round", None)
        self.branches.drop(self.memory, min(start, len(self.tokens)))

    def rewind(self, length: int, interrupted: bool = False) -> None:
        """Go back to `length` tokens or, where the model cannot, to the latest point before.

        After an `interrupted` batch, llama.cpp may hold any part of it.
        """
        self._uncached = []
        if interrupted or length < len(self.tokens):
            self._roll_back(length, may_truncate=not (interrupted and self._recurrent))
            self.branches.drop(self.memory, len(self.tokens))

    def _roll_back(self, length: int, may_truncate: bool = True) -> list[int]:
        """Make the trunk end at `length`, and return the tokens before that which had to go as well."""
        self._checkpoints = {name: kept for name, kept in self._checkpoints.items() if kept.length <= length}
        worth_trying = length and may_truncate and self._rollback.truncates and self._window_reaches(length)
        if worth_trying and self.memory.truncate(self.id, length):
            reached = length
        else:
            reached = self._restore_checkpoint()
        lost = self.tokens[reached:length]
        self._cut(reached)
        return lost

    def _save_checkpoint(self, name: str) -> None:
        if self.tokens:
            self._checkpoints[name] = _Checkpoint(len(self.tokens), self.memory.save(self.id))

    def _restore_checkpoint(self) -> int:
        """Go back to the latest checkpoint or else to nothing, and return the length there."""
        latest = max(self._checkpoints.values(), key=lambda checkpoint: checkpoint.length, default=None)
        if (
            latest
            and self.memory.restore(latest.state, self.id)
            and self.memory.truncate(self.id, latest.length)
        ):
            return latest.length
        self.memory.erase(self.id)
        self._checkpoints = {}
        return 0

    def _window_reaches(self, length: int) -> bool:
        """Return False if cells that a sliding window would need at this length have been recycled."""
        if not (self._window and self.tokens) or self._recurrent:
            return True
        return self.memory.first_position(self.id) <= max(length - self._window, 0)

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
