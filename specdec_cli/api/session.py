"""A session holds a loaded target and its draft, with their caches, and answers requests with them."""

import atexit
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..base.errors import SpecdecError
from ..base.limits import LIMITS
from ..base.reporting import SILENT, Reporter
from ..base.wording import Option
from ..engine.sampling import Sampling
from ..llama.cache.rollback import NO_ROLLBACK
from ..loading.engines import EngineOptions, Engines, Tester
from ..loading.finding import Reference, find_pair
from ..loading.fitting import Setup
from ..loading.pair import Loaded, load_pair
from ..text.messages import Message
from ..text.prompt import Prompt
from .batch import BatchPrompt, Outcome, in_order
from .model_lock import ModelLock
from .pool import Pool
from .reply import Reply
from .reply_factory import ReplyFactory
from .request import Request
lazy from ..llama.cache.state_file import check_replaceable
lazy from .prompt_cache import PromptCache

__all__ = ["Reply", "Session", "open_session"]


@contextlib.contextmanager
def open_session(
    target: Reference | None = None,
    draft: Reference | None = None,
    *,
    plain: bool = False,
    reporter: Reporter = SILENT,
    **setup: Any,
) -> Iterator[Session]:
    """Load a target and its draft. `setup` takes `kernels`, `ctx`, `threads` and `gpu_layers`."""
    checked = Setup(**setup)
    files = find_pair(target, draft, reporter, speculate=not plain, remeasure=checked.remeasure)
    with contextlib.ExitStack() as stack:
        pair = stack.enter_context(load_pair(*files, checked, reporter, speculate=not plain))
        session = stack.enter_context(contextlib.closing(Session(*pair, plain=plain, reporter=reporter)))
        if any(loaded and loaded.fit.devices for loaded in pair):
            # Metal aborts if its buffers outlive Python, and by then the thread for devices no longer runs.
            close = stack.close
            atexit.register(close)
            stack.callback(atexit.unregister, close)
        yield session


