"""A reply as a response object of OpenAI's, whose output has an item for each block."""

import time
import uuid
from itertools import count

from ....api.logprobs import Logprob
from ....api.reply import Reply
from ....api.request import Request
from ....text.messages import parsed_arguments
from ...errors import ApiError
from ..blocks import Block, BlocksWriter, Kind
from ..choices import logprob_entry, timings
from ..endpoint import Json
from .body import Body, CustomTool, Mode
from .memory import Keeper
from .request import CUSTOM_INPUT

_ID_PREFIXES = {Kind.THOUGHT: "rs", Kind.TEXT: "msg", Kind.CALL: "fc"}
_ECHOED = {"instructions", "previous_response_id", "max_output_tokens", "metadata", "reasoning", "store"}


class ResponseObjectWriter(BlocksWriter):
    def __init__(
        self, body: Body, request: Request, remember: Keeper | None, model: str, replies: list[Reply]
    ) -> None:
        super().__init__(replies[0])
        self._offered = body.offered
        self._remember = remember
        # Clients that ask for a summary show only that, so they get the whole thought in its place.
        self._as_summary = body.reasoning.summary not in (None, "none")
        self._key = uuid.uuid4().hex
        self._numbers = count()
        choice = body.tool_choice
        self._unfinished = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": self._reply.rule.sampling.temp,
            "top_p": self._reply.rule.sampling.top_p,
            "parallel_tool_calls": request.parallel_tool_calls,
            "tool_choice": choice.type if isinstance(choice, Mode) else choice.model_dump(exclude_unset=True),
            "tools": [
                tool.model_dump(exclude_unset=True) for tool in body.tools if not isinstance(tool, dict)
            ],
            "text": {"format": {"type": "text"}} | body.text.model_dump(exclude_unset=True, by_alias=True),
            **body.model_dump(include=_ECHOED),
        }

    def opening_events(self) -> bytes:
        stages = ("response.created", "response.in_progress")
        return self._encoded([{"type": stage, "response": self._unfinished} for stage in stages])

    def closing_events(self) -> bytes:
        response = self._finished_body()
        return self._encoded([{"type": f"response.{response['status']}", "response": response}])

    def error_event(self, error: ApiError) -> bytes:
        details = {"code": error.code or "server_error", "message": str(error)}
        failed = self._unfinished | {"status": "failed", "error": details}
        # Some clients look only for the first of these, and others only for the second.
        events: list[Json] = [
            {"type": "error", **details, "param": error.param, **error.body},
            {"type": "response.failed", "response": failed},
        ]
        return self._encoded(events)

    def _encoded(self, events: list[Json]) -> bytes:
        return super()._encoded([event | {"sequence_number": next(self._numbers)} for event in events])

    def _finished_body(self) -> Json:
        reply = self._reply
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(reply.token_ids),
            "output_tokens_details": {"reasoning_tokens": reply.thought_tokens},
            "total_tokens": reply.prompt_tokens + len(reply.token_ids),
        }
        output = [self._item(block) for block in self._blocks]
        response = self._unfinished | {"status": "completed", "output": output, "usage": usage}
        if self._is_cut_short:
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        if self._remember:
            self._remember(response)
        return response | timings([reply])

    def _opened(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind is Kind.CALL:
            return [_item_event("added", block, item)]
        item[self._parts_key(block)] = []
        return [_item_event("added", block, item), self._part_event("added", block)]

    def _grown(self, block: Block, text: str, logprobs: list[Logprob]) -> list[Json]:
        if self._is_custom(block):  # Its input is known only once the JSON around it is whole.
            return []
        return [self._text_event("delta", block, {"delta": text}, logprobs)]

    def _closed(self, block: Block) -> list[Json]:
        item = self._item(block)
        if self._is_custom(block):
            events = [
                self._text_event("delta", block, {"delta": item["input"]}, []),
                self._text_event("done", block, {"input": item["input"]}, []),
            ]
        elif block.kind is Kind.CALL:
            events = [self._text_event("done", block, {"name": item["name"], "arguments": block.text}, [])]
        else:
            done = self._text_event("done", block, {"text": block.text}, block.logprobs)
            events = [done, self._part_event("done", block)]
        return [*events, _item_event("done", block, item)]

    def _item(self, block: Block) -> Json:
        item: Json = {
            "id": self._item_id(block),
            "status": "incomplete" if block.is_cut_short else "completed",
        }
        if block.kind is Kind.THOUGHT:
            return item | {"type": "reasoning", "summary": [], self._parts_key(block): [self._part(block)]}
        if block.kind is Kind.TEXT:
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        tool, namespace = self._offered[block.name]
        item |= {"call_id": block.call_id, "name": tool.name}
        if namespace:
            item["namespace"] = namespace.name
        if isinstance(tool, CustomTool):
            return item | {
                "type": "custom_tool_call",
                "input": parsed_arguments(block.text).get(CUSTOM_INPUT, ""),
            }
        return item | {"type": "function_call", "arguments": block.text}

    def _part(self, block: Block) -> Json:
        if block.kind is Kind.THOUGHT:
            return {"type": "summary_text" if self._as_summary else "reasoning_text", "text": block.text}
        logprobs = [logprob_entry(token) for token in block.logprobs]
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _part_event(self, stage: str, block: Block) -> Json:
        subject = "reasoning_summary_part" if self._parts_key(block) == "summary" else "content_part"
        return {"type": f"response.{subject}.{stage}", **self._place(block), "part": self._part(block)}

    def _text_event(self, stage: str, block: Block, fields: Json, logprobs: list[Logprob]) -> Json:
        if block.kind is Kind.TEXT:
            subject = "output_text"
            fields = fields | {"logprobs": [logprob_entry(token) for token in logprobs]}
        elif block.kind is Kind.THOUGHT:
            subject = "reasoning_summary_text" if self._as_summary else "reasoning_text"
        else:
            subject = "custom_tool_call_input" if self._is_custom(block) else "function_call_arguments"
        return {"type": f"response.{subject}.{stage}", **self._place(block), **fields}

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind is Kind.CALL:
            return place
        return place | {f"{self._parts_key(block)}_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _parts_key(self, block: Block) -> str:
        return "summary" if block.kind is Kind.THOUGHT and self._as_summary else "content"

    def _is_custom(self, block: Block) -> bool:
        return block.kind is Kind.CALL and isinstance(self._offered[block.name].tool, CustomTool)


def _item_event(stage: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}
