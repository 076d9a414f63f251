"""Answering one HTTP request, from reading its body to sending its last event."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import monotonic

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from ..api.failures import UnfitOutput
from ..api.reply import Reply
from .body import read_body
from .errors import ApiError, failure, json_response
from .formats.endpoint import Endpoint, ResponseWriter
from .log import CLIENT_LEFT, entry_of
from .reply_group import ReplyGroup, ReplyUpdate
from .service import Service, expire
from .usage import count_tokens

KEEP_ALIVE_SECONDS = 15
_LARGE_BODY_BYTES = 256 << 10
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

type Work = Callable[[RequestHandler, asyncio.Timeout], Awaitable[None]]  # `generate` or `count`


class RequestHandler:
    def __init__(
        self, service: Service, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._service = service
        self._endpoint = endpoint
        self._scope = scope
        self._receive = receive
        self._send = send
        self._entry = entry_of(scope)
        self._stream_writer: ResponseWriter | None = None  # It is set once a stream has begun.
        self._last_sent = 0.0

    async def run(self, work: Work) -> None:
        """Whatever goes wrong in here ends this request with an error, and touches no other."""
        try:
            async with self._service.until_the_end() as deadline:
                with self._service.admitted(1):
                    await work(self, deadline)
        except ClientDisconnect:
            self._entry.fail(CLIENT_LEFT, "the client has gone")
        except Exception as error:
            await self._send_error(failure(error))

    async def count(self, _: asyncio.Timeout) -> None:
        """Answer with the number of tokens in the request's prompt."""
        tokens = await self._read(self._service.count_tokens)
        await json_response({"input_tokens": tokens})(self._scope, self._receive, self._send)

    async def generate(self, deadline: asyncio.Timeout) -> None:
        (order, new_writer), replies = await self._read(self._service.prepare)
        self._entry.passed_over = order.passed_over
        with self._service.admitted(len(replies) - 1):  # `run` holds the first reply's place.
            group = ReplyGroup(replies, order.stream)
            writer = new_writer(self._service.model, replies)
            watcher = asyncio.create_task(self._watch_client(group, deadline))
            try:
                self._service.engine_thread.submit(group)
                if order.stream:
                    await self._stream(group, writer)
                else:
                    await self._send_whole(group, writer)
            finally:
                watcher.cancel()
                group.cancelled = True
                self._entry.counts = count_tokens(replies, order.prompts)

    async def _read[T](self, check: Callable[[Endpoint, bytes], T]) -> T:
        """Read the body, and check it on a thread of its own."""
        body = await read_body(HttpRequest(self._scope, self._receive))
        prepare = partial(check, self._endpoint, body)
        if len(body) <= _LARGE_BODY_BYTES:
            return await self._service.threads.run(prepare)
        async with self._service.large_bodies:
            return await self._service.threads.run(prepare)

    async def _watch_client(self, group: ReplyGroup, deadline: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        group.cancelled = True
        expire(deadline)

    async def _send_whole(self, group: ReplyGroup, writer: ResponseWriter) -> None:
        async for update in group.updates():
            await self._service.threads.run(partial(_validate, group.replies[update.choice]))
        response = await self._service.threads.run(lambda: json_response(writer.whole()))
        await response(self._scope, self._receive, self._send)

    async def _stream(self, group: ReplyGroup, writer: ResponseWriter) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._stream_writer = writer
        self._last_sent = monotonic()
        await self._emit(writer.opening_events())
        keeper = asyncio.create_task(self._keep_alive())
        try:
            async for update in group.updates():
                render = partial(_checked_events, update, group.replies[update.choice], writer)
                if update.finished:  # Validating a reply may be slow.
                    events = await self._service.threads.run(render)
                else:
                    events = render()
                await self._emit(events)
        finally:
            keeper.cancel()
        await self._emit(writer.closing_events(), more=False)

    async def _keep_alive(self) -> None:
        """Send a comment whenever the stream has been silent for long, or clients and proxies hang up."""
        while True:
            await asyncio.sleep(self._last_sent + KEEP_ALIVE_SECONDS - monotonic())
            if monotonic() >= self._last_sent + KEEP_ALIVE_SECONDS:
                await self._emit(b": keep-alive\n\n")

    async def _send_error(self, error: ApiError) -> None:
        if self._stream_writer:
            self._entry.fail(error.status, error.cause)
            await self._emit(self._stream_writer.error_event(error), more=False)
        else:
            await error.respond(self._scope, self._receive, self._send)

    async def _emit(self, events: bytes, more: bool = True) -> None:
        if events:
            self._last_sent = monotonic()
            await self._send({"type": "http.response.body", "body": events, "more_body": more})


def _checked_events(update: ReplyUpdate, reply: Reply, writer: ResponseWriter) -> bytes:
    if update.finished:
        _validate(reply)
    return writer.update_events(update)


def _validate(reply: Reply) -> None:
    """Raise an error if the finished reply does not fit its schema or grammar."""
    misfit = reply.misfit
    if misfit is None:
        return
    if reply.cut_by and isinstance(misfit, UnfitOutput):
        return  # An answer that was cut short says so by its finish reason, and is no error.
    raise misfit
