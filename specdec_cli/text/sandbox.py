"""Jinja for chat templates. One is a stranger's program, so it runs in a sandbox with a budget."""

import contextlib
import functools
import json
import sys
import threading
import time
import tracemalloc
from collections.abc import Iterator
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..base.errors import SpecdecError

_SECONDS = 3.0
_BYTES = 256 << 20
_ONE_AT_A_TIME = threading.Lock()  # memory is traced for the whole process


class TemplateError(SpecdecError):
    """The template refused these messages, or broke on them."""


class _GenerationTag(Extension):
    """`{% generation %}` marks spans for training, and renders as its body."""

    tags = {"generation"}

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":  # llama.cpp lets a missing value join text as nothing
            if isinstance(left, str) or isinstance(right, str):
                left, right = (
                    "" if isinstance(each, jinja2.Undefined | None) else each for each in (left, right)
                )
            return left + right
        # One multiplication can exhaust the budget before it is checked.
        size = 1.0
        for operand in (left, right):
            size *= len(operand) if isinstance(operand, str | list | tuple) else abs(operand)
        if size > (_BYTES if operator == "*" else 1000):
            raise SecurityError("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the unsafe attribute {attribute}")


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        sandbox = _Sandbox(
            undefined=jinja2.ChainableUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, "jinja2.ext.loopcontrols"],
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals.update(raise_exception=_refuse, strftime_now=_strftime_now)
        with _explained():
            self._template = sandbox.from_string(source)

    def render(self, **variables: Any) -> str:
        with _explained(), _ONE_AT_A_TIME, _budget():
            return self._template.render(variables)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise anything
        kind = SpecdecError if isinstance(error, SecurityError) else TemplateError
        remedy = "--chat-template replaces it, and `run --raw` does without"
        raise kind(f"the chat template failed: {error}; {remedy}") from None


@contextlib.contextmanager
def _budget() -> Iterator[None]:
    """Jinja's sandbox bounds neither time nor memory, so check both on every line of the template."""
    deadline, tracer, tracing = time.thread_time() + _SECONDS, sys.gettrace(), tracemalloc.is_tracing()
    tracemalloc.start()
    ceiling = tracemalloc.get_traced_memory()[0] + _BYTES

    def check(frame: FrameType, event: str, _: object) -> Any:
        if time.thread_time() > deadline or tracemalloc.get_traced_memory()[0] > ceiling:
            raise SecurityError(f"it was stopped at its limit of {_SECONDS:g} s or {_BYTES >> 20} MiB")
        return check if frame.f_code.co_filename == "<template>" else None

    sys.settrace(check)
    try:
        yield
    finally:
        sys.settrace(tracer)
        if not tracing:
            tracemalloc.stop()
