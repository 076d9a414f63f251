"""A tree of guesses as llama.cpp sees it: one sequence for each leaf, sharing the cells above."""

from collections.abc import Sequence

from ..engine.tree import Node
from .context import Context, Row


class Branches:
    """Sequence 0 holds the text, and then guesses for as long as they form one line.

    Only that line can outlast the round. Attention adds up cells in the order in which they are stored,
    and llama.cpp refills freed cells, so keeping another branch would change the rounding of later tokens.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._shared: dict[int, int] = {}  # positions of the text that each other sequence already has
        self._sequence_of: dict[Node, int] = {}
        self._tips: list[Node] = []  # the last node of each sequence in this round
        self._text_length = 0

    def holds(self, node: Node) -> bool:
        return node in self._sequence_of

    def add(self, rows: list[Row], nodes: Sequence[Node], root_position: int) -> list[int]:
        """Append the nodes to `rows`, which may hold text; return the tokens that join sequence 0."""
        text_rows, row_of, line = list(rows), dict[Node, Row](), []
        if not self._tips:
            self._text_length = rows[0].position if rows else root_position
        for node in nodes:
            sequence = self._sequence_of[node.parent] if node.parent else 0
            if not node.parent:
                self._tips.append(node)
            elif self._tips[sequence] is node.parent and (sequence or len(self._tips) == 1):
                self._tips[sequence] = node
            else:
                sequence = len(self._tips)
                self._tips.append(node)
                above: Node | None = node.parent
                while above in row_of:
                    row_of[above].sequences.append(sequence)
                    above = above.parent
                for row in () if above else text_rows:
                    row.sequences.append(sequence)
                self._fork(sequence, above, root_position)
            self._sequence_of[node] = sequence
            row_of[node] = Row(node.token, root_position + node.depth, [sequence])
            if not sequence:
                line.append(node.token)
        rows += row_of.values()
        return line

    def drop(self, text_length: int) -> None:
        """End the round, leaving other sequences no more than this much of the text."""
        for sequence, shared in self._shared.items():
            if sequence < len(self._tips) or shared > text_length:
                self._shared[sequence] = min(shared, text_length)
                self._context.truncate(sequence, self._shared[sequence])
        self._sequence_of, self._tips = {}, []

    def _fork(self, sequence: int, cached: Node | None, root_position: int) -> None:
        """Give a sequence all up to a node of an earlier batch or, without one, all the cached text."""
        source = self._sequence_of[cached] if cached else 0
        end = root_position + cached.depth + 1 if cached else self._text_length
        # Sequences keep the text between rounds, so that only what is new has to be shared.
        self._context.share(source, sequence, self._shared.get(sequence, 0), end)
        self._shared[sequence] = root_position + 1
