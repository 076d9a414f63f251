"""Earlier replies, for lookup to draw on. They are kept in memory alone, and apart for each owner."""

from typing import NamedTuple

from ..engine.sequence import Sequence
from .text_index import TextIndex

MOST_TOKENS = 1 << 17
# An index cannot lose a text, so the oldest replies leave a whole shelf at a time.
_SHELF_TOKENS = MOST_TOKENS // 2
_LEAST_SHELF_TOKENS = 256  # what a shelf counts as, so that many small ones cannot add up


class _Shelf(NamedTuple):
    owner: str
    replies: TextIndex


class ReplyMemory:
    def __init__(self) -> None:
        self._shelves: list[_Shelf] = []  # The one that was added to last comes last.

    def indexes(self, owner: str) -> list[TextIndex]:
        """The owner's replies, with the latest first."""
        return [shelf.replies for shelf in reversed(self._shelves) if shelf.owner == owner]

    def remember(self, sequence: Sequence) -> None:
        if not (sequence.started and sequence.may_be_remembered):
            return
        own = [shelf for shelf in self._shelves if shelf.owner == sequence.owner]
        if own and len(own[-1].replies) < _SHELF_TOKENS:
            shelf = own[-1]
            self._shelves.remove(shelf)
        else:
            shelf = _Shelf(sequence.owner, TextIndex())
        self._shelves.append(shelf)
        start = max(sequence.rule.prompt_tokens, len(sequence.tokens) - _SHELF_TOKENS // 2)
        shelf.replies.start_text(sequence.tokens[:start])
        shelf.replies.extend(sequence.tokens[start:])
        while sum(max(len(shelf.replies), _LEAST_SHELF_TOKENS) for shelf in self._shelves) > MOST_TOKENS:
            del self._shelves[0]
