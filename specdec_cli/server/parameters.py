"""From the body of a request to what is to be generated.

A parameter that can change the answer is honoured, or refused by name. Any other is accepted.
"""

import contextlib
import hashlib
import math
import re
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
from ..text.messages import CONTENT_KEYS, Message, checked_messages, text_of, thought_of
from .errors import ApiError, in_http
from .log import PassedOver
from .other_parameters import unknown_among, unsupported

MOST_CHOICES = 16
_MOST_STOPS = 32
_LONGEST_STOP = 256  # characters
_COMPLETION_TOKENS = 16  # the specification's default
_OPTIONS = declarations(Request)
_SEEDS = Range(int, -(2**63), LARGEST_SEED)  # OpenAI's are signed.
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
_NO_LIMIT = (-1, -2)  # as llama-server takes them for max_tokens
_SCHEMA_LABELS = {"name", "description", "strict"}  # A schema is always kept strictly.
_STREAM_OPTIONS = {"include_obfuscation", "continuous_usage_stats"}  # They change no answer.


@dataclass
class Order:
    """What one HTTP request asks for."""

    requests: list[Request]  # one for each choice
    prompts: int  # how many different prompts the choices answer
    stream: bool
    stream_usage: bool
    passed_over: list[PassedOver]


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
    request = _with(defaults, "messages", prompt=[_with_content(message) for message in messages])
    if messages[0]["role"] in ("system", "developer"):
        request = replace(request, system=None)
    request = _with(request, "tools", tools=body.take("tools"))
    request = _with(request, "tool_choice", tool_choice=body.take("tool_choice"))
    request = replace(request, parallel_tool_calls=body.flag("parallel_tool_calls") is not False)
    top = body.checked("top_logprobs", _OPTIONS["logprobs"].takes)
    if body.flag("logprobs"):
        request = replace(request, logprobs=top or 0)
    elif top:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    request = _with_template_variables(request, body)
    request = replace(
        request, thinking_budget=body.checked("thinking_budget", _OPTIONS["thinking_budget"].takes)
    )
    return _order(body, [_with_last_answer(request, body)])


def _with_content(message: Any) -> Any:
    """Some clients leave out a content that is empty."""
    is_bare = isinstance(message, dict) and message.keys() <= {"role", "name"}
    return message | {"content": ""} if is_bare else message


def _with_last_answer(request: Request, body: _Body) -> Request:
    """A last message of the assistant's is continued, unless the body asks for a new turn after it."""
    wanted = body.flag("continue_final_message")
    new_turn = body.flag("add_generation_prompt")
    *earlier, last = checked_messages(request.prompt)
    if last["role"] != "assistant" or wanted is False or (new_turn and not wanted):
        if new_turn is False:
            raise unsupported("add_generation_prompt")
        return _with(request, "continue_final_message", continue_last=bool(wanted))
    if earlier and _is_blank(last):
        return replace(request, prompt=earlier)
    return _with(request, "messages", continue_last=True)


def _is_blank(message: Message) -> bool:
    has_more = any(message.get(key) for key in ("tool_calls", *CONTENT_KEYS))
    return not (text_of(message) or thought_of(message) or has_more)


def completion_order(values: dict[str, Any], defaults: Request) -> Order:
    body = _Body(values)
    prompts = body.take("prompt")
    if not isinstance(prompts, list):
        prompts = [prompts]
    if not 0 < len(prompts) <= MOST_CHOICES or not all(isinstance(prompt, str) for prompt in prompts):
        raise ApiError(400, f"prompt must be text, or a list of up to {MOST_CHOICES} texts", "prompt")
    raw = replace(defaults, system=None, chat_template=None, think=None, raw=True)
    raw = replace(raw, logprobs=body.checked("logprobs", _OPTIONS["logprobs"].takes))
    if raw.max_tokens is None and not body.left.keys() & _TOKEN_LIMITS:
        raw = replace(raw, max_tokens=_COMPLETION_TOKENS)
    return _order(body, [replace(raw, prompt=prompt) for prompt in prompts])


