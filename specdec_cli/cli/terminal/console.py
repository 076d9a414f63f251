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
from ...base.wording import Option
from .safe import one_line, printable
from .spelling import as_typed
lazy from ...llama.binding.library import log

# No markup or highlighting: names and text from users and models stay as they are.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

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
    """Print an error, a warning or something that was asked for, even with --quiet."""
    text = wrapped(message, err.width) if is_live(err) else one_line(message)
    err.print(text, style=style, soft_wrap=True)


def wrapped(text: str, width: int) -> str:
    """Break the text between words. A long name stays in one piece, so that it can be copied."""
    indent = text[: len(text) - len(text.lstrip(" "))]
    return textwrap.fill(
        one_line(text), width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def remark(message: str, style: str = "dim") -> None:
    """Print a message, unless --quiet was given."""
    if not _quiet:
        say(message, style)


def warn(text: str) -> None:
    say(text, "yellow")


def print_json(record: object) -> None:
    """Print one line of JSON to stdout. Dataclasses become objects."""
    print(to_json(record), flush=True)


class ConsoleReporter(Reporter):
    """Shows progress as a bar on a terminal. In a log, it writes one line for each long activity."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._activity = ""

    def progress(self, activity: str, done: float = 0, total: float = 0) -> None:
        self._activity = activity
        if _quiet or not is_live(err):
            return
        if not self._bar:
            self._bar = _new_bar()
            self._bar.start()
        if not self._bar.task_ids:
            self._bar.add_task("", total=None)
        [task] = self._bar.tasks
        task.total = total or None  # `update` cannot go back to a total that is not known.
        self._bar.update(task.id, description=one_line(activity), completed=done)

    def long_progress(self, activity: str, done: float = 0, total: float = 0) -> None:
        if activity != self._activity and not is_live(err):
            remark(activity)
        self.progress(activity, done, total)

    def notice(self, message: str) -> None:
        self.clear()
        warn(message)

    def remark(self, message: str) -> None:
        self.clear()
        remark(message)

    def confirm(self, question: str) -> bool:
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            return True
        err.print(f"{question} [Y/n] ", end="")
        answer = sys.stdin.readline()
        return bool(answer) and answer.strip().lower() in ("", "y", "yes")

    def spell_option(self, option: Option) -> str:
        return as_typed(option)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


@contextlib.contextmanager
def reporting(verbose: bool = False) -> Iterator[ConsoleReporter]:
    """Yield a reporter for a command's work. In here Ctrl-C raises, so that the terminal is put in order."""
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
