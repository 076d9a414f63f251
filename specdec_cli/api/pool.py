"""The one way to drive an engine: replies join, share passes and leave. One reply is a pool of one."""

from functools import partial
from time import perf_counter

from ..base.errors import Fatal, SpecdecError
from ..base.reporting import Reporter
from ..engine.engine import Engine
from ..engine.sequence import Sequence
from ..loading.engines import EngineOptions, Engines
from .failures import as_failure
from .isolation import attempt, isolate
from .model_lock import ModelLock
from .reply import Reply
lazy from .prompt_cache import PromptCache

_LONG_PROMPT_TOKENS = 64  # Progress is reported only while more of a prompt than this is left.


class Pool:
    """A session has one pool at a time, and opening the next one ends it."""

    def __init__(
        self, engines: Engines, lock: ModelLock, reporter: Reporter, options: EngineOptions, reuse: bool
    ) -> None:
        """Without `reuse`, there must be one slot, and each reply starts as it would in a new session."""
        self.slots = options.slots
        self._engines = engines
        self._lock = lock
        self._reporter = reporter
        self._options = options
        self._reuse = reuse
        self._engine = self._new_engine()
        self._replies: dict[Sequence, Reply] = {}  # those that have not ended
        self._prompt_caches: dict[Reply, PromptCache] = {}  # to be read before the next pass
        self._ended_by: SpecdecError | None = None

    def __len__(self) -> int:
        return len(self._replies)

    def add(self, reply: Reply, prompt_cache: PromptCache | None = None) -> None:
        """A prompt cache needs a free slot, so give one only while no other reply is running."""
        with self._lock.working():
            self._check_open()
            if not self._reuse:
                self._engines.empty_caches()
                self._engine = self._new_engine()
            isolate(reply)
            reply.pool = self
            self._replies[reply.sequence] = reply
            if prompt_cache:
                self._prompt_caches[reply] = prompt_cache
            self._engine.add(reply.sequence)

    def cancel(self, reply: Reply) -> None:
        with self._lock.working():
            if reply.sequence in self._replies:
                self._remove(reply, SpecdecError("this reply cannot go on, because it was cancelled"))

    def step(self) -> list[Reply]:
        """Run one pass, and return the replies that got a round or failed.

        This is where each failure gets its owner:

        - One in a reply's own work, such as its constraint or its text, ends that reply.
        - A failed pass ends the replies that were in it. Those that were waiting go on.
        - A `Fatal` error ends every reply and the pool, and is raised.
        - Any other exception may come from the caller's signal handler. It ends the replies in the pass,
          and is raised unchanged.
        """
        with self._lock.working():
            self._check_open()
            replies = list(self._replies.values())
            advanced: list[Reply] = []
            try:
                if replies:
                    advanced = self._advance()
            except Fatal as error:
                self.end(error)
                raise
            except (SpecdecError, MemoryError) as error:
                self._fail_pass(as_failure(error))
            except BaseException:
                cause = "this reply cannot go on, because an exception interrupted it"
                self._fail_pass(SpecdecError(cause, "generate it again"))
                raise
            for reply in replies:
                if reply.ended:
                    self._remove(reply)
            return [reply for reply in replies if reply.failure or reply in advanced]

    def end(self, error: SpecdecError) -> None:
        """Fail every reply, and all later calls, with this error. The caller holds the lock."""
        self._ended_by = self._ended_by or error
        for reply in self._replies.values():
            if not reply.ended:
                reply.fail(error)
        for reply in list(self._replies.values()):
            self._remove(reply)

    def _advance(self) -> list[Reply]:
        now = perf_counter()
        for reply in self._replies.values():
            # A reply's clock starts again at each step until it has a slot, so that waiting does not count.
            if not reply.started_at or reply.sequence.slot < 0:
                reply.started_at = now
        self._report_unread_prompt()
        self._read_prompt_caches()
        advanced = []
        for sequence, round_ in self._engine.step().items():
            reply = self._replies[sequence]
            attempt(reply, partial(reply.take, round_), None)
            advanced.append(reply)
        return advanced

    def _read_prompt_caches(self) -> None:
        while self._prompt_caches:
            reply, prompt_cache = self._prompt_caches.popitem()
            prompt_cache.prepare(self._engines.cache, reply.sequence, self._report_prefill)

    def _fail_pass(self, error: SpecdecError) -> None:
        """After an exception, the engine needs every sequence removed. The waiting ones are added again."""
        replies = list(self._replies.values())
        in_pass = [reply for reply in replies if reply.sequence.slot >= 0]
        if not in_pass:  # The failure came while the first was being given a slot.
            in_pass = replies[:1]
        for reply in in_pass:
            self._remove(reply, error)
        for sequence in self._replies:
            self._engine.remove(sequence)
            self._engine.add(sequence)

    def _remove(self, reply: Reply, failure: SpecdecError | None = None) -> None:
        if failure and not reply.ended:
            reply.fail(failure)
        self._prompt_caches.pop(reply, None)
        if reply.sequence not in self._replies:
            return
        del self._replies[reply.sequence]
        try:
            self._engine.remove(reply.sequence)
        except Exception as error:
            if self._ended_by:
                return
            # The reply's slot is now in an unknown state, and other replies may share its cells.
            fatal = error if isinstance(error, Fatal) else Fatal(as_failure(error).cause)
            self.end(fatal)
            raise fatal from error

    def _check_open(self) -> None:
        if self._ended_by:
            raise self._ended_by

    def _new_engine(self) -> Engine:
        return self._engines.new(self._options, self._report_prefill)

    def _report_unread_prompt(self) -> None:
        if not self._options.shows_progress:
            return
        cache = self._engines.cache
        for sequence in self._replies:
            if not sequence.started:
                if sequence.slot < 0:
                    done = cache.reusable(sequence.tokens, sequence.owner)
                else:
                    done = cache.length(sequence.slot)
                self._report_prefill(done, len(sequence.tokens))

    def _report_prefill(self, done: int, total: int) -> None:
        if self._options.shows_progress and total - done > _LONG_PROMPT_TOKENS:
            self._reporter.progress("Reading the prompt", done, total)
