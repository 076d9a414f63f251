"""A sequence as a draft sees it: in the draft's own tokens, and without the middle of a long text.

Lookup covers the far text, and a draft that attended to all of it would cost more than it saves.
"""

from collections import Counter, defaultdict

from ..engine.sequence import Sequence
from ..engine.tree import Node
from .translation import SameVocabulary, Seen

_START = 32  # tokens that always stay, since models lean on the first ones
_LONGEST = 1280
_STRIDE = 512  # tokens that go at a time, so that a growing text is seldom evaluated anew


class View:
    MOST_GROWTH, MOST_CELLS = _STRIDE, _LONGEST + _STRIDE

    def __init__(self, sequence: Sequence, vocabulary: SameVocabulary, windowed: bool) -> None:
        self._sequence, self._vocabulary, self._windowed = sequence, vocabulary, windowed
        self.tokens: list[int] = []
        self.seen: Seen = defaultdict(Counter)
        self.slot: int | None = None  # in the draft's cache
        self.nodes: dict[
            Node | None, Node
        ] = {}  # for each of the target's asked about in this round, the draft's
        self._followed = 0  # tokens of the sequence
        if vocabulary.differs and sequence.draft_prompt:
            self._follow(sequence.rule.prompt_tokens)
            self.tokens = sequence.draft_prompt()

    def update(self) -> bool:
        """Take in the sequence's new tokens. True if earlier ones were dropped for that."""
        self._follow(len(self._sequence.tokens))
        if not self._windowed or len(self.tokens) <= _LONGEST:
            return False
        del self.tokens[_START : _START - (_LONGEST - len(self.tokens)) // _STRIDE * _STRIDE]
        return True

    def mirror(self, node: Node) -> list[Node]:
        """The draft's nodes that spell one of the target's."""
        if not node.parent:
            self.nodes = {node: Node(self.tokens[-1])}
            return [self.nodes[node]]
        parent, mirrored = self.nodes[node.parent], []
        for token in self._vocabulary.spell(node.token):
            mirrored.append(
                child := Node(token, parent)
            )  # not shared with a sibling, as each needs its logits
            parent.children.setdefault(token, child)
            parent = child
        self.nodes[node] = parent
        return mirrored

    def _follow(self, length: int) -> None:
        new, self._followed = self._sequence.tokens[self._followed : length], length
        if not self._vocabulary.differs:
            self.tokens += new
            return
        for token in new:
            self.tokens += (spelling := self._vocabulary.spell(token))
            self.seen[spelling[0]][token] += 1
