"""A sequence as a draft sees it: in the draft's own tokens, and without the middle of a long text.

Lookup covers the far text, and a draft that attended to all of it would cost more than it saves.
"""

from collections import Counter, defaultdict

from ..engine.sequence import Sequence
from ..engine.tree import Node
from .translation import SameVocabulary, Seen

_KEPT_START = 32  # Models lean on a text's first tokens, so these always stay.
_LONGEST = 1280
_STRIDE = 512  # This many tokens leave at a time, so that a growing text is seldom read again.


class DraftText:
    SHORTEST = 256  # With less of a text than this, a draft guesses too badly.
    MOST_GROWTH = _STRIDE
    MOST_CELLS = _LONGEST + _STRIDE

    def __init__(self, sequence: Sequence, vocabulary: SameVocabulary, windowed: bool) -> None:
        self._sequence = sequence
        self._vocabulary = vocabulary
        self._windowed = windowed
        self._followed = 0  # how many of the sequence's tokens have been taken in
        self.owner = sequence.owner
        self.tokens: list[int] = []
        self.seen: Seen = defaultdict(Counter)
        self.slot: int | None = None  # in the draft's cache
        self.nodes: dict[Node, Node] = {}  # from each target's node asked about in this round to the draft's
        if vocabulary.differs and sequence.draft_prompt:
            self._follow(sequence.rule.prompt_tokens)
            self.tokens = sequence.draft_prompt()

    @property
    def picked_since_update(self) -> list[int]:
        return self._sequence.tokens[self._followed :]

    def update(self) -> bool:
        """Take in the sequence's new tokens. Return True if earlier ones were dropped to make room."""
        self._follow(len(self._sequence.tokens))
        excess = len(self.tokens) - _LONGEST
        if not self._windowed or excess <= 0:
            return False
        dropped = -(-excess // _STRIDE) * _STRIDE
        del self.tokens[_KEPT_START : _KEPT_START + dropped]
        return True

    def shorten(self, length: int) -> bool:
        """Keep the start and the end, in about this many tokens. Return True if any were dropped."""
        excess = len(self.tokens) - max(length, self.SHORTEST)
        if not self._windowed or excess <= 0:
            return False
        del self.tokens[_KEPT_START : _KEPT_START + excess]
        return True

    def mirror(self, node: Node) -> list[Node]:
        """Make the draft's nodes that spell one of the target's."""
        if not node.parent:
            self.nodes = {node: Node(self.tokens[-1])}
            return [self.nodes[node]]
        parent = self.nodes[node.parent]
        mirrored = []
        for token in self._vocabulary.spell(node.token):
            child = Node(token, parent)  # It is not shared with a sibling, as each needs its own logits.
            parent.children.setdefault(token, child)
            mirrored.append(child)
            parent = child
        self.nodes[node] = parent
        return mirrored

    def _follow(self, length: int) -> None:
        new_tokens = self._sequence.tokens[self._followed : length]
        self._followed = length
        if not self._vocabulary.differs:
            self.tokens += new_tokens
            return
        for token in new_tokens:
            spelling = self._vocabulary.spell(token)
            self.tokens += spelling
            self.seen[spelling[0]][token] += 1
