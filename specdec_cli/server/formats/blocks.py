"""What the Responses and Messages formats share: one reply as a row of blocks that open, grow and close."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto

from ...api.logprobs import Logprob
from ...api.reply import Reply
from ...text.calls.format import ToolCall
from ..errors import as_json
from ..reply_group import ReplyUpdate
from .endpoint import Json


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()
    CALL = auto()


@dataclass
class Block:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""  # of the tool that it calls
    text: str = ""  # For a call, this is the JSON of its arguments.
    logprobs: list[Logprob] = field(default_factory=list)
    is_cut_short: bool = False


class BlocksWriter(ABC):
    """The larger part of a `ResponseWriter`. A subclass gives the events of a block, and the whole body."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._blocks: list[Block] = []
        self._call_blocks: list[Block] = []

    def whole(self) -> Json:
        reply = self._reply
        self._events_of(ReplyUpdate(0, reply.text, reply.thinking, reply.tool_calls, reply.logprobs, True))
        return self._finished_body()

    def update_events(self, update: ReplyUpdate) -> bytes:
        return self._encoded(self._events_of(update))

    @property
    def _is_cut_short(self) -> bool:
        return self._reply.finish_reason in ("length", "context")

    @abstractmethod
    def _finished_body(self) -> Json:
        """Return the response once every block is closed."""

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]:
        """Return the events that begin a block, which is still empty."""

    @abstractmethod
    def _grown(self, block: Block, text: str, logprobs: list[Logprob]) -> list[Json]:
        """Return the events that add to a block."""

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]:
        """Return the events that end a block."""

    def _encoded(self, events: list[Json]) -> bytes:
        return "".join(f"event: {event['type']}\ndata: {as_json(event)}\n\n" for event in events).encode()

    def _events_of(self, update: ReplyUpdate) -> list[Json]:
        events = self._add_text(Kind.THOUGHT, update.thinking, [])
        events += self._add_text(Kind.TEXT, update.text, update.logprobs)
        events += self._add_calls(update.calls)
        if update.finished:
            if not self._blocks:  # Clients expect at least one.
                events += self._open(Kind.TEXT)
            self._blocks[-1].is_cut_short = self._is_cut_short
            events += self._closed(self._blocks[-1])
        return events

    def _add_text(self, kind: Kind, text: str, logprobs: list[Logprob]) -> list[Json]:
        if not text:
            return []
        is_open = bool(self._blocks) and self._blocks[-1].kind is kind
        events = [] if is_open else self._open(kind)
        return events + self._grow(self._blocks[-1], text, logprobs)

    def _add_calls(self, calls: list[ToolCall]) -> list[Json]:
        events = []
        for index, call in enumerate(calls):
            if index == len(self._call_blocks):
                events += self._open(Kind.CALL, call.id, call.name)
                self._call_blocks.append(self._blocks[-1])
            block = self._call_blocks[index]
            if len(call.arguments) > len(block.text):
                events += self._grow(block, call.arguments[len(block.text) :], [])
        return events

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> list[Json]:
        events = self._closed(self._blocks[-1]) if self._blocks else []
        self._blocks.append(Block(len(self._blocks), kind, call_id, name))
        return events + self._opened(self._blocks[-1])

    def _grow(self, block: Block, text: str, logprobs: list[Logprob]) -> list[Json]:
        block.text += text
        block.logprobs += logprobs
        return self._grown(block, text, logprobs)
