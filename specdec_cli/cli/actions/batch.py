"""The work of `specdec batch`."""

import contextlib
import io
import itertools
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from ...api.batch import Outcome
from ...api.reply import Reply
from ...api.request import Request
from ...api.session import Session, open_session
from ...base.errors import SpecdecError
from ...base.json_text import to_json
from ...base.lines import write_line
from ...text.messages import Message, text_of
from ...text.prompt_list import Entry, listed, read_entries
from ...text.reading import joined, read_argument, read_file
from ...text.table import ID
from ..arguments.options import Machine
from ..error_wording import as_flag
from ..terminal import stdin
from ..terminal.console import ConsoleReporter, err, is_live, remark, reporting
from ..terminal.summary import plural, reply_record
from ..trace import Trace, open_trace

_EXTRA = "extra"  # the key of a record that holds the other keys or columns of its input
_READ_AHEAD = 64  # prompts
_LOGGED_EVERY = 10.0  # seconds, where stderr is no terminal


class _Input:
    """The prompts. A thread of their own reads them, so that a slow writer does not hold up the answers."""

    def __init__(self, paths: list[Path]) -> None:
        if not (paths or stdin.is_piped()):
            raise SpecdecError(
                "there are no prompts; pipe them in, one a line, or name a file with --prompts"
            )
        self.notices: deque[str] = deque()  # The reading thread leaves them for the main one to print.
        self.failure: Exception | None = None
        self._queue: queue.Queue[Entry | Exception | None] = queue.Queue(_READ_AHEAD)
        with contextlib.ExitStack() as opened:
            sources = [self._from_file(path, opened.enter_context(path.open("rb"))) for path in paths]
            if not paths:
                piped = opened.enter_context(stdin.detached())
                sources.append(read_entries(piped, "stdin", self.notices.append))
            arguments = [itertools.chain(*sources), opened.pop_all()]
        threading.Thread(target=self._read, args=arguments, daemon=True).start()

    def has_input(self) -> bool:
        return not self._queue.empty()

    def report_notices(self, reporter: ConsoleReporter) -> None:
        while self.notices:
            reporter.notice(self.notices.popleft())

    def __iter__(self) -> Iterator[Entry]:
        with stdin.announcing_a_wait("Waiting for prompts on stdin; --prompts names a file instead."):
            item = self._queue.get()
        while isinstance(item, Entry):
            yield item
            item = self._queue.get()
        self.failure = item

    def _from_file(self, path: Path, stream: io.BufferedReader) -> Iterator[Entry]:
        entries = read_entries(stream, str(path), self.notices.append)
        # A wrong header should show before the model is loaded. A pipe could keep us waiting here.
        first = list(itertools.islice(entries, 1)) if path.is_file() else []
        return itertools.chain(first, entries)

    def _read(self, entries: Iterator[Entry], opened: contextlib.ExitStack) -> None:
        try:
            with opened:
                for entry in entries:
                    self._queue.put(entry)
        except Exception as error:  # The main thread must hear of any failure, or it waits for ever.
            self._queue.put(error)
        else:
            self._queue.put(None)


class _Progress:
    def __init__(self, session: Session, reporter: ConsoleReporter, trace: Trace | None) -> None:
        self._session = session
        self._reporter = reporter
        self._trace = trace
        self._started = perf_counter()
        self._logged = self._started
        self._tokens = 0
        self.answered = 0
        self.failed = 0

    def watch(self, replies: list[Reply]) -> None:
        for reply in replies:
            for round_, _ in reply.unseen:
                self._tokens += len(round_.picks)
                if self._trace:
                    self._trace.write(round_, reply.statistics.rounds, self._session.tokenizer, reply.number)
        if is_live(err):
            self._reporter.progress(str(self))
        elif perf_counter() - self._logged > _LOGGED_EVERY:
            self._logged = perf_counter()
            remark(str(self))

    def __str__(self) -> str:
        failed = f", {self.failed:,} failed" if self.failed else ""
        speed = self._tokens / (perf_counter() - self._started)
        return f"{self.answered:,} answered{failed} · {plural(self._tokens, 'token')} · {speed:.1f} tokens/s"


