"""The routes, and one request's way from its body to its last chunk."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ..api.pool import Pool
from ..api.reply import Reply
from ..api.request import Request
from ..base.errors import PromptTooLong, SpecdecError
from .errors import ApiError, json_response
from .parameters import Order, chat_order, completion_order
from .shapes import Chat, Completion, Shape
from .worker import Job, Update, Worker

MOST_BODY_BYTES = 4 << 20
MOST_REPLIES = 128  # running and waiting
_BODY_SECONDS = 30
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
Parser = Callable[[dict[str, Any], Request], Order]


class Service:
    def __init__(self, model: str, defaults: Request, pool: Pool, worker: Worker, preparer: Executor) -> None:
        """Templates, tokenising and schemas run on `preparer`, so that a heavy request holds up no pass."""
        self._defaults, self._pool, self._worker, self._preparer = defaults, pool, worker, preparer
        self._model = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "specdec"}
        self._name, self._load = model, 0

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/chat/completions", partial(self._endpoint, chat_order, Chat), methods=["POST"]),
            Route("/v1/completions", partial(self._endpoint, completion_order, Completion), methods=["POST"]),
        ]
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys((HTTPException, ApiError, Exception), _refusal)
        )

    async def _health(self, _: HttpRequest) -> Response:
        return json_response({"status": "ok"})

    async def _models(self, _: HttpRequest) -> Response:
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, http: HttpRequest) -> Response:
        if http.path_params["name"] != self._name:
            raise ApiError(404, f"the only model is {self._name}", "model", "model_not_found")
        return json_response(self._model)

    async def _endpoint(self, parse: Parser, kind: type[Shape], http: HttpRequest) -> Any:
        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with contextlib.suppress(ClientDisconnect), self._admitted(1):
                body, loop = await _read_body(http), asyncio.get_running_loop()
                order, replies = await loop.run_in_executor(self._preparer, self._prepare, parse, body)
                with self._admitted(len(replies) - 1):
                    job, shape = Job(replies, order.stream), kind(self._name, order, replies)
                    self._worker.submit(job)
                    async with _until_disconnected(job, receive):
                        if order.stream:
                            await _stream(job, shape, send)
                        else:
                            async for _ in _updates(job):
                                pass
                            await json_response(shape.whole())(scope, receive, send)

        return respond

    def _prepare(self, parse: Parser, body: bytes) -> tuple[Order, list[Reply]]:
        try:
            if not isinstance(values := json.loads(body), dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not a JSON object: {error}") from None
        try:
            order = parse(values, self._defaults)
            return order, [self._pool.prepare(each) for each in order.requests]
        except PromptTooLong as error:
            raise ApiError(
                400, str(error), "messages" if "messages" in values else "prompt", "context_length_exceeded"
            ) from None
        except SpecdecError as error:
            raise ApiError(400, str(error)) from None
        except RecursionError:
            raise ApiError(400, "the body is nested too deeply") from None

    @contextlib.contextmanager
    def _admitted(self, replies: int) -> Iterator[None]:
        if self._load + replies > MOST_REPLIES:
            raise ApiError(429, f"the queue is full at {MOST_REPLIES} replies; try again", code="queue_full")
        self._load += replies
        try:
            yield
        finally:
            self._load -= replies


async def _read_body(http: HttpRequest) -> bytes:
    body, too_large = (
        bytearray(),
        ApiError(413, f"the body is larger than the limit of {MOST_BODY_BYTES >> 20} MiB"),
    )
    if int(http.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)


@contextlib.asynccontextmanager
async def _until_disconnected(job: Job, receive: Receive) -> AsyncIterator[None]:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.cancelled = True
        job.post(ApiError(400, "the client has gone"))

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        job.cancelled = True
        watcher.cancel()


async def _updates(job: Job) -> AsyncIterator[Update]:
    unfinished = len(job.replies)
    while unfinished:
        if isinstance(event := await job.events.get(), ApiError):
            raise event
        unfinished -= event.finished
        yield event


async def _stream(job: Job, shape: Shape, send: Send) -> None:
    async def emit(events: list[str], more: bool = True) -> None:
        body = "".join(f"data: {each}\n\n" for each in events).encode()
        await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for update in _updates(job):
            await emit([*map(json.dumps, shape.chunks(update))])
    except ApiError as error:
        await emit([json.dumps(error.body)], more=False)
    else:
        await emit([*map(json.dumps, shape.last_chunks()), "[DONE]"], more=False)


async def _refusal(_: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            error.status_code, f"{error.detail}; see /v1/chat/completions, /v1/completions and /v1/models"
        )
    return (
        error if isinstance(error, ApiError) else ApiError(500, f"specdec failed: {type(error).__name__}")
    ).response()
