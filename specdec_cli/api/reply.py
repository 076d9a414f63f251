"""One answer as it is generated: rounds in, text out."""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import NamedTuple

from ..base.errors import ContextFull, SpecdecError
from ..constraints.compiler import Calling, Language
from ..engine.rounds import Pick, Round, Statistics
from ..engine.sequence import Sequence
from ..llama.tokenizer import Tokenizer
from ..text.calls import ToolCall
from ..text.messages import Message
from ..text.stream import Span, TextStream
from .logprobs import Logprob, logprob_of

CUT_BY = {"length": "--max-tokens", "stop": "--stop", "context": "the context"}


class ReplyRound(NamedTuple):
    round: Round
    spans: list[list[Span]]  # the text that each of its picks released


class Reply:
    """Iterate over it for the answer's text as it comes. Its attributes are final once that ends."""

    def __init__(
        self,
        sequence: Sequence,
        tokenizer: Tokenizer,
        stream: TextStream,
        language: Language | None,
        calling: Calling | None,
        top_logprobs: int | None,
        step: Callable[[], object],
    ) -> None:
        """`step` runs the engine once, which may hand this reply a round."""
        self.sequence, self.rule = sequence, sequence.rule
        self.seed, self.prompt_tokens = self.rule.seed, self.rule.prompt_tokens
        self.number: int | None = None  # in a batch, from 1
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.problem: str | None = None  # why the finished text does not fit its schema or grammar
        self.failure: SpecdecError | None = None  # why it cannot be finished
        self.statistics = Statistics()
        self.started_at = self.prefill_seconds = self.decode_seconds = 0.0
        self.unseen: deque[ReplyRound] = deque()
        self._tokenizer, self._stream, self._language, self._step = tokenizer, stream, language, step
        self._spans: list[Span] = []
        self._calling, self._call_ids = calling, defaultdict[int, str](lambda: secrets.token_hex(5)[:9])
        self.logprobs: list[Logprob] = []  # of the answer's tokens, if they were asked for
        self._top_logprobs, self._held_logprobs = top_logprobs, list[Logprob]()

    def __iter__(self) -> Iterator[str]:
        for each in self.rounds():
            if text := joined_spans([span for spans in each.spans for span in spans], thinking=False):
                yield text

    def wait(self) -> "Reply":
        """Generate the rest."""
        for _ in self.rounds():
            pass
        return self

    def rounds(self) -> Iterator[ReplyRound]:
        while self.unseen or not self.finish_reason:
            if self.unseen:
                yield self.unseen.popleft()
            elif self.failure:
                raise self.failure
            else:
                self._step()

    @property
    def text(self) -> str:
        return joined_spans(self._spans, thinking=False)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """While it is generated, the last one's arguments grow."""
        if not (self._calling and self._stream.call_text):
            return []
        parsed = self._calling.form.parse(self._stream.call_text, list(self._calling.violations))
        return [ToolCall(self._call_ids[index], *call) for index, call in enumerate(parsed)]

    @property
    def message(self) -> Message:
        """The reply as the next message of its conversation."""
        calls = [
            {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": each.arguments}}
            for each in self.tool_calls
        ]
        return {"role": "assistant", "content": self.text} | ({"tool_calls": calls} if calls else {})

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt that did not have to be evaluated."""
        return max(self.sequence.reused, 0)

    @property
    def constrained(self) -> bool:
        return self._language is not None

    @property
    def has_text(self) -> bool:
        return bool(self._spans) and not self._spans[-1].thinking

    @property
    def thinking(self) -> str:
        return joined_spans(self._spans, thinking=True)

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

    def take(self, round_: Round) -> None:
        """Picks after a stop string are dropped."""
        released = []
        for pick in round_.picks:
            if not self.finish_reason:
                released.append(self._take_pick(pick))
        round_ = round_._replace(picks=round_.picks[: len(released)])
        if isinstance(round_.error, ContextFull) and not round_.first:
            self.finish_reason, released = "context", [self._stream.finish()]
        elapsed = perf_counter() - self.started_at
        if round_.first:
            self.prefill_seconds = elapsed
        else:
            self.decode_seconds = elapsed - self.prefill_seconds
        self.statistics.add(round_)
        self._spans += (span for spans in released for span in spans)
        self.unseen.append(ReplyRound(round_, released))
        if self.finish_reason:
            self.problem = self._find_problem()
        else:
            self.failure = round_.error

    def _take_pick(self, pick: Pick) -> list[Span]:
        spans, tokenizer = [], self._tokenizer
        if tokenizer.ends_reply(pick.token):
            self.finish_reason = "eos"
        else:
            self.token_ids.append(pick.token)
            piece = tokenizer.piece(pick.token, control=True)
            spans = self._stream.push(piece, pick.source, tokenizer.is_control(pick.token))
            if self._stream.stopped:
                self.finish_reason = "stop"
            elif self.prompt_tokens + len(self.token_ids) == self.sequence.max_length:
                self.finish_reason = "context" if self.sequence.open_ended else "length"
        if self.finish_reason:
            spans += self._stream.finish()
        if self._top_logprobs is not None:
            self._note_logprob(pick, self._top_logprobs, spans)
        return spans

    def _note_logprob(self, pick: Pick, top: int, spans: list[Span]) -> None:
        """A token waits with its text, which may turn out to be a marker, a thought or a stop string."""
        if self.finish_reason != "eos":
            self._held_logprobs.append(logprob_of(pick.token, pick.raw_logits, top, self._tokenizer))
        answers = any(not span.thinking for span in spans)
        if answers or not self._stream.is_holding:
            self.logprobs += self._held_logprobs * answers
            self._held_logprobs = []

    def _find_problem(self) -> str | None:
        calling = self._calling if self._stream.call_text else None
        if not ((self._language or calling) and self.rule.constraint):
            return None
        cause = CUT_BY.get(self.finish_reason or "")
        if cause and (self.finish_reason == "stop" or not self.rule.constraint.at().complete):
            return f"{cause} cut the output short, so it does not fit the schema or grammar; allow more"
        violation = None
        if calling:
            found = (calling.violations[call.name](call.arguments) for call in self.tool_calls)
            violation = next(filter(None, found), None)
        elif self._language:
            violation = self._language.violation(self.text)
        return violation and f"the output does not fit the schema {violation}; try again, or ask for that"


def joined_spans(spans: list[Span], thinking: bool) -> str:
    return "".join(span.text for span in spans if span.thinking == thinking)
