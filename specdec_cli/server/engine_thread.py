"""The thread that steps the pool. It checks nothing and waits for no client: what it generates is queued."""

import queue
import threading
from collections import deque
from functools import partial

from ..api.failures import as_failure
from ..api.isolation import attempt
from ..api.pool import Pool
from ..api.reply import Reply
from ..api.request import Request
from ..api.session import Session
from ..base.errors import Fatal, SpecdecError
from .reply_group import ReplyGroup

_FAILURES_BEFORE_A_TRIAL = 3  # steps in a row in which every reply failed


class EngineThread:
    """If its thread ends by itself, `failure` says why, and the server must end too."""

    def __init__(self, session: Session, pool: Pool, trial: Request) -> None:
        """`trial` is a short request that any working model answers.

        The trial runs first, because the first request makes the caches and no client should wait for that.
        It must run on this thread too. Each thread that runs a pass keeps a team of OpenMP threads, and once
        those outnumber the cores, they sleep at every barrier.
        """
        self.failure: SpecdecError | None = None
        self._session = session
        self._pool = pool
        self._trial = trial
        self._failed_steps = 0
        self._stopping = False
        self._warm = threading.Event()
        self._inbox: queue.SimpleQueue[ReplyGroup | None] = queue.SimpleQueue()
        self._waiting: deque[tuple[ReplyGroup, Reply]] = deque()
        self._running: dict[Reply, ReplyGroup] = {}
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def start(self) -> None:
        """Start the thread, and return once it has answered the trial."""
        self._thread.start()
        self._warm.wait()
        if self.failure:
            raise self.failure

    def submit(self, group: ReplyGroup) -> None:
        self._inbox.put(group)

    def stop(self) -> None:
        """Ask the thread to end after its current pass. A signal handler may call this."""
        self._stopping = True
        self._inbox.put(None)

    def join(self, seconds: float) -> bool:
        """Wait for the thread to end, and return whether it did within this time."""
        if self._thread.is_alive():
            self._thread.join(seconds)
        return not self._thread.is_alive()

    def _work(self) -> None:
        try:
            self._answer_trial()
            self._warm.set()
            while not self._stopping:
                self._take_groups()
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

    def _take_groups(self) -> None:
        """Queue the replies of all new requests. With nothing to do, sleep until one comes."""
        if not (self._running or self._waiting):
            self._take_group()
        while not self._inbox.empty():
            self._take_group()

    def _take_group(self) -> None:
        group = self._inbox.get()
        if group is not None:  # None only wakes the thread, so that it can stop.
            self._waiting.extend((group, reply) for reply in group.replies)

    def _drop_cancelled(self) -> None:
        for reply, group in list(self._running.items()):
            if group.cancelled:
                self._forget(reply)
        self._waiting = deque((group, reply) for group, reply in self._waiting if not group.cancelled)

    def _admit(self) -> None:
        while self._waiting and len(self._pool) < self._pool.slots:
            group, reply = self._waiting.popleft()
            self._running[reply] = group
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
            all_failed = all(reply.failure for reply in changed)
            self._failed_steps = self._failed_steps + 1 if all_failed else 0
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
