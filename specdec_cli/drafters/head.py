"""Guesses from a head, which reads the target's hidden states. It has each sequence in the target's slot."""

from collections.abc import Callable
from time import perf_counter

from ..base.errors import OutOfMemory
from ..engine.costs import Costs
from ..engine.drafter import Answers, CostlyDrafter, Question
from ..engine.prefill import prefill
from ..engine.protocols import Cache, Logits
from ..engine.sequence import Sequence
from ..llama.binding.shortlist import Shortlist
from ..llama.heads.assistant import Assistant
from ..llama.heads.block_decoder import BlockDecoder
from ..llama.heads.kinds import AnyHead
from .assistant import AssistantDrafter
from .draft_text import DraftText
from .model import ModelDrafter
from .shortlist_keeper import ShortlistKeeper
from .stepping import HEAD_ACCEPTANCE_RATE, paying_questions, proposal_from
from .translation import SameVocabulary


def head_drafter(
    head: AnyHead,
    target: Cache,
    costs: Costs,
    vocabulary: SameVocabulary,
    progress: Callable[[int, int], None] | None,
) -> CostlyDrafter:
    if isinstance(head, Assistant):
        return AssistantDrafter(head, target, costs, vocabulary)
    shortlist = head.model.shortlist
    if isinstance(head.decoder, BlockDecoder):
        return BlockDrafter(head.cache, head.decoder, costs, vocabulary, shortlist)
    return StepHeadDrafter(head.cache, costs, HEAD_ACCEPTANCE_RATE, vocabulary, progress, shortlist)


class StepHeadDrafter(ModelDrafter):
    """It drafts as a model does, but the target's cache opens and releases its slots."""

    source = "head"

    def _new_text(self, sequence: Sequence) -> DraftText:
        return DraftText(sequence, self._vocabulary, windowed=False)

    def _text(self, sequence: Sequence) -> DraftText:
        text = super()._text(sequence)
        text.slot = sequence.slot  # It changes if the sequence has had to wait for memory.
        return text

    def _release(self, text: DraftText) -> None:
        pass


class BlockDrafter:
    """One step guesses at every depth, whatever the path, so the further questions of a round are free."""

    source = "head"
    acceptance_rate = HEAD_ACCEPTANCE_RATE

    def __init__(
        self,
        cache: Cache,
        decoder: BlockDecoder,
        costs: Costs,
        vocabulary: SameVocabulary,
        shortlist: Shortlist | None,
    ) -> None:
        self.depths_a_step = decoder.block - 1
        self._cache = cache
        self._decoder = decoder
        self._costs = costs
        self._vocabulary = vocabulary
        self._keeper = ShortlistKeeper(shortlist, vocabulary)
        self._blocks: dict[tuple[Sequence, int], Logits] = {}  # by the sequence and its length at the time

    def step_seconds(self, nodes: int) -> float:
        return nodes * self._costs.seconds(1)

    def catch_up_seconds(self, sequence: Sequence) -> float:
        return (len(sequence.tokens) - 1 - self._cache.length(sequence.slot)) * self._costs.per_token

    def limit_catch_up(self, sequence: Sequence, seconds: float) -> bool:
        return False

    def catch_up(self, sequences: list[Sequence]) -> None:
        self._read(sequences)

    def propose(self, questions: list[Question]) -> Answers:
        seconds = 0.0
        if not any(len(sequence.tokens) == length for sequence, length in self._blocks):
            roots = [question for question in questions if not question.node.parent]
            roots = roots[: self._cache.batch_nodes // self._decoder.block]
            self._guess_blocks([root.sequence for root in paying_questions(roots, self.step_seconds)])
            seconds = self.step_seconds(len(self._blocks))
        proposals = {}
        for question in questions:
            block = self._blocks.get((question.sequence, len(question.sequence.tokens)))
            if block is not None and question.node.depth < len(block) and question.worth > 0:
                logits = self._vocabulary.target_logits(block[question.node.depth], {})
                proposals[question] = proposal_from(logits, question)
        return Answers(proposals, seconds)

    def observe(self, sequence: Sequence, logits: Logits) -> None:
        self._keeper.observe(sequence, logits)

    def forget(self, sequence: Sequence) -> None:
        self._keeper.forget(sequence)
        self._blocks = {}

    def _guess_blocks(self, sequences: list[Sequence]) -> None:
        self._blocks = {}
        started = perf_counter()
        if self._read(sequences):
            blocks = self._decoder.guess_blocks({sequence.slot: sequence.tokens for sequence in sequences})
            self._costs.observe(1, (perf_counter() - started) / len(sequences))
            for sequence, block in zip(sequences, blocks):
                self._blocks[sequence, len(sequence.tokens)] = block

    def _read(self, sequences: list[Sequence]) -> bool:
        """Read all but the last token of each text. Return whether a block then fits after each."""
        cache = self._cache
        lengths = {sequence.slot: len(sequence.tokens) + self._decoder.block for sequence in sequences}
        spare = sum(min(sequence.headroom(cache.slots), DraftText.MOST_GROWTH) for sequence in sequences)
        try:
            if not (sequences and cache.reserve(lengths, spare)):
                return False
        except OutOfMemory:  # The replies go on without the head.
            return False
        for sequence in sequences:
            prefill(cache, sequence.slot, sequence.tokens[:-1])
        return True
