"""A tree of guesses as llama.cpp sees it. Each leaf has a sequence id, and they share the cells above."""

from collections.abc import Sequence

from ...engine.tree import Node
from ..binding.context import Row
from ..binding.memory import Memory


class SpareIds:
    """The sequence ids for branches. An id stays with the slot that used it last until another needs it."""

    def __init__(self, ids: range) -> None:
        self._owners: dict[int, Branches | None] = dict.fromkeys(ids)

    def take(self, memory: Memory, taker: Branches) -> int:
        """Prefer an id that the taker had before, since it has most of the text, and then an unused one."""
        owners = self._owners
        idle = [spare for spare, owner in owners.items() if not (owner and owner.is_using(spare))]
        taken = min(idle, key=lambda spare: (owners[spare] is not taker, owners[spare] is not None))
        owner = owners[taken]
        if owner and owner is not taker:
            owner.give_up(memory, taken)
        owners[taken] = taker
        return taken


class Branches:
    """The trunk is the slot's own id. It holds the text, and then the guesses while they form one path."""

    def __init__(self, trunk: int, spare_ids: SpareIds, windowed: bool) -> None:
        self._trunk = trunk
        self._spare_ids = spare_ids
        self._windowed = windowed
        self._shared: dict[int, int] = {}  # how many tokens of the text each spare id has
        self._id_of: dict[Node, int] = {}  # the nodes of this round, with the root first
        self._tips: dict[int, Node] = {}  # the last of those nodes under each id
        self._text_length = 0  # before this round

    @property
    def guesses(self) -> int:
        return max(len(self._id_of) - 1, 0)

    @property
    def trunk_guesses(self) -> int:
        return self._tips[self._trunk].depth if self._tips else 0

    @property
    def in_round(self) -> bool:
        return bool(self._id_of)

    def is_using(self, spare_id: int) -> bool:
        return spare_id in self._tips

    def add(
        self, memory: Memory, text_rows: list[Row], nodes: Sequence[Node], root_position: int
    ) -> list[Row]:
        """Return the nodes' rows. Rows above a new branch in the same batch are given its id too."""
        row_of: dict[Node, Row] = {}
        if not self._tips:
            self._text_length = root_position - len(text_rows)
        for node in nodes:
            if not node.parent:
                sequence = self._trunk
            elif self._can_grow_from(node.parent):
                sequence = self._id_of[node.parent]
            else:
                sequence = self._spare_ids.take(memory, self)
                ancestor: Node | None = node.parent
                while ancestor in row_of:
                    row_of[ancestor].sequences.append(sequence)
                    ancestor = ancestor.parent
                if not ancestor:
                    for row in text_rows:
                        row.sequences.append(sequence)
                self._fork(memory, sequence, ancestor, root_position)
            self._id_of[node] = sequence
            self._tips[sequence] = node
            row_of[node] = Row(node.token, root_position + node.depth, [sequence])
        return list(row_of.values())

    def path(self, tokens: list[int]) -> list[int]:
        """Return the id of each guess that spells these tokens, as far as there are such guesses."""
        node = next(iter(self._id_of), None)
        ids = []
        for token in tokens:
            node = node.children.get(token) if node else None
            if node is None or node not in self._id_of:
                break
            ids.append(self._id_of[node])
        return ids

    def give_up(self, memory: Memory, spare_id: int) -> None:
        memory.truncate(spare_id, 0)
        self._shared.pop(spare_id, None)

    def drop(self, memory: Memory, text_length: int) -> None:
        """End the round, and leave the branches no more than this much of the text."""
        for spare_id, shared in self._shared.items():
            if spare_id in self._tips or shared > text_length:
                self._shared[spare_id] = min(shared, text_length)
                memory.truncate(spare_id, self._shared[spare_id])
        self._id_of = {}
        self._tips = {}

    def _can_grow_from(self, parent: Node) -> bool:
        """Whether a child of this node can go on under the same id."""
        sequence = self._id_of[parent]
        # The trunk takes no guess after a branch has, which keeps its cells in order of position.
        is_closed = sequence == self._trunk and len(self._tips) > 1
        return self._tips[sequence] is parent and not is_closed

    def _fork(self, memory: Memory, new_id: int, cached: Node | None, root_position: int) -> None:
        """Give an id the cells down to a node of an earlier batch or, without one, all the cached text."""
        source = self._id_of[cached] if cached else self._trunk
        end = root_position + cached.depth + 1 if cached else self._text_length
        # Branches keep the text between rounds, so that only what is new has to be shared.
        start = self._shared.get(new_id, 0)
        if self._windowed and start and memory.first_position(new_id) != memory.first_position(source):
            # llama.cpp has recycled cells of one of them, and wants both to start at the same position.
            start = 0
            memory.truncate(new_id, 0)
        memory.share(source, new_id, start, end)
        self._shared[new_id] = root_position + 1
