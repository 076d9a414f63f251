"""A model's several multi-token heads as one context. Each has its own cache, of the same rows."""

from collections.abc import Sequence

import numpy as np

from ...engine.protocols import Logits
from ..binding.context import Context, Hidden, Row, Shape, State
from ..binding.library import api
from ..binding.model import Model


class LayeredContext(Context):
    def __init__(self, model: Model, shape: Shape) -> None:
        super().__init__(model, shape)
        self._deeper = [Context(model, shape) for _ in range(api.llama_model_n_layer_nextn(model.handle) - 1)]
        for depth, context in enumerate((self, *self._deeper)):
            api.llama_set_nextn_layer_offset(context.handle, depth)
            context.keep_hidden_states(of_all_rows=False)

    def guess(self, rows: Sequence[Row], hidden: Hidden, depths: list[int]) -> tuple[Logits, Hidden]:
        """Each row's logits and state, from the head for its depth."""
        owners, results = [min(depth, len(self._deeper)) for depth in depths], {}
        for depth, context in enumerate((self, *self._deeper)):
            logits = Context.decode(context, rows, len(rows) * (depth in owners), hidden)
            results[depth] = logits, context.hidden_states(len(logits)) if len(logits) else logits
        logits, states = (
            np.array([results[owner][part][row] for row, owner in enumerate(owners)]) for part in (0, 1)
        )
        return logits, states

    def decode(self, rows: Sequence[Row], outputs: int, hidden: Hidden | None = None) -> Logits:
        for context in self._deeper:
            context.decode(rows, 0, hidden)
        return super().decode(rows, outputs, hidden)

    def truncate(self, sequence: int, length: int) -> bool:
        return min(Context.truncate(each, sequence, length) for each in (self, *self._deeper))

    def share(self, source: int, destination: int, start: int, end: int) -> None:
        for context in (self, *self._deeper):
            Context.share(context, source, destination, start, end)

    def erase(self, sequence: int) -> None:
        self.truncate(sequence, 0)

    def save(self, sequence: int, whole: bool = False) -> State:
        """The heads hold the same rows, so their states are of one size."""
        return np.array([Context.save(each, sequence, whole) for each in (self, *self._deeper)])

    def restore(self, state: State, sequence: int, whole: bool = False) -> bool:
        return all(
            Context.restore(each, own, sequence, whole) for each, own in zip((self, *self._deeper), state)
        )

    def save_all(self) -> State:
        return np.array([Context.save_all(each) for each in (self, *self._deeper)])

    def restore_all(self, state: State) -> bool:
        return all(Context.restore_all(each, own) for each, own in zip((self, *self._deeper), state))

    def close(self) -> None:
        for context in (self, *self._deeper):
            Context.close(context)
