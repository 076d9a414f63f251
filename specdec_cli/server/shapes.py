"""Replies as OpenAI's objects, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..api.logprobs import Logprob
from ..api.reply import Reply
from ..text.calls import ToolCall
from .parameters import Order
from .worker import Update

Json = dict[str, Any]


class Shape(ABC):
    """An object serves one request."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, order: Order, replies: list[Reply]) -> None:
        self._order = order
        self._replies = replies
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sent = Counter[Any]()  # how much of something has gone out

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._content(reply), reply.logprobs, finished=True)
            for index, reply in enumerate(self._replies)
        ]
        return (
            self._head
            | {"object": self.whole_kind, "choices": choices}
            | self._usage()
            | self._speed(self._replies)
        )

    def chunks(self, update: Update) -> Iterator[Json]:
        calls = self._replies[update.choice].parse_calls(update.call_text)
        delta = self._delta(update, calls)
        if delta or update.logprobs:
            content = delta or self._empty()
            yield self._chunk([self._choice(update.choice, content, update.logprobs, finished=False)])
        if update.finished:
            last = self._choice(update.choice, self._empty(), [], finished=True)
            yield self._chunk([last]) | self._speed([self._replies[update.choice]])

    def last_chunks(self) -> list[Json]:
        if not self._order.stream_usage:
            return []
        return [self._chunk([]) | self._usage() | self._speed(self._replies)]

    @abstractmethod
    def _content(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _delta(self, update: Update, calls_so_far: list[ToolCall]) -> Json:
        """Empty if there is nothing to send."""

    @abstractmethod
    def _empty(self) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json: ...

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._order.stream_usage else {}
        return self._head | {"object": self.chunk_kind, "choices": choices} | usage

    def _choice(self, index: int, content: Json, logprobs: list[Logprob], finished: bool) -> Json:
        reply = self._replies[index]
        asked = self._order.requests[index].logprobs is not None
        reason = None
        if finished and reply.finish_reason in ("length", "context"):
            reason = "length"
        elif finished:
            reason = "tool_calls" if reply.tool_calls else "stop"
        return {
            "index": index,
            **content,
            "logprobs": self._logprobs(index, logprobs) if asked else None,
            "finish_reason": reason,
        }

    def counts(self) -> tuple[int, int, int]:
        """The tokens of the prompts, those of them that were cached, and those of the answers.

        A prompt counts once, however many choices it has.
        """
        firsts = self._replies[:: len(self._replies) // self._order.prompts]
        return (
            sum(reply.prompt_tokens for reply in firsts),
            sum(reply.cached_tokens for reply in firsts),
            sum(len(reply.token_ids) for reply in self._replies),
        )

    def _usage(self) -> Json:
        prompt, cached, completion = self.counts()
        details = {"cached_tokens": cached}
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        return {"usage": counts | {"prompt_tokens_details": details}}

    @staticmethod
    def _speed(replies: list[Reply]) -> Json:
        """Under llama-server's names, which some clients show."""
        seconds = max(reply.decode_seconds for reply in replies)
        timings = {
            "cache_n": sum(reply.cached_tokens for reply in replies),
            "prompt_n": sum(reply.prompt_tokens - reply.cached_tokens for reply in replies),
            "prompt_ms": 1e3 * max(reply.prefill_seconds for reply in replies),
            "predicted_n": sum(len(reply.token_ids) for reply in replies),
            "predicted_ms": 1e3 * seconds,
            "predicted_per_second": seconds and sum(reply.decoded_tokens for reply in replies) / seconds,
            "draft_n": sum(reply.statistics.drafted for reply in replies),
            "draft_n_accepted": sum(reply.statistics.accepted for reply in replies),
        }
        return {"timings": timings, "seed": replies[0].seed}


class Chat(Shape):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, reply: Reply) -> Json:
        message = {**reply.message, "refusal": None}
        if reply.tool_calls and not reply.text:
            message["content"] = None
        return {"message": message | ({"reasoning_content": reply.thinking} if reply.thinking else {})}

    def _delta(self, update: Update, calls_so_far: list[ToolCall]) -> Json:
        role = "" if self._sent[update.choice] else "assistant"
        self._sent[update.choice] = 1
        calls = []
        for index, call in enumerate(calls_so_far):
            key = update.choice, index
            function = {"arguments": call.arguments[self._sent[key] :]}
            if key not in self._sent:
                calls.append(
                    {
                        "index": index,
                        "id": call.id,
                        "type": "function",
                        "function": {"name": call.name} | function,
                    }
                )
            elif function["arguments"]:
                calls.append({"index": index, "function": function})
            self._sent[key] = len(call.arguments)
        parts = {
            "role": role,
            "reasoning_content": update.thinking,
            "content": update.text,
            "tool_calls": calls,
        }
        delta = {name: part for name, part in parts.items() if part}
        return {"delta": delta} if delta else {}

    def _empty(self) -> Json:
        return {"delta": {}}

    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json:
        def rated(token: Logprob) -> Json:
            return {"token": _spelt(token), "logprob": token.logprob, "bytes": list(token.piece)}

        content = [rated(token) | {"top_logprobs": [*map(rated, token.top)]} for token in logprobs]
        return {"content": content, "refusal": None}


class Completion(Shape):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, update: Update, calls_so_far: list[ToolCall]) -> Json:
        return {"text": update.text} if update.text else {}

    def _empty(self) -> Json:
        return {"text": ""}

    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        for token in logprobs:
            offsets.append(len(self._order.requests[choice].prompt) + self._sent[choice])
            self._sent[choice] += sum(
                byte & 0xC0 != 0x80 for byte in token.piece
            )  # those that start a character
        return {
            "tokens": [*map(_spelt, logprobs)],
            "token_logprobs": [token.logprob for token in logprobs],
            "top_logprobs": [
                {_spelt(rival): rival.logprob for rival in (*token.top, token)} for token in logprobs
            ],
            "text_offset": offsets,
        }


def _spelt(token: Logprob) -> str:
    return token.piece.decode(errors="backslashreplace")
