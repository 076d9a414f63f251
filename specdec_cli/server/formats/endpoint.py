"""What a wire format gives the server: a parser for requests, and a writer for responses."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from ...api.reply import Reply
from ...api.request import Request
from ..errors import ApiError
from ..parameters import Order
from ..reply_group import ReplyUpdate

type Json = dict[str, Any]


class ResponseWriter(Protocol):
    """Writes the response to one request, either as one body or as server-sent events."""

    def whole(self) -> Json:
        """Return the body of a response that is not streamed. Every reply has finished by now."""

    def opening_events(self) -> bytes:
        """Return the events that begin a stream, before the prompt is read. There may be none."""

    def update_events(self, update: ReplyUpdate) -> bytes:
        """Return the events for what a round added to one reply, which may be none."""

    def closing_events(self) -> bytes:
        """Return the events that end a stream after every reply has finished."""

    def error_event(self, error: ApiError) -> bytes:
        """Return the event that ends a stream that has failed."""


class Exchange(NamedTuple):
    """A request that has been read, and the way to answer it."""

    order: Order
    new_writer: Callable[[str, list[Reply]], ResponseWriter]  # takes the model's name first


class Endpoint(NamedTuple):
    path: str
    parse: Callable[[Json, Request], Exchange]  # takes the body and the server's defaults
    prompt_parameter: str  # the parameter that an error about the prompt names
