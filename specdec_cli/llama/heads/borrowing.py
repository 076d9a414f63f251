"""A context for a head whose file may lack embeddings and an output matrix, and so uses the target's."""

import contextlib

from ..binding.context import Context, ContextSize
from ..binding.model import Model


class Borrower:
    def __init__(self, model: Model, target: Model) -> None:
        self._model = model
        self._target = target
        self._contexts = contextlib.ExitStack()

    def open(self, size: ContextSize) -> Context:
        with contextlib.ExitStack() as contexts:
            # llama.cpp finds the target through a context. Its real one is replaced whenever it grows.
            lender = Context(self._target, ContextSize(cells=1, outputs=1))
            contexts.callback(lender.close)
            context = Context(self._model, size, lender=lender)
            contexts.callback(context.close)
            context.keep_hidden_states(of_all_rows=False)
            self._contexts = contexts.pop_all()
        return context

    def close(self) -> None:
        self._contexts.close()
