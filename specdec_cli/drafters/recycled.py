"""Guesses from the logits that the target gave in earlier rounds, for rejected guesses too.

A node's favourites are the tokens that the target rated highest after it. They are likely again when the
node's token returns. The favourites after a rejected guess often hold after the token that took its place,
too. For a token that has not been seen, the commonest recent favourites are a fair bet.
"""

from collections import Counter, deque

from ..engine.calibration import softmax
from ..engine.drafter import Drafter
from ..engine.protocols import Logits
from ..engine.sampling import top_tokens
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities
from ..engine.tuning import TUNING

_FAVOURITES = 6  # how many are kept of each node
_RECENT = 200  # The commonest favourites are counted among this many of the latest.
_MOST_ROWS = 10  # Only this many rows are read, as scanning logits is most of Python's work in a wide round.


class RecycledDrafter(Drafter):
    source = "recycled"
    best_probability = 0.25

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._after_token: dict[int, Probabilities] = {}
        self._at_position: dict[int, Probabilities] = {}
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._common: Probabilities = {}

    def propose(self, node: Node) -> Probabilities:
        proposal = dict(self._after_token.get(node.token, self._common))
        _add(proposal, self._at_position.get(self._next_position(node), {}), 1.0)
        return proposal

    def observe(self, nodes: list[Node], logits: Logits) -> None:
        self._at_position = {}
        nodes_at_depth = Counter(node.depth for node in nodes)
        for node, row in zip(nodes[:_MOST_ROWS], logits):
            favourites = _favourites(row)
            self._after_token[node.token] = favourites
            at_position = self._at_position.setdefault(self._next_position(node), {})
            weight = TUNING.at_same_place / TUNING.after_same_token / nodes_at_depth[node.depth]
            _add(at_position, favourites, weight)
            self._recent.extend(favourites)
        commonest = Counter(self._recent).most_common(_FAVOURITES)
        self._common = {token: TUNING.among_common / _FAVOURITES for token, _ in commonest}

    def _next_position(self, node: Node) -> int:
        return len(self.sequence.tokens) + node.depth


def _favourites(row: Logits) -> Probabilities:
    tokens = top_tokens(row, _FAVOURITES)
    scores = row[tokens].tolist()
    return softmax(tokens.tolist(), scores, TUNING.recycled_temperature, TUNING.after_same_token)


def _add(total: Probabilities, part: Probabilities, weight: float) -> None:
    for token, probability in part.items():
        total[token] = total.get(token, 0.0) + weight * probability
