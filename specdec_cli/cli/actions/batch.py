"""The work of `specdec batch`. Its parts are in `cli/batching/`."""

import contextlib
import io
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from ...api.batch import BatchPrompt, Outcome
from ...api.request import Request
from ...api.session import Session, open_session
from ...base.errors import Fatal, SpecdecError
from ...base.json_text import to_json
from ...base.lines import write_line
from ...base.signals import holding
from ...text.prompt_list import Entry, listed
from ...text.reading import read_argument, read_file
from ..arguments.options import Machine
from ..batching.asking import Asking, Question
from ..batching.progress import Progress
from ..batching.records import ERROR, EXTRA, Record, new_record
from ..batching.source import Source, open_source
from ..terminal.console import ConsoleReporter, remark, reporting, say
from ..terminal.summary import plural
from ..trace import open_trace, refuse_an_input
lazy from ..batching.fingerprint import fingerprint
lazy from ..batching.output import Destination, OutputFile, open_output

_REPORTED_EVERY = 1000  # entries, while the input or an earlier output is looked through


class Task(NamedTuple):
    """What a batch reads, and where it writes."""

    instruction: str
    prompts: list[Path]
    field: str | None
    files: list[Path]
    destination: Destination | None  # None stands for stdout.


def batch(
    task: Task,
    request: Request,
    parallel: int | None,
    models: tuple[str | None, str | None],
    plain: bool,
    trace_path: Path | None,
    machine: Machine,
) -> None:
    started = perf_counter()
    documents = [read_file(file, request.raw) for file in task.files]
    instruction = read_argument(task.instruction, "the prompt", request.raw)
    if task.destination:
        task.destination.check()
    with (
        open_source(
            task.prompts, task.field, needs_a_good_line=bool(task.field or task.destination)
        ) as source,
        reporting(machine.verbose) as reporter,
        open_session(*models, plain=plain, reporter=reporter, **machine.setup) as session,
        open_trace(trace_path) as trace,
        contextlib.ExitStack() as opened,
    ):
        asking = Asking(request, documents, instruction, session.target.file, reporter)
        progress = Progress(session, source, reporter, trace)
        work = _Batch(session, source, asking, progress, reporter, load_seconds=perf_counter() - started)
        if parallel not in (None, 1) and not session.shares_passes(request):
            reporter.notice("Here a shared pass could change an answer, so the prompts run one at a time.")
        # Bad options and an empty input are refused before the output's file is touched.
        outcomes = session.submit_many(work.prompts(), request, parallel, source.has_input, progress.watch)
        if task.destination:
            refuse_an_input("--output", task.destination.path, _model_files(session))
        for index, entry in enumerate(source.preview()):
            if task.destination and not work.output:
                options = fingerprint(session, asking, task.field, machine.setup)
                work.output = opened.enter_context(open_output(task.destination, options))
            work.preview(index, entry)
        work.skip_answered(request.schema)
        work.write_all(outcomes)
        remark(progress.summary())
    if progress.failed:
        raise SpecdecError(f'{plural(progress.failed, "line")} failed; see the records with an "{ERROR}"')


def _model_files(session: Session) -> list[Path]:
    return [shard for model in (session.target, session.draft) if model for shard in model.file.shards]


class _Batch:
    def __init__(
        self,
        session: Session,
        source: Source,
        asking: Asking,
        progress: Progress,
        reporter: ConsoleReporter,
        load_seconds: float,
    ) -> None:
        self.output: OutputFile | None = None
        self._session = session
        self._source = source
        self._asking = asking
        self._progress = progress
        self._reporter = reporter
        self._load_seconds = load_seconds
        self._entries = source.entries()
        self._questions: deque[Question] = deque()  # those that are asked and have no record yet
        self._has_named_extra = False

    def prompts(self) -> Iterator[BatchPrompt]:
        for entry in self._entries:
            question = self._asking.question(entry)
            self._questions.append(question)
            yield question.prompt

    def preview(self, index: int, entry: Entry) -> None:
        if self.output:
            self.output.preview(index, entry)
        if index and index % _REPORTED_EVERY == 0:
            self._reporter.progress(f"Reading the prompts: {index:,}")

    def skip_answered(self, schema: str | None) -> None:
        self._report_notices()
        progress = self._progress
        if self.output:
            for has_failed in self.output.skip_answered(self._source, self._entries, schema):
                progress.count(has_failed)
                if progress.written % _REPORTED_EVERY == 0:
                    self._reporter.progress(
                        f"Checking {self.output.path}", progress.written, self._source.total or 0
                    )
            if progress.written:
                self._reporter.remark(f"{self.output.path} has the records of {progress.share} already.")
        progress.start()

    def write_all(self, outcomes: Iterator[Outcome]) -> None:
        try:
            for outcome in outcomes:
                # This failure is not the prompt's, so it gets no record, and `--resume` answers it.
                if self.output and isinstance(outcome, Fatal):
                    raise outcome
                self._write(outcome)
        except KeyboardInterrupt, Fatal:
            self._reporter.clear()
            say(self._how_to_go_on(), "yellow")
            raise
        self._report_notices()
        self._reporter.clear()
        if self._source.failure:
            raise self._source.failure
        if self._progress.written == 0:
            raise SpecdecError("there are no prompts in the input; give one a line")
        if self.output:
            self.output.finish()

    def _write(self, outcome: Outcome) -> None:
        question = self._questions[0]
        record = new_record(self._session, question, outcome, self._load_seconds)
        self._report_notices()
        self._name_extra(record)
        try:
            with holding():  # Ctrl-C must not come between a record and its count.
                if self.output:
                    self.output.write(question.entry, record)
                else:
                    self._print(record)
                self._questions.popleft()
                self._progress.count(has_failed=ERROR in record)
        except BrokenPipeError:  # The reader has all that it wants.
            raise
        except OSError as error:
            raise self._unwritable(error, question.entry) from None

    def _print(self, record: Record) -> None:
        if sys.stdout.isatty():
            self._reporter.clear()
        try:
            write_line(sys.stdout.fileno(), to_json(record))
        except io.UnsupportedOperation:
            # A program that calls us has replaced stdout with an object of its own.
            print(to_json(record), flush=True)

    def _report_notices(self) -> None:
        while self._source.notices:
            self._reporter.notice(self._source.notices.popleft())

    def _name_extra(self, record: Record) -> None:
        if EXTRA in record and not self._has_named_extra:
            self._has_named_extra = True
            is_table = self.output and self.output.is_table
            keeper = "the output keeps them" if is_table else f'each record keeps them under "{EXTRA}"'
            self._reporter.remark(f"The model does not see {listed(record[EXTRA])}; {keeper}.")

    def _how_to_go_on(self) -> str:
        stopped = f"Stopped after {self._progress.share}."
        if self.output:
            return f"{stopped} To go on with {self.output.path}, run the same command with --resume."
        if self._questions:
            stopped += f" The input from {self._questions[0].entry.place} on is not answered."
        return f"{stopped} A batch with --output FILE can be continued with --resume."

    def _unwritable(self, error: OSError, entry: Entry) -> SpecdecError:
        name = self.output.path if self.output else "the output"
        records = plural(self._progress.written, "whole record")
        cause = f"{name} cannot be written ({error.strerror}), so the batch stops after {records}"
        if self.output:
            return SpecdecError(cause, "make room, and run the same command with --resume")
        return SpecdecError(cause, f"the input from {entry.place} on is not answered")
