"""The messages of a conversation, in the shape that OpenAI's clients and chat templates share."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

lazy from pydantic_core import from_json

from ..base.errors import PromptTooLong, SpecdecError

TAG = re.compile(r"<[^<>\s]+>|\[[A-Z/_ ]+\]")  # Templates mark parts with tags such as <think> and [INST].
Message = Mapping[str, Any]  # "role", "content" as text or as parts, and any keys that a template reads
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # where templates look for a past thought
# Where clients put more for the model to read. Other keys, such as ids and times, are the client's own notes.
CONTENT_KEYS = (
    *("text", "parts", "refusal", "function_call", "tool_responses", "tools", "context", "documents"),
    *("image", "images", "image_url", "audio", "input_audio", "video", "file", "files", "attachments"),
)
SYSTEM_ROLES = ("system", "developer")
MOST_MESSAGES = 8192
_MOST_VALUES = 250_000
_DEEPEST = 100
_QUOTED_CHARACTERS = 32


class _CheckedMessages(tuple[Message, ...]):
    """Messages that have passed the check, which is then skipped when their request is copied."""


def checked_messages(messages: object) -> tuple[Message, ...]:
    if isinstance(messages, _CheckedMessages):
        return messages
    if not isinstance(messages, Iterable) or isinstance(messages, Mapping | bytes | str):
        raise SpecdecError(f"a prompt must be text or a list of messages, not {type(messages).__name__}")
    numbered = enumerate(messages, 1)
    return _CheckedMessages(_checked(message, f"message {number}") for number, message in numbered)


def checked_size(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = ()) -> int:
    """Return how many characters of text a request has, and refuse one that would take long to render."""
    if len(messages) > MOST_MESSAGES:
        raise PromptTooLong(
            f"the conversation has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}",
            "leave out earlier ones",
        )
    characters = 0
    values = 0
    level: list[Any] = [*messages, *tools]
    for depth in range(_DEEPEST):
        values += len(level)
        if values > _MOST_VALUES:
            raise PromptTooLong(f"the messages and tools hold more than the limit of {_MOST_VALUES:,} values")
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, Mapping):
                below.extend(value.values())
                if depth > 0:  # The keys of a message itself are not written out.
                    characters += sum(len(str(key)) for key in value)
            elif isinstance(value, list | tuple):
                below.extend(value)
        if not below:
            return characters
        level = below
    raise SpecdecError(f"a message or a tool is nested deeper than the limit of {_DEEPEST} levels")


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def opening_words(text: str) -> str:
    """Return the start of a message in quotes, by which a user can tell which one is meant."""
    start = " ".join(text.lstrip()[: 10 * _QUOTED_CHARACTERS].split())
    if len(start) > _QUOTED_CHARACTERS:
        start = start[:_QUOTED_CHARACTERS].rsplit(" ", 1)[0] + "…"
    return f'"{start}"'


def thought_of(message: Message) -> str:
    """Return the thought that came before an answer, if the message has one beside its text."""
    thoughts = [message[key] for key in THOUGHT_KEYS if isinstance(message.get(key), str)]
    return next(filter(None, thoughts), "")


def parts_of(message: Message) -> list[dict[str, str]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _checked(message: object, name: str) -> Message:
    if not isinstance(message, Mapping):
        raise SpecdecError(f'{name} must have a "role" and a "content", but is {message!r:.40}')
    if not isinstance(message.get("role"), str) or not message["role"]:
        raise SpecdecError(f'{name} needs a "role", such as "user"')
    if not isinstance(message.get("name"), str | None):
        raise SpecdecError(f'{name} has a "name" that is not text')
    content = message.get("content")
    calls = message.get("tool_calls")
    message = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls:
        if not isinstance(calls, list | tuple) or message["role"] != "assistant":
            raise SpecdecError(f'{name} can have "tool_calls" only as a list, and in the role "assistant"')
        message["tool_calls"] = [_checked_call(call, name) for call in calls]
    # Without the key, a user's message may have its text under another, or be no message at all.
    if content is None and ("content" in message or message["role"] in ("assistant", "tool")):
        content = ""
    if isinstance(content, list | tuple):
        content = [_checked_part(part, name) for part in content]
    elif not isinstance(content, str):
        raise SpecdecError(f'{name} needs a "content" that is text or a list of text parts')
    return {**message, "content": content}


def _checked_call(call: object, name: str) -> dict[str, Any]:
    """Return the call with its arguments parsed. Clients send them as JSON text."""
    match call:
        case {"function": {"name": str(tool), **rest}, **others}:
            arguments = rest.get("arguments") or ""
            if isinstance(arguments, str):
                arguments = parsed_arguments(arguments)
            if isinstance(arguments, Mapping):
                function = {"name": tool, "arguments": arguments}
                return {"id": str(others.get("id", "")), "type": "function", "function": function}
    raise SpecdecError(f'{name} has a tool call without a "function" that has a "name" and JSON "arguments"')


def parsed_arguments(text: str) -> dict[str, Any]:
    """Return a call's arguments as an object, since templates can write nothing else.

    Those of a call that was cut short are closed where they end. Any other text becomes one argument.
    """
    try:
        value = json.loads(text.strip() or "null")
    except ValueError, RecursionError:
        value = _closed(text)
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": text}


def _closed(text: str) -> Any:
    """Return the value that this JSON would be if it had not ended early, or else the text itself."""
    data = text.encode(errors="surrogatepass")
    try:
        return from_json(data)
    except ValueError as error:
        if not str(error).startswith("EOF"):  # Reading a part of it would lose the text after the mistake.
            return text
    try:
        return from_json(data, allow_partial="trailing-strings")
    except ValueError:
        return text


def _checked_part(part: object, name: str) -> dict[str, str]:
    if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)):
        raise SpecdecError(
            f'{name} has a part that is not {{"type": "text", "text": ...}}: {part!r:.40}; only text works'
        )
    for key in CONTENT_KEYS:
        if key != "text" and part.get(key):
            raise SpecdecError(f'{name} has a text part with "{key}" in it; only text works')
    return {"type": "text", "text": part["text"]}


def safe_length(text: str, endings: Collection[str]) -> int:
    """Return how much of the text comes before anything that could still grow into one of the endings."""
    for index in range(max(len(text) - max(map(len, endings), default=0), 0), len(text)):
        rest = text[index:]
        if any(ending.startswith(rest) and ending != rest for ending in endings):
            return index
    return len(text)


def split_at(text: str, separators: Iterable[str]) -> list[str]:
    """Split the text, and keep the separators at the odd indices."""
    longest_first = sorted(separators, key=len, reverse=True)
    pattern = "|".join(map(re.escape, longest_first))
    return re.split(f"({pattern})", text) if pattern else [text]
