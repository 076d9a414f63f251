"""Recording what models say along real replies, and running the real engine on that with any costs."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np

from specdec_cli import Session
from specdec_cli.api.request import Request
from specdec_cli.drafters import free_drafters
from specdec_cli.drafters.model import ModelDrafter
from specdec_cli.drafters.recycled import RecycledDrafter
from specdec_cli.drafters.translation import SameVocabulary
from specdec_cli.engine import sequence as sequences
from specdec_cli.engine.costs import Costs
from specdec_cli.engine.engine import Engine
from specdec_cli.engine.policy import Policy
from specdec_cli.engine.prefill import logits_of
from specdec_cli.engine.protocols import MAX_WIDTH, Feed, Logits
from specdec_cli.engine.rule import TokenRule
from specdec_cli.engine.sampling import Sampling, top_tokens
from specdec_cli.engine.tree import Node, chain

Rows = dict[
    tuple[int, ...], tuple[Any, Any]
]  # after these tokens of a reply: the best tokens, and their logits
_KEPT = 40


@dataclass
class Recording:
    group: str
    prompt: list[int]
    answer: list[int]  # the end of generation included
    sampling: Sampling
    vocabulary_size: int
    target: Rows = field(default_factory=dict)
    draft: Rows = field(default_factory=dict)


@dataclass
class Curves:
    """Seconds of a pass by width, what a change of width adds to it, and Python's time for each pass."""

    target: dict[int, float]
    draft: dict[int, float]
    rebuild: float
    overhead: float


def record(session: Session, group: str, request: Request) -> Recording:
    """Wide trees are forced, so that the target's view of many wrong guesses is there too."""
    target: Rows = {}
    cache, prompt = session.engines.cache, session.encode(request).tokens
    evaluate = cache.evaluate

    def noting(feeds: Sequence[Feed]) -> list[Logits]:
        outputs, so_far = evaluate(feeds), reply.sequence.tokens[len(prompt) :]
        target.update(((*so_far, *node.path), _best(row)) for node, row in zip(feeds[0].nodes, outputs[0]))
        return outputs

    with mock.patch.object(cache, "evaluate", noting):
        reply = session.submit(request, tester=RecycledDrafter)  # with a tester, width costs next to nothing
        answer = reply.wait().sequence.tokens[len(prompt) :]
    recording = Recording(group, prompt, answer, reply.rule.sampling, session.tokenizer.size, target)
    assert session.draft
    with contextlib.closing(Session(session.draft, None, plain=True)) as draft:
        for start in range(0, len(answer), MAX_WIDTH):
            text = prompt + answer[:start]
            rows = logits_of(
                draft.engines.cache, text, chain(text[-1], answer[start : start + MAX_WIDTH - 1])
            )
            recording.draft.update(
                (tuple(answer[: start + index]), _best(row)) for index, row in enumerate(rows)
            )
    return recording


def replay(recording: Recording, curves: Curves, with_draft: bool) -> tuple[int, float]:
    """The tokens after the first, and the seconds that they would take."""
    target = _RecordedCache(recording, recording.target, curves.target, curves, fill_in=False)
    draft = _RecordedCache(recording, recording.draft, curves.draft, curves, fill_in=True)
    vocabulary = SameVocabulary(recording.vocabulary_size)
    drafter = ModelDrafter(draft, draft.costs, 0.62, vocabulary) if with_draft else None
    engine = Engine(target, Policy(target, target.costs, free_drafters, drafter))
    rule = TokenRule(recording.sampling, 1, 0, len(recording.prompt))
    length = len(recording.prompt) + len(recording.answer)
    engine.add(sequence := sequences.Sequence([*recording.prompt], rule, lambda _: False, length))
    while not sequence.started:
        engine.step()
    target.seconds = draft.seconds = 0.0
    while not sequence.finished:
        engine.step()
    assert sequence.tokens[len(recording.prompt) :] == recording.answer
    return len(recording.answer) - 1, target.seconds + draft.seconds


def _best(row: Logits) -> tuple[Any, Any]:
    tokens = top_tokens(row, _KEPT)
    return tokens, row[tokens]


class _RecordedCache:
    """One slot that keeps every accepted branch, and adds up what its passes would cost."""

    slots, limit, batch_rows, batch_nodes, takes_trees, stepwise = 1, 1 << 20, 1 << 20, MAX_WIDTH, True, False

    def __init__(
        self, recording: Recording, rows: Rows, curve: dict[int, float], curves: Curves, fill_in: bool
    ) -> None:
        """To `fill_in` is to answer a wrong guess as the right one was. Only a draft's odds count there."""
        self._recording, self._rows, self._curves, self._fill_in = recording, rows, curves, fill_in
        self.costs = Costs(
            {width: each + curves.overhead for width, each in curve.items()}, rebuild=curves.rebuild
        )
        self.seconds, self._length, self._width, self._guesses = 0.0, 0, 0, list[Node]()
        self._logits = np.full((MAX_WIDTH, recording.vocabulary_size), -np.inf, np.float32)
        self._written: list[Any] = []

    def length(self, slot: int) -> int:
        return self._length

    def reusable(self, tokens: list[int]) -> int:
        return 0

    def chunk(self, slot: int, tokens: list[int]) -> int:
        return len(tokens) - self._length

    def guess_room(self, slot: int) -> int:
        return self.guess_budget()

    def guess_budget(self) -> int:
        return MAX_WIDTH - 1 - len(self._guesses)

    def has_room_for(self, tokens: int) -> bool:
        return True

    def open(self, tokens: list[int]) -> int:
        return 0

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        return True

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        [(_, text, nodes)], answer = feeds, self._recording.answer
        width, self._length = (
            len(text) + len(nodes),
            self._length + len(text) + sum(not each.parent for each in nodes),
        )
        self.seconds += self.costs.seconds(width) - self._curves.rebuild * (width == self._width)
        self._width, self._guesses = width, self._guesses + [node for node in nodes if node.parent]
        for row, tokens in enumerate(self._written):
            self._logits[row, tokens] = -np.inf
        self._written, done = [], self._length - len(self._recording.prompt)
        for row, node in enumerate(nodes):
            stand_in = self._rows.get(tuple(answer[: done + node.depth])) if self._fill_in else None
            tokens, logits = self._rows.get((*answer[:done], *node.path)) or stand_in or ([], [])
            self._logits[row, tokens] = logits
            self._written.append(tokens)
        return [self._logits[: len(nodes)]]

    def commit(self, slot: int, accepted: list[int]) -> None:
        self._length += sum(node.path == tuple(accepted[: node.depth]) for node in self._guesses)
        self._guesses = []

    def release(self, slot: int) -> None:
        self._length = 0
