"""One sequence's place in a cache: the tokens that it has committed, and the ways back from them."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ...engine.prefill import common_length
from ...engine.tree import Node
from ..binding.context import Context, Row, State
from ..binding.model import Model
from .branches import Branches, SpareIds
from .rollback import Rollback

_PROMPT_MARGIN = 8  # a template may spell the end of a prompt differently once the reply is history
_cell_numbers = count()


def longest_full_window(model: Model) -> float:
    """Up to this many cells, sliding-window layers keep them all: it costs little, and allows trees."""
    return max(4096, 2 * model.window) if model.window else math.inf


class Slot:
    context: Context  # the cache sets this before there is anything to hold

    def __init__(
        self,
        sequence_id: int,
        spare_ids: SpareIds,
        model: Model,
        rollback: Rollback,
        recurrent: bool,
        holders: Counter[int],
    ) -> None:
        """`holders` counts, for each cell that holds a committed token, the slots that have it."""
        self.id, self._window, self._rollback, self._recurrent = (
            sequence_id,
            model.window,
            rollback,
            recurrent,
        )
        self._checkpoints_from = 0 if recurrent else longest_full_window(model) / 2  # tokens of a prompt
        self.tokens: list[int] = []
        self.cells: list[int] = []  # a number of our own for each token's cell
        self.branches, self._holders = Branches(sequence_id, spare_ids, bool(model.window)), holders
        self.reserved = 0  # the length that it may reach without asking; 0 unless it is open
        self.released_at = 0
        self._unkept: list[int] = []  # accepted in the last round, but not cached
        self._pauses: list[int] = []  # lengths at which a chunk of the prompt must end
        self._checkpoint_at = 0
        self._checkpoints: dict[str, tuple[int, State]] = {}

    def reusable(self, tokens: list[int]) -> int:
        length = common_length(self.tokens, tokens)
        return length if self._window_reaches(length) else 0

    def chunk(self, tokens: list[int]) -> int:
        return min([len(tokens), *(each for each in self._pauses if each > len(self.tokens))]) - len(
            self.tokens
        )

    def turn_to(self, tokens: list[int]) -> None:
        """Keep what all but the last of these tokens share with the slot, and plan the chunks of the rest."""
        known = common_length(self.tokens + self._unkept, tokens[:-1])
        self.rewind(known)
        # Taking the last reply's end apart leaves the same chunks with and without speculation.
        self._checkpoint_at = len(tokens) - 1 - _PROMPT_MARGIN if len(tokens) > self._checkpoints_from else 0
        self._pauses, self.reserved = [known, self._checkpoint_at], len(tokens)

    def share(self, source: Slot, length: int) -> None:
        """Start again from the first cells of another slot."""
        self.rewind(0)
        if length:
            self.context.share(source.id, self.id, 0, length)
            self._extend(source.tokens[:length], source.cells[:length])

    def load(self, path: Path, tokens: list[int]) -> bool:
        """Start again from a file of llama.cpp's."""
        self.rewind(0)
        try:
            if self.context.load_file(self.id, path, tokens):
                self._extend(tokens)
        finally:
            if not self.tokens:
                self.context.erase(self.id)
        return bool(self.tokens)

    def move_to(self, context: Context | None, with_tokens: bool) -> None:
        """After the old context is closed. With no new one, the slot waits empty."""
        if context:
            self.context = context
        if not with_tokens:
            self._cut(0)
            self._checkpoints = {}

    def rows(self, text: Sequence[int], nodes: Sequence[Node]) -> tuple[list[Row], list[Row]]:
        """Those of the text and those of the nodes, with what undoing the nodes will need made ready."""
        start = len(self.tokens)
        first_guesses = nodes and nodes[-1].parent and not self.branches.guesses
        if first_guesses and self._rollback.needs_checkpoint(len(text) + len(nodes)):
            self._save("round")
        text_rows = [Row(token, position, [self.id]) for position, token in enumerate(text, start)]
        if not nodes:
            return text_rows, []
        root_position = start - 1 if nodes[0].parent else start + len(text)
        return text_rows, self.branches.add(self.context, text_rows, nodes, root_position)

    def evaluated(self, text: Sequence[int], nodes: Sequence[Node]) -> None:
        self._extend([*text, *(node.token for node in nodes[:1] if not node.parent)])
        self._unkept = []
        if len(self.tokens) == self._checkpoint_at and not nodes:
            self._save("prompt")

    def commit(self, accepted: list[int], keep_branch: bool) -> None:
        """Unless `keep_branch`, only the accepted guesses on the trunk stay."""
        start, path, guessed = len(self.tokens), self.branches.path(accepted), self.branches.trunk_guesses
        on_trunk = path.count(self.id)
        self._extend(accepted[:on_trunk])
        lost = self._roll_back(start + on_trunk) if guessed > on_trunk else []
        kept = len(path) if keep_branch and not lost else on_trunk
        if kept > on_trunk:
            self.context.share(path[-1], self.id, start + on_trunk, start + kept)
            self._extend(accepted[on_trunk:kept])
        self._unkept = lost + accepted[kept:]
        self._checkpoints.pop("round", None)
        self.branches.drop(self.context, min(start, len(self.tokens)))

    def rewind(self, length: int, interrupted: bool = False) -> None:
        """Go back to `length` tokens or, where the model cannot, to the latest point before.

        After an `interrupted` batch, llama.cpp may hold any part of it.
        """
        self._unkept = []
        if interrupted or length < len(self.tokens):
            self._roll_back(length, may_truncate=not (interrupted and self._recurrent))
            self.branches.drop(self.context, len(self.tokens))

    def _roll_back(self, length: int, may_truncate: bool = True) -> list[int]:
        """Make the trunk end at `length`, and return the tokens before that which had to go as well."""
        self._checkpoints = {name: each for name, each in self._checkpoints.items() if each[0] <= length}
        truncates = length and may_truncate and self._rollback.truncates and self._window_reaches(length)
        reached = length if truncates and self.context.truncate(self.id, length) else self._restore()
        lost = self.tokens[reached:length]
        self._cut(reached)
        return lost

    def _cut(self, length: int) -> None:
        for cell in self.cells[length:]:
            self._holders[cell] -= 1
            if not self._holders[cell]:
                self._holders.pop(cell)
        del self.tokens[length:], self.cells[length:]

    def _restore(self) -> int:
        """Go back to the latest checkpoint or else to nothing, and return the length there."""
        length, state = max(self._checkpoints.values(), key=lambda each: each[0], default=(0, None))
        if (
            state is not None
            and self.context.restore(state, self.id)
            and self.context.truncate(self.id, length)
        ):
            return length
        self.context.erase(self.id)
        self._checkpoints = {}
        return 0

    def _window_reaches(self, length: int) -> bool:
        """False if cells that a sliding window would need at this length have been recycled."""
        if not (self._window and self.tokens) or self._recurrent:
            return True
        return self.context.first_position(self.id) <= max(length - self._window, 0)

    def _save(self, name: str) -> None:
        if self.tokens:
            self._checkpoints[name] = len(self.tokens), self.context.save(self.id)

    def _extend(self, tokens: list[int], cells: list[int] | None = None) -> None:
        cells = cells or [next(_cell_numbers) for _ in tokens]
        self.tokens += tokens
        self.cells += cells
        self._holders.update(cells)
