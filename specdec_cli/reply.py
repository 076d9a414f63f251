"""One answer as it is generated: rounds in, text out."""

from collections.abc import Callable, Generator, Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

from .engine.rounds import Pick, Round, Statistics
from .engine.rule import TokenRule
from .llama.tokenizer import Tokenizer
from .text.stream import Span, TextStream
from .text.thinking import is_marker_part


class Step(NamedTuple):
    round: Round
    spans: list[list[Span]]  # the text that each of its picks released


class Limit(NamedTuple):
    tokens: int
    reason: str  # the reply's `finish_reason`, if it gets that far


Decoder = Callable[[Callable[[Pick], bool]], Iterator[Round]]


class Reply:
    """Iterate over it for the answer's text as it comes. Its attributes are final once that ends."""

    def __init__(
        self, decoder: Decoder, rule: TokenRule, tokenizer: Tokenizer, stream: TextStream, limit: Limit
    ) -> None:
        self.rule, self.seed, self.prompt_tokens = rule, rule.seed, rule.prompt_tokens
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.statistics = Statistics()
        self.prefill_seconds = self.decode_seconds = 0.0
        self._tokenizer, self._stream, self._limit = tokenizer, stream, limit
        self._spans: list[Span] = []
        self._released: list[list[Span]] = []
        self.steps = self._run(decoder)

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
    def text(self) -> str:
        return _joined(self._spans, thinking=False)

    @property
    def has_text(self) -> bool:
        return bool(self._spans) and not self._spans[-1].thinking

    @property
    def thinking(self) -> str:
        return _joined(self._spans, thinking=True)

    @property
    def complete(self) -> bool:
        """False if a limit cut the text short of what its schema or grammar demands."""
        if not self.rule.constraint or self.finish_reason == "eos":
            return True
        return self.finish_reason != "stop" and self.rule.constraint.complete

    @property
    def decoded_tokens(self) -> int:
        """Those picked in `decode_seconds`: all but the first, the end of generation included."""
        return max(len(self.token_ids) + (self.finish_reason == "eos") - 1, 0)

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    def _run(self, decoder: Decoder) -> Generator[Step, None, None]:
        started = perf_counter()
        for round_ in decoder(self._emit):
            if self.statistics.rounds:
                self.decode_seconds = perf_counter() - started - self.prefill_seconds
            else:
                self.prefill_seconds = perf_counter() - started
            self.statistics.add(round_)
            released, self._released = self._released, []
            self._spans += (span for spans in released for span in spans)
            yield Step(round_, released)

    def _emit(self, pick: Pick) -> bool:
        spans = []
        if self._tokenizer.ends_reply(pick.token):
            self.finish_reason = "eos"
        else:
            self.token_ids.append(pick.token)
            spans = self._stream.push(self._piece(pick.token), pick.source)
            if self._stream.stopped:
                self.finish_reason = "stop"
            elif len(self.token_ids) == self._limit.tokens:
                self.finish_reason = self._limit.reason
        self._released.append(spans + self._stream.finish() if self.finish_reason else spans)
        return not self.finish_reason

    def _piece(self, token: int) -> bytes:
        tokenizer = self._tokenizer
        if piece := tokenizer.piece(token):
            return piece
        return tokenizer.piece(token, control=is_marker_part(tokenizer.spelling(token)))


def _joined(spans: Sequence[Span], thinking: bool) -> str:
    return "".join(span.text for span in spans if span.thinking == thinking)
