"""A tree of guesses as llama.cpp sees it: one sequence id for each leaf, sharing the cells above."""

from collections.abc import Sequence

from ...engine.tree import Node
from ..binding.context import Context, Row


class SpareIds:
    """Sequence ids for branches. One stays with the slot that used it last, until another slot needs it."""

    def __init__(self, ids: range) -> None:
        self.owners: dict[int, Branches | None] = dict.fromkeys(ids)

    def take(self, context: Context, taker: Branches) -> int:
        idle = [each for each, owner in self.owners.items() if not (owner and owner.is_using(each))]
        taken = min(idle, key=lambda each: (self.owners[each] is not taker, self.owners[each] is not None))
        if (owner := self.owners[taken]) and owner is not taker:
            owner.give_up(context, taken)
        self.owners[taken] = taker
        return taken


class Branches:
    """The trunk is the slot's own id. It holds the text, and then guesses while they form one path."""

    def __init__(self, trunk: int, spare_ids: SpareIds, windowed: bool) -> None:
        self._trunk, self._spare_ids, self._windowed = trunk, spare_ids, windowed
        self._shared: dict[int, int] = {}  # how much of the text each spare id has
        self._id_of: dict[Node, int] = {}  # the nodes of this round, the root first
        self._tips: dict[int, Node] = {}  # the last of them under each id
        self._text_length = 0  # before this round

    @property
    def guesses(self) -> int:
        return max(len(self._id_of) - 1, 0)

    @property
    def in_round(self) -> bool:
        return bool(self._id_of)

    def add(
        self, context: Context, text_rows: list[Row], nodes: Sequence[Node], root_position: int
    ) -> list[Row]:
        """The nodes' rows. Rows that go before them in the same batch are given the ids of new branches."""
        row_of = dict[Node, Row]()
        if not self._tips:
            self._text_length = root_position - len(text_rows)
        for node in nodes:
            own = self._id_of[node.parent] if node.parent else self._trunk
            # The trunk takes no guess after a branch has, which keeps its cells in order of position.
            if node.parent and not (
                self._tips[own] is node.parent and (own != self._trunk or len(self._tips) == 1)
            ):
                own = self._spare_ids.take(context, self)
                above: Node | None = node.parent
                while above in row_of:
                    row_of[above].sequences.append(own)
                    above = above.parent
                for row in () if above else text_rows:
                    row.sequences.append(own)
                self._fork(context, own, above, root_position)
            self._id_of[node], self._tips[own] = own, node
            row_of[node] = Row(node.token, root_position + node.depth, [own])
        return list(row_of.values())

    def is_using(self, spare_id: int) -> bool:
        return spare_id in self._tips

    def give_up(self, context: Context, spare_id: int) -> None:
        context.truncate(spare_id, 0)
        self._shared.pop(spare_id, None)

    def path(self, tokens: list[int]) -> list[int]:
        """The ids that hold the guesses that spell these tokens, as far as there are such guesses."""
        node, ids = next(iter(self._id_of), None), []
        for token in tokens:
            node = node.children.get(token) if node else None
            if node is None or node not in self._id_of:
                break
            ids.append(self._id_of[node])
        return ids

    @property
    def trunk_guesses(self) -> int:
        return self._tips[self._trunk].depth if self._tips else 0

    def drop(self, context: Context, text_length: int) -> None:
        """End the round, leaving the branches no more than this much of the text."""
        for each, shared in self._shared.items():
            if each in self._tips or shared > text_length:
                self._shared[each] = min(shared, text_length)
                context.truncate(each, self._shared[each])
        self._id_of, self._tips = {}, {}

    def _fork(self, context: Context, new: int, cached: Node | None, root_position: int) -> None:
        """Give an id all up to a node of an earlier batch or, without one, all the cached text."""
        source = self._id_of[cached] if cached else self._trunk
        end = root_position + cached.depth + 1 if cached else self._text_length
        # Branches keep the text between rounds, so that only what is new has to be shared.
        start = self._shared.get(new, 0)
        if self._windowed and start and context.first_position(new) != context.first_position(source):
            context.truncate(new, start := 0)  # llama.cpp has recycled cells of one, and wants both alike
        context.share(source, new, start, end)
        self._shared[new] = root_position + 1
