"""`specdec chat`."""

import difflib
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...api.reply import Reply
from ...api.request import Request
from ...api.session import Session, open_session
from ...base.errors import DeviceLost, SpecdecError
from ...engine.noise import seed_or_random
from ...engine.sampling import Sampling
from ...models.discovery import name_of
from ...models.file import typed_path
from ...text.conversation_file import read_conversation, save_new
from ..arguments.flags import as_flag
from ..arguments.options import Machine, View, Watching
from ..conversation import Conversation
from ..terminal import editor
from ..terminal.console import ConsoleReporter, remark, reporting, say
from ..terminal.live import show_reply
from ..terminal.summary import plural, print_summary, summary_line
from ..trace import Trace, open_trace

_HELP = {
    "/clear": "start again",
    "/regen": "answer the last message anew",
    "/think": "on or off, for a reasoning model",
    "/set": "NAME VALUE changes an option, such as temp; alone, it lists them",
    "/stats": "show the last answer's figures and how full the context is",
    "/save": "FILE writes the conversation as JSON",
    "/load": "FILE goes on with a saved conversation",
    "/exit": "leave, as Ctrl-D does",
}
_KEYS = "Ctrl-C stops an answer, and Alt-Enter starts a new line."
_SETTINGS: dict[str, Callable[[str], Any]] = {name: type(value) for name, value in vars(Sampling()).items()}
_SETTINGS |= {"seed": int, "max_tokens": int, "relaxed": float, "system": str}
_SWITCH = {"on": True, "true": True, "off": False, "false": False, "default": None}


def chat(
    models: tuple[str | None, str | None],
    plain: bool,
    request: Request,
    session_path: Path | None,
    watching: Watching,
    machine: Machine,
) -> None:
    conversation = Conversation(session_path)
    with (
        reporting(machine.verbose) as reporter,
        open_session(*models, plain=plain, reporter=reporter, **machine.setup()) as session,
    ):
        session.submit(replace(request, prompt="Hello"))  # bad options fail now, not after the first message
        with open_trace(watching.trace) as trace:
            reporter.remark(f"{name_of(session.target.file)} · /help lists the commands")
            if messages := conversation.messages(None):
                remark(f"Going on with {session_path}, which has {plural(len(messages), 'message')}.")
            Chat(session, conversation, request, reporter, watching, trace).hold()


