"""A loaded pair with its caches: messages in, replies out."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from ..base.errors import SpecdecError
from ..base.limits import LIMITS
from ..base.reporting import SILENT, Reporter
from ..base.signals import holding
from ..engine.sampling import Sampling
from ..llama.rollback import NONE
from ..loading.engines import Engines, Tester
from ..loading.finding import Reference, find_pair
from ..loading.fitting import Setup
from ..loading.pair import Loaded, load_pair
from ..text.messages import Message
from ..text.prompt import Prompt
from .batch import Outcome, in_order
from .pool import Pool
from .reply import Reply
from .replying import Replier
from .request import Request
from .runner import Runner

__all__ = ["Reply", "Session", "open_session"]

_WORTH_A_BAR = 64  # tokens of a prompt


@contextlib.contextmanager
def open_session(
    target: Reference | None = None,
    draft: Reference | None = None,
    *,
    plain: bool = False,
    reporter: Reporter = SILENT,
    **setup: Any,
) -> Iterator["Session"]:
    """Load a pair. `setup` takes `kernels`, `ctx`, `threads` and `gpu_layers`, as the command line does."""
    checked = Setup(**setup)
    files = find_pair(target, draft, reporter, speculate=not plain)
    with (
        load_pair(*files, checked, reporter, speculate=not plain) as pair,
        contextlib.closing(Session(*pair, plain=plain, reporter=reporter)) as session,
    ):
        yield session


class Session:
    """Works on one request or batch at a time. What a prompt shares with the last one stays cached."""

    def __init__(
        self, target: Loaded, draft: Loaded | None, plain: bool = False, reporter: Reporter = SILENT
    ) -> None:
        self.target, self.draft, self._reporter = target, None if plain else draft, reporter
        self.plain = plain or target.profile.rollback is NONE
        self.tokenizer = target.model.tokenizer
        self.engines, self._replier = Engines(target, self.draft, self.plain), Replier(target, self.draft)
        self._runner = Runner(self.engines.new(1, False, None))
        self._lock, self._user, self._closed = threading.Lock(), 0, False

    def generate(self, prompt: str | Sequence[Message], **options: Any) -> Reply:
        """Check the request and return its reply, which generates as it is iterated."""
        return self.submit(Request(prompt, **options))

    def batch(
        self, prompts: Iterable[str | Sequence[Message]], *, parallel: int | None = None, **options: Any
    ) -> Iterator[Outcome]:
        """Yield each prompt's finished reply, or the error that it met, in order."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise SpecdecError("a batch takes a list of prompts; for one prompt, call generate")
        return self.submit_many(prompts, Request(**options), parallel)

    def submit(self, request: Request, tester: Tester | None = None) -> Reply:
        with self._exclusively():
            reply = self._replier.new_reply(request, self._step_alone)
            self._restart(1, request, tester).add(reply, self._preparation(request, reply))
            return reply

    def submit_many(
        self,
        prompts: Iterable[str | Sequence[Message] | SpecdecError],
        options: Request,
        parallel: int | None = None,
        has_input: Callable[[], bool] = lambda: True,
        watch: Callable[[list[Reply]], None] | None = None,
    ) -> Iterator[Outcome]:
        """`has_input` says whether a prompt can be had without waiting. `watch` sees each step's replies."""
        with self._exclusively():
            self._replier.check(options)
        # Without shared passes, logits may depend on how a prompt was cut into batches.
        pool = self.open_pool(options, parallel, reuse=self.shares_passes(options))

        def add(number: int, prompt: str | Sequence[Message] | SpecdecError) -> Outcome:
            if isinstance(prompt, SpecdecError):
                return prompt
            with self._exclusively():
                try:
                    reply = pool.prepare(request := replace(options, prompt=prompt))
                except SpecdecError as error:
                    return error
            reply.number = number
            pool.add(reply, self._preparation(request, reply) if number == 1 or pool.slots == 1 else None)
            return reply

        def step() -> None:
            advanced = pool.step()
            if watch:
                watch(advanced)
            for reply in advanced:
                reply.unseen.clear()

        return in_order(map(add, count(1), prompts), lambda: len(pool) < pool.slots and has_input(), step)

    def open_pool(self, options: Request, parallel: int | None, reuse: bool, kept_cells: int = 0) -> Pool:
        """With `reuse`, a reply may start from what earlier ones left, in at least `kept_cells` of cache."""
        parallel = LIMITS["parallel"].check("parallel", parallel)
        slots = (parallel or self.engines.paying_slots()) if self.shares_passes(options) else 1
        with self._exclusively():
            runner = self._restart(slots, options, kept_cells=kept_cells)

        def renew() -> None:
            runner.engine = self.engines.new(1, options.relaxed is not None, None, fresh=True)

        prepare = partial(self._replier.new_reply, step=self._step_alone)
        return Pool(slots, runner, prepare, self._exclusively, None if reuse else renew)

    def shares_passes(self, options: Request) -> bool:
        return self.target.shares_passes and options.relaxed is None  # relaxed text depends on the trees

    def encode(self, request: Request) -> Prompt:
        with self._exclusively():
            return self._replier.prompter.encode(request)

    def sampling(self, request: Request) -> Sampling:
        return self._replier.sampling(request)

    def close(self) -> None:
        """Waits for a step that another thread is in."""
        with self._exclusively(closing=True):
            self._closed = True
            self._runner.abandon("its session is closed")
            self.engines.close()

    def _restart(
        self, slots: int, request: Request, tester: Tester | None = None, kept_cells: int = 0
    ) -> Runner:
        self._runner.abandon("a newer request ended it; a session works on one at a time")
        progress = self._report_prefill if slots == 1 else None
        self._runner = Runner(
            self.engines.new(slots, request.relaxed is not None, progress, tester, kept_cells=kept_cells)
        )
        return self._runner

    def _preparation(self, request: Request, reply: Reply) -> Callable[[], None] | None:
        if request.prompt_cache is None:
            return None
        from ..llama.state_file import check_replaceable
        from .prompt_cache import PromptCache

        check_replaceable(path := Path(request.prompt_cache))
        documents_end = partial(self._replier.prompter.documents_end, request)
        return lambda: PromptCache(path, self.target, self.engines.cache, self._reporter).prepare(
            reply.sequence, documents_end, self._report_prefill
        )

    def _step_alone(self) -> None:
        with self._exclusively():
            for sequence in self._runner.replies:
                if not sequence.started:
                    cache = self.engines.cache
                    done = (
                        cache.reusable(sequence.tokens) if sequence.slot < 0 else cache.length(sequence.slot)
                    )
                    self._report_prefill(done, len(sequence.tokens))
            if self._runner.replies:
                self._runner.step()

    def _report_prefill(self, done: int, total: int) -> None:
        if total - done > _WORTH_A_BAR:
            self._reporter.progress("Reading the prompt", done, total)

    @contextlib.contextmanager
    def _exclusively(self, runner: Runner | None = None, closing: bool = False) -> Iterator[None]:
        """All work on the models happens in here: on one thread at a time, and safe from signals."""
        with holding():
            if not self._lock.acquire(blocking=closing and self._user != threading.get_ident()):
                raise SpecdecError("the session is busy with another call; give each thread its own")
            try:
                self._user = threading.get_ident()
                if self._closed and not closing:
                    raise SpecdecError("the session is closed; use it inside its `with` block")
                if runner not in (None, self._runner):
                    raise SpecdecError("this batch cannot go on, because a newer request ended it")
                yield
            finally:
                self._user = 0
                self._lock.release()
