"""The layers of the two kinds of head that guess one token at a time. See `StepLayers` for the methods."""

import contextlib

import numpy as np

from ...engine.protocols import Logits
from ..binding.context import Context, ContextSize, Hidden, Row
from ..binding.library import api
from ..binding.memory import CopyableMemory, MirroredMemory
from ..binding.model import Model
from .borrowing import Borrower


class EagleLayers:
    """EAGLE-3. Its encoder fuses the inputs of three of the target's layers into one state."""

    context: Context
    starts_blank = False

    def __init__(self, model: Model, target: Model) -> None:
        self._borrower = Borrower(model, target)

    def open(self, size: ContextSize) -> CopyableMemory:
        self.context = self._borrower.open(size)
        return self.context.memory

    def from_target(self, states: Hidden) -> Hidden:
        return self.context.encode(states)

    def read(self, rows: list[Row], states: Hidden) -> None:
        self.context.store_keys(rows, states)

    def guess(self, rows: list[Row], states: Hidden, depths: list[int]) -> tuple[Logits, Hidden]:
        logits = self.context.decode(rows, len(rows), states)
        return logits, self.context.hidden_states(len(rows))

    def close(self) -> None:
        self._borrower.close()


class MultiTokenLayers:
    """A model's NextN layers, each with a context of its own that is given every row.

    The first layer guesses one token ahead, the second two, and the last all the rest.
    """

    context: Context
    starts_blank = True

    def __init__(self, model: Model) -> None:
        self._model = model
        self._contexts: list[Context] = []

    def open(self, size: ContextSize) -> CopyableMemory:
        self._contexts = []
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for layer in range(max(api.llama_model_n_layer_nextn(self._model.handle), 1)):
                context = Context(self._model, size, runs_head=True)
                self._contexts.append(context)
                api.llama_set_nextn_layer_offset(context.handle, layer)
                context.keep_hidden_states(of_all_rows=False)
            on_failure.pop_all()
        self.context = self._contexts[0]
        return MirroredMemory([context.memory for context in self._contexts])

    def from_target(self, states: Hidden) -> Hidden:
        return states

    def read(self, rows: list[Row], states: Hidden) -> None:
        for context in self._contexts:
            context.store_keys(rows, states)

    def guess(self, rows: list[Row], states: Hidden, depths: list[int]) -> tuple[Logits, Hidden]:
        layer_of_row = [min(depth, len(self._contexts) - 1) for depth in depths]
        logits = {}
        next_states = {}
        for layer, context in enumerate(self._contexts):
            if layer in layer_of_row:
                logits[layer] = context.decode(rows, len(rows), states)
                next_states[layer] = context.hidden_states(len(rows))
            else:
                context.store_keys(rows, states)
        return (
            np.array([logits[layer][row] for row, layer in enumerate(layer_of_row)]),
            np.array([next_states[layer][row] for row, layer in enumerate(layer_of_row)]),
        )

    def close(self) -> None:
        for context in self._contexts:
            context.close()
