"""What the engine needs of a model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .tree import Node

Logits = NDArray[np.float32]
Mask = NDArray[np.bool_]

MAX_WIDTH = 32  # nodes in a usual tree, the root included; wider passes are not timed
MOST_NODES = 64  # in a pass, which several trees or one long, sure chain can fill


class Feed(NamedTuple):
    """One sequence's rows of a batch."""

    slot: int
    text: Sequence[int]  # These tokens go after those that the slot holds.
    # A root goes after the text. A parent comes before its child, or was in an earlier batch.
    nodes: Sequence[Node] = ()


class Spelling(Protocol):
    """The target's tokenizer, as far as a drafter may need it."""

    def piece(self, token: int) -> bytes: ...

    def encode_continuation(self, text: str) -> list[int]: ...


class Cache(Protocol):
    """A model with its memory of sequences, each of which has a slot.

    A round is one or more calls of `evaluate` that begin with a root, and then `commit`.
    """

    slots: int
    limit: int  # the most tokens in one sequence
    batch_rows: int  # the most rows in one call of `evaluate`
    batch_nodes: int  # the most of those rows that may be nodes
    takes_trees: bool  # If this is false, the guesses must form a chain.
    stepwise: bool  # whether a node's parent must be in an earlier batch
    expert_bytes: int  # the size of the distinct experts that the last batch used, or 0 if that is not known
    attention_seconds: float  # the part of the last batch's time that went to attention, or 0 likewise

    # These methods change nothing.

    def length(self, slot: int) -> int:
        """How many tokens the slot has committed."""

    def reusable(self, tokens: list[int], owner: str = "") -> int:
        """How many of these tokens `open` would find cached, at most."""

    def chunk(self, slot: int, tokens: list[int]) -> int:
        """How many of the tokens that the slot lacks may go into one batch."""

    def guess_room(self, slot: int) -> int:
        """How many more guesses the slot can take in this round, if the budget allows."""

    def guess_budget(self) -> int:
        """How many more guesses all slots together can take in this round."""

    def has_room_for(self, tokens: int) -> bool:
        """Whether memory comfortably holds this many more tokens beside the open slots."""

    # These methods change the cache.

    def open(self, tokens: list[int], owner: str = "") -> int:
        """Take a slot, holding as much of all but the last of these tokens as is cached for this owner."""

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        """Make room for slots to reach these lengths, between rounds. False if memory does not allow it.

        A cache that must grow takes `spare` cells more, and may lose what it holds.
        """

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        """Commit each feed's text and root, and return a row for each node, valid until the next call."""

    def commit(self, slot: int, accepted: list[int]) -> None:
        """End the round: keep as many of the guesses that spell these tokens as it can, and free the rest."""

    def release(self, slot: int) -> None:
        """Give the slot back. Its tokens stay cached until the room is needed."""
