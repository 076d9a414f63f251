"""A loaded pair with its caches: messages in, replies out. This is also the Python API."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..base.errors import SpecdecError
from ..base.reporting import SILENT, Reporter
from ..base.signals import Hold, holding
from ..constraints.compiler import ConstraintCompiler, Language
from ..constraints.thought import Anything, after_thought, starting_with
from ..drafters.forced import ForcedDrafter
from ..drafters.lookup import LookupDrafter
from ..drafters.model import ModelDrafter
from ..drafters.recycled import RecycledDrafter
from ..engine.constraint import Constraint
from ..engine.costs import Costs
from ..engine.drafter import Drafter
from ..engine.loop import decode
from ..engine.noise import seed_or_random
from ..engine.policy import Policy
from ..engine.protocols import MAX_WIDTH
from ..engine.rounds import Pick, Round
from ..engine.rule import TokenRule
from ..engine.sampling import Sampling
from ..llama.cache import CachedModel, Rollback
from ..llama.heads import Head, HeadedModel
from ..loading.fitting import Setup
from ..loading.pair import Loaded, Reference, find_pair, load_pair
from ..text.messages import Message
from ..text.prompt import Prompt
from ..text.stream import TextStream
from ..text.thinking import ReplyFormat
from .prompting import Prompter
from .reply import Limit, Reply
from .request import Request

__all__ = ["Reply", "Session", "open_session"]

_HEAD_SKILL = 0.7
_NEARLY_FREE = {1: 1.0, MAX_WIDTH: 2.0}  # seconds of a pass, by width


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
    """Generates one reply at a time. Whatever a prompt shares with the last exchange is not read again."""

    def __init__(
        self, target: Loaded, draft: Loaded | None, plain: bool = False, reporter: Reporter = SILENT
    ) -> None:
        self.target, self.draft, self._reporter = target, None if plain else draft, reporter
        self.plain = plain or target.profile.rollback is Rollback.NONE
        self.tokenizer = target.model.tokenizer
        self._prompter = Prompter(target.file, self.tokenizer, target.limit)
        self._constraints = ConstraintCompiler(self.tokenizer)
        self._lock, self._user, self._closed = threading.Lock(), 0, False
        self._reply: Reply | None = None
        self.cache, self._draft_cache = _caches(target, self.draft, self.plain)

    def generate(self, prompt: str | Sequence[Message], **options: Any) -> Reply:
        """Check the request and return its reply, which generates as it is iterated."""
        return self.submit(Request(prompt, **options))

    def submit(self, request: Request, tester: Drafter | None = None) -> Reply:
        """A `tester` is one more drafter, whose guesses are verified whether they pay or not."""
        with self._exclusively():
            language = (
                self._constraints.compile(request.schema, request.grammar) if request.constrained else None
            )
            prompt = self._prompter.encode(request)
            tokens, wanted = prompt.tokens, request.max_tokens
            room = self.target.limit - len(tokens)
            limit = Limit(wanted, "length") if wanted and wanted <= room else Limit(room, "context")
            constraint, stream = self._steering(request, prompt, language)
            rule = TokenRule(
                self.sampling(request),
                seed_or_random(request.seed),
                request.reply_number or 0,
                len(tokens),
                constraint,
                request.relaxed,
                self.tokenizer.suppressed,
            )

            def decoder(emit: Callable[[Pick], bool]) -> Iterator[Round]:
                for cache in filter(None, (self.cache, self._draft_cache)):
                    cache.sizing.max_tokens = wanted
                policy = self._policy(rule, tester)
                return decode(self.cache, policy, rule, tokens, limit.tokens, emit, self._report_reading)

            if self._reply:
                self._reply.abandon("a newer request ended it; a session generates one reply at a time")
            self._reply = Reply(decoder, rule, self.tokenizer, stream, limit, language, self._exclusively)
            return self._reply

    def encode(self, request: Request) -> Prompt:
        with self._exclusively():
            return self._prompter.encode(request)

    def sampling(self, request: Request) -> Sampling:
        return request.sampling(self.target.file.header.metadata)

    def close(self) -> None:
        """Waits for a round that another thread is in."""
        with self._exclusively(closing=True):
            self._closed = True
            for cache in filter(None, (self._draft_cache, self.cache)):
                cache.close()

    @contextlib.contextmanager
    def _exclusively(self, closing: bool = False) -> Iterator[Hold]:
        """All work on the models happens in here: on one thread at a time, and safe from signals."""
        with holding() as hold:
            if not self._lock.acquire(blocking=closing and self._user != threading.get_ident()):
                raise SpecdecError("the session is busy with another call; give each thread its own")
            try:
                self._user = threading.get_ident()
                if self._closed and not closing:
                    raise SpecdecError(
                        "the session is closed; use it and its replies inside its `with` block"
                    )
                yield hold
            finally:
                self._user = 0
                self._lock.release()

    def _steering(
        self, request: Request, prompt: Prompt, language: Language | None
    ) -> tuple[Constraint | None, TextStream]:
        """What holds the reply to its form, and what takes it apart again."""
        form, tokenizer = prompt.reply_format, self.tokenizer
        if not language:
            start = starting_with(prompt.reply_start, Anything(), tokenizer) if prompt.reply_start else None
            return Constraint(start) if start else None, TextStream(request.stop, form, prompt.in_thought)
        if not (request.think and form.closing):
            return Constraint(language.start), TextStream(request.stop, ReplyFormat(), verbatim=True)
        exact = ReplyFormat(form.opening, form.closing + form.gap)
        stream = TextStream(request.stop, exact, prompt.in_thought, verbatim=True)
        return Constraint(after_thought(language.start, tokenizer, form, prompt.in_thought)), stream

    def _policy(self, rule: TokenRule, tester: Drafter | None) -> Policy:
        profile = self.target.profile
        # Where the tree's shape can change the text, timing must not shape it, or a command would not repeat.
        adaptive = profile.width_invariant and rule.relaxed is None
        drafters: list[Drafter] = [] if self.plain else [LookupDrafter(), RecycledDrafter()]
        if drafters and rule.constraint:
            drafters.append(ForcedDrafter(rule.constraint))
        if cache := self._draft_cache:
            if self.draft:
                source, skill = "draft", profile.agreement(self.draft.profile)
                costs = self.draft.profile.costs(cache.rollback, adaptive)
            else:
                source, skill = "head", _HEAD_SKILL
                costs = Costs(dict(profile.head_seconds), adaptive=adaptive)
            drafters.append(ModelDrafter(source, cache, costs, skill, rule, self.tokenizer.size))
        costs = profile.costs(self.cache.rollback, adaptive)
        if tester and not self.plain:
            drafters, costs = [*drafters, tester], Costs(_NEARLY_FREE)
        return Policy(self.cache, costs, drafters, rule, self.tokenizer.ends_reply)

    def _report_reading(self, done: int, total: int) -> None:
        self._reporter.progress("Reading the prompt", done, total)


def _caches(target: Loaded, draft: Loaded | None, plain: bool) -> tuple[CachedModel, CachedModel | None]:
    """The target's, and that of the model or head that drafts."""
    rollback = target.profile.rollback
    if plain:  # it needs no branches or snapshots, which are not free
        rollback = Rollback.CHAIN if rollback in (Rollback.TREE, Rollback.CHAIN) else Rollback.NONE
        return CachedModel(target.model, rollback, target.sizing()), None
    if target.head and not draft:
        head = Head(target.head, target.sizing())
        return HeadedModel(target.model, rollback, target.sizing(), head), head
    cache = CachedModel(target.model, rollback, target.sizing())
    if not draft or draft.profile.rollback is Rollback.NONE:
        return cache, None
    # Snapshots undo part of one batch, and a draft takes several steps.
    rollback = Rollback.CHECKPOINT if draft.model.recurrent else draft.profile.rollback
    return cache, CachedModel(draft.model, rollback, draft.sizing())
