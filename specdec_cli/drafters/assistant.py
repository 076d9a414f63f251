"""Guesses from Gemma 4's assistant. It never has text to catch up on, as it reads the target's cache."""

from time import perf_counter

import numpy as np

from ..engine.costs import Costs
from ..engine.drafter import Answers, Question
from ..engine.protocols import Cache, Logits
from ..engine.sequence import Sequence
from ..engine.tree import Node
from ..llama.binding.context import Hidden, Row
from ..llama.heads.assistant import Assistant
from .shortlist_keeper import ShortlistKeeper
from .stepping import HEAD_ACCEPTANCE_RATE, paying_questions, proposal_from
from .translation import SameVocabulary


class AssistantDrafter:
    """`CostlyDrafter` says what each public method promises."""

    source = "head"
    acceptance_rate = HEAD_ACCEPTANCE_RATE
    depths_a_step = 1

    def __init__(self, assistant: Assistant, target: Cache, costs: Costs, vocabulary: SameVocabulary) -> None:
        self._assistant = assistant
        self._target = target
        self._costs = costs
        self._vocabulary = vocabulary
        self._keeper = ShortlistKeeper(assistant.model.shortlist, vocabulary)
        self._states_after: dict[Sequence, dict[Node, Hidden]] = {}  # for the nodes of its latest round

    def step_seconds(self, nodes: int) -> float:
        return self._costs.seconds(nodes)

    def catch_up_seconds(self, sequence: Sequence) -> float:
        return 0.0

    def limit_catch_up(self, sequence: Sequence, seconds: float) -> bool:
        return False

    def catch_up(self, sequences: list[Sequence]) -> None:
        pass

    def propose(self, questions: list[Question]) -> Answers:
        answerable = [question for question in questions if self._state_before(question) is not None]
        questions = paying_questions(answerable[: self._target.guess_budget()], self.step_seconds)
        if not questions:
            return Answers({}, 0.0)
        expected_seconds = self.step_seconds(len(questions))
        rows = [
            Row(node.token, self._target.length(sequence.slot), [sequence.slot])
            for sequence, node, _ in questions
        ]
        states = np.array([self._state_before(question) for question in questions])
        started = perf_counter()
        outputs, next_states = self._assistant.guess(rows, states)
        self._costs.observe(len(rows), perf_counter() - started)

        proposals = {}
        for question, logits, state in zip(questions, outputs, next_states):
            if not question.node.parent:
                self._states_after[question.sequence] = {}
            self._states_after[question.sequence][question.node] = state
            proposals[question] = proposal_from(self._vocabulary.target_logits(logits, {}), question)
        return Answers(proposals, expected_seconds)

    def observe(self, sequence: Sequence, logits: Logits) -> None:
        self._keeper.observe(sequence, logits)

    def forget(self, sequence: Sequence) -> None:
        self._keeper.forget(sequence)
        self._states_after.pop(sequence, None)

    def _state_before(self, question: Question) -> Hidden | None:
        """A root goes on from the target's state, and a guess from the assistant's own, once there is one."""
        sequence, node, _ = question
        if not node.parent:
            return self._assistant.states.at(sequence.slot, len(sequence.tokens) - 2)
        return self._states_after.get(sequence, {}).get(node.parent)
