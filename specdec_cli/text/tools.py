"""The tools that a request offers, in OpenAI's shape."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..base.errors import PromptTooLong, SpecdecError

Tool = Mapping[str, Any]  # {"type": "function", "function": {"name", "description", "parameters"}}

# These are the words that a request's `tool_choice` may be.
AUTO = "auto"  # The model decides whether to call a tool.
NONE = "none"  # The model is not told of the tools.
REQUIRED = "required"  # The model must call one.

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_MOST_TOOLS = 128
_MOST_CHARACTERS = 1 << 20  # of all the tools, as JSON
# `cache_control` and `strict` ask for what is always done: prompts are cached, and calls fit their schemas.
_TOOL_KEYS = ("type", "function", "cache_control")
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_OBJECT_TYPES = ("object", "dict", "none")  # The last stands for a type that is not given.


def checked_tools(tools: object) -> tuple[Tool, ...]:
    """Return copies of the tools, each with exactly a name, a description and parameters."""
    if tools is None:
        return ()
    if not isinstance(tools, list | tuple) or len(tools) > _MOST_TOOLS:
        raise SpecdecError(f"tools must be a list of at most {_MOST_TOOLS}")
    checked = tuple(_checked_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools))
    if len({name_of(tool) for tool in checked}) < len(checked):
        raise SpecdecError("tools must have different names")
    size = len(json.dumps(checked, ensure_ascii=False))
    if size > _MOST_CHARACTERS:
        raise PromptTooLong(
            f"the tools have {size:,} characters as JSON, and the limit is {_MOST_CHARACTERS:,}",
            "offer fewer or shorter ones",
        )
    return checked


def checked_choice(choice: object, tools: tuple[Tool, ...]) -> str | Tool:
    """Return a `tool_choice` as one of its three words, or as the tool that it names."""
    if choice is None:
        return AUTO
    if choice in (AUTO, NONE) or (choice == REQUIRED and tools):
        return str(choice)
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


def _checked_tool(tool: object, place: str) -> Tool:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not (isinstance(tool, Mapping) and tool.get("type") == "function" and isinstance(function, Mapping)):
        raise SpecdecError(
            f'{place} must be {{"type": "function", "function": {{...}}}}; no other kind works'
        )
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise SpecdecError(f"{place} needs a name of letters, digits, _ and -")
    _check_keys(tool, _TOOL_KEYS, place)
    _check_keys(function, _FUNCTION_KEYS, place)
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise SpecdecError(f"{place} needs a description that is text")
    parameters = _checked_parameters(function.get("parameters"), place)
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _check_keys(given: Mapping[str, Any], known: tuple[str, ...], place: str) -> None:
    for key, value in given.items():
        if value and key not in known:
            raise SpecdecError(
                f"{place} has the key {key!r:.40}, which the model would not see",
                'a "function" takes "name", "description" and "parameters"',
            )


def _checked_parameters(parameters: Any, place: str) -> Any:
    """Return a mapping or a pydantic class as a JSON Schema of plain dicts and lists."""
    if not parameters:
        return {"type": "object", "properties": {}}
    if hasattr(parameters, "model_json_schema"):
        parameters = parameters.model_json_schema()
    if not isinstance(parameters, Mapping) or str(parameters.get("type")).lower() not in _OBJECT_TYPES:
        raise SpecdecError(f"{place} needs parameters that are the JSON Schema of an object")
    try:
        return json.loads(json.dumps(parameters, default=dict))
    except (ValueError, TypeError, RecursionError) as error:
        raise SpecdecError(f"{place} is not JSON: {error}") from None
