"""The messages of a conversation, in the shape that OpenAI's clients and chat templates share."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..base.errors import SpecdecError

TAG = re.compile(r"<[^<>\s]+>|\[[A-Z/_ ]+\]")  # as templates mark the parts of a conversation
Message = Mapping[str, Any]  # "role", "content" as text or as parts, and any keys that a template reads


def checked_messages(messages: object) -> tuple[Message, ...]:
    if not isinstance(messages, Iterable) or isinstance(messages, Mapping | bytes | str):
        raise SpecdecError(f"a prompt must be text or a list of messages, not {type(messages).__name__}")
    return tuple(_checked(message, f"message {number}") for number, message in enumerate(messages, 1))


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def parts_of(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _checked(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise SpecdecError(f'{name} must have a "role" and a "content", but is {message!r:.40}')
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise SpecdecError(f'{name} needs a "role", such as "user"')
    content, calls = message.get("content"), message.get("tool_calls")
    message = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls:
        if not isinstance(calls, list | tuple) or message["role"] != "assistant":
            raise SpecdecError(f'{name} can have "tool_calls" only as a list, and in the role "assistant"')
        message["tool_calls"], content = [_checked_call(call, name) for call in calls], content or ""
    if isinstance(content, list | tuple):
        content = [_checked_part(part, name) for part in content]
    elif not isinstance(content, str):
        raise SpecdecError(f'{name} needs a "content" that is text or a list of text parts')
    return {**message, "content": content}


def _checked_call(call: object, name: str) -> dict[str, Any]:
    """Clients send arguments as JSON text, and templates want them parsed."""
    match call:
        case {"function": {"name": str(tool), "arguments": str() | Mapping() as arguments}, **others}:
            with contextlib.suppress(ValueError, RecursionError):
                parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
                function = {"name": tool, "arguments": parsed}
                return {"id": str(others.get("id", "")), "type": "function", "function": function}
    raise SpecdecError(f'{name} has a tool call without a "function" that has a "name" and JSON "arguments"')


def _checked_part(part: object, name: str) -> dict[str, str]:
    if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
        raise SpecdecError(
            f'{name} has a part that is not {{"type": "text", "text": ...}}: {part!r:.40}; only text works'
        )
    return {"type": "text", "text": part["text"]}


def split_at(text: str, separators: Iterable[str]) -> list[str]:
    """The separators are kept, at the odd indices."""
    pattern = "|".join(map(re.escape, sorted(separators, key=len, reverse=True))) or "(?!)"
    return re.split(f"({pattern})", text)
