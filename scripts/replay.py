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

# For the tokens of a reply so far, the likeliest next tokens and their logits.
type Rows = dict[tuple[int, ...], tuple[Any, Any]]

_KEPT_LOGITS = 40
_ACCEPTANCE_RATE = 0.62  # What the engine first expects of the draft.


@dataclass
class Recording:
    group: str
    prompt: list[int]
    answer: list[int]  # It includes the token that ends the generation.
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
    """Record one reply. Wide trees are forced, so that the target's logits after wrong guesses are kept."""
    target: Rows = {}
    cache = session.engines.cache
    prompt = session.encode(request).tokens
    evaluate = cache.evaluate

    def noting(feeds: Sequence[Feed]) -> list[Logits]:
        outputs = evaluate(feeds)
        so_far = reply.sequence.tokens[len(prompt) :]
        for node, row in zip(feeds[0].nodes, outputs[0]):
            target[*so_far, *node.path] = _best(row)
        return outputs

    with mock.patch.object(cache, "evaluate", noting):
        reply = session.submit(request, tester=RecycledDrafter)  # A tester makes width count as nearly free.
        answer = reply.wait().sequence.tokens[len(prompt) :]
    recording = Recording(group, prompt, answer, reply.rule.sampling, session.tokenizer.size, target)
    assert session.draft
    with contextlib.closing(Session(session.draft, None, plain=True)) as draft:
        for start in range(0, len(answer), MAX_WIDTH):
            text = prompt + answer[:start]
            nodes = chain(text[-1], answer[start : start + MAX_WIDTH - 1])
            for index, row in enumerate(logits_of(draft.engines.cache, text, nodes)):
                recording.draft[tuple(answer[: start + index])] = _best(row)
    return recording


def replay(recording: Recording, curves: Curves, with_draft: bool) -> tuple[int, float]:
    """Replay a reply. Return how many tokens follow the first, and the seconds that they would take."""
    target = _RecordedCache(recording, recording.target, curves.target, curves, fill_in=False)
    draft = _RecordedCache(recording, recording.draft, curves.draft, curves, fill_in=True)
    vocabulary = SameVocabulary(recording.vocabulary_size)
    drafter = ModelDrafter(draft, draft.costs, _ACCEPTANCE_RATE, vocabulary) if with_draft else None
    engine = Engine(target, Policy(target, target.costs, free_drafters, drafter))
    rule = TokenRule(recording.sampling, 1, 0, len(recording.prompt))
    length = len(recording.prompt) + len(recording.answer)
    sequence = sequences.Sequence([*recording.prompt], rule, lambda _: False, length)
    engine.add(sequence)
    while not sequence.started:
        engine.step()
    target.seconds = 0.0
    draft.seconds = 0.0
    while not sequence.finished:
        engine.step()
    assert sequence.tokens[len(recording.prompt) :] == recording.answer
    return len(recording.answer) - 1, target.seconds + draft.seconds


def _best(row: Logits) -> tuple[Any, Any]:
    tokens = top_tokens(row, _KEPT_LOGITS)
    return tokens, row[tokens]


class _RecordedCache:
    """A cache of one slot that answers from a recording, and adds up what its passes would cost."""

    slots = 1
    limit = 1 << 20
    batch_rows = 1 << 20
    batch_nodes = MAX_WIDTH
    takes_trees = True
    stepwise = False
    expert_bytes = 0
    attention_seconds = 0.0

    def __init__(
        self, recording: Recording, rows: Rows, curve: dict[int, float], curves: Curves, fill_in: bool
    ) -> None:
        """With `fill_in`, a wrong guess gets the logits that the right one got.

        That will do for a draft, since below a wrong guess only its confidence matters.
        """
        pass_seconds = {width: seconds + curves.overhead for width, seconds in curve.items()}
        self.costs = Costs(pass_seconds, rebuild=curves.rebuild)
        self.seconds = 0.0
        self._recording = recording
        self._rows = rows
        self._fill_in = fill_in
        self._length = 0
        self._last_width = 0
        self._guesses: list[Node] = []
        self._logits = np.full((MAX_WIDTH, recording.vocabulary_size), -np.inf, np.float32)
        self._written: list[Any] = []

    def length(self, slot: int) -> int:
        return self._length

    def reusable(self, tokens: list[int], owner: str = "") -> int:
        return 0

    def chunk(self, slot: int, tokens: list[int]) -> int:
        return len(tokens) - self._length

    def guess_room(self, slot: int) -> int:
        return self.guess_budget()

    def guess_budget(self) -> int:
        return MAX_WIDTH - 1 - len(self._guesses)

    def has_room_for(self, tokens: int) -> bool:
        return True

    def open(self, tokens: list[int], owner: str = "") -> int:
        return 0

    def reserve(self, lengths: Mapping[int, int], spare: int) -> bool:
        return True

    def evaluate(self, feeds: Sequence[Feed]) -> list[Logits]:
        [(_, text, nodes)] = feeds
        roots = [node for node in nodes if not node.parent]
        self._length += len(text) + len(roots)
        self._guesses += [node for node in nodes if node.parent]
        width = len(text) + len(nodes)
        self.seconds += self.costs.seconds(width)
        if width == self._last_width:
            self.seconds -= self.costs.rebuild
        self._last_width = width
        for row, tokens in enumerate(self._written):
            self._logits[row, tokens] = -np.inf
        self._written = []
        answer = self._recording.answer
        done = self._length - len(self._recording.prompt)
        for row, node in enumerate(nodes):
            stand_in = self._rows.get(tuple(answer[: done + node.depth])) if self._fill_in else None
            tokens, logits = self._rows.get((*answer[:done], *node.path)) or stand_in or ([], [])
            self._logits[row, tokens] = logits
            self._written.append(tokens)
        return [self._logits[: len(nodes)]]

    def commit(self, slot: int, accepted: list[int]) -> None:
        kept = [node for node in self._guesses if node.path == tuple(accepted[: node.depth])]
        self._length += len(kept)
        self._guesses = []

    def release(self, slot: int) -> None:
        self._length = 0
