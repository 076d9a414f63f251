"""From the body of a request to what is to be generated. A parameter is honoured, or refused by name."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..api.request import Request
from ..base.errors import SpecdecError
from ..base.limits import LARGEST_SEED
from ..base.options import declarations
from ..base.values import Range, Values
from ..engine.noise import seed_or_random
from ..engine.sampling import Sampling
from .errors import ApiError, in_http

MOST_CHOICES = 16
_MOST_STOPS = 32
_LONGEST_STOP = 256  # characters
_COMPLETION_TOKENS = 16  # the specification's default
_OPTIONS = declarations(Request)
_SEEDS = Range(int, -(2**63), LARGEST_SEED)  # OpenAI's are signed.
# These label a request for a provider's records and ask nothing of the answer. The server has only one model.
_LABELS = ("model", "user", "safety_identifier", "prompt_cache_key", "metadata")
# These are honoured only where they ask for what happens anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "store": (False,),
    "service_tier": ("auto", "default"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
}
_THINKING = {"none": False, "medium": True}
_SCHEMA_LABELS = {"name", "description", "strict"}  # A schema is always kept strictly.


@dataclass
class Order:
    """What one HTTP request asks for."""

    requests: list[Request]  # one for each choice
    prompts: int  # how many different prompts the choices answer
    stream: bool
    stream_usage: bool


class _Body:
    """Each parameter is taken out as it is read, so what is left is unknown. Null stands for the default."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.left = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, kind: Any = object, description: str = "") -> Any:
        value = self.left.pop(name, None)
        if not (value is None or isinstance(value, kind)):
            raise ApiError(400, f"{name} must be {description}", name)
        return value

    def flag(self, name: str) -> bool | None:
        value: bool | None = self.take(name, bool, "true or false")
        return value

    def checked(self, name: str, allowed: Values) -> Any:
        with _blaming(name):
            return allowed.check(name, self.take(name))


def chat_order(values: dict[str, Any], defaults: Request) -> Order:
    body = _Body(values)
    messages = body.take("messages", list, "a list")
    if not messages:
        raise ApiError(400, "messages must be a list of at least one", "messages")
    request = _with(defaults, "messages", prompt=messages)
    if messages[0]["role"] in ("system", "developer"):
        request = replace(request, system=None)
    if messages[-1]["role"] == "assistant":
        raise ApiError(400, "messages cannot end with the assistant's; a reply is not continued", "messages")
    request = _with(request, "tools", tools=body.take("tools"))
    request = _with(request, "tool_choice", tool_choice=body.take("tool_choice"))
    request = replace(request, parallel_tool_calls=body.flag("parallel_tool_calls") is not False)
    top = body.checked("top_logprobs", _OPTIONS["logprobs"].takes)
    if body.flag("logprobs"):
        request = replace(request, logprobs=top or 0)
    elif top:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    think = _thinking(body)
    if think is not None:
        request = replace(request, think=think)
    return _order(body, [request])


def completion_order(values: dict[str, Any], defaults: Request) -> Order:
    body = _Body(values)
    prompts = body.take("prompt")
    if not isinstance(prompts, list):
        prompts = [prompts]
    if not 0 < len(prompts) <= MOST_CHOICES or not all(isinstance(prompt, str) for prompt in prompts):
        raise ApiError(400, f"prompt must be text, or a list of up to {MOST_CHOICES} texts", "prompt")
    raw = replace(defaults, system=None, chat_template=None, think=None, raw=True)
    raw = replace(
        raw,
        max_tokens=raw.max_tokens or _COMPLETION_TOKENS,
        logprobs=body.checked("logprobs", _OPTIONS["logprobs"].takes),
    )
    return _order(body, [replace(raw, prompt=prompt) for prompt in prompts])