def batch(
    instruction: str,
    prompts: list[Path],
    files: list[Path],
    request: Request,
    parallel: int | None,
    models: tuple[str | None, str | None],
    plain: bool,
    trace_path: Path | None,
    machine: Machine,
) -> None:
    started = perf_counter()
    documents = [read_file(file, request.raw) for file in files]
    after = read_argument(instruction, "the prompt", request.raw)
    source = _Input(prompts)
    entries: deque[Entry] = deque()  # those that are read and have no record yet

    def whole_prompts() -> Iterator[str | Sequence[Message] | SpecdecError]:
        for entry in source:
            entries.append(entry)
            yield _surrounded(entry.prompt, documents, after, request.raw)

    with (
        reporting(machine.verbose) as reporter,
        open_session(*models, plain=plain, reporter=reporter, **machine.setup) as session,
        open_trace(trace_path) as trace,
    ):
        load_seconds = perf_counter() - started
        progress = _Progress(session, reporter, trace)
        if parallel not in (None, 1) and not session.shares_passes(request):
            reporter.notice("Here a shared pass could change an answer, so the prompts run one at a time.")
        has_named_extra = False
        outcomes = session.submit_many(whole_prompts(), request, parallel, source.has_input, progress.watch)
        for outcome in outcomes:
            entry = entries.popleft()
            record = _record(session, entry, outcome, load_seconds)
            source.report_notices(reporter)
            if _EXTRA in record and not has_named_extra:
                has_named_extra = True
                names = listed(record[_EXTRA])
                reporter.remark(f'The model does not see {names}; each record keeps them under "{_EXTRA}".')
            if sys.stdout.isatty():
                reporter.clear()
            _write(record, entry, progress.answered + progress.failed)
            if "error" in record:
                progress.failed += 1
            else:
                progress.answered += 1
        source.report_notices(reporter)
        reporter.clear()
        if source.failure:
            raise source.failure
        if progress.answered + progress.failed == 0:
            raise SpecdecError("there are no prompts in the input; give one a line")
        remark(str(progress))
    if progress.failed:
        raise SpecdecError(f'{plural(progress.failed, "line")} failed; see the records with an "error"')


def _surrounded(
    prompt: str | Sequence[Message] | SpecdecError, documents: list[str], after: str, raw: bool
) -> str | Sequence[Message] | SpecdecError:
    """Put the prompt, or the last message of a conversation, between the files and the instruction."""
    if isinstance(prompt, SpecdecError) or not (documents or after):
        return prompt
    if isinstance(prompt, str):
        return joined([*documents, prompt], after, raw)
    *earlier, last = prompt
    if last["role"] != "user":
        earlier.append(last)
        last = {"role": "user", "content": ""}
    return [*earlier, {**last, "content": joined([*documents, text_of(last)], after, raw)}]


def _record(session: Session, entry: Entry, outcome: Outcome, load_seconds: float) -> dict[str, Any]:
    record = {ID: entry.id}
    if isinstance(outcome, Reply):
        record |= vars(reply_record(session, outcome, load_seconds))
    extra = {name: value for name, value in entry.fields.items() if name != ID}
    if extra:
        record[_EXTRA] = extra
    problem = outcome if isinstance(outcome, SpecdecError) else outcome.misfit
    if problem:
        record |= {"line": entry.line, "error": f"{entry.place}: {problem.worded(as_flag)}"}
    return record


def _write(record: dict[str, Any], entry: Entry, records_written: int) -> None:
    try:
        write_line(sys.stdout.fileno(), to_json(record))
    except io.UnsupportedOperation:  # A program that calls us has replaced stdout with an object of its own.
        print(to_json(record), flush=True)
    except BrokenPipeError:  # The reader has all that it wants.
        raise
    except OSError as error:
        raise SpecdecError(
            f"the output cannot be written ({error.strerror}), so the batch stops after "
            f"{plural(records_written, 'whole record')}",
            f"the input from {entry.place} on is not answered",
        ) from None