def _order(body: _Body, prompts: list[Request]) -> Order:
    """Read the parameters that both kinds of request have, and then judge those that are left."""
    changes = _sampling(body) | _seed(body, prompts[0].seed) | _token_limit(body) | _language(body)
    changes |= _stops(body) | _logit_bias(body) | _user(body) | _prediction(body)
    choices = body.checked("n", Range(int, 1, MOST_CHOICES // len(prompts))) or 1
    stream = bool(body.flag("stream"))
    stream_options = _Body(body.take("stream_options", dict, "an object") or {})
    stream_usage = bool(stream_options.flag("include_usage"))
    unknown = unknown_among(body.left)
    unknown += [f"stream_options.{name}" for name in stream_options.left if name not in _STREAM_OPTIONS]
    requests = []
    for prompt in prompts:
        for number in range(choices):
            requests.append(replace(prompt, **changes, reply_number=number))
    return Order(requests, len(prompts), stream, stream_usage, [unknown_parameter(name) for name in unknown])


def unknown_parameter(name: str) -> PassedOver:
    return PassedOver("the unknown parameter", name)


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


def _token_limit(body: _Body) -> dict[str, Any]:
    limits = {}
    for name in _TOKEN_LIMITS:
        if body.left.get(name) in _NO_LIMIT:
            body.take(name)
        elif name in body.left:
            limits[name] = body.checked(name, _OPTIONS["max_tokens"].takes)
    if len(set(limits.values())) > 1:
        raise ApiError(400, f"{' and '.join(limits)} differ; give one of them", next(iter(limits)))
    return {"max_tokens": min(limits.values())} if limits else {}


def _logit_bias(body: _Body) -> dict[str, Any]:
    """OpenAI takes an object of token ids. llama-server also takes pairs, texts, and false for "never"."""
    given = body.take("logit_bias", dict | list, "an object or a list of pairs")
    if not given:
        return {}
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch("-?[0-9]{1,18}", key) else key, given[key]] for key in given]
    biases = {}
    for pair in given:
        match pair:
            case [int() | str() as key, amount] if key not in biases:
                biases[key] = -math.inf if amount is False else amount
            case _:
                raise ApiError(400, "logit_bias must give each token or text one number", "logit_bias")
    with _blaming("logit_bias"):
        return {"logit_bias": _OPTIONS["logit_bias"].takes.check("logit_bias", biases)}


def _user(body: _Body) -> dict[str, Any]:
    """Requests count as one user's only if all their labels agree. The digest is short to keep."""
    metadata = body.take("metadata")
    anthropics = metadata.get("user_id") if isinstance(metadata, dict) else None
    labels = {
        repr(label)
        for label in (body.take("user"), body.take("safety_identifier"), anthropics)
        if label not in (None, "")
    }
    return {"user": hashlib.sha256(repr(sorted(labels)).encode()).hexdigest()} if labels else {}


def _prediction(body: _Body) -> dict[str, Any]:
    """It cannot change the answer, so one of an unknown form is only named in the log."""
    match body.left.get("prediction"):
        case {"content": str() | list() as content}:
            with contextlib.suppress(SpecdecError):
                [message] = checked_messages([{"role": "user", "content": content}])
                body.take("prediction")
                return {"prediction": text_of(message)}
    return {}


def _language(body: _Body) -> dict[str, Any]:
    grammar = body.take("grammar", str, "text") or None
    schema = body.take("json_schema", dict, "an object")
    response_format = body.take("response_format", dict, "an object")
    wrapped = None if response_format is None else _schema_of(response_format)
    if len([form for form in (grammar, schema, wrapped) if form is not None]) > 1:
        raise ApiError(400, "give only one of grammar, json_schema and response_format", "response_format")
    if grammar is None and schema is None and response_format is None:
        return {}
    return {"schema": wrapped if schema is None else schema, "grammar": grammar}


def _schema_of(response_format: dict[str, Any]) -> Any:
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
                    raise unsupported(f"response_format.json_schema.{name}")
        case _:
            kinds = "text or json_object, or json_schema with json_schema.schema"
            raise ApiError(400, f"response_format must have the type {kinds}", "response_format")
    if unread:
        raise unsupported(f"response_format.{min(unread)}")
    return schema


def _stops(body: _Body) -> dict[str, Any]:
    if "stop" not in body.left:
        return {}
    stop = body.take("stop", str | list, "text, or a list of texts")
    with _blaming("stop"):
        stops = _OPTIONS["stop"].takes.check("stop", stop)
    if len(stops) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stops):
        raise ApiError(400, f"stop takes up to {_MOST_STOPS} texts of {_LONGEST_STOP} characters", "stop")
    return {"stop": stops}


def _with_template_variables(request: Request, body: _Body) -> Request:
    """Two of the variables have options of their own, since specdec must know whether the model thinks."""
    variables = dict(body.take("chat_template_kwargs", dict, "an object") or {})
    switches = _Body({name: variables.pop(name, None) for name in ("enable_thinking", "reasoning_effort")})
    think = _agreed("enable_thinking", [source.flag("enable_thinking") for source in (body, switches)])
    efforts = [source.take("reasoning_effort", str, "text") for source in (body, switches)]
    effort = _agreed("reasoning_effort", efforts)
    if effort is not None or think is not None:
        request = _with(request, "reasoning_effort", think=think, reasoning_effort=effort)
    if "verbosity" in body.left:
        variables["verbosity"] = body.take("verbosity", str, "text")
    return _with(request, "chat_template_kwargs", template_variables=variables)


def _agreed(name: str, values: list[Any]) -> Any:
    """Return the value of a parameter that may be given in several places, or None if it is in none."""
    given = set(values) - {None}
    if len(given) > 1:
        raise ApiError(400, f"{name} has two values; give one of them", name)
    return given.pop() if given else None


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
