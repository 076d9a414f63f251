"""Lines for OpenAI's Batch API. Each holds the body of a request, which is read as the server reads it."""

from collections.abc import Callable, Mapping
from typing import Any

from ...api.reply import Reply
from ...api.request import Request
from ...base.errors import SpecdecError
from ...base.json_text import to_json
from ...base.reporting import Reporter
from ...models.file import ModelFile
from ...server.body import parse_body
from ...server.errors import ApiError
from ...server.formats.chat_completions import CHAT_COMPLETIONS
from ...server.formats.completions import COMPLETIONS
from ...server.formats.endpoint import Endpoint, Json
from ...server.formats.responses import responses_endpoint

_MOST_NOTICES = 20


class OpenAiLines:
    def __init__(self, options: Request, target: ModelFile, reporter: Reporter) -> None:
        """The command's options are the defaults of each request, as those of `serve` are."""
        self._defaults = options.with_options_of(target.modelfile)
        self._model = target.modelfile.name or target.path.name
        self._reporter = reporter
        self._noticed: set[str] = set()

    def parse(self, call: Mapping[str, Any]) -> tuple[Request, Callable[[Reply], Json]]:
        """Return a line's request, and the function that writes the body of its response."""
        endpoint = _endpoint(call)
        try:
            body = parse_body(to_json(call["body"]).encode())
            order, new_writer = endpoint.parse(body, self._defaults)
        except ApiError as error:
            raise SpecdecError(str(error)) from None
        if len(order.requests) > 1:
            raise SpecdecError(
                "it asks for several answers, by n or by a list of prompts", "give each a line"
            )
        if body.get("model") not in (None, self._model):
            self._notice(
                f"The input names the model {body['model']!r:.60}, and {self._model} answers for it."
            )
        for part in order.passed_over:
            self._notice(f"The input has {part.kind} {part.name!r:.60}, which is left out.")
        return order.requests[0], lambda reply: new_writer(self._model, [reply]).whole()

    def _notice(self, message: str) -> None:
        if message not in self._noticed and len(self._noticed) < _MOST_NOTICES:
            self._noticed.add(message)
            self._reporter.notice(message)


def _endpoint(call: Mapping[str, Any]) -> Endpoint:
    if str(call.get("method", "POST")).upper() != "POST":
        raise SpecdecError(f"its method is {call['method']!r:.40}, and only POST works")
    url = str(call.get("url", CHAT_COMPLETIONS.path))
    # The route for responses is made anew, so that no line can refer to what an earlier one left.
    endpoints = (CHAT_COMPLETIONS, COMPLETIONS, responses_endpoint())
    for endpoint in endpoints:
        if url.endswith(endpoint.path.removeprefix("/v1")):  # Azure's lines have no version.
            return endpoint
    paths = ", ".join(endpoint.path for endpoint in endpoints)
    raise SpecdecError(f"its url is {url!r:.80}, and only these work: {paths}")
