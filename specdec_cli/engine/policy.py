"""Which guesses a step verifies: those that add more tokens than their time would yield otherwise.

Everything is valued in tokens, a second being worth the current rate of decoding. One budget of rows goes to
the likeliest guesses of all sequences. No guess at all is a normal outcome.
"""

import heapq
from collections.abc import Callable
from itertools import compress, count
from typing import NamedTuple

from .calibration import Calibration
from .costs import Costs
from .drafter import CostlyDrafter, Drafter, Place
from .protocols import MAX_WIDTH, Cache, Logits
from .rounds import Round
from .scheduler import Plan
from .sequence import Sequence
from .tree import Probabilities, depth_first
from .tuning import TUNING


class _Guessing(NamedTuple):
    """What is kept for one sequence."""

    drafters: list[Drafter]
    calibration: Calibration


class Policy:
    def __init__(
        self,
        target: Cache,
        costs: Costs,
        make_drafters: Callable[[Sequence], list[Drafter]] | None = None,
        draft: CostlyDrafter | None = None,
    ) -> None:
        """Without `make_drafters`, it never guesses."""
        self._target, self._costs, self._make_drafters, self._draft = target, costs, make_drafters, draft
        self._guessing: dict[Sequence, _Guessing] = {}
        # Recent totals: what the tokens picked would have cost without guesses, and what they did cost.
        self._plain_seconds, self._seconds = 4 * costs.seconds(1), 3 * costs.seconds(1)
        self._decoding, self._width, self._drafting_seconds = 1, 1, 0.0  # of the latest step

    def add_guesses(self, plans: list[Plan]) -> None:
        """The pass that ends a prompt gets none, so its shape is the same with and without speculation."""
        target, rows = self._target, sum(len(plan.text) + len(plan.nodes) for plan in plans)
        self._decoding = max(sum(len(plan.nodes) for plan in plans), 1)
        most = min(target.guess_budget(), target.batch_rows - rows, target.batch_nodes - self._decoding)
        roots = [
            Place(plan.sequence, plan.nodes[0])
            for plan in plans
            if plan.nodes and self._may_guess(plan.sequence)
        ]
        guesses, self._drafting_seconds = [], 0.0
        if roots and most:
            prices = [self._rate * self._costs.seconds(rows + extra) for extra in range(most + 1)]
            ranked = self._drafted(roots, prices)
            guesses = ranked[: self._best_count(ranked, prices, rows)]
        self._width = rows + len(guesses)
        for plan in plans if guesses else ():
            plan.nodes = depth_first(
                [*plan.nodes, *(node for owner, node in guesses if owner is plan.sequence)]
            )

    def observe(self, plans: list[Plan], outputs: list[Logits], seconds: float) -> None:
        """Learn from the target's pass, before anything is picked."""
        self._costs.observe(self._width, seconds)
        for plan, logits in zip(plans, outputs):
            for drafter in self._of(plan.sequence).drafters if plan.nodes else ():
                drafter.observe(plan.nodes, logits)
        decoding = [plan for plan in plans if plan.nodes and plan.sequence.started]
        if decoding:
            tokens = sum(node.path_probability for plan in decoding for node in plan.nodes)
            rows = sum(len(plan.text) + len(plan.nodes) for plan in decoding)  # prompts pay for themselves
            kept = 1 - TUNING.rate_forgetting
            self._plain_seconds = self._plain_seconds * kept + tokens * self._plain_token_seconds
            self._seconds = self._seconds * kept + self._costs.seconds(rows) + self._drafting_seconds

    def commit(self, sequence: Sequence, round_: Round) -> None:
        nodes = [round_.root, *(pick.guess for pick in round_.picks if pick.guess)]
        for node, pick in zip(nodes, round_.picks):
            self._of(sequence).calibration.learn(node, pick.token)
        if self._draft:
            self._draft.commit(sequence, round_.accepted)

    def prefill_draft(self, sequences: list[Sequence]) -> None:
        """Let the draft evaluate those new prompts that it is likely to earn back.

        One that the target had mostly cached is left for the next step, so that its first token is quick.
        """
        new = [each for each in sequences if 2 * each.reused < len(each.tokens)]
        if self._draft and (worthy := [each for each in new if self._worth_catching_up(self._draft, each)]):
            self._draft.catch_up(worthy, wholly=True)

    def forget(self, sequence: Sequence) -> None:
        self._guessing.pop(sequence, None)
        if self._draft:
            self._draft.forget(sequence)

    @property
    def _plain_token_seconds(self) -> float:
        return self._costs.seconds(self._decoding) / self._decoding

    @property
    def _rate(self) -> float:
        """Tokens a second. Going by the gain over plain decoding lets it follow as sequences come and go."""
        return self._plain_seconds / self._seconds / self._plain_token_seconds

    def _may_guess(self, sequence: Sequence) -> bool:
        room = self._target.guess_room(sequence.slot)
        return bool(self._make_drafters and sequence.started and sequence.wanted > 1 and room)

    def _of(self, sequence: Sequence) -> _Guessing:
        if sequence not in self._guessing:
            drafters = self._make_drafters(sequence) if self._make_drafters else []
            rates = {self._draft.source: self._draft.acceptance_rate} if self._draft else {}
            self._guessing[sequence] = _Guessing(drafters, Calibration(rates))
        return self._guessing[sequence]

    def _drafted(self, roots: list[Place], prices: list[float]) -> list[Place]:
        """The guesses, likeliest first, after as many steps of the draft as pay."""
        ranked, draft = self._ranked(roots, prices), self._draft
        if not draft:
            return ranked
        worthy = []
        for sequence, _ in roots:
            if self._worth_catching_up(draft, sequence):
                worthy.append(sequence)
            else:
                self._of(sequence).calibration.recover(draft.source)
        ready = set(draft.catch_up(worthy, wholly=False) if worthy else ())
        while places := self._worth_asking(
            draft, [each for each in roots + ranked if each.sequence in ready], ranked, prices
        ):
            self._drafting_seconds += draft.step_seconds(len(places))
            for place, proposal in zip(places, draft.propose(places)):
                self._add_proposal(place, draft.source, proposal)
            ranked = self._ranked(roots, prices)
        return ranked

    def _ranked(self, roots: list[Place], prices: list[float]) -> list[Place]:
        """Guesses from the likeliest down, growing the trees with free drafters while a row could pay."""
        ranked: list[Place] = []
        candidates: list[
            tuple[float, int, Place, int]
        ] = []  # minus the probability, a tie-break, parent, token
        order, room = count(), {sequence: self._target.guess_room(sequence.slot) for sequence, _ in roots}

        def expand(place: Place) -> None:
            for token, probability in self._next_tokens(place).items():
                if (
                    path_probability := place.node.path_probability * probability
                ) >= TUNING.least_probability:
                    heapq.heappush(candidates, (-path_probability, next(order), place, token))

        for root in roots:
            expand(root)
        while candidates and len(ranked) + 1 < len(prices):
            negated, _, (sequence, parent), token = heapq.heappop(candidates)
            if -negated < _row_price(prices, len(ranked)):
                break
            if room[sequence] and not sequence.ends_reply(token):
                room[sequence] -= 1
                ranked.append(Place(sequence, parent.child(token)))
                ranked[-1].node.path_probability = -negated
                expand(ranked[-1])
        return ranked

    def _next_tokens(self, place: Place) -> Probabilities:
        sequence, node = place
        if node.depth + 1 >= sequence.wanted:
            return {}
        for drafter in self._of(sequence).drafters:
            if drafter.source not in node.proposals:
                self._add_proposal(place, drafter.source, drafter.propose(node))
        if self._target.takes_trees:
            return node.probabilities
        return dict(heapq.nlargest(1, node.probabilities.items(), key=lambda pair: pair[1]))

    def _add_proposal(self, place: Place, source: str, proposal: Probabilities) -> None:
        sequence, node = place
        if sequence.rule.constraint and proposal:
            allowed = sequence.rule.constraint.at(node.path).allows(list(proposal))
            proposal = dict(compress(proposal.items(), allowed))
        self._of(sequence).calibration.add_proposal(node, source, proposal)

    def _best_count(self, ranked: list[Place], prices: list[float], rows: int) -> int:
        """How many guesses give the most expected tokens, less the price of the pass."""
        costs, values, tokens = self._costs, [-prices[0]], 0.0
        for guesses, (_, node) in enumerate(ranked, 1):
            tokens += node.path_probability
            values.append(
                tokens
                - prices[guesses]
                - self._rate * costs.first_use(rows + guesses) / TUNING.uses_of_a_width
            )
            if costs.checkpoint is not None:
                replay = (1 - node.path_probability) * (rows + tokens) * costs.per_token
                values[-1] -= self._rate * (costs.checkpoint + replay)
        if 0 <= self._width - rows < len(values):  # at the last step's width, its graph may serve again
            values[self._width - rows] += self._rate * costs.rebuild
        return values.index(max(values))

    def _worth_asking(
        self, draft: CostlyDrafter, places: list[Place], ranked: list[Place], prices: list[float]
    ) -> list[Place]:
        """The nodes for the draft's next step: the likeliest that it has not seen, while the step pays."""
        places = draft.affordable(
            [
                each
                for each in places
                if draft.source not in each.node.proposals and each.node.depth + 1 < each.sequence.wanted
            ]
        )
        # A new guess takes a new row, or that of the least likely guess so far.
        price = min(_row_price(prices, len(ranked)), ranked[-1].node.path_probability if ranked else 1.0)
        gain, values = 0.0, [0.0]
        for size, (sequence, node) in enumerate(places, 1):
            # Only a guess that is all but sure leaves the draft nothing to add.
            unknown = 1 - max(node.probabilities.values(), default=0.0) ** TUNING.sureness_power
            gain += max(self._yield(draft, sequence) * node.path_probability - price, 0.0) * unknown
            values.append(gain - self._rate * draft.step_seconds(size))
        return places[: values.index(max(values))]

    def _worth_catching_up(self, draft: CostlyDrafter, sequence: Sequence) -> bool:
        among, seconds, behind = self._decoding, self._costs.seconds, draft.catch_up_seconds(sequence)
        # A draft that has been idle has not seen what a long text, or a busy machine, now adds to a pass.
        slowdown = max(self._costs.slowdown, 1.0) if behind > draft.step_seconds(MAX_WIDTH) else 1.0
        cost_a_round = (slowdown * draft.step_seconds(among) + seconds(2 * among) - seconds(among)) / among
        saved_a_round = self._yield(draft, sequence) / self._rate - cost_a_round
        horizon = max(TUNING.horizon, len(sequence.tokens) - sequence.rule.prompt_tokens)  # long replies last
        saved = saved_a_round * (min(sequence.wanted, horizon) - 1) / 2  # at about two tokens a round
        return saved > 0 and saved > TUNING.catch_up_margin * slowdown * behind

    def _yield(self, draft: CostlyDrafter, sequence: Sequence) -> float:
        """Tokens gained by asking about a node that is sure to be reached."""
        rate = self._of(sequence).calibration.acceptance_rate(draft.source)
        if draft.depths_a_step > 1:
            return sum(rate**depth for depth in range(1, draft.depths_a_step + 1))
        return min(rate * (1 + rate * TUNING.draft_follow_on), TUNING.draft_most_yield)


def _row_price(prices: list[float], guesses: int) -> float:
    """The least that each further guess costs. Looking ahead matters where the curve has steps."""
    ahead = prices[guesses + 1 : guesses + 5]
    return min(((price - prices[guesses]) / more for more, price in enumerate(ahead, 1)), default=1.0)
