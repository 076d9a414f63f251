"""How far a batch has got, and how long the rest will take."""

from time import perf_counter

from ...api.reply import Reply
from ...api.session import Session
from ..terminal.console import ConsoleReporter, err, is_live, remark
from ..terminal.summary import plural
from ..trace import Trace
from .source import Source

_LOGGED_EVERY = 10.0  # seconds, where stderr is no terminal
_ROOM_FOR_SPEED = 100  # columns


class Progress:
    def __init__(
        self, session: Session, source: Source, reporter: ConsoleReporter, trace: Trace | None
    ) -> None:
        self.written = 0  # records, with those of earlier runs
        self.failed = 0
        self._session = session
        self._source = source
        self._reporter = reporter
        self._trace = trace
        self._earlier = 0
        self._ended_replies = 0  # Their records may be waiting behind that of a long one.
        self._tokens = 0
        self._started = perf_counter()
        self._logged = self._started

    def count(self, has_failed: bool) -> None:
        self.written += 1
        if has_failed:
            self.failed += 1

    def start(self) -> None:
        """Start the clock. What has been counted so far is from earlier runs."""
        self._earlier = self.written
        self._started = perf_counter()
        self._logged = self._started

    def watch(self, replies: list[Reply]) -> None:
        for reply in replies:
            if reply.ended:
                self._ended_replies += 1
            for round_, _ in reply.unseen:
                self._tokens += len(round_.picks)
                if self._trace:
                    number = self._earlier + (reply.number or 0)
                    self._trace.write(round_, reply.statistics.rounds, self._session.tokenizer, number)
        if is_live(err):
            status = self._status(with_speed=err.width >= _ROOM_FOR_SPEED)
            self._reporter.progress(status, self.written, self._source.total or 0)
        elif perf_counter() - self._logged > _LOGGED_EVERY:
            self._logged = perf_counter()
            remark(self._status(with_speed=True))

    @property
    def share(self) -> str:
        """The records so far, out of the total if that is known."""
        total = self._source.total
        return (
            plural(self.written, "prompt")
            if total is None
            else f"{self.written:,} of {plural(total, 'prompt')}"
        )

    def summary(self) -> str:
        counts = f"{self.written - self.failed:,} answered"
        if self.failed:
            counts += f", {self.failed:,} failed"
        if self.written == self._earlier:
            return f"{counts}, all by an earlier run"
        if self._earlier:
            counts += f" ({self._earlier:,} by an earlier run)"
        return f"{counts} · {plural(self._tokens, 'token')} · {self._speed()}"

    def _status(self, with_speed: bool) -> str:
        facts = [f"{self.share}, {self.failed:,} failed" if self.failed else self.share]
        if with_speed:
            facts.append(self._speed())
        done_now = max(self._ended_replies, self.written - self._earlier)
        if done_now and self._source.total is not None:
            missing = max(self._source.total - self._earlier - done_now, 0)
            facts.append(f"{readable_time(missing * self._seconds() / done_now)} left")
        return " · ".join(facts)

    def _speed(self) -> str:
        return f"{self._tokens / self._seconds():.1f} tokens/s"

    def _seconds(self) -> float:
        return perf_counter() - self._started


def readable_time(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"
