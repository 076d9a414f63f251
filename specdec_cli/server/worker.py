"""The thread that steps the engine. It never waits for a client: what it generates goes into queues."""

import asyncio
import contextlib
import queue
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..api.logprobs import Logprob
from ..api.pool import Pool
from ..api.reply import Reply, joined_spans
from ..base.errors import DeviceLost, SpecdecError
from ..text.calls import ToolCall
from .errors import ApiError

_STOPPING = "the server is shutting down"


class Update(NamedTuple):
    """What a round added to one choice."""

    choice: int
    text: str
    thinking: str
    calls: list[ToolCall]  # all so far
    logprobs: list[Logprob]
    finished: bool


class Job:
    """The replies of one request. Create it in the event loop."""

    def __init__(self, replies: list[Reply], stream: bool) -> None:
        self.replies, self.cancelled = replies, False
        self.events: asyncio.Queue[Update | ApiError] = asyncio.Queue()
        self._stream, self._loop, self._logprobs = stream, asyncio.get_running_loop(), [0] * len(replies)

    def post(self, event: Update | ApiError) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self.events.put_nowait, event)

    def report(self, reply: Reply) -> None:
        choice, finished = self.replies.index(reply), bool(reply.finish_reason)
        spans = [span for each in reply.unseen for spans in each.spans for span in spans]
        reply.unseen.clear()
        if reply.failure:
            self.post(ApiError(400, str(reply.failure)))
        elif reply.problem and reply.finish_reason == "eos":  # a cut one says so by its finish reason
            self.post(ApiError(422, reply.problem, code="invalid_output"))
        elif self._stream or finished:
            text, thinking = joined_spans(spans, thinking=False), joined_spans(spans, thinking=True)
            logprobs, self._logprobs[choice] = reply.logprobs[self._logprobs[choice] :], len(reply.logprobs)
            self.post(Update(choice, text, thinking, reply.tool_calls, logprobs, finished))


class Worker:
    def __init__(self, pool: Pool, complain: Callable[[str], None]) -> None:
        self._pool, self._complain, self._stopping = pool, complain, False
        self.failure: DeviceLost | None = None  # after which nothing can be answered
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting: deque[tuple[Job, Reply]] = deque()
        self._running: dict[Reply, Job] = {}

    @contextlib.contextmanager
    def working(self, warm_up: Reply) -> Iterator[None]:
        """The first reply makes the caches, which a client should not wait for.

        It runs on the same thread as all others. Each thread that runs a pass keeps an OpenMP team, and with
        more of those threads than cores, they sleep at every barrier.
        """
        with ThreadPoolExecutor(1, "engine") as thread:
            thread.submit(self._finish, warm_up).result()
            thread.submit(self._work)
            try:
                yield
            finally:
                self.stop()

    def submit(self, job: Job) -> None:
        if self._stopping:
            raise ApiError(503, _STOPPING)
        self._inbox.put(job)

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True
        self._inbox.put(None)

    def _finish(self, reply: Reply) -> None:
        self._pool.add(reply)
        while len(self._pool):
            self._pool.step()
        if reply.failure:
            raise reply.failure

    def _work(self) -> None:
        while not self._stopping:
            self._take_jobs(wait=not (self._running or self._waiting))
            try:
                self._step()
            except DeviceLost as error:
                self.failure, self._stopping = error, True
            except Exception as error:  # only the kind is told, since another's message may quote a prompt
                cause = str(error) if isinstance(error, SpecdecError) else type(error).__name__
                self._complain(f"A pass failed, and with it {len(self._running)} replies: {cause}")
                for reply, job in self._running.items():
                    self._pool.cancel(reply)
                    job.post(ApiError(500, f"the pass failed: {cause}"))
                self._running = {}
        self._take_jobs(wait=False)
        for job in {*self._running.values(), *(job for job, _ in self._waiting)}:
            job.post(ApiError(503, _STOPPING))

    def _take_jobs(self, wait: bool) -> None:
        while wait or not self._inbox.empty():
            job, wait = self._inbox.get(), False
            self._waiting += ((job, reply) for reply in job.replies) if job else ()

    def _step(self) -> None:
        for reply in [reply for reply, job in self._running.items() if job.cancelled]:
            self._pool.cancel(reply)
            del self._running[reply]
        self._waiting = deque(each for each in self._waiting if not each[0].cancelled)
        while self._waiting and len(self._pool) < self._pool.slots:
            job, reply = self._waiting.popleft()
            self._running[reply] = job
            self._pool.add(reply)
        for reply in self._pool.step() if self._running else ():
            self._running[reply].report(reply)
            if reply.finish_reason or reply.failure:
                del self._running[reply]
