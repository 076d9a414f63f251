"""What OpenAI's two completion formats share: a list of choices, with usage and timings around it."""

import time
import uuid
from abc import ABC, abstractmethod

from ...api.logprobs import Logprob
from ...api.reply import Reply
from ..errors import ApiError, as_json
from ..parameters import Order
from ..reply_group import ReplyUpdate
from ..usage import count_tokens
from .endpoint import Json


class ChoicesWriter(ABC):
    """A `ResponseWriter` with a choice for each reply. A subclass says what a choice holds."""

    id_prefix: str
    whole_object: str  # the "object" field of a whole response
    chunk_object: str  # the "object" field of a chunk

    def __init__(self, order: Order, model: str, replies: list[Reply]) -> None:
        self._order = order
        self._replies = replies
        response_id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._identity = {"id": response_id, "created": int(time.time()), "model": model}

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._content(reply), reply.logprobs, finished=True)
            for index, reply in enumerate(self._replies)
        ]
        return self._identity | {"object": self.whole_object, "choices": choices} | self._totals()

    def opening_events(self) -> bytes:
        return b""

    def update_events(self, update: ReplyUpdate) -> bytes:
        events = b""
        delta = self._delta(update)
        if delta or update.logprobs:
            content = delta or self._empty_delta()
            choice = self._choice(update.choice, content, update.logprobs, finished=False)
            events += _event(self._chunk([choice]))
        if update.finished:
            choice = self._choice(update.choice, self._empty_delta(), [], finished=True)
            events += _event(self._chunk([choice]) | timings([self._replies[update.choice]]))
        return events

    def closing_events(self) -> bytes:
        done = b"data: [DONE]\n\n"
        if self._order.stream_usage:
            return _event(self._chunk([]) | self._totals()) + done
        return done

    def error_event(self, error: ApiError) -> bytes:
        return _event(error.body)

    @abstractmethod
    def _content(self, reply: Reply) -> Json:
        """Return the fields of a choice that hold a whole reply."""

    @abstractmethod
    def _delta(self, update: ReplyUpdate) -> Json | None:
        """Return the fields of a choice that hold what is new, or None if nothing is."""

    @abstractmethod
    def _empty_delta(self) -> Json:
        """Return those fields for a chunk that only has log probabilities or a finish reason."""

    @abstractmethod
    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json:
        """Return the "logprobs" field for the next tokens of a choice."""

    def _chunk(self, choices: list[Json]) -> Json:
        chunk: Json = self._identity | {"object": self.chunk_object, "choices": choices}
        if self._order.stream_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, index: int, content: Json, logprobs: list[Logprob], finished: bool) -> Json:
        wants_logprobs = self._order.requests[index].logprobs is not None
        return {
            "index": index,
            **content,
            "logprobs": self._logprobs(index, logprobs) if wants_logprobs else None,
            "finish_reason": _finish_reason(self._replies[index]) if finished else None,
        }

    def _totals(self) -> Json:
        counts = count_tokens(self._replies, self._order.prompts)
        usage = {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.generated,
            "total_tokens": counts.prompt + counts.generated,
            "prompt_tokens_details": {"cached_tokens": counts.cached},
        }
        return {"usage": usage} | timings(self._replies)


def token_text(token: Logprob) -> str:
    """A token that is only part of a character is written with escapes for its bytes."""
    return token.piece.decode(errors="backslashreplace")


def logprob_entry(token: Logprob) -> Json:
    """Return a token's log probability, with those of the likeliest tokens in its place."""

    def entry(candidate: Logprob) -> Json:
        return {"token": token_text(candidate), "logprob": candidate.logprob, "bytes": list(candidate.piece)}

    return entry(token) | {"top_logprobs": [entry(candidate) for candidate in token.top]}


def _event(chunk: Json) -> bytes:
    return f"data: {as_json(chunk)}\n\n".encode()


def _finish_reason(reply: Reply) -> str:
    if reply.finish_reason in ("length", "context"):
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def timings(replies: list[Reply]) -> Json:
    """Return the seed and the speed. The fields have llama-server's names, since some clients show those."""
    seconds = max(reply.decode_seconds for reply in replies)
    decoded = sum(reply.decoded_tokens for reply in replies)
    figures = {
        "cache_n": sum(reply.cached_tokens for reply in replies),
        "prompt_n": sum(reply.prompt_tokens - reply.cached_tokens for reply in replies),
        "prompt_ms": 1e3 * max(reply.prefill_seconds for reply in replies),
        "predicted_n": sum(len(reply.token_ids) for reply in replies),
        "predicted_ms": 1e3 * seconds,
        "predicted_per_second": decoded / seconds if seconds else 0.0,
        "draft_n": sum(reply.statistics.drafted for reply in replies),
        "draft_n_accepted": sum(reply.statistics.accepted for reply in replies),
    }
    return {"timings": figures, "seed": replies[0].seed}
