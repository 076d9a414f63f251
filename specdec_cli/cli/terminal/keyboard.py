"""The line editor of a chat, with its history and its completion. The history is never written to disk."""

import sys
from collections.abc import Iterable, Mapping

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output


class _Messages(InMemoryHistory):
    """It holds whole messages, where the editor itself would add each line of one."""

    def append_string(self, string: str) -> None:
        """The editor calls this for every line, which is passed over."""

    def add(self, text: str) -> None:
        super().append_string(text)


class _CommandCompleter(Completer):
    def __init__(self, commands: Mapping[str, bool]) -> None:
        self._commands = commands
        self._names = WordCompleter(list(commands), sentence=True)
        self._paths = PathCompleter(expanduser=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        name, blank, argument = document.text_before_cursor.partition(" ")
        if blank and self._commands.get(name):
            return self._paths.get_completions(Document(argument), complete_event)
        return self._names.get_completions(document, complete_event)


class Keyboard:
    def __init__(self, commands: Mapping[str, bool]) -> None:
        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._history = _Messages()
        self._last_remembered = ""
        self._editor: PromptSession[str] = PromptSession(
            key_bindings=keys,
            history=self._history,
            completer=_CommandCompleter(commands),
            complete_while_typing=False,
            output=create_output(sys.stderr),
        )

    def read(self, prompt: str) -> str | None:
        try:
            return self._editor.prompt(prompt)
        except EOFError:
            return None

    def remember(self, text: str) -> None:
        if text.strip() and text != self._last_remembered:
            self._last_remembered = text
            self._history.add(text)