class Chat:
    def __init__(
        self,
        session: Session,
        conversation: Conversation,
        options: Request,
        reporter: ConsoleReporter,
        watching: Watching,
        trace: Trace | None,
    ) -> None:
        self._session, self._conversation, self._reporter, self._trace = (
            session,
            conversation,
            reporter,
            trace,
        )
        self._watching = replace(watching, view=watching.view or View.MARKDOWN)
        options = options.with_options_of(session.target.file.modelfile)
        self._options = replace(options, seed=seed_or_random(options.seed))
        self._asked, self._answered = "", False  # the last message sent, and whether it got an answer
        self._last: Reply | None = None

    def hold(self) -> None:
        for line in editor.lines(list(_HELP)):
            name, _, argument = line.strip().partition(" ")
            try:
                if name in ("/exit", "/quit", "/bye"):
                    break
                if name.startswith("/") and (name[1:].isalpha() or name == "/?") and "\n" not in line.strip():
                    self._command(name, argument.strip())
                elif name:
                    self._answer(line)
            except DeviceLost as error:  # it stays, so that the conversation can be saved
                say(f"{error.worded(as_flag)}. /save keeps the conversation.", "red")
            except SpecdecError as error:
                say(error.worded(as_flag), "red")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                remark("Stopped.")
        if self._conversation.unsaved:
            raise SpecdecError(
                "the last turns could not be added to the session's file; the earlier are there"
            )

    def _command(self, name: str, argument: str) -> None:
        match name:
            case "/clear":
                self._turn_to(Conversation(None), "The conversation is cleared.")
            case "/regen" if self._asked:
                self._answer(self._asked, again=self._answered)
            case "/stats" if self._last:
                self._print_statistics(self._last)
            case "/regen" | "/stats":
                raise SpecdecError("Nothing has been answered yet.")
            case "/set" if argument in ("think", "nothink"):  # as in Ollama
                self._think("on" if argument == "think" else "off")
            case "/set":
                self._set(*argument.partition(" ")[::2])
            case "/think":
                self._think(argument or "on")
            case "/nothink":
                self._think("off")
            case "/save" | "/load" if not argument:
                raise SpecdecError(f"Type {name} FILE.")
            case "/save":
                self._save(typed_path(argument.strip("'\"")))
            case "/load":
                messages = read_conversation(typed_path(argument.strip("'\"")))
                if any(each["role"] == "system" for each in messages[:1]):
                    self._options = replace(self._options, system=None)
                self._turn_to(Conversation.of(messages), f"Loaded {plural(len(messages), 'message')}.")
            case "/help" | "/?":
                for line in (*(f"{command:7} {meaning}" for command, meaning in _HELP.items()), _KEYS):
                    say(line)
            case _:
                similar = "".join(
                    f"Did you mean {each}? " for each in difflib.get_close_matches(name, _HELP, 1)
                )
                raise SpecdecError(f"Unknown command {name}. {similar}/help lists the commands.")

    def _answer(self, text: str, again: bool = False) -> None:
        session, conversation = self._session, self._conversation
        try:
            request = conversation.request(self._options, text, again)
            self._last = reply = session.submit(request)
        except SpecdecError as error:
            cause = error.worded(as_flag)
            raise SpecdecError(f"Not sent: {cause}. The conversation is kept; /save it, or /clear.") from None
        # Regenerated and cleared replies count too, so that none repeats another's noise.
        self._options = replace(self._options, reply_number=request.reply_number + 1)
        try:
            show_reply(session, reply, self._reporter, self._watching, self._trace)
            print_summary(session, reply)
            if reply.misfit:
                say(f"Not valid: {reply.misfit.worded(as_flag)}.", "yellow")
        finally:
            self._asked, self._answered = text, again or bool(reply.text)
            if reply.text:  # an answer that was stopped stays as far as it got
                conversation.add(text, reply.text, self._options.system, again)
            else:
                say("With no answer, the message is not added to the conversation; /regen sends it again.")

    def _turn_to(self, conversation: Conversation, news: str) -> None:
        if file := self._conversation.file:
            news += f" {file.path} stays as it is, and gets no more turns."
        self._conversation, self._asked, self._last = conversation, "", None
        say(news)

    def _print_statistics(self, reply: Reply) -> None:
        used = reply.prompt_tokens + len(reply.token_ids)
        say(summary_line(reply).plain)
        say(
            f"Read {reply.prompt_tokens - reply.cached_tokens} new of {reply.prompt_tokens} prompt tokens · "
            f"context {used:,} of {self._session.target.limit:,}"
        )

    def _think(self, switch: str) -> None:
        if switch.lower() not in _SWITCH:
            raise SpecdecError("Type /think on, or /think off.")
        self._options = replace(self._options, think=_SWITCH[switch.lower()])
        say(
            {True: "Thinking is on.", False: "Thinking is off.", None: "The model decides."}[
                self._options.think
            ]
        )

    def _set(self, name: str, text: str) -> None:
        name = name.lstrip("-").replace("-", "_").replace("temperature", "temp")
        if name == "think":
            return self._think(text)
        if name in _SETTINGS and text:
            try:
                value = None if text == "default" and name != "seed" else _SETTINGS[name](text)
            except ValueError:
                raise SpecdecError(f"{name} takes a number, not {text}.") from None
            value = "" if name == "system" and value is None else value  # None would keep a file's
            self._options = replace(self._options, **{name: value})  # type: ignore[arg-type]
        elif name:
            raise SpecdecError(f"Type /set NAME VALUE, with one of: {', '.join(_SETTINGS)}.")
        values = vars(self._options) | vars(self._session.sampling(self._options))
        return say(" · ".join(f"{each} {values[each]}" for each in _SETTINGS if each == name or not name))

    def _save(self, path: Path) -> None:
        try:
            save_new(path, self._conversation.messages(self._options.system))
        except SpecdecError as error:
            raise SpecdecError(f"Not saved: {error.worded(as_flag)}. Name another file.") from None
        say(f"Saved to {path}.")
