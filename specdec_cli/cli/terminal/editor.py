"""Where chat's lines come from: a line editor, or a pipe."""

import sys
from collections.abc import Iterator

lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.completion import WordCompleter
lazy from prompt_toolkit.key_binding import KeyBindings
lazy from prompt_toolkit.output import create_output

from ...base.errors import SpecdecError
from ...text.reading import read_stream
from . import stdin


def lines(commands: list[str]) -> Iterator[str]:
    """The user's messages, one by one. The editor completes the names of `commands`."""
    if sys.stdin is None:
        raise SpecdecError("stdin is closed, so there are no messages to read")
    if stdin.is_piped():
        with stdin.announcing_a_wait("Waiting for stdin to end; chat takes each piped line as a message."):
            return iter(read_stream(sys.stdin.buffer, "the piped input").split("\n"))
    return _typed(commands)


def _typed(commands: list[str]) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        "> ",
        key_bindings=keys,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        output=create_output(sys.stderr),
    )
    while True:
        try:
            yield editor.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
