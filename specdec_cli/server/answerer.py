"""What all requests share: the queue's limit, the checking of a body, and the end of the server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect

from ..api.reply import Reply
from ..api.request import Request
from ..api.session import Session
from ..base.errors import ModelChanged, SpecdecError
from .body import parse_body
from .errors import ApiError, failure, refusal
from .parameters import Order
from .shapes import Shape
from .threads import SideThreads
from .worker import Worker

MOST_REPLIES = 128  # running and waiting
_MOST_LARGE_BODIES = 4  # that are checked at once, which bounds the memory that it takes


class Endpoint(NamedTuple):
    """What sets one route apart from another."""

    parse: Callable[[dict[str, Any], Request], Order]
    shape: type[Shape]
    prompt_name: str


class Answerer:
    """Only the event loop calls it, but for `prepare`."""

    def __init__(self, model: str, defaults: Request, session: Session, worker: Worker) -> None:
        self.model = model
        self.worker = worker
        self.threads = SideThreads()
        self.large_bodies = asyncio.Semaphore(_MOST_LARGE_BODIES)
        self._defaults = defaults
        self._session = session
        self._load = 0
        self._ending: ApiError | None = None
        self._deadlines: set[asyncio.Timeout] = set()

    def check_open(self) -> None:
        try:
            self._session.check_files()
        except ModelChanged as error:
            self.worker.failure = self.worker.failure or error
        if self.worker.failure:
            raise failure(self.worker.failure)
        if self._ending:
            raise self._ending

    def end(self) -> None:
        """Give every request an error at once, whatever it is waiting for."""
        message = "the server is shutting down"
        self._ending = ApiError(503, message, cause=message)
        for deadline in self._deadlines:
            expire(deadline)

    @contextlib.asynccontextmanager
    async def until_the_end(self) -> AsyncIterator[asyncio.Timeout]:
        """The block is cut short if the server ends. Expiring the deadline says that the client has left."""
        self.check_open()
        deadline = asyncio.timeout(None)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                yield deadline
        except TimeoutError:
            if not deadline.expired():
                raise
            self.check_open()
            raise ClientDisconnect from None
        finally:
            self._deadlines.discard(deadline)

    @contextlib.contextmanager
    def admitted(self, replies: int) -> Iterator[None]:
        if self._load + replies > MOST_REPLIES:
            cause = f"the queue is full at {MOST_REPLIES} replies"
            raise ApiError(429, f"{cause}; try again", code="queue_full", cause=cause)
        self._load += replies
        try:
            yield
        finally:
            self._load -= replies

    def prepare(self, endpoint: Endpoint, body: bytes) -> tuple[Order, list[Reply]]:
        """All the checking of a request: its parameters, its template, its tokens and its schemas."""
        try:
            order = endpoint.parse(parse_body(body), self._defaults)
            replies = [self._session.new_reply(request) for request in order.requests]
        except SpecdecError as error:
            raise refusal(error, endpoint.prompt_name) from None
        except RecursionError:
            raise ApiError(400, "the body is nested too deeply", cause="the body is too deep") from None
        for reply in replies:
            # Otherwise the draft's template would be rendered in the middle of a step.
            if self._session.engines.translates and reply.sequence.draft_prompt:
                reply.sequence.draft_prompt = reply.sequence.draft_prompt().copy
        return order, replies


def expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)
