"""Refusals and failures: what the client is told, in the shape of its API, and what the log is told."""

import json
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..api.failures import InternalError, UnfitOutput, as_failure
from ..base.errors import (
    ContextFull,
    EmptyPrompt,
    Fatal,
    ModelChanged,
    OutOfMemory,
    PromptTooLong,
    SpecdecError,
)
from ..base.options import declarations
from ..base.wording import Option, Words
from ..engine.sampling import SamplingOptions
from .log import entry_of

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_ANTHROPIC_PATHS = "/v1/messages"  # Each of them begins with this.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_SAME_NAME = (
    *("max_tokens", "stop", "seed", "logprobs", "tools", "tool_choice", "parallel_tool_calls"),
    *("grammar", "logit_bias", "reasoning_effort", "thinking_budget"),
)
_PARAMETERS = {name: declared.http or name for name, declared in declarations(SamplingOptions).items()}
_PARAMETERS |= {"schema": "response_format", "think": "reasoning_effort"}
_PARAMETERS |= {"template_variables": "chat_template_kwargs"}
_PARAMETERS |= {name: name for name in _SAME_NAME}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        cause: Words | SpecdecError | None = None,
    ) -> None:
        """The client gets `message`, which may quote its request. The log gets `cause`, which must not."""
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.cause = cause or f"bad {param or 'request'}"

    @property
    def body(self) -> dict[str, Any]:
        """The error in OpenAI's shape."""
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        # This shape has no code, so clients know by these words that they must shorten the conversation.
        prefix = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        error: dict[str, Any] = {"type": kind, "message": f"{prefix}{self}"}
        if self.param == "thread":  # On this code, Anthropic's client sends whole conversations from then on.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    async def respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry_of(scope).fail(self.status, self.cause)
        body = self.anthropic_body if scope["path"].startswith(_ANTHROPIC_PATHS) else self.body
        await json_response(body, self.status, _HEADERS.get(self.status))(scope, receive, send)


def in_http(option: Option) -> str | None:
    """The option as a parameter of a request, or None if a client cannot set it."""
    name = _PARAMETERS.get(option.name)
    if name is None or option.value is None:
        return name
    if option.name == "think":
        return f'"{name}": "{"medium" if option.value else "none"}"'
    return f'"{name}": {json.dumps(option.value)}'


def refusal(error: SpecdecError, prompt_parameter: str) -> ApiError:
    """Return the response to an error that was found while a request was checked."""
    message = error.worded(in_http)
    match error:
        case Fatal() | OutOfMemory() | InternalError():
            return failure(error)
        case PromptTooLong():
            cause = "the prompt is too long"
            return ApiError(400, message, prompt_parameter, "context_length_exceeded", cause)
        case EmptyPrompt():
            return ApiError(400, message, prompt_parameter, cause="the prompt is empty")
        case _:
            cause = f"its {prompt_parameter}, tools or schema cannot be used ({type(error).__name__})"
            return ApiError(400, message, cause=cause)


def failure(error: BaseException) -> ApiError:
    """Return the response to an error that a valid request met. Its status is never 400."""
    if isinstance(error, ApiError):
        return error
    error = as_failure(error)
    match error:
        case UnfitOutput():
            cause = "the output does not fit the schema or grammar"
            return ApiError(422, error.worded(in_http), code="invalid_output", cause=cause)
        case ModelChanged():  # The error has a path, which no client learns.
            message = "the model's file changed while it was loaded, so the server is ending"
            return ApiError(500, message, code="model_changed", cause=error)
        case Fatal():
            return ApiError(500, "the model can answer nothing more, so the server is ending", cause=error)
        case ContextFull():
            return ApiError(503, error.worded(in_http), code="cache_full", cause=error)
        case _:
            return ApiError(500, error.worded(in_http), cause=error)


def as_json(value: Any) -> str:
    """Return JSON in ASCII, since a message may quote half a surrogate pair, which UTF-8 cannot hold."""
    return json.dumps(value, allow_nan=False)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(as_json(body), status, headers, "application/json")
