"""What a cache calls in each pass: a decoder that runs it, and a follower that is told about it.

`TokenDecoder` runs every ordinary pass. A head brings a decoder for its own cache, and follows the target's.
"""

from collections.abc import Sequence
from typing import Protocol

from ...engine.protocols import Feed, Logits
from ..binding.context import Context, ContextSize, Row
from ..binding.memory import CopyableMemory
from ..binding.model import Model


class Decoder(Protocol):
    """Makes a cache's llama.cpp context, and turns rows into logits with it."""

    stepwise: bool  # whether a node's parent must be in an earlier batch
    recurrent: bool  # whether any layer has a state that dropping cells does not undo

    @property
    def context(self) -> Context: ...

    def open(self, size: ContextSize) -> CopyableMemory: ...

    def decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        """The rows are those of all the feeds' texts, and then those of all their nodes."""

    def close(self) -> None:
        """Free what `open` made."""


class TokenDecoder:
    """The decoder of a whole model, which reads nothing but tokens."""

    context: Context
    stepwise = False

    def __init__(self, model: Model) -> None:
        self._model = model
        self.recurrent = model.recurrent

    def open(self, size: ContextSize) -> CopyableMemory:
        self.context = Context(self._model, size)
        return self.context.memory

    def decode(self, rows: list[Row], feeds: Sequence[Feed]) -> Logits:
        return self.context.decode(rows, sum(len(feed.nodes) for feed in feeds))

    def close(self) -> None:
        self.context.close()


class Follower:
    """Is told what happens in a cache, to keep slots of its own in step. This one does nothing."""

    def context_made(self, context: Context) -> None:
        pass

    def between_rounds(self, texts: Sequence[list[int]], opening: bool) -> None:
        """The slots hold these tokens. With `opening`, one of them is about to go to another sequence."""

    def opened(self, slot: int, source: int, tokens: list[int], cached: int) -> None:
        """The slot starts with `cached` of these tokens, which it has from the slot `source`."""

    def evaluated(self, context: Context, rows: list[Row], feeds: Sequence[Feed]) -> None:
        pass

    def committed(self, slot: int, accepted: list[int]) -> None:
        pass

    def released(self, slot: int) -> None:
        pass

    def emptied(self, slot: int) -> None:
        pass
