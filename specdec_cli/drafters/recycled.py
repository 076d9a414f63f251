"""Guesses from what the target has already said of other nodes, the rejected ones too.

Its favourites after a token are likely again when that token returns. Its favourites after a rejected guess
often hold after the word that took the guess's place. Failing both, common words are a fair bet.
"""

from collections import Counter, deque

from ..engine.calibration import softmax
from ..engine.drafter import Drafter
from ..engine.protocols import Logits
from ..engine.sampling import top_tokens
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities
from ..engine.tuning import TUNING

_KEPT = 6
_RECENT = 200
_MOST_ROWS = 10  # scanning logits is most of what Python does in a wide round


class RecycledDrafter(Drafter):
    source = "recycled"

    def __init__(self, sequence: Sequence) -> None:
        super().__init__(sequence)
        self._after_token: dict[int, Probabilities] = {}
        self._at_position: dict[int, Probabilities] = {}
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._common: Probabilities = {}

    def propose(self, node: Node) -> Probabilities:
        proposal = dict(self._after_token.get(node.token, self._common))
        _add(proposal, self._at_position.get(len(self.sequence.tokens) + node.depth, {}), 1.0)
        return proposal

    def observe(self, nodes: list[Node], logits: Logits) -> None:
        self._at_position, siblings = {}, Counter(node.depth for node in nodes)
        for node, row in zip(nodes[:_MOST_ROWS], logits):
            tokens = top_tokens(row, _KEPT)
            favourites = softmax(
                tokens.tolist(), row[tokens].tolist(), TUNING.recycled_temperature, TUNING.after_same_token
            )
            self._after_token[node.token] = favourites
            place = self._at_position.setdefault(len(self.sequence.tokens) + node.depth, {})
            _add(place, favourites, TUNING.at_same_place / TUNING.after_same_token / siblings[node.depth])
            self._recent += favourites
        self._common = {
            token: TUNING.among_common / _KEPT for token, _ in Counter(self._recent).most_common(_KEPT)
        }


def _add(total: Probabilities, part: Probabilities, weight: float) -> None:
    for token, probability in part.items():
        total[token] = total.get(token, 0.0) + weight * probability
