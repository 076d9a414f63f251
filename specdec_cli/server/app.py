"""The routes."""

import time
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import ApiError, failure, json_response
from .formats.chat_completions import CHAT_COMPLETIONS
from .formats.completions import COMPLETIONS
from .formats.endpoint import Endpoint
from .formats.messages import MESSAGES
from .formats.responses import responses_endpoint
from .handler import RequestHandler, Work
from .service import Service

_COUNT_TOKENS = f"{MESSAGES.path}/count_tokens"


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._endpoints = (CHAT_COMPLETIONS, COMPLETIONS, responses_endpoint(), MESSAGES)
        self._main_paths = [endpoint.path for endpoint in self._endpoints]
        self.paths = ("/health", "/v1/models", _COUNT_TOKENS, *self._main_paths)
        self._model = {
            "id": service.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "specdec",
            "context_length": service.context_length,
        }

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route(_COUNT_TOKENS, partial(self._handle, MESSAGES, RequestHandler.count), methods=["POST"]),
        ]
        for endpoint in self._endpoints:
            generate = partial(self._handle, endpoint, RequestHandler.generate)
            routes.append(Route(endpoint.path, generate, methods=["POST"]))
        error_handlers = dict.fromkeys((HTTPException, ApiError, Exception), self._on_error)
        return Starlette(routes=routes, exception_handlers=error_handlers)

    async def _health(self, _: HttpRequest) -> ASGIApp:
        self._service.check_open()
        return json_response({"status": "ok"})

    async def _models(self, _: HttpRequest) -> ASGIApp:
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, http: HttpRequest) -> ASGIApp:
        if http.path_params["name"] != self._service.model:
            message = f"the only model is {self._service.model}"
            raise ApiError(404, message, "model", "model_not_found", "there is no such model")
        return json_response(self._model)

    async def _handle(self, endpoint: Endpoint, work: Work, _: HttpRequest) -> ASGIApp:
        """Return an app in place of a response, since the handler reads and writes the connection itself."""

        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            await RequestHandler(self._service, endpoint, scope, receive, send).run(work)

        return handle

    async def _on_error(self, _: HttpRequest, error: Exception) -> Any:
        if isinstance(error, HTTPException):
            message = f"{error.detail}; see {', '.join(self._main_paths)} and /v1/models"
            error = ApiError(error.status_code, message, cause=error.detail.lower())
        return failure(error).respond
