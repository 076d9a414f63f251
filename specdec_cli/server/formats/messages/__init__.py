"""Anthropic's Messages format."""

from ....api.request import Request
from ..endpoint import Endpoint, Exchange, Json
from .request import messages_order
from .writer import MessageWriter


def _parse(values: Json, defaults: Request) -> Exchange:
    return Exchange(messages_order(values, defaults), MessageWriter)


MESSAGES = Endpoint("/v1/messages", _parse, "messages")
