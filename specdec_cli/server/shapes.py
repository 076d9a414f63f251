"""Replies as OpenAI's objects, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..api.logprobs import Logprob
from ..api.reply import Reply
from .parameters import Order
from .worker import Update

Json = dict[str, Any]


class Shape(ABC):
    """An object serves one request."""

    prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, order: Order, replies: list[Reply]) -> None:
        self._order, self._replies = order, replies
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
        if delta := self._delta(update):
            yield self._chunk([self._choice(update.choice, delta, update.logprobs, finished=False)])
        if update.finished:
            last = self._choice(update.choice, self._empty(), [], finished=True)
            yield self._chunk([last]) | self._speed([self._replies[update.choice]])

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | self._usage() | self._speed(self._replies)] * self._order.stream_usage

    @abstractmethod
    def _content(self, reply: Reply) -> Json: ...

    @abstractmethod
    def _delta(self, update: Update) -> Json:
        """Empty if there is nothing to send."""

    @abstractmethod
    def _empty(self) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json: ...

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._order.stream_usage else {}
        return self._head | {"object": self.chunk_kind, "choices": choices} | usage

    def _choice(self, index: int, content: Json, logprobs: list[Logprob], finished: bool) -> Json:
        reply, reason, asked = self._replies[index], None, self._order.requests[index].logprobs is not None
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

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = self._replies[:: len(self._replies) // self._order.prompts]
        prompt, completion = (
            sum(each.prompt_tokens for each in firsts),
            sum(len(each.token_ids) for each in self._replies),
        )
        details = {"cached_tokens": sum(each.cached_tokens for each in firsts)}
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        return {"usage": counts | {"prompt_tokens_details": details}}

    @staticmethod
    def _speed(replies: list[Reply]) -> Json:
        """Under llama-server's names, which some clients show."""
        seconds = max(each.decode_seconds for each in replies)
        timings = {
            "cache_n": sum(each.cached_tokens for each in replies),
            "prompt_n": sum(each.prompt_tokens - each.cached_tokens for each in replies),
            "prompt_ms": 1e3 * max(each.prefill_seconds for each in replies),
            "predicted_n": sum(len(each.token_ids) for each in replies),
            "predicted_ms": 1e3 * seconds,
            "predicted_per_second": seconds and sum(each.decoded_tokens for each in replies) / seconds,
            "draft_n": sum(each.statistics.drafted for each in replies),
            "draft_n_accepted": sum(each.statistics.accepted for each in replies),
        }
        return {"timings": timings, "seed": replies[0].seed}


class Chat(Shape):
    prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, reply: Reply) -> Json:
        message = {**reply.message, "refusal": None}
        if reply.tool_calls and not reply.text:
            message["content"] = None
        return {"message": message | ({"reasoning_content": reply.thinking} if reply.thinking else {})}

    def _delta(self, update: Update) -> Json:
        role = "" if self._sent[update.choice] else "assistant"
        self._sent[update.choice] = 1
        calls = []
        for index, call in enumerate(update.calls):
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
        def rated(each: Logprob) -> Json:
            return {"token": _spelt(each), "logprob": each.logprob, "bytes": list(each.piece)}

        content = [rated(each) | {"top_logprobs": [*map(rated, each.top)]} for each in logprobs]
        return {"content": content, "refusal": None}


class Completion(Shape):
    prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _content(self, reply: Reply) -> Json:
        return {"text": reply.text}

    def _delta(self, update: Update) -> Json:
        return {"text": update.text} if update.text else {}

    def _empty(self) -> Json:
        return {"text": ""}

    def _logprobs(self, choice: int, logprobs: list[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(len(self._order.requests[choice].prompt) + self._sent[choice])
            self._sent[choice] += sum(
                byte & 0xC0 != 0x80 for byte in each.piece
            )  # those that start a character
        return {
            "tokens": [*map(_spelt, logprobs)],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [
                {_spelt(rival): rival.logprob for rival in (*each.top, each)} for each in logprobs
            ],
            "text_offset": offsets,
        }


def _spelt(token: Logprob) -> str:
    return token.piece.decode(errors="backslashreplace")
