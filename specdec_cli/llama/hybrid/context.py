"""A llama.cpp context for a hybrid, joined to a memory of our own."""

from collections.abc import Sequence

from ...engine.protocols import Logits
from ..binding.context import Context, ContextSize, Row, batch_rows
from ..binding.model import Model
from .graph import HybridGraph
from .memory import HybridMemory
from .ngram_embedding import NgramEmbedding
from .sparse_attention import SparseAttention


class HybridContext:
    def __init__(self, model: Model, slots: int, outputs: int) -> None:
        self._graph = HybridGraph(_windowed_layers(model))
        # These parts of Qwen4 look back along a row's own text.
        self._lookers_back: list[NgramEmbedding | SparseAttention] = []
        if model.setting("ple.layers"):
            self._lookers_back.append(NgramEmbedding(model))
        if any(model.setting("attention.compress_ratios") or []):
            self._lookers_back.append(SparseAttention(model, self._graph.sparse_mask))
        # llama.cpp's own memory has to hold one batch, and is emptied before each.
        size = ContextSize(batch_rows(model), outputs=outputs)
        self.context = Context(model, size, editors=[*self._lookers_back, self._graph])
        try:
            self.context.show_graph()
        except BaseException:
            self.context.close()
            raise
        self.memory = HybridMemory(self._graph, slots, model.window)

    def decode(self, rows: Sequence[Row], is_guess: Sequence[bool], outputs: int) -> Logits:
        """As `Context.decode`. After a failure, take each sequence back to where it can be resumed."""
        assert self.context.hook, "only our kernels can use our memory"
        inputs, plan = self.memory.begin_pass(rows, is_guess)
        self._graph.set_inputs(inputs, self.memory.cells, self.context.hook.editing)
        for part in self._lookers_back:
            part.set_inputs(self.memory, rows, inputs)
        self.context.memory.erase(0)
        as_one_text = [Row(row.token, position, [0]) for position, row in enumerate(rows)]
        logits = self.context.decode(as_one_text, outputs)
        self.memory.end_pass(plan)
        return logits

    def close(self) -> None:
        self.context.close()
        self.memory.close()


def _windowed_layers(model: Model) -> set[int]:
    """LFM3's file lists them. In LFM2, a window applies to every layer that attends."""
    if not model.window:
        return set()
    pattern = model.setting("attention.sliding_window_pattern")
    if model.architecture == "lfm3" and pattern:
        return {layer for layer, is_windowed in enumerate(pattern) if is_windowed}
    return set(range(model.setting("block_count")))
