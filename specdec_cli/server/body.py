"""Reading a request's body, within its limits, as strict JSON."""

import asyncio
import json
import math
from typing import Any

from starlette.requests import Request as HttpRequest

from .errors import ApiError

MOST_BODY_BYTES = 4 << 20
_BODY_SECONDS = 30


async def read_body(http: HttpRequest) -> bytes:
    message = f"the body is larger than the limit of {MOST_BODY_BYTES >> 20} MiB"
    too_large = ApiError(413, message, cause=message)
    if int(http.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > MOST_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        message = f"the body did not arrive within {_BODY_SECONDS} s"
        raise ApiError(408, message, cause=message) from None
    return bytes(body)


def parse_body(body: bytes) -> dict[str, Any]:
    """Parse a JSON object. Unlike Python's parser, refuse NaN, 1e999 and a key with two values."""
    try:
        values = json.loads(body, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}", cause="the body is not JSON") from None
    if not isinstance(values, dict):
        message = "the body is not a JSON object: it is another kind of value"
        raise ApiError(400, message, cause="the body is not a JSON object")
    for name, value in values.items():
        if not _is_finite(value):
            message = f"{name:.80} holds NaN, an infinity or a number that is too large"
            raise ApiError(400, message, name[:80], cause="a number is not finite")
    return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values and values[name] != value:
            raise ApiError(400, f"the key {name!r:.80} has two values; give one", cause="a key is repeated")
        values[name] = value
    return values


def _is_finite(value: Any) -> bool:
    unvisited = [value]
    while unvisited:
        match unvisited.pop():
            case dict() as mapping:
                unvisited += mapping.values()
            case list() as items:
                unvisited += items
            case float() as number if not math.isfinite(number):
                return False
    return True
