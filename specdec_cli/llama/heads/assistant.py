"""Gemma 4's assistant, a head that attends to the target's own keys and values and so has no cache."""

from collections.abc import Sequence

from ...engine.protocols import Feed, Logits
from ..binding.context import Context, Hidden, Row
from ..binding.model import Model
from .state_follower import StateFollower


class Assistant(StateFollower):
    """Give this to the target's cache as its follower."""

    def __init__(self, model: Model, target: Model, slots: int) -> None:
        super().__init__(model, target, slots)
        self.model = model
        self._context: Context | None = None

    def guess(self, rows: list[Row], states: Hidden) -> tuple[Logits, Hidden]:
        """Return each row's logits, and its state for the next step. Call it between the target's rounds.

        At every depth, a row has the position that follows its slot's text. It needs a free cell, unwritten.
        """
        assert self._context, "the target's cache has a context once it holds any text"
        logits = self._context.decode(rows, len(rows), states)
        return logits, self._context.hidden_states(len(rows))

    def close(self) -> None:
        if self._context:
            self._context.close()
        self._context = None

    def context_made(self, context: Context) -> None:
        super().context_made(context)
        self.close()
        self._context = Context(self.model, context.size, lender=context, runs_head=True)
        self._context.keep_hidden_states(of_all_rows=False)

    def opened(self, slot: int, source: int, tokens: list[int], cached: int) -> None:
        self.states.clear(slot)

    def evaluated(self, context: Context, rows: list[Row], feeds: Sequence[Feed]) -> None:
        super().evaluated(context, rows, feeds)
        for feed in feeds:
            self.states.keep_last(feed.slot)
