"""The work of `specdec chat`. Its parts are in `cli/chatting/`."""

import difflib
import sys
from dataclasses import replace
from pathlib import Path

from ...api.request import Request
from ...api.session import Session, open_session
from ...base.errors import DeviceLost, SpecdecError
from ...engine.noise import seed_or_random
from ...models.discovery import name_of
from ...text.conversation_file import read_conversation, save_new
from ...text.messages import opening_words
from ...text.reading import joined
from ..arguments.options import Machine, View, Watching
from ..chatting.answer import Answer
from ..chatting.files import Attachment, named_path, read_attachment
from ..chatting.options import with_setting, with_thinking
from ..chatting.recap import questions_among, show_exchange
from ..context_window import ContextWindow
from ..conversation import Conversation
from ..error_wording import as_flag
from ..terminal import summary
from ..terminal.console import ConsoleReporter, remark, reporting, say, warn
from ..terminal.editor import Editor
from ..terminal.live import show_replies
from ..terminal.summary import plural
from ..trace import Trace, open_trace

_HELP = {
    "/undo": "take back the last message and its answer",
    "/regen": "answer the last message anew",
    "/file": "FILE sends a text file with your next message",
    "/clear": "start again",
    "/think": "on or off, for a reasoning model",
    "/set": "NAME VALUE changes an option, such as temp; alone, it lists them",
    "/stats": "show the last answer's figures and how full the context is",
    "/save": "FILE writes the conversation as JSON",
    "/load": "FILE goes on with a saved conversation",
    "/exit": "leave, as Ctrl-D does",
}
_TAKING_A_FILE = ("/file", "/save", "/load")
_EXITS = ("/exit", "/quit", "/bye")
_KEYS = (
    'Put """ around a message of several lines, or start a new line with Alt-Enter. '
    "The up arrow brings back earlier messages, and Ctrl-C stops an answer."
)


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
        self._view = watching.view or View.MARKDOWN
        self._watching = replace(watching, view=self._view)
        options = options.with_options_of(session.target.file.modelfile)
        self._options = replace(options, seed=seed_or_random(options.seed))
        self._window = ContextWindow(session.encode, session.tokenizer, session.target.limit)
        self._editor = Editor({name: name in _TAKING_A_FILE for name in _HELP})
        self._attachments: list[Attachment] = []  # They wait for the next message.
        self._unanswered = ""  # the last message, if it got no answer
        self._turns_left_out = 0  # as the user was last told
        self._last: Answer | None = None

    def hold(self) -> None:
        self._take_up()
        for text, is_command in self._editor:
            name, _, argument = text.strip().partition(" ")
            if is_command and name in _EXITS:
                break
            try:
                if is_command:
                    self._command(name, argument.strip())
                else:
                    self._send(text)
            except DeviceLost as error:  # it stays, so that the conversation can be saved
                say(f"{error.worded(as_flag)}. /save keeps the conversation.", "red")
            except SpecdecError as error:
                say(error.worded(as_flag), "red")
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                remark("Stopped.")
        self._drop_attachments()
        if self._conversation.unsaved:
            raise SpecdecError(
                "the last turns could not be added to the session's file; the earlier are there"
            )

    def _command(self, name: str, argument: str) -> None:
        if name in _TAKING_A_FILE and not argument:
            raise SpecdecError(f"Type {name} FILE.")
        match name:
            case "/clear" | "/undo" | "/regen" if argument:
                raise SpecdecError(f"Type {name} alone.")
            case "/clear":
                self._turn_to(Conversation(None), "The conversation is cleared.")
            case "/undo":
                self._undo()
            case "/regen" if self._unanswered:
                self._answer(self._unanswered)
            case "/regen" if self._conversation.latest:
                self._answer("", again=True)
            case "/stats" if self._last:
                self._print_statistics(self._last)
            case "/regen" | "/stats":
                raise SpecdecError("Nothing has been answered yet.")
            case "/set":
                self._options = with_setting(self._options, argument, self._session)
            case "/think":
                self._options = with_thinking(self._options, argument or "on")
            case "/nothink":
                self._options = with_thinking(self._options, "off")
            case "/file":
                self._attach(argument)
            case "/save":
                self._save(named_path(argument))
            case "/load":
                self._load(named_path(argument))
            case "/help" | "/?":
                for command, meaning in _HELP.items():
                    say(f"{command:7} {meaning}")
                say(_KEYS)
            case _:
                similar = difflib.get_close_matches(name, _HELP, 1)
                hint = f"Did you mean {similar[0]}? " if similar else ""
                raise SpecdecError(f"Unknown command {name}. {hint}/help lists the commands.")

    def _send(self, text: str) -> None:
        self._answer(_after(self._attachments, text), takes_attachments=True)

    def _answer(self, text: str, again: bool = False, takes_attachments: bool = False) -> None:
        conversation = self._conversation
        try:
            request = conversation.request(self._options, text, again)
            answer = Answer(self._session, self._window, request)
        except SpecdecError as error:
            waiting = " /undo takes back the files that wait for it." if self._attachments else ""
            raise SpecdecError(
                f"Not sent: {error.worded(as_flag)}. The conversation is kept.{waiting}"
            ) from None
        if takes_attachments:
            self._attachments = []
        self._last = answer
        # Regenerated and cleared replies count too, so that none repeats another's noise.
        self._options = replace(self._options, reply_number=request.reply_number + 1)
        try:
            self._show(answer)
        finally:
            self._unanswered = "" if again or answer.text else text
            if answer.text:  # an answer that was stopped stays as far as it got
                conversation.add(text, answer.text, self._options.system, again)
            elif again:
                say("With no new answer, the earlier one stays.")
            else:
                say("With no answer, the message is not added to the conversation; /regen sends it again.")

    def _show(self, answer: Answer) -> None:
        self._say_what_left(answer)
        try:
            show_replies(self._session, answer, self._reporter, self._watching, self._trace)
        finally:
            self._say_what_left(answer)  # More may have left while the answer was written.
        remark(summary.short_line(answer.replies))
        summary.print_warnings(answer.replies)
        if misfit := answer.replies[-1].misfit:
            say(f"Not valid: {misfit.worded(as_flag)}.", "yellow")

    def _say_what_left(self, answer: Answer) -> None:
        fitted = answer.fitted
        if fitted.turns_left_out not in (0, self._turns_left_out):
            file = self._conversation.file
            warn(f"{fitted.news} {file.path if file else '/save'} keeps everything.")
        self._turns_left_out = fitted.turns_left_out

    def _attach(self, argument: str) -> None:
        attachment, message = read_attachment(argument)
        attachments = [*self._attachments, attachment]
        try:
            request = self._conversation.request(self._options, _after(attachments, message))
            self._session.encode(self._window.fit(request).request)
        except SpecdecError as error:
            raise SpecdecError(f"{attachment.path} is not added: {error.worded(as_flag)}.") from None
        self._attachments = attachments
        if message:
            self._send(message)
        else:
            lines = plural(len(attachment.text.splitlines()), "line")
            say(f"{attachment.path} ({lines}) goes with your next message.")

    def _drop_attachments(self) -> None:
        for attachment in self._attachments:
            say(f"{attachment.path} is not sent.")
        self._attachments = []

    def _undo(self) -> None:
        """Take back whatever came last: files that wait, a message that got no answer, or an exchange."""
        if self._attachments:
            self._drop_attachments()
        elif self._unanswered:
            say(f"Took back {opening_words(self._unanswered)}.")
            self._unanswered = ""
        else:
            [question] = questions_among(self._conversation.undo())
            self._last = None
            say(f"Took back {opening_words(question)} and its answer.")

    def _turn_to(self, conversation: Conversation, news: str) -> None:
        if self._conversation.file:
            news += f" {self._conversation.file.path} stays as it is, and gets no more turns."
        self._conversation = conversation
        self._unanswered = ""
        self._turns_left_out = 0
        self._last = None
        self._drop_attachments()
        say(news)
        self._take_up()

    def _take_up(self) -> None:
        """Show where the conversation stands, and put its messages under the up arrow."""
        self._editor.remember(questions_among(self._conversation.messages(None)))
        show_exchange(self._conversation.latest, self._view)

    def _print_statistics(self, answer: Answer) -> None:
        for reply in answer.replies:
            say(summary.summary_line(reply).plain)
        last = answer.replies[-1]
        used = last.prompt_tokens + len(last.token_ids)
        say(
            f"Read {last.prompt_tokens - last.cached_tokens} new of {last.prompt_tokens} prompt tokens · "
            f"context {used:,} of {self._session.target.limit:,}"
        )
        if answer.fitted.turns_left_out:
            say(answer.fitted.news)
        summary.print_remarks_on_guesses(self._session, last)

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


def _after(attachments: list[Attachment], text: str) -> str:
    """Return the message with its files before it, as `run --file` puts them."""
    return joined([attachment.text for attachment in attachments], text, raw=False)
