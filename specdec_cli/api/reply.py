"""One answer as it is generated: rounds in, text out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import NamedTuple

from ..base.errors import SpecdecError
from ..base.signals import Hold
from ..constraints.compiler import Language
from ..engine.rounds import Pick, Round, Statistics
from ..engine.rule import TokenRule
from ..llama.tokenizer import Tokenizer
from ..text.stream import Span, TextStream


class Step(NamedTuple):
    round: Round
    spans: list[list[Span]]  # the text that each of its picks released


class Limit(NamedTuple):
    tokens: int
    reason: str  # the reply's `finish_reason`, if it gets that far


Decoder = Callable[[Callable[[Pick], bool]], Iterator[Round]]
CUT_BY = {"length": "--max-tokens", "stop": "--stop", "context": "the context"}


class Reply:
    """Iterate over it for the answer's text as it comes. Its attributes are final once that ends."""

    def __init__(
        self,
        decoder: Decoder,
        rule: TokenRule,
        tokenizer: Tokenizer,
        stream: TextStream,
        limit: Limit,
        language: Language | None,
        exclusively: Callable[[], AbstractContextManager[Hold]],
    ) -> None:
        self.rule, self.seed, self.prompt_tokens = rule, rule.seed, rule.prompt_tokens
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.problem: str | None = None  # why the finished text does not fit its schema or grammar
        self.statistics = Statistics()
        self.prefill_seconds = self.decode_seconds = self._started = 0.0
        self._tokenizer, self._stream, self._limit, self._language = tokenizer, stream, limit, language
        self._spans: list[Span] = []
        self._released: list[list[Span]] = []
        self._rounds, self._exclusively = decoder(self._emit), exclusively
        self._abandoned_because: str | None = None

    def __iter__(self) -> Iterator[str]:
        for step in self.steps:
            if text := _joined([span for spans in step.spans for span in spans], thinking=False):
                yield text

    def wait(self) -> "Reply":
        """Generate the rest."""
        for _ in self.steps:
            pass
        return self

    @property
    def steps(self) -> Iterator[Step]:
        while not self.finish_reason:
            yield self._advance()

    @property
    def text(self) -> str:
        return _joined(self._spans, thinking=False)

    @property
    def has_text(self) -> bool:
        return bool(self._spans) and not self._spans[-1].thinking

    @property
    def thinking(self) -> str:
        return _joined(self._spans, thinking=True)

    @property
    def ended_in_thought(self) -> bool:
        return bool(self.finish_reason) and not self.text and (self._stream.thinking or bool(self.thinking))

    @property
    def complete(self) -> bool:
        """Whether it has ended, with text that fits its schema or grammar if it has one."""
        return self.finish_reason is not None and self.problem is None

    @property
    def decoded_tokens(self) -> int:
        """Those picked in `decode_seconds`: all but the first, the end of generation included."""
        return max(len(self.token_ids) + (self.finish_reason == "eos") - 1, 0)

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    def abandon(self, because: str) -> None:
        self._abandoned_because = self._abandoned_because or because

    def _advance(self) -> Step:
        with self._exclusively() as hold:
            if self._abandoned_because:
                raise SpecdecError(f"this reply cannot go on, because {self._abandoned_because}")
            try:
                step = self._next_step()
                hold.raise_pending()
            except BaseException:
                self.abandon("an exception interrupted it; generate it again")
                raise
            return step

    def _next_step(self) -> Step:
        self._started = self._started or perf_counter()
        round_ = next(self._rounds)
        if self.statistics.rounds:
            self.decode_seconds = perf_counter() - self._started - self.prefill_seconds
        else:
            self.prefill_seconds = perf_counter() - self._started
        self.statistics.add(round_)
        released, self._released = self._released, []
        self._spans += (span for spans in released for span in spans)
        self.problem = self._find_problem() if self.finish_reason else None
        return Step(round_, released)

    def _emit(self, pick: Pick) -> bool:
        spans, tokenizer = [], self._tokenizer
        if tokenizer.ends_reply(pick.token):
            self.finish_reason = "eos"
        else:
            self.token_ids.append(pick.token)
            piece = tokenizer.piece(pick.token, control=True)
            spans = self._stream.push(piece, pick.source, tokenizer.is_control(pick.token))
            if self._stream.stopped:
                self.finish_reason = "stop"
            elif len(self.token_ids) == self._limit.tokens:
                self.finish_reason = self._limit.reason
        self._released.append(spans + self._stream.finish() if self.finish_reason else spans)
        return not self.finish_reason

    def _find_problem(self) -> str | None:
        if not (self._language and self.rule.constraint):
            return None
        cause = CUT_BY.get(self.finish_reason or "")
        if cause and (self.finish_reason == "stop" or not self.rule.constraint.at().complete):
            return f"{cause} cut the output short, so it does not fit the schema or grammar; allow more"
        violation = self._language.violation(self.text)
        return violation and f"the output does not fit the schema {violation}; try again, or ask for that"


def _joined(spans: Sequence[Span], thinking: bool) -> str:
    return "".join(span.text for span in spans if span.thinking == thinking)
