"""A string's schema as regexes, for formats that write a string as it is and not as JSON."""

import re

import llguidance

from ..text.calls.variants import Json
from .rewriting import PATTERN_PIECE

_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
# In JSON Schema these classes are ASCII alone. Lark ends a regex at a slash or a line break.
_RESPELT = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}


def string_conditions(schema: Json) -> list[str]:
    """Return Lark regexes that the whole string must fit. What they cannot say is left to the validator."""
    conditions = []
    if schema.get("minLength") or "maxLength" in schema:
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/")
    if schema.get("format") in _FORMATS:
        conditions.append(f"/{_FORMATS[schema['format']]}/")
    if "pattern" in schema:
        conditions.append(_whole_match(schema["pattern"]))
    return [condition for condition in conditions if _compiles(condition)]


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it has anchors, and Lark's must match everything."""
    pieces = PATTERN_PIECE.findall(pattern)
    before = "" if pieces[:1] == ["^"] else "(?s:.*)"
    after = "" if pieces[-1:] == ["$"] else "(?s:.*)"
    core = "".join(piece for piece in pieces if piece not in ("^", "$"))
    core = re.sub(r"\\.|/|\n", lambda found: _RESPELT.get(found[0], found[0]), core)
    return f"/{before}(?:{core}){after}/"


def _compiles(regex: str) -> bool:
    failed, _ = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {regex}")
    return not failed
