"""The tree of guesses. Its root is the last token of the text."""

from collections.abc import Iterable

Probabilities = dict[int, float]  # for some tokens, the chance of being the target's next pick


class Node:
    __slots__ = ("children", "parent", "path", "path_probability", "probabilities", "proposals", "token")

    def __init__(self, token: int, parent: Node | None = None) -> None:
        self.token = token
        self.parent = parent
        self.path: tuple[int, ...] = (*parent.path, token) if parent else ()  # the guesses down to here
        self.path_probability = 1.0  # the chance that the target picks this whole path
        self.proposals: dict[str, Probabilities] = {}  # what each drafter expects next
        self.probabilities: Probabilities = {}  # those proposals, calibrated and combined
        self.children: dict[int, Node] = {}

    @property
    def depth(self) -> int:
        return len(self.path)

    @property
    def source(self) -> str:
        """The drafter that was surest of this guess."""
        proposals = self.parent.proposals if self.parent else {}
        return max(proposals, key=lambda name: proposals[name].get(self.token, 0.0), default="")

    def child(self, token: int) -> Node:
        if token not in self.children:
            self.children[token] = Node(token, self)
        return self.children[token]


def chain(root: int, guesses: Iterable[int]) -> list[Node]:
    """Return the nodes of a tree without branches, the root first."""
    nodes = [Node(root)]
    for token in guesses:
        nodes.append(nodes[-1].child(token))
    return nodes


def depth_first(nodes: Iterable[Node]) -> list[Node]:
    """Order the nodes so that the likeliest path comes first.

    They must be given with parents before their children, and likelier siblings first.
    """
    rank: dict[Node | None, tuple[int, ...]] = {}
    for index, node in enumerate(nodes):
        rank[node] = (*rank.get(node.parent, ()), index)
    return [node for node in sorted(rank, key=rank.__getitem__) if node]
