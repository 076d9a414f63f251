"""Which guesses a step verifies: those that add more tokens than their time would yield otherwise.

Everything is valued in tokens, and a second is worth the current rate of decoding. One budget of rows goes to
the likeliest guesses of all sequences. No guess at all is a normal outcome.
"""

from bisect import bisect
from collections.abc import Callable, Mapping

from .costs import Costs
from .drafter import CostlyDrafter, Drafter, Question
from .guessing import Guess, Guesser, likeliest_guesses, row_price
from .protocols import MAX_WIDTH, Cache, Logits
from .rounds import Round
from .scheduler import Plan, PromptRows
from .sequence import Sequence
from .tree import Node, depth_first
from .tuning import TUNING

_QUICK_PASS_SECONDS = 0.5
_EFFICIENT_ROWS = 96  # With fewer in a pass, a dense model reads a prompt more slowly.


class Policy:
    def __init__(
        self,
        target: Cache,
        costs: Costs,
        make_drafters: Callable[[Sequence], list[Drafter]] | None = None,
        draft: CostlyDrafter | None = None,
    ) -> None:
        """Without `make_drafters`, it never guesses."""
        self._target = target
        self._costs = costs
        self._make_drafters = make_drafters
        self._draft = draft
        self._guessers: dict[Sequence, Guesser] = {}
        # Recent totals of what the picked tokens would have cost without guesses, and what they did cost.
        self._plain_seconds = 4 * costs.seconds(1)
        self._actual_seconds = 3 * costs.seconds(1)
        # These describe the latest step.
        self._decoding = 1  # sequences past their prompts
        self._width = 1
        self._drafting_seconds = 0.0

    def prompt_rows(self) -> PromptRows:
        """Beside replies, long prompts may double the time of a pass. Alone, they keep it short."""
        costs = self._costs
        doubled = 2 * costs.seconds(self._decoding)
        most = self._target.batch_rows
        beside = bisect(range(1, most), doubled, key=lambda rows: costs.seconds(self._decoding + rows))
        quick = bisect(range(1, most + 1), _QUICK_PASS_SECONDS, key=costs.seconds)
        # Experts are cheap only in wide passes, where many rows share each.
        alone = most if self._target.expert_bytes else max(quick, _EFFICIENT_ROWS)
        return PromptRows(max(beside, 1), alone)

    def add_guesses(self, plans: list[Plan]) -> None:
        """The pass that ends a prompt gets none, so its shape is the same with and without speculation."""
        target = self._target
        rows = sum(plan.rows for plan in plans)
        self._decoding = max(sum(len(plan.nodes) for plan in plans), 1)
        self._drafting_seconds = 0.0
        most = min(target.guess_budget(), target.batch_rows - rows, target.batch_nodes - self._decoding)
        roots = {
            self._guesser(plan.sequence): plan.nodes[0]
            for plan in plans
            if plan.nodes and self._may_guess(plan.sequence)
        }
        guesses = []
        if roots and most:
            # The price of the pass in tokens, for each number of guesses.
            rate = self._rate * TUNING.row_margin
            prices = [rate * self._costs.seconds(rows + extra) for extra in range(most + 1)]
            for guesser in roots:
                guesser.choose_drafters(row_price(prices, 0))
            ranked = self._ranked_guesses(roots, prices)
            guesses = ranked[: self._best_count(ranked, prices, rows)]
            # In a copy, a guess that is left out is not lost, since the next round goes on at the same pace.
            if (own_rate := self._rate_with(guesses, rows)) > rate:
                prices = [price * own_rate / rate for price in prices]
                guesses = ranked[: self._best_count(guesses, prices, rows)]
        self._width = rows + len(guesses)
        for plan in plans:
            own = [guess.node for guess in guesses if guess.guesser.sequence is plan.sequence]
            if own:
                plan.nodes = depth_first(plan.nodes + own)

    def observe(self, plans: list[Plan], outputs: list[Logits], seconds: float) -> None:
        """Learn from the target's pass, before anything is picked."""
        self._costs.observe(self._width, seconds, self._target.expert_bytes, self._target.attention_seconds)
        for plan, logits in zip(plans, outputs):
            if plan.nodes:
                self._guesser(plan.sequence).observe(plan.nodes, logits)
        decoding = [plan for plan in plans if plan.nodes and plan.sequence.started]
        if decoding:
            tokens = sum(node.path_probability for plan in decoding for node in plan.nodes)
            rows = sum(plan.rows for plan in decoding)  # The rows of prompts pay for themselves.
            kept = 1 - TUNING.rate_forgetting
            step_seconds = self._costs.seconds(rows) + self._drafting_seconds
            self._plain_seconds = self._plain_seconds * kept + tokens * self._plain_token_seconds
            self._actual_seconds = self._actual_seconds * kept + step_seconds

    def learn(self, rounds: Mapping[Sequence, Round]) -> None:
        """Learn from what was picked for the sequences that go on, and get ready for their next round."""
        for sequence, round_ in rounds.items():
            self._guesser(sequence).learn(round_)
        if draft := self._draft:
            for sequence, round_ in rounds.items():
                if round_.first or draft.source in round_.root.proposals:  # An idle draft costs nothing.
                    draft.observe(sequence, round_.picks[-1].raw_logits)
            # A prompt that the target had mostly cached can wait a step, so that its first token is quick.
            new_prompts = [
                sequence
                for sequence, round_ in rounds.items()
                if round_.first and 2 * sequence.reused < len(sequence.tokens)
            ]
            draft.catch_up([sequence for sequence in new_prompts if self._worth_catching_up(draft, sequence)])

    def forget(self, sequence: Sequence) -> None:
        if guesser := self._guessers.pop(sequence, None):
            guesser.close()
        if self._draft:
            self._draft.forget(sequence)

    @property
    def _plain_token_seconds(self) -> float:
        return self._costs.seconds(self._decoding) / self._decoding

    @property
    def _rate(self) -> float:
        """Tokens a second. It is kept as a gain over plain decoding, to follow as sequences come and go."""
        return self._plain_seconds / self._actual_seconds / self._plain_token_seconds

    def _rate_with(self, guesses: list[Guess], rows: int) -> float:
        """The tokens a second that this step is expected to give."""
        tokens = self._decoding + sum(guess.node.path_probability for guess in guesses)
        return tokens / (self._costs.seconds(rows + len(guesses)) + self._drafting_seconds)

    def _may_guess(self, sequence: Sequence) -> bool:
        room = self._target.guess_room(sequence.slot)
        return bool(self._make_drafters and sequence.started and sequence.wanted > 1 and room)

    def _guesser(self, sequence: Sequence) -> Guesser:
        if sequence not in self._guessers:
            drafters = self._make_drafters(sequence) if self._make_drafters else []
            first_rates = {self._draft.source: self._draft.acceptance_rate} if self._draft else {}
            self._guessers[sequence] = Guesser(sequence, drafters, first_rates)
        return self._guessers[sequence]

    def _ranked_guesses(self, roots: dict[Guesser, Node], prices: list[float]) -> list[Guess]:
        """Return the guesses, likeliest first, after as many steps of the draft as pay."""
        ranked = likeliest_guesses(roots, prices, self._target)
        draft = self._draft
        if not draft:
            return ranked
        served = set()
        for guesser in roots:
            if self._worth_catching_up(draft, guesser.sequence):
                served.add(guesser)
            else:
                guesser.calibration.recover(draft.source)
        while served:
            nodes = [Guess(guesser, root) for guesser, root in roots.items()] + ranked
            # A new guess takes a new row, or the row of the least likely guess so far.
            price = min(row_price(prices, len(ranked)), ranked[-1].node.path_probability if ranked else 1.0)
            questions = [
                Question(guesser.sequence, node, self._worth_of_asking(draft, guesser, node, price))
                for guesser, node in nodes
                if guesser in served and draft.source not in node.proposals and guesser.wants_more_after(node)
            ]
            answers = draft.propose(questions)
            if not answers.proposals:
                break
            self._drafting_seconds += answers.seconds
            for question, proposal in answers.proposals.items():
                self._guesser(question.sequence).add_proposal(question.node, draft.source, proposal)
            ranked = likeliest_guesses(roots, prices, self._target)
        return ranked

    def _best_count(self, ranked: list[Guess], prices: list[float], rows: int) -> int:
        """Return the number of guesses that gives the most expected tokens, less the price of the pass."""
        costs = self._costs
        values = [-prices[0]]
        tokens = 0.0
        for count, guess in enumerate(ranked, 1):
            tokens += guess.node.path_probability
            value = tokens - prices[count]
            if costs.checkpoint is not None:
                replay_seconds = (1 - guess.node.path_probability) * (rows + tokens) * costs.per_token
                value -= self._rate * (costs.checkpoint + replay_seconds)
            values.append(value)
        # At the width of the last step, llama.cpp can use its graph again.
        if 0 <= self._width - rows < len(values):
            values[self._width - rows] += self._rate * costs.rebuild
        if self._width == rows:
            # Most rounds then have no guesses, so the width would have to change back too.
            values[0] += self._rate * costs.rebuild
        return values.index(max(values))

    def _worth_of_asking(self, draft: CostlyDrafter, guesser: Guesser, node: Node, price: float) -> float:
        """The seconds that the draft's proposal for this node should save, if a row costs `price` tokens."""
        tokens = max(self._expected_tokens(draft, guesser) * node.path_probability - price, 0.0)
        # Only a free guess that is all but sure leaves the draft nothing to add.
        unknown: float = 1 - max(node.probabilities.values(), default=0.0) ** TUNING.sureness_power
        return tokens * unknown / self._rate

    def _worth_catching_up(self, draft: CostlyDrafter, sequence: Sequence) -> bool:
        """Whether the rest of the reply should earn back the draft's reading of the text, or of its end."""
        catch_up_seconds = draft.catch_up_seconds(sequence)
        # A draft that has been idle has not seen what a busy machine now adds to a pass.
        has_been_idle = catch_up_seconds > draft.step_seconds(MAX_WIDTH)
        slowdown = max(self._costs.slowdown, 1.0) if has_been_idle else 1.0
        saved = self._seconds_saved(draft, sequence, slowdown)
        affordable = TUNING.catch_up_share * saved / slowdown
        if has_been_idle and saved > 0 and draft.limit_catch_up(sequence, affordable):
            self._guesser(sequence).calibration.lower(draft.source, TUNING.shortened_acceptance)
            saved = self._seconds_saved(draft, sequence, slowdown)
            catch_up_seconds = draft.catch_up_seconds(sequence)
        return saved > 0 and saved > TUNING.catch_up_margin * slowdown * catch_up_seconds

    def _seconds_saved(self, draft: CostlyDrafter, sequence: Sequence, slowdown: float) -> float:
        """What the draft should save over the rest of the reply, once it has caught up."""
        among = self._decoding
        guesser = self._guesser(sequence)
        tokens = self._expected_tokens(draft, guesser)
        wider_pass = self._costs.seconds(2 * among) - self._costs.seconds(among)
        # Each guess beyond the first takes a row too.
        guesses = max(tokens / max(guesser.calibration.acceptance_rate(draft.source), 0.01), 1.0)
        cost_a_round = (slowdown * draft.step_seconds(among) + guesses * wider_pass) / among
        # A reply that is already long is likely to go on for as long again.
        horizon = max(TUNING.horizon, len(sequence.tokens) - sequence.rule.prompt_tokens)
        rounds = (min(sequence.wanted, horizon) - 1) / 2  # at about two tokens a round
        return (tokens / self._rate - cost_a_round) * rounds

    @staticmethod
    def _expected_tokens(draft: CostlyDrafter, guesser: Guesser) -> float:
        """The tokens gained by asking the draft about a node that is sure to be reached."""
        rate = guesser.calibration.acceptance_rate(draft.source)
        if draft.depths_a_step > 1:
            return sum(rate**depth for depth in range(1, draft.depths_a_step + 1))
        return min(rate * (1 + rate * TUNING.draft_follow_on), TUNING.draft_most_yield)
