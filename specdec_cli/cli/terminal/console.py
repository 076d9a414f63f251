"""Standard error as the place for progress, notices and questions."""

import contextlib
import signal
import sys
import textwrap
from collections.abc import Iterator

from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ...base.json_text import to_json
from ...base.reporting import Reporter
from .safe import one_line, printable
lazy from ...llama.binding.library import log

# No markup or highlighting: names and text from users and models stay as they are.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_ANNOUNCED_IN_LOGS = ("Downloading", "Converting", "Compiling", "Timing")
_quiet = False


def set_quiet(quiet: bool) -> None:
    global _quiet
    _quiet = quiet


def is_quiet() -> bool:
    return _quiet


def is_live(console: Console) -> bool:
    """Whether the cursor can be moved."""
    return console.file.isatty() and not console.is_dumb_terminal and not console.legacy_windows


def say(message: str, style: str = "dim") -> None:
    """An error, a warning, or something that was asked for."""
    err.print(wrapped(message, err.width) if is_live(err) else one_line(message), style=style, soft_wrap=True)


def wrapped(text: str, width: int) -> str:
    """Between words. A long name stays in one piece, so that it can be copied."""
    indent = text[: len(text) - len(text.lstrip(" "))]
    return textwrap.fill(
        one_line(text), width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def remark(message: str, style: str = "dim") -> None:
    """What --quiet leaves out."""
    if not _quiet:
        say(message, style)


def warn(text: str) -> None:
    say(text, "yellow")


def print_json(record: object) -> None:
    """Dataclasses become objects."""
    print(to_json(record), flush=True)


class ConsoleReporter(Reporter):
    """A bar on a terminal. In a log, one line for each activity that takes long."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._activity = ""

    def progress(self, activity: str, done: float = 0, total: float = 0) -> None:
        changed, self._activity = activity != self._activity, activity
        if _quiet or not is_live(err):
            if changed and activity.startswith(_ANNOUNCED_IN_LOGS):
                remark(activity)
            return
        if not self._bar:
            self._bar = _new_bar()
            self._bar.start()
        if not self._bar.task_ids:
            self._bar.add_task("", total=None)
        [task] = self._bar.tasks
        task.total = total or None  # `update` cannot go back to a total that is not known
        self._bar.update(task.id, description=one_line(activity), completed=done)

    def notice(self, message: str) -> None:
        self.clear()
        say(message, "yellow")

    def remark(self, message: str) -> None:
        self.clear()
        remark(message)

    def confirm(self, question: str) -> bool:
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            return True
        err.print(f"{question} [Y/n] ", end="")
        answer = sys.stdin.readline()
        return bool(answer) and answer.strip().lower() in ("", "y", "yes")

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextlib.contextmanager
def reporting(verbose: bool = False) -> Iterator[ConsoleReporter]:
    """The part of a command that works. Ctrl-C raises in here, so that the terminal is put back in order."""
    if verbose:
        log.listener = lambda line: print(printable(line), end="", file=sys.stderr)
    reporter = ConsoleReporter()
    # Outside this block, the entry point's handler exits at once. A background job has no handler.
    handler = signal.getsignal(signal.SIGINT)
    exits_at_once = callable(handler) and handler is not signal.default_int_handler
    try:
        if exits_at_once:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        yield reporter
    finally:
        if exits_at_once:
            signal.signal(signal.SIGINT, handler)
        reporter.clear()


def _new_bar() -> Progress:
    label = TextColumn("{task.description}", style="dim", markup=False)
    columns = (label, BarColumn(24), TaskProgressColumn())
    return Progress(*columns, console=err, transient=True, refresh_per_second=4, redirect_stdout=False)
