"""DFlash, a head that guesses a whole block of tokens in one pass."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...base.errors import SpecdecError
from ...engine.protocols import MAX_WIDTH, Feed, Logits
from ..binding.context import Context, ContextSize, Row
from ..binding.library import api
from ..binding.memory import CopyableMemory
from ..binding.model import Model
from .borrowing import Borrower
from .target_states import TargetStates

_USUAL_BLOCK = 16


class BlockDecoder:
    """The target's states go straight into its cache. A block is a root followed by mask tokens."""

    context: Context
    stepwise = True
    recurrent = False
    lag = 0  # A token's place in the cache is filled from the target's state at the same position.

    def __init__(self, model: Model, target: Model, target_states: TargetStates) -> None:
        self._model = model
        self._borrower = Borrower(model, target)
        self._target_states = target_states
        self._mask_token = api.llama_vocab_mask(model.tokenizer.handle)
        self.block = min(int(model.metadata("dflash.block_size") or _USUAL_BLOCK), MAX_WIDTH)
        if self._mask_token < 0 or self.block < 2:
            raise SpecdecError("its file names no mask token or block")

    def open(self, size: ContextSize) -> CopyableMemory:
        self.context = self._borrower.open(replace(size, compact=False))
        is_causal = self._model.metadata("dflash.attention.causal") == "true"
        api.llama_set_causal_attn(self.context.handle, is_causal)
        return self.context.memory

    def close(self) -> None:
        self._borrower.close()

    def decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        """The feeds have only text. Guesses come from `guess_blocks`."""
        text_rows, states = self._target_states.take_for_text(self.context.memory, rows, feeds, self.lag)
        if text_rows:
            self.context.inject(text_rows, states)
        return np.empty((0, 0), np.float32)

    def guess_blocks(self, texts: Mapping[int, list[int]]) -> list[Logits]:
        """For each slot, return logits for the `block - 1` positions after its text.

        The slot must hold all but the last token of the text, and have room for a block. None of it stays.
        """
        rows = []
        for slot, text in texts.items():
            block = [text[-1]] + [self._mask_token] * (self.block - 1)
            rows += [Row(token, position, [slot]) for position, token in enumerate(block, len(text) - 1)]
        try:
            logits = self.context.decode(rows, len(rows))
        finally:
            for slot, text in texts.items():
                self.context.memory.truncate(slot, len(text) - 1)
        return [of_block[1:] for of_block in np.split(logits, len(texts))]
