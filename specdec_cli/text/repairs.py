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
    describes_parameters: bool = False  # Each tool's description holds its schema by now.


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


def _one_call_a_turn(conversation: Conversation) -> Conversation:
    """Give each of a message's calls a turn of its own, followed by its result."""
    messages: list[Message] = []
    waiting: list[Message] = []  # the turns of the calls whose results have not come yet
    for message in conversation.messages:
        calls = message.get("tool_calls", ())
        if message["role"] != "tool":
            messages += waiting
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        if calls:
            waiting[0] = {**message, "tool_calls": calls[:1]}
            continue
        if waiting:
            ids = [turn["tool_calls"][0]["id"] for turn in waiting]
            answered = message.get("tool_call_id")
            messages.append(waiting.pop(ids.index(answered) if answered in ids else 0))
        messages.append(message)
    return conversation._replace(messages=[*messages, *waiting])


def _parameters_in_descriptions(conversation: Conversation) -> Conversation:
    """Repeat each tool's schema in its description, for templates that show only a part of the schema."""
    if conversation.describes_parameters or not conversation.tools:
        return conversation
    tools = []
    for tool in conversation.tools:
        function = tool["function"]
        schema = json.dumps(function["parameters"], ensure_ascii=False)
        description = f"{function['description']} Parameters: {schema}".lstrip()
        tools.append({**tool, "function": {**function, "description": description}})
    return conversation._replace(tools=tools, describes_parameters=True)


def _plain_parameters(conversation: Conversation) -> Conversation:
    """Leave each parameter one type and nothing more, for templates that break on the rest of JSON Schema."""
    conversation = _parameters_in_descriptions(conversation)
    tools = []
    for tool in conversation.tools:
        schema = tool["function"]["parameters"]
        listed = schema.get("properties")
        properties = (
            {key: _plain_type(part) for key, part in listed.items()} if isinstance(listed, dict) else {}
        )
        plain = {"type": "object", "properties": properties, "required": schema.get("required", [])}
        tools.append({**tool, "function": {**tool["function"], "parameters": plain}})
    return conversation._replace(tools=tools) if tools else conversation


def _plain_type(schema: Any) -> dict[str, str]:
    given = schema.get("type") if isinstance(schema, dict) else None
    names = [name for name in (given if isinstance(given, list) else [given]) if name and name != "null"]
    return {"type": names[0] if names else "object", "description": ""}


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
    _one_call_a_turn,
    _text_before_calls,
    _text_a_turn_before_calls,
    _parameters_in_descriptions,
    _plain_parameters,
)
