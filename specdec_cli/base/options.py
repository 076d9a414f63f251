"""How an option is declared. One declaration serves every interface.

An option is a field of an `Options` class. The command line, the settings file, the chat's `/set`, the server
and the reader of Modelfiles all find it through `declarations`. The options themselves are declared in:

    engine/sampling.py       how a token is picked, such as `temp`
    engine/generation.py     the other numbers of a reply, such as `max_tokens`
    api/request.py           the texts of a request, such as `system`
    llama/setup_options.py   how a model is loaded, such as `ctx`

The command line imports those files to print its help, so they import NumPy and llama.cpp lazily. For the
same reason they are dataclasses and not pydantic models; values.py calls pydantic to check a value.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any
lazy from difflib import get_close_matches

from .errors import SpecdecError
from .values import Values

_DECLARATION = "declaration"


@dataclass(frozen=True)
class Declaration:
    takes: Values
    default: Any = None
    help: str = ""  # `{default}` stands for the default.
    metavar: str = ""  # what the help calls the value, if N or X will not do
    aliases: tuple[str, ...] = ()  # on the command line
    means_default: tuple[int, ...] = ()  # values that llama.cpp's command line takes for "the default"
    can_be_setting: bool = True  # whether the settings file and the environment may give it
    http: str = ""  # its name in a request to the server, where that differs from ours
    gguf: str = ""  # its key under `general.sampling` in a model's file, where that differs from ours
    modelfile: str = ""  # its name in Ollama's Modelfile; without one, a Modelfile cannot set it
    modelfile_lowest: int | None = None  # Ollama takes a lower value to mean that it is not set.


def option(takes: Values, **details: Any) -> Any:
    """Declare a field of an `Options` class. The details are those of `Declaration`."""
    declared = Declaration(takes, **details)
    return dataclasses.field(default=declared.default, metadata={_DECLARATION: declared})


class UnknownOption(SpecdecError, TypeError):
    """It is a TypeError too, because Python raises that for any other unknown keyword."""


class _CheckedConstruction(type):
    """Checks the arguments before the constructor gets them, since a frozen object cannot be tidied later."""

    def __call__(cls: Any, *in_order: Any, **by_name: Any) -> Any:
        names = cls.__match_args__[: len(in_order)]  # the fields that may be given without their names
        given = dict(zip(names, in_order, strict=True))
        return super().__call__(**cls.checked(**given, **by_name))


@dataclass(frozen=True)
class Options(metaclass=_CheckedConstruction):
    """A frozen dataclass whose values are checked against their declarations whenever one is made."""

    @classmethod
    def checked(cls, **given: Any) -> dict[str, Any]:
        """Return the values as they are to be kept. For a declared option, None stands for the default."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        kept = {}
        for name, value in given.items():
            if name not in fields:
                raise _unknown(name, cls)
            declared = fields[name].metadata.get(_DECLARATION)
            if declared is None:
                kept[name] = value
            elif value is not None:
                kept[name] = declared.takes.check(name, value)
        return kept


def declarations(options: type[Options]) -> dict[str, Declaration]:
    """The options of a class by name, in the order in which they are declared."""
    fields = dataclasses.fields(options)
    return {field.name: field.metadata[_DECLARATION] for field in fields if _DECLARATION in field.metadata}


def other_names(options: type[Options]) -> dict[str, str]:
    """Our name for each name that OpenAI's API or Ollama gives to one of these options."""
    names = {}
    for name, declared in declarations(options).items():
        for other in (declared.http, declared.modelfile):
            if other and other != name:
                names[other] = name
    return names


def _unknown(name: str, options: type[Options]) -> UnknownOption:
    cause = f"there is no option {name!r:.60}"
    known = [field.name for field in dataclasses.fields(options)]
    similar = get_close_matches(other_names(options).get(name, name), known, n=1)
    if similar:
        return UnknownOption(cause, f"did you mean {similar[0]}?")
    return UnknownOption(cause)
