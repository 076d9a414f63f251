"""The tools that a request offers, in OpenAI's shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..base.errors import PromptTooLong, SpecdecError

Tool = Mapping[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}
AUTO, NONE, REQUIRED = "auto", "none", "required"
_MOST_TOOLS = 128
_MOST_CHARACTERS = 1 << 20  # of all the tools, as JSON
_TOOL_KEYS = ("type", "function", "cache_control")  # Every prompt is cached, so the last asks for nothing.
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")  # Every call is held to its schema.


def checked_tools(tools: object) -> tuple[Tool, ...]:
    if not isinstance(tools, list | tuple | None) or len(tools or ()) > _MOST_TOOLS:
        raise SpecdecError(f"tools must be a list of at most {_MOST_TOOLS}")
    checked = tuple(_checked(tool, f"tools[{index}]") for index, tool in enumerate(tools or ()))
    if len({name_of(tool) for tool in checked}) < len(checked):
        raise SpecdecError("tools must have different names")
    if (size := len(json.dumps(checked, ensure_ascii=False))) > _MOST_CHARACTERS:
        raise PromptTooLong(
            f"the tools have {size:,} characters as JSON, and the limit is {_MOST_CHARACTERS:,}",
            "offer fewer or shorter ones",
        )
    return checked


def checked_choice(choice: object, tools: tuple[Tool, ...]) -> str | Tool:
    """A word, or an object that names one of the tools."""
    if choice in (None, AUTO, NONE) or (choice == REQUIRED and tools):
        return str(choice or AUTO)
    function = choice.get("function") if isinstance(choice, Mapping) else None
    for tool in tools:
        if isinstance(function, Mapping) and function.get("name") == name_of(tool):
            return tool
    raise SpecdecError(
        'tool_choice must be "auto" or "none" or, with tools, "required" or '
        '{"type": "function", "function": {"name": ...}} with the name of one'
    )


def name_of(tool: Tool) -> str:
    return str(tool["function"]["name"])


def _checked(tool: object, place: str) -> Tool:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not (isinstance(tool, Mapping) and tool.get("type") == "function" and isinstance(function, Mapping)):
        raise SpecdecError(
            f'{place} must be {{"type": "function", "function": {{...}}}}; no other kind works'
        )
    if not re.fullmatch(r"[\w.:-]{1,128}", str(function.get("name", "")), re.ASCII) or not isinstance(
        function["name"], str
    ):
        raise SpecdecError(f"{place} needs a name of letters, digits, _ and -")
    for given, known in ((tool, _TOOL_KEYS), (function, _FUNCTION_KEYS)):
        for key, value in given.items():
            if value and key not in known:
                raise SpecdecError(
                    f"{place} has the key {key!r:.40}, which the model would not see",
                    'a "function" takes "name", "description" and "parameters"',
                )
    if not isinstance(function.get("description") or "", str):
        raise SpecdecError(f"{place} needs a description that is text")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if hasattr(parameters, "model_json_schema"):
        parameters = parameters.model_json_schema()
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise SpecdecError(f"{place} needs parameters that are the JSON Schema of an object")
    described = {
        "name": function["name"],
        "description": function.get("description") or "",
        "parameters": parameters,
    }
    try:
        return {"type": "function", "function": json.loads(json.dumps(described, default=dict))}
    except (ValueError, TypeError, RecursionError) as error:
        raise SpecdecError(f"{place} is not JSON: {error}") from None
