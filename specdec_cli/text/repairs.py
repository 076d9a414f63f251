"""Other ways to arrange a conversation, for a template that refuses it or leaves out a part of it.

Each keeps all of the text, in its order. `delivery.py` tries them, and keeps those that help.
"""

import json
from collections.abc import Callable, Sequence
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from .messages import CONTENT_KEYS, Message, text_of
from .tools import Tool


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Tool]
    thought_length: Callable[[str], int]  # gives the length of the thought that begins a past answer


type Repair = Callable[[Conversation], Conversation]


def _names_in_text(conversation: Conversation) -> Conversation:
    """Write the name of each speaker before the text, as in "Ann: Hello"."""
    messages = []
    for message in conversation.messages:
        if message.get("name") and message["role"] != "tool":
            text = text_of(message)
            start = conversation.thought_length(text) if message["role"] == "assistant" else 0
            content = f"{text[:start]}{message['name']}: {text[start:]}"
            message = {key: value for key, value in message.items() if key != "name"} | {"content": content}
        messages.append(message)
    return conversation._replace(messages=messages)


def _one_system_message(conversation: Conversation) -> Conversation:
    """Join the system messages at the start, and make a later one a part of the user's turn beside it."""
    leading = list(takewhile(lambda message: message["role"] == "system", conversation.messages))
    later = conversation.messages[len(leading) :]
    if any(message["role"] == "system" for message in later):
        later = [{**message, "role": "user"} if message["role"] == "system" else message for message in later]
        later = _joined(later, "user")
    return conversation._replace(messages=[*_joined(leading, "system"), *later])


def _alternating_turns(conversation: Conversation) -> Conversation:
    """Join neighbouring messages that have the same role."""
    messages = conversation.messages
    for role in ("system", "user", "assistant"):
        messages = _joined(messages, role)
    return conversation._replace(messages=messages)


def _text_before_calls(conversation: Conversation, between: Sequence[Message] = ()) -> Conversation:
    """Split a message that has both text and tool calls in two, with `between` in the middle."""
    messages: list[Message] = []
    for message in conversation.messages:
        if message.get("tool_calls") and text_of(message).strip():
            messages.append({key: value for key, value in message.items() if key != "tool_calls"})
            messages.extend(between)
            messages.append({"role": "assistant", "content": "", "tool_calls": message["tool_calls"]})
        else:
            messages.append(message)
    return conversation._replace(messages=messages)


def _text_a_turn_before_calls(conversation: Conversation) -> Conversation:
    """Split such a message with an empty turn of the user's, for templates that want turns to alternate."""
    return _text_before_calls(conversation, [{"role": "user", "content": ""}])


def _parameters_in_descriptions(conversation: Conversation) -> Conversation:
    """Repeat each tool's schema in its description, for templates that show only a part of the schema."""
    tools = []
    for tool in conversation.tools:
        function = tool["function"]
        schema = json.dumps(function["parameters"], ensure_ascii=False)
        description = f"{function['description']} Parameters: {schema}".lstrip()
        tools.append({**tool, "function": {**function, "description": description}})
    return conversation._replace(tools=tools)


def _no_system_message(conversation: Conversation) -> Conversation:
    """Move the text of the system message to the start of the user's first turn."""
    if not conversation.messages or conversation.messages[0]["role"] != "system":
        return conversation
    system, *rest = conversation.messages
    opening = [{**system, "role": "user"}, *rest[:1]]
    return conversation._replace(messages=[*_joined(opening, "user", "\n"), *rest[1:]])


def _joined(messages: Sequence[Message], role: str, separator: str = "\n\n") -> list[Message]:
    """Join each run of messages in this role, except for messages that have more than a text."""

    def can_join(message: Message) -> bool:
        return message["role"] == role and not any(map(message.get, ("tool_calls", *CONTENT_KEYS)))

    result: list[Message] = []
    for joinable, group in groupby(messages, can_join):
        run = list(group)
        if joinable and len(run) > 1:
            merged: dict[str, Any] = {key: value for message in run for key, value in message.items()}
            merged["content"] = separator.join(map(_text_with_name, run))
            merged.pop("name", None)
            run = [merged]
        result.extend(run)
    return result


def _text_with_name(message: Message) -> str:
    return f"{message['name']}: {text_of(message)}" if message.get("name") else text_of(message)


REPAIRS: tuple[Repair, ...] = (
    _names_in_text,
    _one_system_message,
    _alternating_turns,
    _no_system_message,
    _text_before_calls,
    _text_a_turn_before_calls,
    _parameters_in_descriptions,
)
