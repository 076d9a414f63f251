"""The `specdec` program, which gathers the commands."""

from typing import Annotated
lazy from importlib import metadata

import typer

from .arguments.groups import with_groups
from .arguments.parsing import ParsingGroup
from .commands.batch import batch
from .commands.bench import bench
from .commands.chat import chat
from .commands.inspect import inspect
from .commands.models import models
from .commands.pull import pull
from .commands.run import run
from .commands.serve import serve
from .commands.verify import verify
from .invocation import CommandWithSettings

program = typer.Typer(
    cls=ParsingGroup,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (run, batch, chat, serve, bench, verify, inspect, models, pull):
    program.command(cls=CommandWithSettings)(with_groups(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"specdec {metadata.version('specdec-cli')}")
        raise typer.Exit


@program.callback()
def specdec(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Get the same text from a local GGUF model, faster.

    \b
    specdec run -m llama3.1:8b "Why is the sky blue?"

    The model that answers is the target. It writes one token, a word or a piece of one, at a time, but it can
    check several in little more time than that. So specdec guesses the next tokens, and the target keeps
    those that it would have written anyway. This is called speculation. The guesses come from the text so
    far and, if you have one, from a small model called the draft.
    """
