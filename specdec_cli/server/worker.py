"""The thread that steps the pool. It checks nothing and waits for no client: what it generates is queued."""

import asyncio
import contextlib
import queue
import threading
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from ..api.failures import as_failure
from ..api.isolation import attempt
from ..api.logprobs import Logprob
from ..api.pool import Pool
from ..api.reply import Reply, joined_spans
from ..api.request import Request
from ..api.session import Session
from ..base.errors import Fatal, SpecdecError

_FAILURES_BEFORE_A_TRIAL = 3  # steps in a row in which every reply failed


class Update(NamedTuple):
    """What a round added to one choice."""

    choice: int
    text: str
    thinking: str
    call_text: str  # all so far
    logprobs: list[Logprob]
    finished: bool


class Job:
    """The replies of one request. Create it in the event loop."""

    def __init__(self, replies: list[Reply], stream: bool) -> None:
        self.replies = replies
        self.cancelled = False
        self._stream = stream
        self._events: asyncio.Queue[Update | SpecdecError] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._logprobs_sent = [0] * len(replies)

    async def updates(self) -> AsyncIterator[Update]:
        """They come until every choice has finished. The failure of any choice is raised."""
        unfinished = len(self.replies)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, SpecdecError):
                raise event
            if event.finished:
                unfinished -= 1
            yield event

    def report(self, reply: Reply) -> None:
        """The engine's thread calls this after each of the reply's rounds."""
        attempt(reply, partial(self._post_update, reply), None)
        if reply.failure:
            self._post(reply.failure)

    def _post_update(self, reply: Reply) -> None:
        spans = [span for round_ in reply.unseen for spans in round_.spans for span in spans]
        reply.unseen.clear()
        finished = reply.finish_reason is not None
        if not (self._stream or finished):
            return
        choice = self.replies.index(reply)
        text = joined_spans(spans, thinking=False)
        thinking = joined_spans(spans, thinking=True)
        logprobs = reply.logprobs[self._logprobs_sent[choice] :]
        self._logprobs_sent[choice] = len(reply.logprobs)
        self._post(Update(choice, text, thinking, reply.call_text, logprobs, finished))

    def _post(self, event: Update | SpecdecError) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)


class Worker:
    """If its thread ends by itself, `failure` says why, and the server must end too."""

    def __init__(self, session: Session, pool: Pool, trial: Request) -> None:
        """`trial` is a short request that any working model answers.

        It is the first to run, as that one makes the caches, which a client should not wait for. It runs
        on the same thread as all others. Each thread that runs a pass keeps an OpenMP team, and with more
        of those threads than cores, they sleep at every barrier.
        """
        self.failure: SpecdecError | None = None
        self._session = session
        self._pool = pool
        self._trial = trial
        self._failed_steps = 0
        self._stopping = False
        self._warm = threading.Event()
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._waiting: deque[tuple[Job, Reply]] = deque()
        self._running: dict[Reply, Job] = {}
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def start(self) -> None:
        """Return once it is warm."""
        self._thread.start()
        self._warm.wait()
        if self.failure:
            raise self.failure

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def stop(self) -> None:
        """Safe in a signal handler."""
        self._stopping = True
        self._inbox.put(None)

    def join(self, seconds: float) -> bool:
        """Whether its last pass ended within this time."""
        if self._thread.is_alive():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _work(self) -> None:
        try:
            self._answer_trial()
            self._warm.set()
            while not self._stopping:
                self._take_jobs()
                self._drop_cancelled()
                self._admit()
                self._step()
                # If no request can be answered, the trial's failure ends the server.
                if self._failed_steps >= _FAILURES_BEFORE_A_TRIAL and not self._running:
                    self._answer_trial()
        except BaseException as error:
            self.failure = as_failure(error)
        finally:
            self._warm.set()

    def _answer_trial(self) -> None:
        reply = self._session.new_reply(self._trial)
        self._pool.add(reply)
        reply.wait()
        self._failed_steps = 0

    def _take_jobs(self) -> None:
        must_wait = not (self._running or self._waiting)
        while must_wait or not self._inbox.empty():
            must_wait = False
            if job := self._inbox.get():
                self._waiting += ((job, reply) for reply in job.replies)

    def _drop_cancelled(self) -> None:
        for reply, job in list(self._running.items()):
            if job.cancelled:
                self._forget(reply)
        self._waiting = deque((job, reply) for job, reply in self._waiting if not job.cancelled)

    def _admit(self) -> None:
        while self._waiting and len(self._pool) < self._pool.slots:
            job, reply = self._waiting.popleft()
            self._running[reply] = job
            attempt(reply, partial(self._pool.add, reply), None)
            if reply.failure:
                self._report(reply)

    def _step(self) -> None:
        try:
            changed = self._pool.step() if self._running else []
        except Fatal:
            raise
        except Exception as error:
            # The pool has ended the replies of the pass. No signal raises here, so it is a fault of ours.
            changed = [reply for reply in self._running if reply.ended]
            if not changed:
                raise
            for reply in changed:
                if reply.failure:
                    reply.failure = as_failure(error)
        if changed:
            self._failed_steps = self._failed_steps + 1 if all(reply.failure for reply in changed) else 0
        for reply in changed:
            self._report(reply)

    def _report(self, reply: Reply) -> None:
        if isinstance(reply.failure, Fatal):
            raise reply.failure
        self._running[reply].report(reply)
        if reply.ended:
            self._forget(reply)

    def _forget(self, reply: Reply) -> None:
        self._pool.cancel(reply)
        del self._running[reply]
