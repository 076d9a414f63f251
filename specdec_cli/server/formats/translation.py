"""Reading another API's request by saying it again as one for Chat Completions.

That is why the same request gives the same tokens on every route, and why a parameter that only Chat
Completions has, such as `seed`, works on the others too.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ...api.request import Request
from ..errors import ApiError
from ..log import PassedOver
from ..other_parameters import unsupported
from ..parameters import Order, chat_order, unknown_parameter
from .endpoint import Json

# Clients put these on the parts of a request. They are notes for a provider, and say nothing to the model.
_NOTES = {
    *("type", "id", "status", "phase", "annotations", "logprobs", "citations", "parsed", "parsed_arguments"),
    *("cache_control", "strict", "signature", "encrypted_content", "caller", "eager_input_streaming"),
}


class Declared(BaseModel):
    """A part of a request's body. Null stands for the default, and unknown keys are kept for the log."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


def validated[Body: Declared](declaration: type[Body], values: Json) -> Body:
    try:
        return declaration.model_validate(values)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        place = ".".join(map(str, problem["loc"]))
        message = problem["msg"]
        if problem["type"] == "union_tag_invalid":
            message = "the type {tag!r:.40} is not supported here, only {expected_tags}".format(
                **problem["ctx"]
            )
        raise ApiError(400, f"{place:.200}: {message}", str(problem["loc"][0])) from None


def as_parts(kind: str, content: Any) -> Any:
    """Both APIs let a text stand for a list with one part."""
    return [{"type": kind, "text": content}] if isinstance(content, str) else content


def translated_order(
    body: Declared, chat: Json, defaults: Request, names: Mapping[str, str], left_out: Sequence[str]
) -> Order:
    """Return the order for `chat`, which says what the declared fields of `body` say.

    `names` has this API's name for some parameters of `chat`. `left_out` has the types of built-in tools.
    """
    others = body.model_extra or {}
    chat = {name: value for name, value in chat.items() if value is not None}
    for name in others:
        if name in chat or (name == "n" and others[name] != 1):
            raise unsupported(name)
    try:
        order = chat_order(others | chat, defaults)
    except ApiError as error:
        if error.param is None or error.param not in names or error.param in others:
            raise
        name = names[error.param]
        raise ApiError(
            error.status, re.sub(rf"^{error.param}\b", name, str(error)), name, error.code
        ) from None
    order.passed_over += [PassedOver("the built-in tool", kind) for kind in left_out]
    for name in type(body).model_fields:
        order.passed_over += map(unknown_parameter, dict.fromkeys(_unknown_within(name, getattr(body, name))))
    return order


def _unknown_within(place: str, value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _unknown_within(place, item)
    elif isinstance(value, Declared):
        yield from (f"{place}.{name}" for name in value.model_extra or () if name not in _NOTES)
        for name in type(value).model_fields:
            yield from _unknown_within(f"{place}.{name}", getattr(value, name))


def content_of(texts: Sequence[str]) -> str | list[Json]:
    """One text is given as it is, since that is how clients of Chat Completions send it."""
    if len(texts) <= 1:
        return "".join(texts)
    return [{"type": "text", "text": text} for text in texts]


def answer_message(thoughts: Sequence[str], texts: Sequence[str], calls: Sequence[Json]) -> Json:
    message: Json = {"role": "assistant", "content": content_of(texts), "tool_calls": calls}
    if any(thoughts):
        message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    return message


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result_message(call_id: str, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def function_tool(name: str, description: str = "", parameters: Json | None = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def schema_format(schema: Json) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema}}
