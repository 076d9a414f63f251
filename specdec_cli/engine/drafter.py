"""The two kinds of drafter. Neither can change the text, however wrong it is."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from .protocols import Logits
from .sequence import Sequence
from .tree import Node, Probabilities


class Drafter(ABC):
    """One that costs next to nothing, and so is asked about every node. An object serves one sequence."""

    source: str

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence

    @staticmethod
    def serves(sequence: Sequence) -> bool:
        return True

    @abstractmethod
    def propose(self, node: Node) -> Probabilities:
        """What may follow this node."""

    def observe(self, nodes: list[Node], logits: Logits) -> None:  # noqa: B027
        """See what the target made of every node, the rejected ones too."""


class Place(NamedTuple):
    """A node of a sequence's tree."""

    sequence: Sequence
    node: Node


class CostlyDrafter(ABC):
    """One that runs a model. It is asked only while that pays, about nodes of all sequences at once."""

    source: str
    acceptance_rate: float  # how often its first choice is expected to be right, until a reply shows better

    @property
    def depths_a_step(self) -> int:
        """How far ahead its next step guesses."""
        return 1

    @abstractmethod
    def step_seconds(self, nodes: int) -> float:
        """The cost of one `propose`."""

    @abstractmethod
    def catch_up_seconds(self, sequence: Sequence) -> float:
        """The cost of evaluating the tokens that it lacks."""

    @abstractmethod
    def catch_up(self, sequences: list[Sequence], wholly: bool) -> list[Sequence]:
        """Get ready for a round; return those that it has room for. Unless `wholly`, some tokens wait."""

    @abstractmethod
    def affordable(self, places: list[Place]) -> list[Place]:
        """Those of these, likeliest first, that it can take in its next step."""

    @abstractmethod
    def propose(self, places: list[Place]) -> list[Probabilities]:
        """What may follow each node. Parents are asked about before their children."""

    @abstractmethod
    def commit(self, sequence: Sequence, accepted: list[int]) -> None:
        """End the sequence's round."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...
