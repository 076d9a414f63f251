"""An error's words as JSON, so that the options in them are still options in another process."""

from string.templatelib import Interpolation, Template
from typing import Any

from ...base.wording import Option, Words, in_python, worded


def words_to_json(words: Words) -> list[Any]:
    """Return a list with a string for each piece of text, and a dictionary for each option."""
    if isinstance(words, str):
        return [words]
    parts: list[Any] = []
    for part in words:
        if isinstance(part, Interpolation) and isinstance(part.value, Option):
            parts.append(part.value._asdict())
        else:
            parts.append(worded(Template(part), in_python))
    return parts


def words_from_json(parts: list[Any]) -> Words:
    if all(isinstance(part, str) for part in parts):
        return "".join(parts)
    return Template(*(part if isinstance(part, str) else Interpolation(Option(**part)) for part in parts))
