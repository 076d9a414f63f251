"""`/set` and `/think`, which change the options of a chat."""

from dataclasses import replace
from typing import Any

from ...api.request import Request
from ...api.session import Session
from ...base.errors import SpecdecError
from ...base.options import declarations, other_names
from ...engine.generation import GenerationOptions
from ..terminal.console import say

# What /set can change, with the type of each.
_KINDS = {name: declared.takes.kind for name, declared in declarations(GenerationOptions).items()}
_KINDS["system"] = str
_THINKING_NEWS = {True: "Thinking is on.", False: "Thinking is off.", None: "The model decides."}
_SWITCH = {"on": True, "true": True, "off": False, "false": False, "default": None}


def with_thinking(options: Request, switch: str) -> Request:
    if switch.lower() not in _SWITCH:
        raise SpecdecError("Type /think on, or /think off.")
    think = _SWITCH[switch.lower()]
    say(_THINKING_NEWS[think])
    return replace(options, think=think)


def with_setting(options: Request, argument: str, session: Session) -> Request:
    """Return the options after `/set ARGUMENT`, and show those that it names."""
    if argument in ("think", "nothink"):  # as in Ollama
        return with_thinking(options, "on" if argument == "think" else "off")
    typed_name, _, text = argument.partition(" ")
    name = typed_name.lstrip("-").replace("-", "_")
    name = other_names(GenerationOptions).get(name, name)
    if name == "think":
        return with_thinking(options, text)
    if name in _KINDS and text:
        changes = {name: _option_value(name, text)}
        options = replace(options, **changes)
    elif name:
        raise SpecdecError(f"Type /set NAME VALUE, with one of: {', '.join(_KINDS)}.")
    values = vars(options) | vars(session.sampling(options))
    say(" · ".join(f"{shown} {values[shown]}" for shown in ([name] if name else _KINDS)))
    return options


def _option_value(name: str, text: str) -> Any:
    if text == "default" and name == "system":
        return ""  # None would keep the system message of the session's file.
    if text == "default" and name != "seed":  # A conversation always has a seed.
        return None
    try:
        return _KINDS[name](text)
    except ValueError:
        raise SpecdecError(f"{name} takes a number, not {text}.") from None
