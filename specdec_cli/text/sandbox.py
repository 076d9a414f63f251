"""Jinja for chat templates. A template is a stranger's program, so it runs in a sandbox with a budget.

Jinja's own sandbox bounds neither time nor memory. So every loop, call, filter and operator that can take
long or build a large value reports to the budget of the run.
"""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from types import BuiltinMethodType, GeneratorType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ..base.errors import SpecdecError, gist
from ..base.wording import Option
from .budget import Budget

OTHER_TEMPLATE = t"give another template with {Option('chat_template')}"
_BUDGET = ContextVar[Budget]("budget")
_LARGEST_POWER = 1000  # for the base times the exponent
_LARGEST_PRODUCT_BITS = 1 << 16
# These filters only pick from a value, so a loop may use them on all the messages at no cost.
_PICKING = frozenset(("length", "count", "first", "last", "default", "d", "items", "reverse"))
_PICKING |= {"select", "reject", "selectattr", "rejectattr", "map"}
_READING = frozenset(("get", "items", "keys", "values", "pop", "startswith", "endswith"))


class TemplateError(SpecdecError):
    """The template refused these messages, or broke on them."""


class SandboxedTemplate:
    """Several threads may render one template at once."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox()
        with _explained(), _BUDGET.set(Budget()):  # Jinja works out constant expressions as it compiles.
            tree = _Metering().visit(sandbox.parse(source))
            self._template = sandbox.from_string(tree.set_environment(sandbox))

    def render(self, /, **variables: Any) -> str:
        with _explained(), _BUDGET.set(Budget()):
            return self._template.render(_copied(variables))


class _GenerationTag(Extension):
    """`{% generation %}` marks spans for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Metering(NodeTransformer):
    """Puts filters of ours around what Jinja would compile to plain Python, which no budget sees."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        match node:
            case nodes.For():
                node.iter = _filtered(node.iter, "_counted")
            case nodes.Concat():
                return _filtered(nodes.List(node.nodes), "_concatenated")
            case nodes.Getitem(arg=nodes.Slice()):
                return _filtered(node, "_held")
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _filtered(node, "_measured")
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(
            undefined=jinja2.ChainableUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=_written,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        filters: dict[str, Callable[..., Any]] = {
            **self.filters,
            "tojson": functools.partial(json.dumps, ensure_ascii=False),
            "safe": str,  # Jinja's own would escape for HTML any text that is added to its result.
        }
        self.filters = {name: _metered(name, function) for name, function in filters.items()}
        self.filters.update(_counted=_counted, _concatenated=_concatenated, _held=_held, _measured=_measured)
        self.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        del self.globals["lipsum"]

    def concat(self, pieces: Iterable[str]) -> str:
        return _concatenated(pieces)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Most reads are of a namespace or a message. Both hold only data, and Jinja's checks are slow.
        if type(obj) is Namespace:
            values = _values_of(obj)
            if attribute in values:
                return values[attribute]
        elif type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in (list, dict):  # It may change these, since they are its own or copies.
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the unsafe attribute {attribute}")

    def call(self, context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        budget = _BUDGET.get()
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`.
        if not isinstance(method, BuiltinMethodType) or method.__name__ in _READING:
            return budget.hold(super().call(context, function, *arguments, **keywords))
        owner = method.__self__
        arguments = tuple(map(_listed, arguments))
        if isinstance(owner, list | dict):
            budget.measure(arguments)
        else:
            given = {key: value for key, value in keywords.items() if not key.startswith("_")}
            budget.allow_call(method.__name__, (owner, *arguments), given)
        result = super().call(context, function, *arguments, **keywords)
        budget.hold(owner)  # It may have grown.
        return budget.hold(result)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _BUDGET.get()
        if operator == "+" and (isinstance(left, str) or isinstance(right, str)):
            # llama.cpp lets a missing value join text as nothing.
            left = "" if isinstance(left, jinja2.Undefined | None) else left
            right = "" if isinstance(right, jinja2.Undefined | None) else right
        elif operator == "%" and isinstance(left, str):
            budget.allow_call("%", (left, *right) if isinstance(right, tuple) else (left, right), {})
        elif operator == "*":
            _check_product(budget, left, right)
        elif operator == "**" and abs(left * right) > _LARGEST_POWER:
            raise SecurityError("it builds a number that is too large")
        return budget.hold(super().call_binop(context, operator, left, right))


def _check_product(budget: Budget, left: Any, right: Any) -> None:
    if isinstance(left, int) and isinstance(right, int):
        if left.bit_length() + right.bit_length() > _LARGEST_PRODUCT_BITS:
            raise SecurityError("it builds a number that is too large")
    elif isinstance(right, int):
        budget.allow(budget.measure(left) * right)
    elif isinstance(left, int):
        budget.allow(budget.measure(right) * left)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja gives such a filter its context first.

    @functools.wraps(function)
    def metered(*arguments: Any, **keywords: Any) -> Any:
        budget = _BUDGET.get()
        if name not in _PICKING:
            arguments = tuple(map(_listed, arguments))
            budget.allow_call(name, arguments[first:], keywords)
        result = function(*arguments, **keywords)
        return budget.counted(result) if isinstance(result, GeneratorType) else budget.hold(result)

    return metered


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _counted(items: Iterable[Any]) -> Iterator[Any]:
    return _BUDGET.get().counted(items)


def _held(value: Any) -> Any:
    return _BUDGET.get().hold(value)


def _measured(value: Any) -> Any:
    _BUDGET.get().measure(value)
    return _held(value)


def _listed(value: Any) -> Any:
    """Turn a generator into a list, since it cannot be measured without using it up."""
    return list(value) if isinstance(value, GeneratorType) else value


def _written(value: Any) -> Any:
    """Return a value as the text that a template prints for it, within the budget."""
    if isinstance(value, str):
        return value
    _BUDGET.get().measure(_values_of(value) if type(value) is Namespace else value)
    return _held(str(value))


def _concatenated(values: Iterable[Any]) -> str:
    budget = _BUDGET.get()
    pieces = []
    size = 0
    for value in values:
        pieces.append(_written(value))
        size += len(pieces[-1]) + 8
        budget.allow(size)
    return budget.hold("".join(pieces))


def _values_of(namespace: Namespace) -> dict[str, Any]:
    values: dict[str, Any] = object.__getattribute__(namespace, "_Namespace__attrs")
    return values


def _copied(value: Any) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_copied(item) for item in value]
    return value


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template can raise anything.
        kind = SpecdecError if isinstance(error, SecurityError) else TemplateError
        cause = f"the chat template failed: {gist(str(error))}"
        raise kind(cause, OTHER_TEMPLATE, t"do without one by {Option('raw', True)}") from None
