"""What all requests share: the queue's limit, the checking of a body, and the end of the server."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Iterator

from starlette.requests import ClientDisconnect

from ..api.prompting import Prompter
from ..api.reply import Reply
from ..api.request import Request
from ..api.session import Session
from ..base.errors import ModelChanged, SpecdecError
from .body import parse_body
from .engine_thread import EngineThread
from .errors import ApiError, failure, refusal
from .formats.endpoint import Endpoint, Exchange
from .threads import SideThreads

MOST_REPLIES = 128  # running and waiting
_MOST_LARGE_BODIES = 4  # that are checked at once, which bounds the memory that it takes


class Service:
    """Only `prepare` and `count_tokens` may be called from outside the event loop."""

    def __init__(
        self, model: str, defaults: Request, session: Session, engine_thread: EngineThread, is_local: bool
    ) -> None:
        self._is_local = is_local
        self.model = model
        self.context_length = session.target.limit
        self.engine_thread = engine_thread
        self.threads = SideThreads()
        self.large_bodies = asyncio.Semaphore(_MOST_LARGE_BODIES)
        self._defaults = defaults
        self._session = session
        # Clients count a prompt to learn whether it fits, so the context is no limit for that.
        self._counter = Prompter(session.target.file, session.tokenizer, sys.maxsize)
        self._admitted_replies = 0
        self._ending: ApiError | None = None
        self._deadlines: set[asyncio.Timeout] = set()

    def check_open(self) -> None:
        """Raise an `ApiError` if the server has failed or is shutting down."""
        try:
            self._session.check_files()
        except ModelChanged as error:
            self.engine_thread.failure = self.engine_thread.failure or error
        if self.engine_thread.failure:
            raise failure(self.engine_thread.failure)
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
        """Hold places in the queue for this many replies, or refuse the request if there are too few."""
        if self._admitted_replies + replies > MOST_REPLIES:
            cause = f"the queue is full at {MOST_REPLIES} replies"
            raise ApiError(429, f"{cause}; try again", code="queue_full", cause=cause)
        self._admitted_replies += replies
        try:
            yield
        finally:
            self._admitted_replies -= replies

    def prepare(self, endpoint: Endpoint, body: bytes) -> tuple[Exchange, list[Reply]]:
        """Check a request's body and make its replies. Templates and schemas can make this slow."""
        with _refusing(endpoint):
            exchange = endpoint.parse(parse_body(body), self._defaults)
            replies = [self._session.new_reply(request) for request in exchange.order.requests]
        for reply in replies:
            reply.sequence.is_awaited = True
            # The speed of a reply would show a stranger how much of it another client has been told.
            reply.sequence.may_be_remembered = self._is_local
            # Otherwise the draft's template would be rendered in the middle of a step.
            if self._session.engines.translates and reply.sequence.draft_prompt:
                draft_tokens = reply.sequence.draft_prompt()
                reply.sequence.draft_prompt = draft_tokens.copy
        return exchange, replies

    def count_tokens(self, endpoint: Endpoint, body: bytes) -> int:
        with _refusing(endpoint):
            order = endpoint.parse(parse_body(body), self._defaults).order
            return len(self._counter.encode(order.requests[0]).tokens)


@contextlib.contextmanager
def _refusing(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except SpecdecError as error:
        raise refusal(error, endpoint.prompt_parameter) from None
    except RecursionError:
        raise ApiError(400, "the body is nested too deeply", cause="the body is too deep") from None


def expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(0)
