"""Lets a command take a whole group of options as one parameter. Typer itself knows only flat lists.

A parameter is a group if it is a dataclass, whose fields are the options, or if it is annotated as
`Annotated[dict[str, Any], SomeOptions]`. The dict then gets those options of the class that have a value.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

from ...base.options import Options, declarations
from .kinds import declared_option


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return a function that takes every option by itself, and calls the command with them in groups."""

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        _call(command, values)

    parameters = _flat_parameters(command)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


@functools.cache  # Most commands share their groups.
def _flat_parameters(function: Callable[..., Any]) -> list[Parameter]:
    flat: list[Parameter] = []
    for parameter in inspect.signature(function).parameters.values():
        if options := _options_class(parameter):
            flat.extend(_declared_parameters(options))
        elif _is_dataclass(parameter):
            flat.extend(_flat_parameters(parameter.annotation))
        else:
            flat.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
    return flat


def _declared_parameters(options: type[Options]) -> Iterator[Parameter]:
    for name, declared in declarations(options).items():
        annotation = declared_option(name, declared)
        yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _call(function: Callable[..., Any], values: dict[str, Any]) -> Any:
    """Call a command, or build a group, from the flat values."""
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if options := _options_class(parameter):
            arguments[name] = {key: values[key] for key in declarations(options) if values[key] is not None}
        elif _is_dataclass(parameter):
            arguments[name] = _call(parameter.annotation, values)
        else:
            arguments[name] = values[name]
    return function(**arguments)


def _is_dataclass(parameter: Parameter) -> bool:
    return isinstance(parameter.annotation, type) and dataclasses.is_dataclass(parameter.annotation)


def _options_class(parameter: Parameter) -> type[Options] | None:
    for note in getattr(parameter.annotation, "__metadata__", ()):
        if isinstance(note, type) and issubclass(note, Options):
            return note
    return None
