"""The ways in which a model's cache forgets rejected guesses."""

from dataclasses import dataclass

from ...engine.protocols import MOST_NODES


@dataclass(frozen=True)
class Rollback:
    name: str
    description: str
    most_guesses: int = MOST_NODES - 1
    takes_trees: bool = False
    truncates: bool = True  # whether it is worth asking llama.cpp to drop a sequence's last tokens
    snapshots: int = 0  # how many tokens of its last batch a recurrent state can then undo

    def needs_checkpoint(self, rows: int) -> bool:
        """Whether the state must be saved before a batch of this many rows that has guesses."""
        return not self.truncates or 0 < self.snapshots < rows - 1


TREE = Rollback("tree", "trees of guesses, dropped from the cache", takes_trees=True)
REPLAY = Rollback("replay", "trees of guesses, of which the accepted path is replayed", takes_trees=True)
CHAIN = Rollback("chain", "chains of guesses, dropped from the cache")
SNAPSHOTS = Rollback(
    "snapshots",
    "chains of guesses, undone from snapshots of the recurrent state",
    most_guesses=7,
    snapshots=7,
)
CHECKPOINT = Rollback("checkpoint", "chains of guesses, undone by a checkpoint and a replay", truncates=False)
NO_ROLLBACK = Rollback("none", "none works, so it cannot speculate", most_guesses=0, truncates=False)
ROLLBACKS = {
    rollback.name: rollback for rollback in (TREE, REPLAY, CHAIN, SNAPSHOTS, CHECKPOINT, NO_ROLLBACK)
}


def without_guesses(rollback: Rollback) -> Rollback:
    """What plain decoding uses in its place. It needs no branches or snapshots, which are not free."""
    if rollback is REPLAY:  # llama.cpp's own recurrent layers round differently from ours.
        return REPLAY
    return CHAIN if rollback in (TREE, CHAIN) else NO_ROLLBACK
