"""The protocol that every drafter follows. One object serves one reply."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from .protocols import Logits, Progress
from .tree import Chances, Node


class Drafter(ABC):
    """The defaults suit a free drafter, which is asked about every node. Others are asked while it pays."""

    source: str
    free = True
    skill = 1.0  # how often its first choice is expected to be right, before the reply shows better

    @abstractmethod
    def propose(self, text: list[int], nodes: Sequence[Node]) -> list[Chances]:
        """What may follow each node. Parents are asked about before their children."""

    def affordable(self, text: list[int], nodes: Sequence[Node]) -> list[Node]:
        """Those of these nodes, likeliest first, that it can take in this round."""
        return list(nodes)

    def seconds(self, nodes: int) -> float:
        """The cost of one `propose`."""
        return 0.0

    def catch_up_seconds(self, text: list[int]) -> float:
        """The cost of reading what it has missed of the text."""
        return 0.0

    def catch_up(self, text: list[int], progress: Progress | None) -> None:  # noqa: B027
        """Read the prompt ahead of the first `propose`."""

    def observe(self, text: list[int], nodes: Sequence[Node], logits: Logits) -> None:  # noqa: B027
        """See what the target made of every node, the rejected ones too."""
