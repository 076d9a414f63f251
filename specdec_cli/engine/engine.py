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
        self.target = target
        self._policy = policy
        self._scheduler = Scheduler(target)

    def add(self, sequence: Sequence) -> None:
        self._scheduler.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        self._policy.forget(sequence)

    def step(self) -> dict[Sequence, Round]:
        """Run one pass of the target, and return a round for each sequence that is past its prompt.

        After an exception, remove every sequence; the caches are then sound again.
        """
        try:
            plans = self._scheduler.schedule(self._policy.prompt_rows)
        except OutOfMemory as error:
            return self._end_for_lack_of_memory(self._scheduler.running, str(error))
        if self._scheduler.outgrown:
            return self._end_for_lack_of_memory(self._scheduler.outgrown, "its cache cannot grow")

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

    def _end_for_lack_of_memory(self, sequences: list[Sequence], cause: str) -> dict[Sequence, Round]:
        error = ContextFull(
            f"memory does not hold the prompt ({cause})", "shorten it", t"lower {Option('gpu_layers')}"
        )
        rounds = {}
        for sequence in sequences.copy():  # Removing a sequence changes the scheduler's list.
            self.remove(sequence)
            root = Node(sequence.tokens[-1])
            rounds[sequence] = Round(root, guesses=[], picks=[], first=not sequence.started, error=error)
        return rounds


def accept(plan: Plan, logits: Logits) -> Round:
    """Pick tokens from the target's logits, which have a row for each of the plan's nodes.

    The first pick comes from the root's row. If it was guessed, that guess's row gives the next, and so on.
    """
    sequence = plan.sequence
    rule = sequence.rule
    rows = dict(zip(plan.nodes, logits))
    round_ = Round(root=plan.nodes[0], guesses=plan.nodes[1:], picks=[], first=not sequence.started)
    node: Node | None = round_.root
    while node and not sequence.finished:
        guesses = {token: child for token, child in node.children.items() if child in rows}
        raw_logits = rows[node]
        adjusted = rule.adjusted(raw_logits, sequence.tokens)
        try:
            targets_token = rule.pick(adjusted, len(sequence.tokens))
        except SpecdecError as error:  # It ends this sequence, and no other.
            return round_._replace(error=error)
        token = rule.relax(adjusted, targets_token, guesses)
        node = guesses.get(token)
        round_.picks.append(Pick(token, node, token != targets_token, adjusted, raw_logits))
        sequence.append(token)
    return round_
