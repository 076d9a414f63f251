"""What the engine needs of a model."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from .tree import Node

Logits = NDArray[np.float32]
Mask = NDArray[np.bool_]
Progress = Callable[[int, int], None]  # tokens done, tokens in all

MAX_WIDTH = 32  # nodes in a tree, the root included


class LanguageModel(Protocol):
    """A model that remembers what it has evaluated, and forgets guesses that the text did not follow."""

    branches: bool  # whether it takes trees, or chains only
    stepwise: bool  # whether a node's parent must be in an earlier call

    def read(self, text: list[int], progress: Progress | None = None, whole: bool = False) -> None:
        """Turn to any text. Unless `whole`, its last tokens may be left for `evaluate`."""

    def backlog(self, text: list[int]) -> int:
        """How many tokens before the last would have to be evaluated along with it."""

    def room(self, text: list[int]) -> int:
        """How many guesses fit after this text."""

    def evaluate(self, text: list[int], nodes: Sequence[Node]) -> Logits:
        """A row for each node, valid until the next call.

        `text` extends that of the last call. A node's parent comes before it, here or in an earlier call.
        """
