"""One request's way from its body to its last chunk."""

import asyncio
import contextlib
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.failures import UnfitOutput
from ..api.reply import Reply
from .answerer import Answerer, Endpoint, expire
from .body import read_body
from .errors import ApiError, as_json, failure, json_response
from .log import CLIENT_LEFT, entry_of
from .shapes import Json, Shape
from .worker import Job, Update

_LARGE_BODY_BYTES = 256 << 10
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange:
    def __init__(
        self, answerer: Answerer, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._answerer = answerer
        self._endpoint = endpoint
        self._scope = scope
        self._receive = receive
        self._send = send
        self._entry = entry_of(scope)
        self._is_streaming = False

    async def run(self) -> None:
        """Whatever goes wrong in here ends this request with an error, and touches no other."""
        try:
            async with self._answerer.until_the_end() as deadline:
                with self._answerer.admitted(1):
                    await self._answer(deadline)
        except ClientDisconnect:
            self._entry.fail(CLIENT_LEFT, "the client has gone")
        except Exception as error:
            await self._send_error(failure(error))

    async def _answer(self, deadline: asyncio.Timeout) -> None:
        answerer = self._answerer
        body = await read_body(HttpRequest(self._scope, self._receive))
        async with answerer.large_bodies if len(body) > _LARGE_BODY_BYTES else contextlib.nullcontext():
            order, replies = await answerer.threads.run(partial(answerer.prepare, self._endpoint, body))
        with answerer.admitted(len(replies) - 1):
            job = Job(replies, order.stream)
            shape = self._endpoint.shape(answerer.model, order, replies)
            watcher = asyncio.create_task(self._watch_client(job, deadline))
            try:
                answerer.worker.submit(job)
                await (self._stream if order.stream else self._send_whole)(job, shape)
            finally:
                watcher.cancel()
                job.cancelled = True
                self._entry.counts = shape.counts()

    async def _watch_client(self, job: Job, deadline: asyncio.Timeout) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        job.cancelled = True
        expire(deadline)

    async def _send_whole(self, job: Job, shape: Shape) -> None:
        async for update in job.updates():
            await self._answerer.threads.run(partial(_validate, job.replies[update.choice]))
        response: Response = await self._answerer.threads.run(lambda: json_response(shape.whole()))
        await response(self._scope, self._receive, self._send)

    async def _stream(self, job: Job, shape: Shape) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        async for update in job.updates():
            render = partial(_events, update, job.replies[update.choice], shape)
            needs_checking = update.finished or update.call_text
            await self._emit(await self._answerer.threads.run(render) if needs_checking else render())
        await self._emit(_as_events(shape.last_chunks()) + b"data: [DONE]\n\n", more=False)

    async def _send_error(self, error: ApiError) -> None:
        if self._is_streaming:
            self._entry.fail(error.status, error.cause)
            await self._emit(_as_events([error.body]), more=False)
        else:
            await error.respond(self._scope, self._receive, self._send)

    async def _emit(self, events: bytes, more: bool = True) -> None:
        if events:
            await self._send({"type": "http.response.body", "body": events, "more_body": more})


def _events(update: Update, reply: Reply, shape: Shape) -> bytes:
    if update.finished:
        _validate(reply)
    return _as_events(list(shape.chunks(update)))


def _validate(reply: Reply) -> None:
    """An answer that was cut short says so by its finish reason, and is no error."""
    misfit = reply.misfit
    if misfit and not (reply.cut_by and isinstance(misfit, UnfitOutput)):
        raise misfit


def _as_events(chunks: list[Json]) -> bytes:
    return "".join(f"data: {as_json(chunk)}\n\n" for chunk in chunks).encode()
