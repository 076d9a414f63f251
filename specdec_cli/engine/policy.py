"""Which guesses a round verifies: those that add more tokens than their time would yield otherwise.

Everything is valued in tokens, a second being worth the reply's current rate. No guess at all is a normal
outcome.
"""

import heapq
from collections.abc import Callable, Sequence
from itertools import compress, count

from .costs import Costs
from .drafter import Drafter
from .odds import Odds
from .protocols import MAX_WIDTH, LanguageModel, Logits, Progress
from .rule import TokenRule
from .tree import Node, likeliest_line_first

_LEAST_REACH = 0.01
_HORIZON = 128  # tokens over which a drafter must earn back its catching up
_MEMORY = 0.9


class Policy:
    """Plans the rounds of one reply."""

    def __init__(
        self,
        target: LanguageModel,
        costs: Costs,
        drafters: Sequence[Drafter],
        rule: TokenRule,
        ends_reply: Callable[[int], bool],
    ) -> None:
        self._target, self._costs, self._rule, self._ends_reply = target, costs, rule, ends_reply
        self._drafters = drafters
        self._free = [drafter for drafter in drafters if drafter.free]
        self._costly = [drafter for drafter in drafters if not drafter.free]
        self._odds = Odds({drafter.source: drafter.skill for drafter in drafters})
        self._tokens, self._seconds = 4.0, 3 * costs.seconds(1)  # recent totals, whose ratio is the rate
        self._width, self._planned_seconds = 1, 0.0

    def prepare(self, text: list[int], wanted: int, progress: Progress | None) -> None:
        """Let those drafters read the prompt that are likely to earn it back."""
        for drafter in self._costly:
            if self._worth_catching_up(drafter, text, wanted):
                drafter.catch_up(text, progress)

    def plan(self, text: list[int], wanted: int) -> list[Node]:
        """The root and the guesses to verify, when at most `wanted` more tokens are needed."""
        root, backlog = Node(text[-1]), self._target.backlog(text)
        most = min(self._target.room(text), MAX_WIDTH - 1) if self._drafters and wanted > 1 else 0
        widths = range(backlog + 1, backlog + most + 2)
        prices = [self._rate * self._costs.seconds(width) for width in widths]  # by number of guesses
        ranked, drafting_seconds = self._ranked(text, root, prices, wanted), 0.0
        for drafter in self._costly if most else ():
            if not self._worth_catching_up(drafter, text, wanted):
                self._odds.doubt_less(drafter.source, drafter.skill)
                continue
            while nodes := self._worth_asking(drafter, text, ranked, prices, wanted):
                self._ask(drafter, text, nodes)
                drafting_seconds += drafter.seconds(len(nodes))
                ranked = self._ranked(text, root, prices, wanted)
        nodes = ranked[: self._best_count(ranked, prices, backlog) + 1]
        self._width = backlog + len(nodes)
        self._planned_seconds = drafting_seconds + self._costs.seconds(min(self._width, MAX_WIDTH))
        return likeliest_line_first(nodes)

    def observe(self, text: list[int], nodes: Sequence[Node], logits: Logits, seconds: float) -> None:
        self._costs.observe(self._width, seconds)
        for drafter in self._drafters:
            drafter.observe(text, nodes, logits)
        if self._width <= MAX_WIDTH:
            self._tokens = self._tokens * _MEMORY + sum(node.reach for node in nodes)
            self._seconds = self._seconds * _MEMORY + self._planned_seconds

    def learn(self, node: Node, picked: int) -> None:
        self._odds.learn(node, picked)

    @property
    def _rate(self) -> float:
        return self._tokens / self._seconds

    def _ask(self, drafter: Drafter, text: list[int], nodes: list[Node]) -> None:
        for node, claims in zip(nodes, drafter.propose(text, nodes)):
            if self._rule.constraint and claims:
                allowed = self._rule.constraint.at(node.path).allows(list(claims))
                claims = dict(compress(claims.items(), allowed))
            self._odds.add_opinion(node, drafter.source, claims)

    def _ranked(self, text: list[int], root: Node, prices: list[float], wanted: int) -> list[Node]:
        """Nodes from the likeliest down, growing the tree with free guesses, for as long as one could pay."""
        ranked: list[Node] = []
        order = count()
        waiting = [(-1.0, next(order), root, root.token)]
        while waiting and len(ranked) < len(prices):
            negative_reach, _, parent, token = heapq.heappop(waiting)
            if ranked and -negative_reach < _slot_price(prices, len(ranked) - 1):
                break
            node = parent.child(token) if ranked else root
            node.reach = -negative_reach
            ranked.append(node)
            if node.depth + 1 >= wanted:
                continue
            for drafter in self._free:
                if drafter.source not in node.opinions:
                    self._ask(drafter, text, [node])
            chances = node.chances
            tokens = chances if self._target.branches else heapq.nlargest(1, chances, chances.__getitem__)
            for token in tokens:
                reach = node.reach * chances[token]
                if reach >= _LEAST_REACH and not self._ends_reply(token):
                    heapq.heappush(waiting, (-reach, next(order), node, token))
        return ranked

    def _best_count(self, ranked: list[Node], prices: list[float], backlog: int) -> int:
        values, tokens = [], 0.0
        for guesses, node in enumerate(ranked):
            tokens += node.reach
            values.append(tokens - prices[guesses])
            if backlog + guesses + 1 == self._width:  # the last round's graph may serve again
                values[-1] += self._rate * self._costs.rebuild
            if guesses and self._costs.checkpoint is not None:
                replay = (1 - node.reach) * (backlog + tokens) * self._costs.per_token
                values[-1] -= self._rate * (self._costs.checkpoint + replay)
        return values.index(max(values))

    def _worth_asking(
        self, drafter: Drafter, text: list[int], ranked: list[Node], prices: list[float], wanted: int
    ) -> list[Node]:
        """The nodes for the drafter's next step: the likeliest that it has not seen, while the step pays."""
        unseen = [node for node in ranked if drafter.source not in node.opinions and node.depth + 1 < wanted]
        nodes = drafter.affordable(text, unseen)
        # A new guess takes a new slot, or that of the least likely guess so far.
        slot = min(_slot_price(prices, len(ranked) - 1), ranked[-1].reach)
        gain, values = 0.0, [0.0]
        for size, node in enumerate(nodes, 1):
            # Only a guess that is all but sure leaves the drafter nothing to add.
            unknown = 1 - max(node.chances.values(), default=0.0) ** 4
            gain += max(self._yield(drafter) * node.reach - slot, 0.0) * unknown
            values.append(gain - self._rate * drafter.seconds(size))
        return likeliest_line_first(nodes[: values.index(max(values))])

    def _worth_catching_up(self, drafter: Drafter, text: list[int], wanted: int) -> bool:
        step = drafter.seconds(1) + self._costs.seconds(2) - self._costs.seconds(1)
        saved_a_round = self._yield(drafter) / self._rate - step
        saved = saved_a_round * (min(wanted, _HORIZON) - 1) / 2  # at about two tokens a round
        return saved > 0 and saved > drafter.catch_up_seconds(text)

    def _yield(self, drafter: Drafter) -> float:
        """Tokens gained by asking about a node that is sure to be reached."""
        skill = self._odds.skill(drafter.source)
        return min(skill * (1 + skill / 2), 1.0)  # a right guess also opens the way to further steps


def _slot_price(prices: list[float], guesses: int) -> float:
    """The least that each further guess costs. Looking ahead matters where the curve has steps."""
    ahead = prices[guesses + 1 : guesses + 5]
    return min(((price - prices[guesses]) / more for more, price in enumerate(ahead, 1)), default=1.0)
