"""How the command line words an error."""

from ..base.errors import EmptyPrompt, SpecdecError
from ..base.wording import Option
from .terminal.spelling import as_typed

# Only the Python API and the server have these. A test holds the list to the commands.
_WITHOUT_A_FLAG = (
    "logprobs",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reply_number",
    "reasoning_effort",
    "thinking_budget",
    "template_variables",
    "continue_last",
    "logit_bias",
)


def as_flag(option: Option) -> str | None:
    """The option as it is typed, or None if no command has it."""
    return None if option.name in _WITHOUT_A_FLAG else as_typed(option)


def error_message(error: SpecdecError) -> str:
    message = error.worded(as_flag)
    if isinstance(error, EmptyPrompt):
        return f"{message}; give it as an argument, with --file or on stdin"
    return message
