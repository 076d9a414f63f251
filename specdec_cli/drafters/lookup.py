"""Guesses from what followed the last few tokens before: in the text, a prediction, or earlier replies."""

from ..engine.drafter import Drafter
from ..engine.sequence import Sequence
from ..engine.tree import Node, Probabilities
from ..engine.tuning import TUNING
from .reply_memory import ReplyMemory
from .text_index import LONGEST_MATCH, MATCH_LENGTHS, TextIndex


class LookupDrafter(Drafter):
    source = "lookup"

    def __init__(self, sequence: Sequence, memory: ReplyMemory | None = None) -> None:
        super().__init__(sequence)
        self._memory = memory
        self._doubts = [getattr(TUNING, f"doubt_{length}") for length in MATCH_LENGTHS]
        self._own = TextIndex()
        self._indexed = 0  # how many of the sequence's tokens that has
        self._indexes = [self._own]  # Where matches are equally long, the earlier index counts first.
        if sequence.prediction:
            predicted = TextIndex()
            predicted.start_text(sequence.tokens)
            predicted.extend(sequence.prediction)
            self._indexes.insert(0, predicted)
        if memory:
            self._indexes += memory.indexes(sequence.owner)

    def propose(self, node: Node) -> Probabilities:
        tokens = self.sequence.tokens
        if self._indexed < len(tokens):
            self._own.extend(tokens[self._indexed :])
            self._indexed = len(tokens)
        return self._predict([*tokens[-LONGEST_MATCH:], *node.path])

    def close(self) -> None:
        if self._memory:
            self._memory.remember(self.sequence)

    def _predict(self, context: list[int]) -> Probabilities:
        """Each match takes its share of the probability that longer ones left over."""
        probabilities: Probabilities = {}
        left_over = 1.0
        found = [index.matches(context) for index in self._indexes]
        for level in reversed(range(max(map(len, found)))):
            doubt = self._doubts[level]
            for matches in found:
                if level >= len(matches):
                    continue
                match = matches[level]
                if level + 1 < len(matches) and matches[level + 1].sightings == match.sightings:
                    continue  # These are the longer match's sightings again.
                share = left_over / (match.sightings + doubt)
                for token, count in match.followers:
                    probabilities[token] = probabilities.get(token, 0.0) + share * count
                left_over = share * doubt
        return probabilities
