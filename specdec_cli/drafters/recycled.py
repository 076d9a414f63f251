"""Guesses from what the target has already said of other nodes, the rejected ones too.

Its favourites after a token are likely again when that token returns. Its favourites after a rejected guess
often hold after the word that took the guess's place. Failing both, common words are a fair bet.
"""

from collections import Counter, deque
from collections.abc import Sequence

from ..engine.drafter import Drafter
from ..engine.odds import softened
from ..engine.protocols import Logits
from ..engine.sampling import top_tokens
from ..engine.tree import Chances, Node

_KEPT = 6
_SPREAD = 1.6  # in logits; the favourites come from another context, so their order says less
_SAME_TOKEN, _SAME_PLACE, _COMMON = 0.55, 0.2, 0.2  # how often each kind includes the next token
_RECENT = 200
_MOST_ROWS = 10  # scanning logits is most of what Python does in a wide round


class RecycledDrafter(Drafter):
    source = "recycled"

    def __init__(self) -> None:
        self._after_token: dict[int, Chances] = {}
        self._at_position: dict[int, Chances] = {}
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._common: Chances = {}

    def propose(self, text: list[int], nodes: Sequence[Node]) -> list[Chances]:
        proposals = [dict(self._after_token.get(node.token, self._common)) for node in nodes]
        for node, chances in zip(nodes, proposals):
            _add(chances, self._at_position.get(len(text) + node.depth, {}), 1.0)
        return proposals

    def observe(self, text: list[int], nodes: Sequence[Node], logits: Logits) -> None:
        self._at_position, siblings = {}, Counter(node.depth for node in nodes)
        for node, row in zip(nodes[:_MOST_ROWS], logits):
            tokens = top_tokens(row, _KEPT)
            favourites = softened(tokens.tolist(), row[tokens].tolist(), _SPREAD, _SAME_TOKEN)
            self._after_token[node.token] = favourites
            place = self._at_position.setdefault(len(text) + node.depth, {})
            _add(place, favourites, _SAME_PLACE / _SAME_TOKEN / siblings[node.depth])
            self._recent += favourites
        self._common = {token: _COMMON / _KEPT for token, _ in Counter(self._recent).most_common(_KEPT)}


def _add(total: Chances, part: Chances, weight: float) -> None:
    for token, chance in part.items():
        total[token] = total.get(token, 0.0) + weight * chance