class Session:
    """A session works on one request or batch at a time. What a prompt shares with the last stays cached."""

    def __init__(
        self, target: Loaded, draft: Loaded | None, plain: bool = False, reporter: Reporter = SILENT
    ) -> None:
        self.target = target
        self.draft = None if plain else draft
        self.plain = plain or target.profile.rollback is NO_ROLLBACK
        self.tokenizer = target.model.tokenizer
        self.engines = Engines(target, self.draft, self.plain)
        self._reporter = reporter
        self._reply_factory = ReplyFactory(target, self.draft)
        self._lock = ModelLock()
        self._pool: Pool | None = None

    def generate(self, prompt: str | Sequence[Message], **options: Any) -> Reply:
        """Check the request and return its reply, which generates as it is iterated."""
        return self.submit(Request(prompt, **options))

    def batch(
        self, prompts: Iterable[str | Sequence[Message]], *, parallel: int | None = None, **options: Any
    ) -> Iterator[Outcome]:
        """Yield each prompt's finished reply, or the error that it met, in order."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise SpecdecError("a batch takes a list of prompts", "for one prompt, call generate")
        return self.submit_many(prompts, Request(**options), parallel)

    def submit(self, request: Request, tester: Tester | None = None) -> Reply:
        """Do what `generate` does, for a request that is already made. Its reply gets a pool of its own."""
        with self._lock.working():
            reply = self.new_reply(request)
            self._check_prompt_cache(request)
        options = EngineOptions(relaxed=request.relaxed is not None, tester=tester, shows_progress=True)
        pool = self._replace_pool(options, reuse=True)
        pool.add(reply, self._prompt_cache(request))
        return reply

    def submit_many(
        self,
        prompts: Iterable[BatchPrompt],
        options: Request,
        parallel: int | None = None,
        has_input: Callable[[], bool] = lambda: True,
        watch: Callable[[list[Reply]], None] | None = None,
    ) -> Iterator[Outcome]:
        """Do what `batch` does, for options that are already checked.

        `has_input` says whether a prompt can be had without waiting. `watch` sees each step's replies.
        """
        with self._lock.working():
            self._reply_factory.check(options)
            self._check_prompt_cache(options)
        # Logits may depend on how a prompt was cut into batches. One at a time, that can be kept as in `run`.
        reuse = self.target.shares_exactly or self._slots(options, parallel) > 1
        pool = self.open_pool(options, parallel, reuse)
        return in_order(pool, self._add_replies(pool, prompts, options), has_input, watch)

    def new_reply(self, request: Request) -> Reply:
        """Check a request and make its reply, for a pool to run. Any thread may call this."""
        return self._reply_factory.new_reply(request)

    def open_pool(self, options: Request, parallel: int | None, reuse: bool, kept_cells: int = 0) -> Pool:
        """Open a pool for up to `parallel` replies at once, which ends the session's earlier pool.

        With `reuse`, a reply may start from what earlier ones left, in at least `kept_cells` of cache.
        """
        slots = self._slots(options, parallel)
        if slots > 1 and not self.target.shares_exactly:
            words = (
                t"Up to {slots} replies share each pass. On this back end a near-tie may then fall otherwise "
                t"than for a reply alone; {Option('parallel', 1)} runs one at a time."
            )
            self._reporter.remark(self._reporter.worded(words))
        relaxed = options.relaxed is not None
        # Relaxed text depends on the guesses, and those depend on whatever earlier replies left behind.
        reuse = reuse and not relaxed
        engine_options = EngineOptions(slots, relaxed, kept_cells if reuse else 0)
        return self._replace_pool(engine_options, reuse)

    def shares_passes(self, options: Request) -> bool:
        """Return whether replies can run in the same passes."""
        return self.target.shares_passes and options.relaxed is None

    def encode(self, request: Request) -> Prompt:
        with self._lock.working():
            return self._reply_factory.prompter.encode(request)

    def sampling(self, request: Request) -> Sampling:
        return self._reply_factory.sampling(request)

    def check_files(self) -> None:
        """Raise `ModelChanged` if a model's file is no longer what was loaded. Any thread may call this."""
        self.target.model.files.check()
        if self.target.head:
            self.target.head.files.check()
        if self.draft:
            self.draft.model.files.check()

    def close(self) -> None:
        """End every reply and free the caches. If another thread is in a step, wait for that first."""
        with self._lock.closing():
            self._end_pool("its session is closed")
            self.engines.close()

    def _slots(self, options: Request, parallel: int | None) -> int:
        parallel = LIMITS["parallel"].check("parallel", parallel)
        if not self.shares_passes(options):
            return 1
        most = min(self.engines.cache.most_slots, self.target.most_slots)
        return int(min(parallel or self.engines.paying_slots(), most))

    def _replace_pool(self, options: EngineOptions, reuse: bool) -> Pool:
        with self._lock.working():
            self._end_pool("a newer request ended it; a session works on one at a time")
            self._pool = Pool(self.engines, self._lock, self._reporter, options, reuse)
            return self._pool

    def _end_pool(self, because: str) -> None:
        if self._pool is not None:
            self._pool.end(SpecdecError(f"this request cannot go on, because {because}"))

    def _add_replies(self, pool: Pool, prompts: Iterable[BatchPrompt], options: Request) -> Iterator[Outcome]:
        """For each prompt, add a reply to the pool and yield it, or else yield why the prompt is refused."""
        is_first = True
        for number, prompt in enumerate(prompts, 1):
            if isinstance(prompt, SpecdecError):
                yield prompt
                continue
            with self._lock.working():
                try:
                    request = prompt if isinstance(prompt, Request) else replace(options, prompt=prompt)
                    outcome: Outcome = self.new_reply(request)
                except SpecdecError as error:
                    outcome = error
            if isinstance(outcome, Reply):
                outcome.number = number
                # Replies that run side by side share what the first of them takes from the prompt cache.
                reads_cache = is_first or pool.slots == 1
                pool.add(outcome, self._prompt_cache(request) if reads_cache else None)
                is_first = False
            yield outcome

    def _check_prompt_cache(self, request: Request) -> None:
        if request.prompt_cache is not None:
            check_replaceable(Path(request.prompt_cache))

    def _prompt_cache(self, request: Request) -> PromptCache | None:
        if request.prompt_cache is None:
            return None
        documents_end = partial(self._reply_factory.prompter.documents_end, request)
        return PromptCache(Path(request.prompt_cache), self.target, documents_end, self._reporter)
