"""A slot in llama.cpp's memory. Where dropping cells cannot take it back, it restores a checkpoint."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...engine.prefill import common_length
from ...engine.tree import Node
from ..binding.context import Row
from ..binding.memory import CopyableMemory, State
from ..binding.model import Model
from .branches import Branches, SpareIds
from .checkpoints import MOST_PER_PROMPT, checkpoint_lengths
from .rollback import Rollback
from .sizing import longest_full_window
from .slot import Slot


class _Checkpoint(NamedTuple):
    length: int
    state: State


class LlamaSlot(Slot[CopyableMemory]):
    def __init__(
        self,
        sequence_id: int,
        spare_ids: SpareIds,
        holders: Counter[int],
        model: Model,
        rollback: Rollback,
        recurrent: bool,
    ) -> None:
        super().__init__(sequence_id, Branches(sequence_id, spare_ids, bool(model.window)), holders)
        self._window = model.window
        self._rollback = rollback
        self._recurrent = recurrent
        # Restoring a checkpoint would copy a sliding window's cells, and no room is planned for copies.
        self._can_share = model.can_share_a_start and not (recurrent and model.window)
        self._pauses: list[int] = []  # lengths at which a chunk of the prompt must end
        self._ends_turn = model.tokenizer.ends_reply
        self._wanted_checkpoints: set[int] = set()
        self._checkpoints: dict[str | int, _Checkpoint] = {}  # under "round", or else by length
        # A sliding window needs a checkpoint only once it starts to recycle cells.
        self._longest_without_checkpoint = 0 if recurrent else longest_full_window(model) / 2

    def reusable(self, tokens: list[int]) -> int:
        if self.reserved:
            return self.shareable(tokens)
        length = common_length(self.tokens, tokens)
        can_resume = length == len(self.tokens) if self._recurrent else self._window_reaches(length)
        return length if can_resume else self._latest_checkpoint_within(length)

    def shareable(self, tokens: list[int]) -> int:
        length = common_length(self.tokens, tokens) if self._can_share else 0
        if self._recurrent:
            return self._latest_checkpoint_within(length)
        return length if self._window_reaches(length) else 0

    def chunk(self, tokens: list[int]) -> int:
        pauses = [pause for pause in self._pauses if pause > len(self.tokens)]
        return min([len(tokens), *pauses]) - len(self.tokens)

    def share(self, source: Slot[CopyableMemory], length: int) -> None:
        super().share(source, length)
        if length and self._recurrent:
            # llama.cpp has handed over the recurrent state as it is now, whatever length was asked for.
            assert isinstance(source, LlamaSlot)
            self._checkpoints = source._checkpoints_within(length)
            self._cut(self._restore_checkpoint())

    def turn_to(self, tokens: list[int], parting: int) -> None:
        known = common_length(self.tokens + self._uncached, tokens[:-1])
        self.rewind(known)
        self._wanted_checkpoints = set()
        if len(tokens) > self._longest_without_checkpoint:
            self._wanted_checkpoints = checkpoint_lengths(tokens, len(self.tokens), self._ends_turn, parting)
        # With the end of the last reply in a chunk of its own, the other chunks are those of plain decoding.
        self._pauses = [known, *self._wanted_checkpoints]
        self.reserved = len(tokens)

    def move_to(self, memory: CopyableMemory | None, with_tokens: bool) -> None:
        """Call this after the old context is closed. Without a new one, the slot waits empty."""
        if memory:
            self.memory = memory
        if not with_tokens:
            self._cut(0)
            self._checkpoints = {}

    def rows(self, text: Sequence[int], nodes: Sequence[Node]) -> tuple[list[Row], list[Row]]:
        has_first_guesses = nodes and nodes[-1].parent and not self.branches.guesses
        if has_first_guesses and self._rollback.needs_checkpoint(len(text) + len(nodes)):
            self._save_checkpoint("round")
        return super().rows(text, nodes)

    def evaluated(self, text: Sequence[int], nodes: Sequence[Node]) -> None:
        super().evaluated(text, nodes)
        if len(self.tokens) in self._wanted_checkpoints and not nodes:
            self._save_checkpoint(len(self.tokens))
            if len(self._checkpoints) > MOST_PER_PROMPT:
                del self._checkpoints[next(iter(self._checkpoints))]

    def commit(self, accepted: list[int], keep_branch: bool) -> None:
        super().commit(accepted, keep_branch)
        self._checkpoints.pop("round", None)

    def _truncate_memory(self, length: int, interrupted: bool) -> int:
        self._checkpoints = self._checkpoints_within(length)
        is_sound = not (interrupted and self._recurrent)
        worth_trying = length and is_sound and self._rollback.truncates and self._window_reaches(length)
        if worth_trying and self.memory.truncate(self.id, length):
            return length
        return self._restore_checkpoint()

    def _checkpoints_within(self, length: int) -> dict[str | int, _Checkpoint]:
        return {name: kept for name, kept in self._checkpoints.items() if kept.length <= length}

    def _latest_checkpoint_within(self, length: int) -> int:
        return max((kept.length for kept in self._checkpoints_within(length).values()), default=0)

    def _save_checkpoint(self, name: str | int) -> None:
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
