"""`specdec chat`."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from ..api.reply import Reply
from ..api.request import Request
from ..api.session import Session, open_session
from ..base.errors import SpecdecError
from ..engine.noise import seed_or_random
from ..engine.sampling import Sampling
from ..models.file import typed_path
from ..text.reading import read_stream
from . import stdin
from .console import ConsoleReporter, reporting, say
from .live import show_reply
from .options import Machine, Watching
from .summary import print_summary
from .trace import Trace, open_trace

_HELP = {
    "/clear": "start again",
    "/regen": "answer the last message anew",
    "/set": "NAME VALUE changes an option, such as temp or system; alone, it lists them",
    "/stats": "show the last answer's figures and how full the context is",
    "/save": "FILE writes the conversation as JSON",
    "/exit": "leave, as Ctrl-D does. Ctrl-C stops an answer, and Alt-Enter starts a new line",
}
_SETTINGS: dict[str, Callable[[str], Any]] = {name: type(value) for name, value in vars(Sampling()).items()}
_SETTINGS |= {"seed": int, "max_tokens": int, "relaxed": float, "system": str}


def chat(
    target: str | None,
    draft: str | None,
    plain: bool,
    request: Request,
    watching: Watching,
    machine: Machine,
) -> None:
    with (
        reporting(machine.verbose) as reporter,
        open_session(target, draft, plain=plain, reporter=reporter, **machine.setup()) as session,
    ):
        session.submit(replace(request, prompt="Hello"))  # bad options fail now, not after the first message
        with open_trace(watching.trace) as trace:
            reporter.clear()
            say(f"{session.target.file.path.name} · /help lists the commands")
            Conversation(session, request, reporter, watching.explain, trace).hold()


class Conversation:
    def __init__(
        self,
        session: Session,
        request: Request,
        reporter: ConsoleReporter,
        explain: bool,
        trace: Trace | None,
    ) -> None:
        self._session, self._reporter, self._explain, self._trace = session, reporter, explain, trace
        self._request = replace(request, seed=seed_or_random(request.seed))
        self._messages: list[dict[str, str]] = []
        self._asked: list[dict[str, str]] = []  # the conversation up to the last message sent
        self._replies = 0  # regenerated and cleared ones too, so that none repeats another's noise
        self._last: tuple[Reply, int] | None = None  # with the number of tokens that it had to read

    def hold(self) -> None:
        for line in _lines():
            name, _, argument = line.strip().partition(" ")
            try:
                if name in ("/exit", "/quit"):
                    return
                if name.startswith("/") and name[1:].isalpha() and "\n" not in line.strip():
                    self._command(name, argument.strip())
                elif name:
                    self._answer([*self._messages, {"role": "user", "content": line}])
            except SpecdecError as error:
                say(str(error), "red")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                say("Stopped.")

    def _command(self, name: str, argument: str) -> None:
        match name:
            case "/clear":
                self._messages, self._asked, self._last = [], [], None
                say("The conversation is cleared.")
            case "/regen" if self._asked:
                self._answer(self._asked)
            case "/stats" if self._last:
                reply, read = self._last
                print_summary(self._session, reply)
                used = reply.prompt_tokens + len(reply.token_ids)
                say(
                    f"Read {read} new of {reply.prompt_tokens} prompt tokens · "
                    f"context {used:,} of {self._session.target.limit:,}"
                )
            case "/regen" | "/stats":
                raise SpecdecError("Nothing has been answered yet.")
            case "/set":
                self._set(*argument.partition(" ")[::2])
            case "/save" if argument:
                self._save(typed_path(argument.strip("'\"")))
            case _:
                for command, meaning in _HELP.items():
                    say(f"{command:7} {meaning}")

    def _answer(self, messages: list[dict[str, str]]) -> None:
        session = self._session
        try:
            reply = session.submit(replace(self._request, prompt=messages, reply_number=self._replies))
        except SpecdecError as error:
            raise SpecdecError(f"Not sent: {error}. The conversation is kept; /save it, or /clear.") from None
        self._replies, self._asked = self._replies + 1, messages
        try:
            show_reply(session, reply, self._reporter, self._explain, self._trace)
            print_summary(session, reply)
            if reply.problem:
                say(f"Not valid: {reply.problem}.", "yellow")
        finally:
            self._last = reply, reply.prompt_tokens - reply.sequence.reused
            if reply.text:  # an answer that was stopped stays as far as it got
                self._messages = [*messages, {"role": "assistant", "content": reply.text}]
            else:
                say("With no answer, the message is not added to the conversation; /regen sends it again.")

    def _set(self, name: str, text: str) -> None:
        name = name.lstrip("-").replace("-", "_")
        if name in _SETTINGS and text:
            try:
                value = None if text == "default" and name != "seed" else _SETTINGS[name](text)
            except ValueError:
                raise SpecdecError(f"{name} takes a number, not {text}.") from None
            self._request = replace(self._request, **{name: value})  # type: ignore[arg-type]
        elif name:
            raise SpecdecError(f"Type /set NAME VALUE, with one of: {', '.join(_SETTINGS)}.")
        values = vars(self._request) | vars(self._session.sampling(self._request))
        say(" · ".join(f"{each} {values[each]}" for each in _SETTINGS if each == name or not name))

    def _save(self, path: Path) -> None:
        messages = replace(self._request, prompt=self._messages).messages
        try:
            with path.open("x", encoding="utf-8") as file:
                json.dump(messages, file, ensure_ascii=False, indent=2)
        except OSError as error:
            raise SpecdecError(f"Not saved: {path}: {error.strerror}. Name another file.") from None
        say(f"Saved to {path}.")


def _lines() -> Iterator[str]:
    if sys.stdin is None:
        raise SpecdecError("stdin is closed, so there are no messages to read")
    if stdin.is_piped():
        with stdin.announcing_a_wait("Waiting for stdin to end; chat takes each piped line as a message."):
            text = read_stream(sys.stdin.buffer, "the piped input")
        yield from text.split("\n")
        return
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    completer = WordCompleter(list(_HELP), sentence=True)
    editor: PromptSession[str] = PromptSession(
        "> ",
        key_bindings=keys,
        completer=completer,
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
