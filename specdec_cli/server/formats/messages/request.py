"""The body of a request to /v1/messages, and what it is in Chat Completions."""

import json
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from ....api.request import Request
from ....text.variables import NO_EFFORT
from ...parameters import Order
from ..endpoint import Json
from ..translation import (
    Declared,
    answer_message,
    as_parts,
    content_of,
    function_tool,
    past_call,
    result_message,
    schema_format,
    translated_order,
    validated,
)

_NAMES = {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_TEXT_OR_LIST = BeforeValidator(partial(as_parts, "text"))


class Text(Declared):
    type: Literal["text"]
    text: str


type Texts = Annotated[list[Annotated[Text, Discriminator("type")]], _TEXT_OR_LIST]


class Thinking(Declared):
    type: Literal["thinking"]
    thinking: str


class RedactedThinking(Declared):
    """Only Anthropic can read one. It counts as a past thought, which may be left out."""

    type: Literal["redacted_thinking"]
    data: str = ""


class ToolUse(Declared):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class ToolResult(Declared):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts = []
    is_error: bool = False


class Question(Declared):
    role: Literal["user", "system"]
    content: Annotated[list[Annotated[Text | ToolResult, Discriminator("type")]], _TEXT_OR_LIST] = []


class Answer(Declared):
    role: Literal["assistant"]
    content: Annotated[
        list[Annotated[Text | Thinking | RedactedThinking | ToolUse, Discriminator("type")]], _TEXT_OR_LIST
    ] = []


class ClientTool(Declared):
    name: str
    description: str = ""
    input_schema: Json | None = None
    input_examples: list[Json] = []


def _kind_of_tool(tool: Any) -> str:
    is_built_in = isinstance(tool, dict) and tool.get("type") not in (None, "custom")
    return "built-in" if is_built_in else "custom"


type Tool = Annotated[
    Annotated[ClientTool, Tag("custom")] | Annotated[Json, Tag("built-in")], Discriminator(_kind_of_tool)
]


class ToolChoice(Declared):
    type: Literal["auto", "any", "none", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingSwitch(Declared):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0)
    display: str | None = None  # The thoughts are always shown.


class OutputFormat(Declared):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(Declared):
    effort: str | None = None
    format: OutputFormat | None = None


class Body(Declared):
    """`max_tokens`, `temperature`, `top_p`, `top_k` and `stream` are as in Chat Completions, so they pass."""

    messages: list[Annotated[Question | Answer, Discriminator("role")]] = Field(min_length=1)
    system: Texts | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: ThinkingSwitch | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    mcp_servers: list[Json] = []


def messages_order(values: Json, defaults: Request) -> Order:
    body = validated(Body, values)
    output_format = body.output_config.format or body.output_format
    choice = body.tool_choice
    chat: Json = {
        "messages": _messages(body),
        "stop": body.stop_sequences,
        "tools": [_tool(tool) for tool in body.tools if isinstance(tool, ClientTool)],
        "tool_choice": _CHOICES.get(choice.type) or function_tool(choice.name),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": schema_format(output_format.schema_) if output_format else None,
        "reasoning_effort": body.output_config.effort,
    }
    if body.thinking and body.thinking.type == "disabled":
        chat["reasoning_effort"] = NO_EFFORT
    elif body.thinking:
        chat["enable_thinking"] = True
        chat["thinking_budget"] = body.thinking.budget_tokens
    left_out = [str(tool["type"]) for tool in body.tools if not isinstance(tool, ClientTool)]
    if body.mcp_servers:
        left_out.append("mcp_servers")
    return translated_order(body, chat, defaults, _NAMES, left_out)


def _messages(body: Body) -> list[Json]:
    messages = []
    if body.system:
        messages.append({"role": "system", "content": content_of([part.text for part in body.system])})
    for turn in body.messages:
        texts = [block.text for block in turn.content if isinstance(block, Text)]
        if isinstance(turn, Answer):
            thoughts = [block.thinking for block in turn.content if isinstance(block, Thinking)]
            uses = [block for block in turn.content if isinstance(block, ToolUse)]
            calls = [past_call(use.id, use.name, use.input) for use in uses]
            messages.append(answer_message(thoughts, texts, calls))
            continue
        # Templates want results right after their calls, so any text beside them comes afterwards.
        results = [_result(block) for block in turn.content if isinstance(block, ToolResult)]
        messages += results
        if any(map(str.strip, texts)) or not results:
            messages.append({"role": turn.role, "content": content_of(texts)})
    return messages


def _result(result: ToolResult) -> Json:
    texts = [part.text for part in result.content] or [""]
    if result.is_error:  # Templates have no other place for this.
        texts[0] = f"Error: {texts[0]}"
    return result_message(result.tool_use_id, content_of(texts))


def _tool(tool: ClientTool) -> Json:
    description = tool.description
    if tool.input_examples:
        description += f"\nExamples of its arguments: {json.dumps(tool.input_examples, ensure_ascii=False)}"
    return function_tool(tool.name, description, tool.input_schema)
