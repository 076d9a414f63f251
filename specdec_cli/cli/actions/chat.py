"""The work of `specdec chat`."""

import difflib
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...api.reply import Reply
from ...api.request import Request
from ...api.session import Session, open_session
from ...base.errors import DeviceLost, SpecdecError
from ...base.options import declarations, other_names
from ...engine.generation import GenerationOptions
from ...engine.noise import seed_or_random
from ...models.discovery import name_of
from ...models.file import typed_path
from ...text.conversation_file import read_conversation, save_new
from ..arguments.options import Machine, View, Watching
from ..conversation import Conversation
from ..error_wording import as_flag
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
# What /set can change, with the type of each.
_KINDS = {name: declared.takes.kind for name, declared in declarations(GenerationOptions).items()}
_KINDS["system"] = str
_THINKING_NEWS = {True: "Thinking is on.", False: "Thinking is off.", None: "The model decides."}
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
        open_session(*models, plain=plain, reporter=reporter, **machine.setup) as session,
    ):
        session.submit(replace(request, prompt="Hello"))  # bad options fail now, not after the first message
        with open_trace(watching.trace) as trace:
            reporter.remark(f"{name_of(session.target.file)} · /help lists the commands")
            messages = conversation.messages(None)
            if messages:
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
        self._session = session
        self._conversation = conversation
        self._reporter = reporter
        self._trace = trace
        self._watching = replace(watching, view=watching.view or View.MARKDOWN)
        options = options.with_options_of(session.target.file.modelfile)
        self._options = replace(options, seed=seed_or_random(options.seed))
        self._asked = ""  # the last message that was sent
        self._answered = False  # whether it got an answer
        self._last: Reply | None = None

    def hold(self) -> None:
        for line in editor.lines(list(_HELP)):
            name, _, argument = line.strip().partition(" ")
            try:
                if name in ("/exit", "/quit", "/bye"):
                    break
                is_command = name.startswith("/") and (name[1:].isalpha() or name == "/?")
                if is_command and "\n" not in line.strip():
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
                option, _, value = argument.partition(" ")
                self._set(option, value)
            case "/think":
                self._think(argument or "on")
            case "/nothink":
                self._think("off")
            case "/save" | "/load" if not argument:
                raise SpecdecError(f"Type {name} FILE.")
            case "/save":
                self._save(typed_path(argument.strip("'\"")))
            case "/load":
                self._load(typed_path(argument.strip("'\"")))
            case "/help" | "/?":
                for command, meaning in _HELP.items():
                    say(f"{command:7} {meaning}")
                say(_KEYS)
            case _:
                similar = difflib.get_close_matches(name, _HELP, 1)
                hint = f"Did you mean {similar[0]}? " if similar else ""
                raise SpecdecError(f"Unknown command {name}. {hint}/help lists the commands.")

    def _answer(self, text: str, again: bool = False) -> None:
        session = self._session
        conversation = self._conversation
        try:
            request = conversation.request(self._options, text, again)
            reply = session.submit(request)
        except SpecdecError as error:
            cause = error.worded(as_flag)
            raise SpecdecError(f"Not sent: {cause}. The conversation is kept; /save it, or /clear.") from None
        self._last = reply
        # Regenerated and cleared replies count too, so that none repeats another's noise.
        self._options = replace(self._options, reply_number=request.reply_number + 1)
        try:
            show_reply(session, reply, self._reporter, self._watching, self._trace)
            print_summary(session, reply)
            if reply.misfit:
                say(f"Not valid: {reply.misfit.worded(as_flag)}.", "yellow")
        finally:
            self._asked = text
            self._answered = again or bool(reply.text)
            if reply.text:  # an answer that was stopped stays as far as it got
                conversation.add(text, reply.text, self._options.system, again)
            else:
                say("With no answer, the message is not added to the conversation; /regen sends it again.")

    def _turn_to(self, conversation: Conversation, news: str) -> None:
        if self._conversation.file:
            news += f" {self._conversation.file.path} stays as it is, and gets no more turns."
        self._conversation = conversation
        self._asked = ""
        self._last = None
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
        say(_THINKING_NEWS[self._options.think])

    def _set(self, typed_name: str, text: str) -> None:
        name = typed_name.lstrip("-").replace("-", "_")
        name = other_names(GenerationOptions).get(name, name)
        if name == "think":
            self._think(text)
        elif not name:
            self._show_options(list(_KINDS))
        elif name in _KINDS and text:
            changes = {name: _option_value(name, text)}
            self._options = replace(self._options, **changes)
            self._show_options([name])
        else:
            raise SpecdecError(f"Type /set NAME VALUE, with one of: {', '.join(_KINDS)}.")

    def _show_options(self, names: list[str]) -> None:
        values = vars(self._options) | vars(self._session.sampling(self._options))
        say(" · ".join(f"{name} {values[name]}" for name in names))

    def _load(self, path: Path) -> None:
        messages = read_conversation(path)
        if messages and messages[0]["role"] == "system":
            self._options = replace(self._options, system=None)
        self._turn_to(Conversation.of(messages), f"Loaded {plural(len(messages), 'message')}.")

    def _save(self, path: Path) -> None:
        try:
            save_new(path, self._conversation.messages(self._options.system))
        except SpecdecError as error:
            raise SpecdecError(f"Not saved: {error.worded(as_flag)}. Name another file.") from None
        say(f"Saved to {path}.")


def _option_value(name: str, text: str) -> Any:
    if text == "default" and name == "system":
        return ""  # None would keep the system message of the session's file.
    if text == "default" and name != "seed":  # A conversation always has a seed.
        return None
    try:
        return _KINDS[name](text)
    except ValueError:
        raise SpecdecError(f"{name} takes a number, not {text}.") from None
