"""A reply as a message of Anthropic's."""

import uuid

from ....api.logprobs import Logprob
from ....api.reply import Reply
from ....text.messages import parsed_arguments
from ...errors import ApiError
from ...reply_group import ReplyUpdate
from ..blocks import Block, BlocksWriter, Kind
from ..choices import timings
from ..endpoint import Json

# For each kind of block, these are the type of its deltas and their key for the text.
_DELTAS = {
    Kind.THOUGHT: ("thinking_delta", "thinking"),
    Kind.TEXT: ("text_delta", "text"),
    Kind.CALL: ("input_json_delta", "partial_json"),
}
_STOP_REASONS: dict[str | None, str] = {"length": "max_tokens", "context": "model_context_window_exceeded"}
_SIGNATURE = "unsigned"  # Clients send a thought back only if it has one.


class MessageWriter(BlocksWriter):
    def __init__(self, model: str, replies: list[Reply]) -> None:
        super().__init__(replies[0])
        message_id = f"msg_{uuid.uuid4().hex}"
        self._identity = {"id": message_id, "type": "message", "role": "assistant", "model": model}
        self._has_started = False

    def opening_events(self) -> bytes:
        """The first event says how much of the prompt was cached, so it waits for the first update."""
        return b""

    def update_events(self, update: ReplyUpdate) -> bytes:
        events = super().update_events(update)
        if self._has_started:
            return events
        self._has_started = True
        unfinished: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0),
        }
        return self._encoded([{"type": "message_start", "message": self._identity | unfinished}]) + events

    def closing_events(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._ending()} | self._totals()
        return self._encoded([delta, {"type": "message_stop"}])

    def error_event(self, error: ApiError) -> bytes:
        return self._encoded([error.anthropic_body])

    def _finished_body(self) -> Json:
        content = [_content(block) for block in self._blocks]
        return self._identity | {"content": content} | self._ending() | self._totals()

    def _opened(self, block: Block) -> list[Json]:
        content = _content(block)
        if block.kind is Kind.THOUGHT:
            content["signature"] = ""
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _grown(self, block: Block, text: str, logprobs: list[Logprob]) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: text})]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind is Kind.THOUGHT:
            return [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def _ending(self) -> Json:
        reply = self._reply
        if reply.stopped_by is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stopped_by}
        reason = _STOP_REASONS.get(reply.finish_reason, "tool_use" if self._call_blocks else "end_turn")
        return {"stop_reason": reason, "stop_sequence": None}

    def _totals(self) -> Json:
        return {"usage": self._usage(len(self._reply.token_ids))} | timings([self._reply])

    def _usage(self, generated: int) -> Json:
        """Unlike OpenAI, Anthropic does not count cached tokens among the input tokens."""
        cached = self._reply.cached_tokens
        return {
            "input_tokens": self._reply.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }


def _content(block: Block) -> Json:
    match block.kind:
        case Kind.THOUGHT:
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
        case Kind.TEXT:
            return {"type": "text", "text": block.text}
        case Kind.CALL:
            arguments = parsed_arguments(block.text)
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
