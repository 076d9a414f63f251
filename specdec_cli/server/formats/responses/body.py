"""The body of a request to /v1/responses."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag

from ..endpoint import Json
from ..translation import Declared, as_parts


class Text(Declared):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


type Texts = Annotated[
    list[Annotated[Text, Discriminator("type")]], BeforeValidator(partial(as_parts, "text"))
]


class Message(Declared):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Texts = []


class Reasoning(Declared):
    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []


class Call(Declared):
    """A function takes `arguments`, and a custom tool takes `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str = ""


class CallOutput(Declared):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Texts = []


def _with_type(item: Any) -> Any:
    """A message need not say that it is one."""
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


type Item = Annotated[
    Message | Reasoning | Call | CallOutput, Discriminator("type"), BeforeValidator(_with_type)
]


class Function(Declared):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: Json | None = None


class CustomFormat(Declared):
    syntax: str = ""
    definition: str = ""


class CustomTool(Declared):
    """A tool of the client's that takes one text in place of arguments."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: CustomFormat = CustomFormat()


class Namespace(Declared):
    name: str
    description: str = ""
    tools: list[Annotated[Function | CustomTool, Discriminator("type")]]


def _kind_of_tool(tool: Any) -> str:
    kind = (tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)) or "function"
    return kind if kind in ("function", "custom", "namespace") else "built-in"


type Tool = Annotated[
    Annotated[Function, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[Json, Tag("built-in")],
    Discriminator(_kind_of_tool),
]


class NamedTool(Declared):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class AllowedTools(Declared):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Json]


class Mode(Declared):
    type: Literal["auto", "none", "required"]


def _as_object(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


type ToolChoice = Annotated[
    Mode | NamedTool | AllowedTools, Discriminator("type"), BeforeValidator(_as_object)
]


class ReasoningOptions(Declared):
    effort: str | None = None
    summary: str | None = None


class TextFormat(Declared):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None


class TextOptions(Declared):
    format: TextFormat | None = None
    verbosity: str | None = None


class OfferedTool(NamedTuple):
    tool: Function | CustomTool
    namespace: Namespace | None


class Body(Declared):
    """`temperature`, `top_p`, `parallel_tool_calls` and `stream` are as in Chat Completions, so they pass."""

    input: list[Item] = Field(min_length=1)
    instructions: str | None = None
    previous_response_id: str | None = None  # By now its items are in `input`.
    store: bool = True
    max_output_tokens: int | None = None
    tools: list[Tool] = []
    tool_choice: ToolChoice = Mode(type="auto")
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[str] = []
    top_logprobs: int | None = None
    metadata: Json = {}
    max_tool_calls: int | None = None  # It counts only the calls of built-in tools.
    truncation: Literal["disabled", "auto"] = "disabled"  # Either way, a prompt that is too long is refused.

    @property
    def offered(self) -> dict[str, OfferedTool]:
        """The tools that the client runs, by the names under which the model knows them."""
        return dict(self.named_tools())

    def named_tools(self) -> Iterator[tuple[str, OfferedTool]]:
        for tool in self.tools:
            if isinstance(tool, Namespace):
                for member in tool.tools:
                    yield full_name(tool.name, member.name), OfferedTool(member, tool)
            elif isinstance(tool, Function | CustomTool):
                yield tool.name, OfferedTool(tool, None)


def full_name(namespace: str, name: str) -> str:
    """Templates have no namespaces, so a tool's is made a part of its name."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name
