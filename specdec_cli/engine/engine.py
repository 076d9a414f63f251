"""The decoding loop, for one sequence or many. Plain decoding is the same loop with no drafters."""

from time import perf_counter

from ..base.errors import ContextFull, OutOfMemory, SpecdecError
from ..base.wording import Option
from .policy import Policy
from .protocols import Cache, Logits
from .rounds import Pick, Round, Seconds
from .scheduler import Plan, Scheduler
from .sequence import Sequence
from .tree import Node


class Engine:
    """Sequences join and leave between steps. One that finishes leaves by itself."""

    def __init__(self, target: Cache, policy: Policy) -> None:
        self.target, self._policy, self._scheduler = target, policy, Scheduler(target)

    def add(self, sequence: Sequence) -> None:
        self._scheduler.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        self._policy.forget(sequence)

    def step(self) -> dict[Sequence, Round]:
        """One pass of the target. There is a round for each sequence that is past its prompt.

        After an exception, remove every sequence; the caches are then sound again.
        """
        try:
            plans = self._scheduler.schedule()
        except OutOfMemory as error:
            return self._end(self._scheduler.running, str(error))
        if self._scheduler.outgrown:
            return self._end(self._scheduler.outgrown, "its cache cannot grow")
        started = perf_counter()
        self._policy.add_guesses(plans)
        planned = perf_counter()
        outputs = self.target.evaluate([plan.feed for plan in plans])
        verified = perf_counter()
        self._policy.observe(plans, outputs, verified - planned)
        rounds = {plan.sequence: accept(plan, logits) for plan, logits in zip(plans, outputs) if plan.nodes}
        for sequence, round_ in rounds.items():
            self.target.commit(sequence.slot, round_.accepted)
            if sequence.finished or round_.error:
                self.remove(sequence)
        seconds = Seconds(planned - started, verified - planned, perf_counter() - verified)
        running = self._scheduler.running
        self._policy.learn({sequence: round_ for sequence, round_ in rounds.items() if sequence in running})
        return {sequence: round_._replace(seconds=seconds) for sequence, round_ in rounds.items()}

    def _end(self, sequences: list[Sequence], cause: str) -> dict[Sequence, Round]:
        sequences = [*sequences]
        for sequence in sequences:
            self.remove(sequence)
        error = ContextFull(
            f"memory does not hold the prompt ({cause})", "shorten it", t"lower {Option('gpu_layers')}"
        )
        return {
            each: Round(Node(each.tokens[-1]), [], [], not each.started, error=error) for each in sequences
        }


def accept(plan: Plan, logits: Logits) -> Round:
    """Pick from the target's logits, a row for each node. While a pick was guessed, its row is here."""
    sequence, rule, rows = plan.sequence, plan.sequence.rule, dict(zip(plan.nodes, logits))
    round_ = Round(plan.nodes[0], plan.nodes[1:], [], first=not sequence.started)
    node: Node | None = round_.root
    while node and not sequence.finished:
        guesses = {token: child for token, child in node.children.items() if child in rows}
        adjusted = rule.adjusted(raw := rows[node], sequence.tokens)
        try:
            own = rule.pick(adjusted, len(sequence.tokens))
        except SpecdecError as error:  # it ends this sequence, and no other
            return round_._replace(error=error)
        token = rule.relax(adjusted, own, guesses)
        node = guesses.get(token)
        round_.picks.append(Pick(token, node, token != own, adjusted, raw))
        sequence.append(token)
    return round_
