"""How the command line spells the options that a message mentions."""

import functools

import typer

from ...base.errors import EmptyPrompt, SpecdecError
from ...base.wording import Option
lazy from ..commands.declarations import app


def as_flag(option: Option) -> str | None:
    """The option as it is typed, or None if no command has it."""
    name = option.name.replace("_", "-")
    flag = f"--no-{name}" if option.value is False else f"--{name}"
    if flag not in _all_flags():
        return None
    if option.value is None or isinstance(option.value, bool):
        return flag
    return f"{flag} {option.value}"


def error_message(error: SpecdecError) -> str:
    """The error for someone who typed a command."""
    message = error.worded(as_flag)
    if isinstance(error, EmptyPrompt):
        return f"{message}; give it as an argument, with --file or on stdin"
    return message


@functools.cache
def _all_flags() -> set[str]:
    commands = typer.main.get_group(app).commands.values()
    return {flag for command in commands for option in command.params for flag in option.opts}
