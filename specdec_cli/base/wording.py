"""Messages that mention an option, which each interface spells in its own way.

The command line says `--gpu-layers`, Python says `gpu_layers`, and an HTTP client cannot set it at all.
So such a message is a template string: `t"lower {Option('gpu_layers')}"`.
"""

from collections.abc import Callable
from string.templatelib import Template, convert
from typing import NamedTuple


class Option(NamedTuple):
    """An option under its Python name, and the value that the message suggests for it, if any."""

    name: str
    value: object = None


type Words = str | Template
type Spelling = Callable[[Option], str | None]  # None means that the interface has no such option.


def in_python(option: Option) -> str:
    return option.name if option.value is None else f"{option.name}={option.value!r}"


def worded(words: Words, spell: Spelling) -> str | None:
    """Return the text for one interface, or None if it mentions an option that the interface lacks."""
    if isinstance(words, str):
        return words
    parts = []
    for part in words:
        if isinstance(part, str):
            parts.append(part)
        elif not isinstance(part.value, Option):
            parts.append(format(convert(part.value, part.conversion), part.format_spec))
        elif spelling := spell(part.value):
            parts.append(spelling)
        else:
            return None
    return "".join(parts)