def _order(body: _Body, prompts: list[Request]) -> Order:
    """Read the parameters that both kinds of request have, and refuse whatever is then left."""
    changes = (
        _sampling(body) | _seed(body, prompts[0].seed) | _token_limit(body) | _language(body) | _stops(body)
    )
    choices = body.checked("n", Range(int, 1, MOST_CHOICES // len(prompts))) or 1
    stream = bool(body.flag("stream"))
    stream_usage = _wants_usage(body)
    for name, value in body.left.items():
        if name not in _LABELS and value not in _NEUTRAL.get(name, ()):
            raise _unsupported(name)
    requests = []
    for prompt in prompts:
        for number in range(choices):
            requests.append(replace(prompt, **changes, reply_number=number))
    return Order(requests, len(prompts), stream, stream_usage)


def _sampling(body: _Body) -> dict[str, Any]:
    changes = {}
    for name, declared in declarations(Sampling).items():
        parameter = declared.http or name
        if parameter in body.left:
            changes[name] = body.checked(parameter, declared.takes)
    return changes


def _seed(body: _Body, default: int | None) -> dict[str, Any]:
    """All choices share one seed, which is why a random one is drawn here."""
    seed = body.checked("seed", _SEEDS)
    if seed in (None, -1):
        return {"seed": seed_or_random(default)}
    return {"seed": seed % (LARGEST_SEED + 1)}


def _wants_usage(body: _Body) -> bool:
    stream_options = _Body(body.take("stream_options", dict, "an object") or {})
    wanted = stream_options.flag("include_usage")
    for name, value in stream_options.left.items():
        if value is not False:
            raise _unsupported(f"stream_options.{name}")
    return bool(wanted)


def _token_limit(body: _Body) -> dict[str, Any]:
    names = ("max_tokens", "max_completion_tokens")
    limits = {body.checked(name, _OPTIONS["max_tokens"].takes) for name in names} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ; give one of them", "max_tokens")
    return {"max_tokens": limits.pop()} if limits else {}


def _language(body: _Body) -> dict[str, Any]:
    response_format = body.take("response_format", dict, "an object")
    if response_format is None:
        return {}
    schema: Any
    match _Body(response_format).left:
        case {"type": "text", **unread}:
            schema = None
        case {"type": "json_object", "schema": dict() as schema, **unread}:
            pass
        case {"type": "json_object", **unread}:
            schema = {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema, **labels}, **unread}:
            for name, value in labels.items():
                if value is not None and name not in _SCHEMA_LABELS:
                    raise _unsupported(f"response_format.json_schema.{name}")
        case _:
            kinds = "text or json_object, or json_schema with json_schema.schema"
            raise ApiError(400, f"response_format must have the type {kinds}", "response_format")
    if unread:
        raise _unsupported(f"response_format.{min(unread)}")
    return {"schema": schema, "grammar": None}


def _stops(body: _Body) -> dict[str, Any]:
    if "stop" not in body.left:
        return {}
    stop = body.take("stop", str | list, "text, or a list of texts")
    with _blaming("stop"):
        stops = _OPTIONS["stop"].takes.check("stop", stop)
    if len(stops) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stops):
        raise ApiError(400, f"stop takes up to {_MOST_STOPS} texts of {_LONGEST_STOP} characters", "stop")
    return {"stop": stops}


def _thinking(body: _Body) -> bool | None:
    effort = body.take("reasoning_effort", str, "text")
    if effort not in (None, *_THINKING):
        message = 'reasoning_effort can be "none" or "medium": the model either thinks or does not'
        raise ApiError(400, message, "reasoning_effort", "unsupported_value")
    variables = _Body(body.take("chat_template_kwargs", dict, "an object") or {})
    think = variables.flag("enable_thinking")
    if variables.left:
        raise _unsupported(f"chat_template_kwargs.{min(variables.left)}")
    if effort is not None and think not in (None, _THINKING[effort]):
        message = "reasoning_effort and chat_template_kwargs.enable_thinking disagree; give one of them"
        raise ApiError(400, message, "reasoning_effort")
    return _THINKING.get(effort, think)


def _with(request: Request, name: str, **changes: Any) -> Request:
    """Return a changed request. If that is refused, the parameter `name` gets the blame."""
    with _blaming(name):
        return replace(request, **changes)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except SpecdecError as error:
        raise ApiError(400, error.worded(in_http), name) from None


def _unsupported(name: str) -> ApiError:
    message = f"{name:.80} is not supported; leave it out"
    # The cause is logged, and a name that we do not know is the client's own text.
    cause = f"{name if name in _NEUTRAL else 'a parameter'} is not supported"
    return ApiError(400, message, name[:80], "unsupported_parameter", cause)
