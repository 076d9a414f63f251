"""What a request to /v1/responses is in Chat Completions."""

from collections.abc import Sequence
from itertools import groupby

from ....api.request import Request
from ...parameters import Order
from ..endpoint import Json
from ..translation import (
    answer_message,
    content_of,
    function_tool,
    past_call,
    result_message,
    translated_order,
)
from .body import (
    AllowedTools,
    Body,
    Call,
    CallOutput,
    Function,
    Item,
    Message,
    NamedTool,
    OfferedTool,
    Reasoning,
    Text,
    TextFormat,
    full_name,
)

CUSTOM_INPUT = "input"  # The model sees a custom tool as a function with this one parameter.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string"}},
    "required": [CUSTOM_INPUT],
}
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


def responses_order(body: Body, defaults: Request) -> Order:
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    wants_logprobs = "message.output_text.logprobs" in body.include or bool(body.top_logprobs)
    chat = {
        "messages": system + _messages(body.input),
        "max_tokens": body.max_output_tokens,
        "reasoning_effort": body.reasoning.effort,
        "response_format": _response_format(body.text.format) if body.text.format else None,
        "verbosity": body.text.verbosity,
        "logprobs": wants_logprobs,
        "top_logprobs": body.top_logprobs,
        **_tools_and_choice(body),
    }
    left_out = [str(tool["type"]) for tool in body.tools if isinstance(tool, dict)]
    return translated_order(body, chat, defaults, _NAMES, left_out)


def _response_format(text_format: TextFormat) -> Json:
    if text_format.type == "json_schema":
        return {"type": "json_schema", "json_schema": {"schema": text_format.schema_}}
    return {"type": text_format.type, "schema": text_format.schema_}


def _messages(items: Sequence[Item]) -> list[Json]:
    messages = []
    for is_answer, run in groupby(items, _is_from_the_model):
        if is_answer:
            messages += _answers(list(run))
            continue
        for item in run:
            if isinstance(item, CallOutput):
                messages.append(result_message(item.call_id, content_of(_texts(item.output))))
            elif isinstance(item, Message):
                messages.append({"role": item.role, "content": content_of(_texts(item.content))})
    return messages


def _is_from_the_model(item: Item) -> bool:
    return isinstance(item, Reasoning | Call) or (isinstance(item, Message) and item.role == "assistant")


def _answers(items: list[Item]) -> list[Json]:
    """A thought, a text and calls are items of their own, but templates take them as one message."""
    messages = []
    thoughts: list[str] = []
    texts: list[str] = []
    calls: list[Json] = []
    for item in items:
        if isinstance(item, Call):
            arguments = item.arguments if item.type == "function_call" else {CUSTOM_INPUT: item.input}
            calls.append(past_call(item.call_id, full_name(item.namespace, item.name), arguments))
            continue
        if texts and not calls:  # The answer before this item was whole.
            messages.append(answer_message(thoughts, texts, []))
            thoughts = []
            texts = []
        if isinstance(item, Reasoning):
            thoughts += _texts(item.content or item.summary)
        elif isinstance(item, Message):
            texts += _texts(item.content)
    return [*messages, answer_message(thoughts, texts, calls)]


def _texts(parts: list[Text]) -> list[str]:
    return [part.text for part in parts]


def _tools_and_choice(body: Body) -> Json:
    tools = list(body.named_tools())
    choice: str | Json
    match body.tool_choice:
        case NamedTool(name=name, namespace=namespace):
            choice = function_tool(full_name(namespace, name))
        case AllowedTools(mode=choice, tools=allowed):
            names = [tool.get("name") for tool in allowed]
            tools = [(name, offered) for name, offered in tools if offered.tool.name in names]
        case mode:
            choice = mode.type
    return {"tools": [_tool(name, offered) for name, offered in tools], "tool_choice": choice}


def _tool(name: str, offered: OfferedTool) -> Json:
    tool, namespace = offered
    description = tool.description
    if namespace and tool is namespace.tools[0]:  # Saying it once keeps the prompt short.
        description = f"{namespace.description}\n{description}".strip()
    if isinstance(tool, Function):
        return function_tool(name, description, tool.parameters)
    if tool.format.definition:
        description += f"\nThe input must fit this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return function_tool(name, description, _CUSTOM_PARAMETERS)
