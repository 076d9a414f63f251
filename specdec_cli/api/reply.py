"""A reply as it is generated. Its pool hands it each round of tokens, which it turns into text."""

import secrets
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from time import perf_counter
from typing import NamedTuple, Protocol, Self

from ..base.errors import ContextFull, SpecdecError
from ..base.signals import holding
from ..base.wording import Option
from ..constraints.compiler import Calling, Language
from ..engine.rounds import Pick, Round, Statistics
from ..engine.sequence import Sequence
from ..llama.binding.tokenizer import Tokenizer
from ..text.calls.format import ToolCall
from ..text.calls.reader import CallReader
from ..text.messages import Message
from ..text.stream import Span, TextStream
from .failures import InternalError, UnfitOutput
from .logprobs import Logprob, logprob_of

_CUT_BY: dict[str | None, Option | str] = {
    "length": Option("max_tokens"),
    "stop": Option("stop"),
    "context": "the context",
}


class Stepping(Protocol):
    """What a reply needs of the pool that it is in."""

    def step(self) -> object: ...


class ReplyRound(NamedTuple):
    round: Round
    spans: list[list[Span]]  # the text that each of its picks released

    @property
    def all_spans(self) -> list[Span]:
        return [span for spans in self.spans for span in spans]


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
    ) -> None:
        self.sequence = sequence
        self.rule = sequence.rule
        self.seed = self.rule.seed
        self.prompt_tokens = self.rule.prompt_tokens
        self.pool: Stepping | None = None  # Iterating over the reply steps the pool that it was added to.
        self.number: int | None = None  # in a batch, from 1
        self.token_ids: list[int] = []
        self.thought_tokens = 0  # how many of those came while the model was thinking
        self.logprobs: list[Logprob] = []  # of the answer's tokens, if they were asked for
        self.finish_reason: str | None = None
        self.failure: SpecdecError | None = None  # why it cannot be finished
        self.statistics = Statistics()
        self.started_at = 0.0
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self.unseen: deque[ReplyRound] = deque()  # rounds that no reader has taken yet
        self._tokenizer = tokenizer
        self._stream = stream
        self._language = language
        self._calling = calling
        self._top_logprobs = top_logprobs
        self._spans: list[Span] = []
        self._call_reader = CallReader(calling.form, calling.schemas) if calling else None
        self._call_text_read = 0  # characters
        self._call_ids: list[str] = []
        self._held_logprobs: list[Logprob] = []
        self._cut_short = False  # It ended where its schema or grammar does not allow that.

    def __iter__(self) -> Iterator[str]:
        for round_ in self.rounds():
            text = joined_spans(round_.all_spans, thinking=False)
            if text:
                yield text

    def wait(self) -> Self:
        """Generate the rest."""
        for _ in self.rounds():
            pass
        return self

    def rounds(self) -> Iterator[ReplyRound]:
        """Yield each round once, and step the pool whenever none is waiting."""
        while self.unseen or not self.finish_reason:
            if self.unseen:
                yield self.unseen.popleft()
            elif self.failure:
                raise self.failure
            else:
                assert self.pool is not None, "a reply is added to a pool before it is generated"
                self.pool.step()

    @property
    def ended(self) -> bool:
        return bool(self.finish_reason or self.failure)

    @property
    def text(self) -> str:
        return joined_spans(self._spans, thinking=False)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The tool calls so far. The last one's arguments grow while the reply is generated."""
        reader = self._call_reader
        return (
            [ToolCall(*call) for call in zip(self._call_ids, reader.names, reader.arguments)]
            if reader
            else []
        )

    @property
    def message(self) -> Message:
        """The reply as the next message of its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        if calls:
            return {"role": "assistant", "content": self.text, "tool_calls": calls}
        return {"role": "assistant", "content": self.text}

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens did not have to be evaluated."""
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
        """Whether the model thought, and the reply ended before any answer came."""
        if not self.finish_reason or self.text:
            return False
        return self._stream.thinking or bool(self.thinking)

    @property
    def complete(self) -> bool:
        """Whether it has ended, with text that fits its schema or grammar if it has one."""
        return self.finish_reason is not None and self.problem is None

    @property
    def problem(self) -> str | None:
        """Why the finished text does not fit its schema or grammar."""
        return str(self.misfit) if self.misfit else None

    @property
    def misfit(self) -> SpecdecError | None:
        """`problem` as an error, which each interface words for itself.

        The validation runs when this is first read. It may be slow, so it is never part of a step.
        """
        return self._validation if self.finish_reason and self._has_form else None

    @property
    def stopped_by(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stream.stopped_by

    @property
    def cut_by(self) -> Option | str | None:
        """What ended the reply, unless the model did."""
        return _CUT_BY.get(self.finish_reason)

    @property
    def decoded_tokens(self) -> int:
        """How many tokens were picked in `decode_seconds`. The first was not, and an end token counts."""
        picked = len(self.token_ids) + 1 if self.finish_reason == "eos" else len(self.token_ids)
        return max(picked - 1, 0)

    @property
    def tokens_per_second(self) -> float:
        return self.decoded_tokens / self.decode_seconds if self.decode_seconds else 0.0

    def fail(self, error: SpecdecError) -> None:
        """Mark the reply as failed, even if its last round has just finished it. The first error is kept."""
        self.failure = self.failure or error
        self.finish_reason = None

    def take(self, round_: Round) -> None:
        """Add a round's tokens to the reply. Picks after a stop string are dropped."""
        released = []
        for pick in round_.picks:
            if not self.finish_reason:
                released.append(self._take_pick(pick))
        round_ = round_._replace(picks=round_.picks[: len(released)])
        if isinstance(round_.error, ContextFull) and not round_.first:
            self.finish_reason = "context"
            released = [self._stream.finish()]
        self._read_calls()
        self._note_time(round_)
        self.statistics.add(round_)
        reply_round = ReplyRound(round_, released)
        self._spans += reply_round.all_spans
        self.unseen.append(reply_round)
        if self.cut_by and self.rule.constraint and self._has_form:
            self._cut_short = self.finish_reason == "stop" or not self.rule.constraint.at().complete
        elif round_.error and not self.finish_reason:
            self.fail(round_.error)

    def _read_calls(self) -> None:
        reader = self._call_reader
        text = self._stream.call_text
        if not (reader and text):
            return
        reader.feed(text[self._call_text_read :], is_last=self.finish_reason is not None)
        self._call_text_read = len(text)
        while len(self._call_ids) < len(reader.names):
            self._call_ids.append(secrets.token_hex(5)[:9])

    def _note_time(self, round_: Round) -> None:
        elapsed = perf_counter() - self.started_at
        if round_.first:
            self.prefill_seconds = elapsed
        else:
            self.decode_seconds = elapsed - self.prefill_seconds

    def _take_pick(self, pick: Pick) -> list[Span]:
        """Add one token, and return the text that it releases from the stream."""
        spans = []
        tokenizer = self._tokenizer
        if tokenizer.ends_reply(pick.token):
            self.finish_reason = "eos"
        else:
            self.token_ids.append(pick.token)
            if self._stream.thinking:
                self.thought_tokens += 1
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
        """Record a token's log probability once its text proves to be part of the answer.

        The stream holds back text that may turn out to be a marker, a thought or a stop string.
        """
        if self.finish_reason != "eos":
            self._held_logprobs.append(logprob_of(pick.token, pick.raw_logits, top, self._tokenizer))
        is_answer = any(not span.thinking for span in spans)
        if is_answer:
            self.logprobs += self._held_logprobs
        if is_answer or not self._stream.is_holding:
            self._held_logprobs = []

    @property
    def _has_form(self) -> bool:
        """Whether the text must fit a schema or grammar, which includes that of a tool's arguments."""
        return bool(self._language or self._stream.call_text)

    @cached_property
    def _validation(self) -> SpecdecError | None:
        if self._cut_short:
            cause = t"{self.cut_by} cut the output short, so it does not fit the schema or grammar"
            return UnfitOutput(cause, "allow more")
        with holding():  # Or the exception of a signal handler would count as the validator's.
            try:
                violation = self._violation()
            except Exception as error:
                return InternalError(error)
        if violation:
            return UnfitOutput(f"the output does not fit the schema {violation}", "try again", "ask for that")
        return None

    def _violation(self) -> str | None:
        if self._calling and self._stream.call_text:
            if not self.tool_calls:
                return "of any tool: the model began a call that cannot be read"
            for call in self.tool_calls:
                violation = self._calling.violations[call.name](call.arguments)
                if violation:
                    return violation
            return None
        return self._language.violation(self.text) if self._language else None


def joined_spans(spans: list[Span], thinking: bool) -> str:
    return "".join(span.text for span in spans if span.thinking == thinking)
