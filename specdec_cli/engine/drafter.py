"""The two kinds of drafter. They only propose tokens, and the target's own rule decides what is kept."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

from .protocols import Logits
from .sequence import Sequence
from .tree import Node, Probabilities


class Drafter(ABC):
    """A drafter that costs next to nothing, and so is asked about every node. It serves one sequence."""

    source: str  # its name in summaries and traces
    best_probability = 1.0  # of its guesses. While a row costs more tokens than this, it is left alone.

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence

    @staticmethod
    def serves(sequence: Sequence) -> bool:
        return True

    @abstractmethod
    def propose(self, node: Node) -> Probabilities:
        """Return `{token: rough probability}` for what may follow this node, or `{}` to guess nothing.

        The text up to the node is `sequence.tokens` and then `node.path`.
        """

    def observe(self, nodes: list[Node], logits: Logits) -> None:  # noqa: B027
        """See the target's logits for every node of a round, the rejected ones too."""

    def close(self) -> None:  # noqa: B027
        """The sequence has left the engine."""


class Question(NamedTuple):
    """A node that a costly drafter may be asked about."""

    sequence: Sequence
    node: Node
    worth: float  # the seconds of decoding that an answer is expected to save


class Answers(NamedTuple):
    proposals: dict[Question, Probabilities]
    seconds: float  # what the step was expected to cost


class CostlyDrafter(Protocol):
    """A drafter that runs a model, for all sequences at once. Its methods can be called in any order."""

    source: str
    acceptance_rate: float  # how often its first choice is expected to be right, until a reply shows better
    depths_a_step: int  # how many tokens ahead one step guesses

    def step_seconds(self, nodes: int) -> float:
        """The cost of a step that answers about this many nodes."""

    def catch_up_seconds(self, sequence: Sequence) -> float:
        """The cost of reading those tokens of the sequence that it has not read yet."""

    def limit_catch_up(self, sequence: Sequence, seconds: float) -> bool:
        """Leave out older tokens, if it can, until the rest take this long. Return whether any went."""

    def catch_up(self, sequences: list[Sequence]) -> None:
        """Read them now. Otherwise `propose` does."""

    def propose(self, questions: list[Question]) -> Answers:
        """Take one step, for those questions that it can answer and that are worth its time, if any.

        The questions come likeliest first, so a node comes after its parent.
        """

    def observe(self, sequence: Sequence, logits: Logits) -> None:
        """See the target's logits from which the sequence's last token was picked."""

    def forget(self, sequence: Sequence) -> None: ...
