"""OpenAI's Responses format."""

from functools import partial

from ....api.request import Request
from ..endpoint import Endpoint, Exchange, Json
from ..translation import validated
from .body import Body
from .memory import Memory
from .request import responses_order
from .writer import ResponseObjectWriter


def responses_endpoint() -> Endpoint:
    """Return the route, with a memory of its own for the responses that later requests refer to."""
    memory = Memory()

    def parse(values: Json, defaults: Request) -> Exchange:
        values = memory.resolved(values)
        body = validated(Body, values)
        remember = memory.keeper(values["input"]) if body.store else None
        order = responses_order(body, defaults)
        return Exchange(order, partial(ResponseObjectWriter, body, order.requests[0], remember))

    return Endpoint("/v1/responses", parse, "input")
