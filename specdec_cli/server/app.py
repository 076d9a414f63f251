"""The routes."""

import time
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.routing import Route
from starlette.types import ASGIApp

from .answerer import Answerer, Endpoint
from .errors import ApiError, failure, json_response
from .exchange import Exchange
from .parameters import chat_order, completion_order
from .shapes import Chat, Completion

_CHAT = Endpoint(chat_order, Chat, "messages")
_COMPLETION = Endpoint(completion_order, Completion, "prompt")


class Service:
    def __init__(self, answerer: Answerer) -> None:
        self._answerer = answerer
        self._model = {
            "id": answerer.model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "specdec",
        }

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/v1/chat/completions", partial(self._generate, _CHAT), methods=["POST"]),
            Route("/v1/completions", partial(self._generate, _COMPLETION), methods=["POST"]),
        ]
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys((HTTPException, ApiError, Exception), _on_error)
        )

    async def _health(self, _: HttpRequest) -> ASGIApp:
        self._answerer.check_open()
        return json_response({"status": "ok"})

    async def _models(self, _: HttpRequest) -> ASGIApp:
        return json_response({"object": "list", "data": [self._model]})

    async def _one_model(self, http: HttpRequest) -> ASGIApp:
        if http.path_params["name"] != self._answerer.model:
            message = f"the only model is {self._answerer.model}"
            raise ApiError(404, message, "model", "model_not_found", "there is no such model")
        return json_response(self._model)

    async def _generate(self, endpoint: Endpoint, _: HttpRequest) -> ASGIApp:
        return lambda scope, receive, send: Exchange(self._answerer, endpoint, scope, receive, send).run()


async def _on_error(_: HttpRequest, error: Exception) -> Any:
    if isinstance(error, HTTPException):
        message = f"{error.detail}; see /v1/chat/completions, /v1/completions and /v1/models"
        error = ApiError(error.status_code, message, cause=error.detail.lower())
    return failure(error).respond
