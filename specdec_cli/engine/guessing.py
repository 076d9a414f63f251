"""Growing trees of guesses from drafters' proposals, with the likeliest nodes first."""

import heapq
from collections import Counter
from collections.abc import Mapping
from itertools import compress, count
from typing import NamedTuple

from .calibration import Calibration
from .drafter import Drafter
from .protocols import MAX_WIDTH, Cache, Logits
from .rounds import Round
from .sequence import Sequence
from .tree import Node, Probabilities
from .tuning import TUNING


class Guesser:
    """One sequence's free drafters, and what has been learnt of how far each drafter can be trusted."""

    def __init__(self, sequence: Sequence, drafters: list[Drafter], first_rates: dict[str, float]) -> None:
        self.sequence = sequence
        self.calibration = Calibration(first_rates)
        self._all_drafters = drafters
        self._drafters = drafters

    def choose_drafters(self, row_price: float) -> None:
        """Leave out those whose guesses cannot pay for a row. On a small model, even asking them shows."""
        self._drafters = [drafter for drafter in self._all_drafters if drafter.best_probability > row_price]

    def wants_more_after(self, node: Node) -> bool:
        """The reply's last token is never guessed, since the pass gives it anyway."""
        return node.depth + 1 < self.sequence.wanted

    def next_tokens(self, node: Node) -> Probabilities:
        """Return what all drafters together expect after this node. Free ones are asked if need be."""
        if not self.wants_more_after(node):
            return {}
        for drafter in self._drafters:
            if max(node.probabilities.values(), default=0.0) >= TUNING.sure_probability:
                break
            if drafter.source not in node.proposals:
                self.add_proposal(node, drafter.source, drafter.propose(node))
        return node.probabilities

    def add_proposal(self, node: Node, source: str, proposal: Probabilities) -> None:
        constraint = self.sequence.rule.constraint
        if constraint and proposal:
            allowed = constraint.at(node.path).allows(list(proposal))
            proposal = dict(compress(proposal.items(), allowed))
        self.calibration.add_proposal(node, source, proposal)

    def observe(self, nodes: list[Node], logits: Logits) -> None:
        for drafter in self._drafters:
            drafter.observe(nodes, logits)

    def close(self) -> None:
        for drafter in self._all_drafters:
            drafter.close()

    def learn(self, round_: Round) -> None:
        accepted_path = [round_.root, *(pick.guess for pick in round_.picks if pick.guess)]
        for node, pick in zip(accepted_path, round_.picks):
            self.calibration.learn(node, pick.token)


class Guess(NamedTuple):
    guesser: Guesser
    node: Node


def likeliest_guesses(roots: Mapping[Guesser, Node], prices: list[float], target: Cache) -> list[Guess]:
    """Grow all the trees together, best first, for as long as one more row could pay.

    `prices` has the price of the pass in tokens, for each number of guesses that it can take.
    """
    ranked: list[Guess] = []
    room = {guesser: target.guess_room(guesser.sequence.slot) for guesser in roots}
    taken = Counter[Guesser]()
    # A heap of minus the path probability, a number that breaks ties, the parent, and the token.
    candidates: list[tuple[float, int, Guess, int]] = []
    tie_breaks = count()

    def add_candidates_below(parent: Guess) -> None:
        choices = list(parent.guesser.next_tokens(parent.node).items())
        if not target.takes_trees:
            choices = heapq.nlargest(1, choices, key=lambda choice: choice[1])
        for token, probability in choices:
            path_probability = parent.node.path_probability * probability
            if path_probability >= TUNING.least_probability:
                heapq.heappush(candidates, (-path_probability, next(tie_breaks), parent, token))

    for guesser, root in roots.items():
        add_candidates_below(Guess(guesser, root))
    while candidates and len(ranked) + 1 < len(prices):
        negated_probability, _, (guesser, parent), token = heapq.heappop(candidates)
        if -negated_probability < row_price(prices, len(ranked)):
            break
        is_sure = -negated_probability >= TUNING.long_guess_probability
        most = room[guesser] if is_sure else min(room[guesser], MAX_WIDTH - 1)
        if taken[guesser] < most and not guesser.sequence.ends_reply(token):
            taken[guesser] += 1
            guess = Guess(guesser, parent.child(token))
            guess.node.path_probability = -negated_probability
            ranked.append(guess)
            add_candidates_below(guess)
    return ranked


def row_price(prices: list[float], guesses: int) -> float:
    """The least that each further guess costs. It looks a few rows ahead, as the curve may have steps."""
    ahead = prices[guesses + 1 : guesses + 5]
    return min(((price - prices[guesses]) / more for more, price in enumerate(ahead, 1)), default=1.0)
