"""JSON that passes through unchanged: users' values are read without loss, and all output is valid."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from .errors import SpecdecError

MAX_DEPTH = 200
_TOO_DEEP = f"its JSON is nested deeper than the limit of {MAX_DEPTH} levels"
_BLANKS = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ASCII_ENCODER = json.JSONEncoder()
_UNICODE_ENCODER = json.JSONEncoder(ensure_ascii=False)


class SpeltNumber(float):
    """A number that Python would write differently, such as 1e999 or 0.10, along with how it was written."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


def from_json(text: str) -> Any:
    """Raises `json.JSONDecodeError` for bad syntax, and `SpecdecError` for JSON that cannot be kept whole."""
    value, end = _value_at(text, _skip_blanks(text, 0))
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yield the values that follow each other in a text, each with the number of the line where it starts."""
    line = 1
    counted = 0
    start = _skip_blanks(text, 0)
    while start < len(text):
        line += text.count("\n", counted, start)
        counted = start
        value, start = _value_at(text, start)
        yield line, value


def to_json(value: object, readable: bool = False, escaped: bool = True) -> str:
    """Return one line of ASCII, or of Unicode if it is not to be `escaped`. `readable` is indented Unicode.

    Dataclasses become objects. JSON has no infinity or NaN, so a figure that came out as one becomes null.
    """
    if escaped and not readable:
        return _written(value, _ASCII_ENCODER, None)
    text = _written(value, _UNICODE_ENCODER, "\n" if readable else None)
    # UTF-8 cannot hold a lone surrogate, so it stays an escape.
    return _SURROGATE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _written(value: object, encoder: json.JSONEncoder, newline: str | None) -> str:
    """Write a value. `newline` is the line break with this level's indent, or None for a single line.

    The standard encoder cannot be told how to spell a number, so it gets only the other scalars.
    """
    if isinstance(value, SpeltNumber):
        return value.spelling
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if value is None or isinstance(value, str | int | float):
        return encoder.encode(value)
    inner = newline + "  " if newline else None
    if isinstance(value, list | tuple):
        opening = "["
        closing = "]"
        items = [_written(item, encoder, inner) for item in value]
    else:
        opening = "{"
        closing = "}"
        members = value if isinstance(value, Mapping) else vars(value)
        items = [f"{encoder.encode(str(key))}: {_written(members[key], encoder, inner)}" for key in members]
    if items and inner:
        separator = f",{inner}"
        return f"{opening}{inner}{separator.join(items)}{newline}{closing}"
    return f"{opening}{', '.join(items)}{closing}"


def _value_at(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise SpecdecError(_TOO_DEEP) from None
    _check_depth(value)
    return value, _skip_blanks(text, end)


def _skip_blanks(text: str, start: int) -> int:
    blanks = _BLANKS.match(text, start)
    return blanks.end() if blanks else start


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise SpecdecError(_TOO_DEEP)


def _float(spelling: str) -> float:
    if repr(float(spelling)) == spelling:
        return float(spelling)
    number = SpeltNumber(spelling)
    number.spelling = spelling
    return number


def _integer(spelling: str) -> int | float:
    try:
        return _float(spelling) if spelling == "-0" else int(spelling)
    except ValueError:  # It has more digits than Python converts.
        return _float(spelling)


def _constant(name: str) -> float | str:
    """Python programs write Infinity and NaN, which are not JSON. They become the nearest thing that is."""
    return name if name == "NaN" else _float(name.replace("Infinity", "1e999"))


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(members)
    if len(result) < len(members):
        [(key, _)] = Counter(key for key, _ in members).most_common(1)
        raise SpecdecError(f"an object has the key {key!r:.40} more than once")
    return result


_DECODER = json.JSONDecoder(
    parse_float=_float, parse_int=_integer, parse_constant=_constant, object_pairs_hook=_object
)
