"""A loaded pair with its caches: messages in, replies out. This is also the Python API."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .drafters.forced import ForcedDrafter
from .drafters.lookup import LookupDrafter
from .drafters.model import ModelDrafter
from .drafters.recycled import RecycledDrafter
from .engine.costs import Costs
from .engine.drafter import Drafter
from .engine.loop import decode
from .engine.noise import seed_or_random
from .engine.policy import Policy
from .engine.protocols import Constraint
from .engine.rounds import Pick, Round
from .engine.rule import TokenRule
from .engine.sampling import Sampling
from .errors import SpecdecError
from .fitting import Setup
from .limits import LIMITS, MAX_BYTES_PER_TOKEN
from .llama.cache import CachedModel, Rollback
from .llama.heads import Head, HeadedModel
from .pair import Loaded, Reference, find_pair, load_pair
from .reply import Limit, Reply
from .reporting import SILENT, Reporter
from .text.prompt import EMPTY_PROMPT, Message, Prompt, PromptEncoder
from .text.stream import TextStream

if TYPE_CHECKING:
    from .text.constraint import Vocabulary

__all__ = ["Reply", "Session", "open_session"]

_HEAD_SKILL = 0.7
_SAMPLING_KEYS = {"repeat_penalty": "penalty_repeat"}  # where a GGUF's name differs from ours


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
        self._metadata = target.file.header.metadata
        self._encoder = PromptEncoder(self.tokenizer, self._metadata.get("tokenizer.chat_template"))
        self._reply: Reply | None = None
        self.cache, self._draft_cache = _caches(target, self.draft, self.plain)

    def generate(
        self,
        prompt: str | Sequence[Message],
        *,
        system: str | None = None,
        raw: bool = False,
        think: bool = True,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        seed: int | None = None,
        reply_number: int = 0,
        schema: str | Mapping[str, Any] | None = None,
        grammar: str | None = None,
        relaxed: float | None = None,
        **sampling: float | None,
    ) -> Reply:
        """Check the request and return its reply, which generates as it is iterated."""
        for name, value in (("max_tokens", max_tokens), ("seed", seed), ("relaxed", relaxed)):
            LIMITS[name].check(name, value)
        if unknown := sampling.keys() - vars(Sampling()).keys():
            raise TypeError(f"generate() has no option {unknown.pop()}")
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(stops):
            raise SpecdecError("a stop string cannot be empty")
        constraint = self._constraint(schema, grammar)
        tokens, thinking_until = self.encode(prompt, system, raw, think and not constraint)
        room = self.target.limit - len(tokens)
        limit = Limit(max_tokens, "length") if max_tokens and max_tokens <= room else Limit(room, "context")
        seed = seed_or_random(seed)
        rule = TokenRule(self.sampling(sampling), seed, reply_number, len(tokens), constraint, relaxed)

        def decoder(emit: Callable[[Pick], bool]) -> Iterator[Round]:
            for cache in filter(None, (self.cache, self._draft_cache)):
                cache.sizing.max_tokens = max_tokens
            policy = self._policy(rule)
            return decode(self.cache, policy, rule, tokens, limit.tokens, emit, self._report_reading)

        self._abandon_reply()
        stream = TextStream(stops, not raw and not constraint, thinking_until)
        self._reply = Reply(decoder, rule, self.tokenizer, stream, limit)
        return self._reply

    def encode(
        self,
        prompt: str | Sequence[Message],
        system: str | None = None,
        raw: bool = False,
        think: bool = True,
    ) -> Prompt:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if not messages or not messages[-1]["content"].strip():
            raise SpecdecError(EMPTY_PROMPT)
        if raw and (system or not isinstance(prompt, str)):
            raise SpecdecError("a raw prompt has no roles; write the system text into the prompt itself")
        messages[:0] = [{"role": "system", "content": system}] if system else []
        size, limit = sum(len(message["content"]) for message in messages), self.target.limit
        if size > limit * MAX_BYTES_PER_TOKEN:
            raise self._too_long(f"over {size // MAX_BYTES_PER_TOKEN:,}")
        encoded = self._encoder.raw(messages[0]["content"]) if raw else self._encoder.chat(messages, think)
        if not encoded.tokens:
            raise SpecdecError("the model's tokenizer has no tokens for this prompt")
        if len(encoded.tokens) >= limit:
            raise self._too_long(f"{len(encoded.tokens):,}")
        return encoded

    def sampling(self, chosen: Mapping[str, Any]) -> Sampling:
        """llama.cpp's defaults, then the GGUF's own, then what was chosen."""
        sampling = Sampling()
        for name, default in vars(Sampling()).items():
            suggested = self._metadata.get(f"general.sampling.{_SAMPLING_KEYS.get(name, name)}")
            # It may be absent, no number, or out of range.
            with contextlib.suppress(SpecdecError, TypeError, ValueError, OverflowError):
                sampling = replace(sampling, **{name: type(default)(f"{suggested:g}")})
        given = {name: chosen[name] for name in vars(sampling) if chosen.get(name) is not None}
        return replace(sampling, **given)

    def close(self) -> None:
        self._abandon_reply()
        for cache in filter(None, (self._draft_cache, self.cache)):
            cache.close()

    def _abandon_reply(self) -> None:
        if self._reply:
            self._reply.steps.close()

    def _policy(self, rule: TokenRule) -> Policy:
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
        return Policy(self.cache, costs, drafters, rule, self.tokenizer.ends_reply)

    def _constraint(self, schema: str | Mapping[str, Any] | None, grammar: str | None) -> Constraint | None:
        if schema is None and grammar is None:
            return None
        if schema is not None and grammar is not None:
            raise SpecdecError("give a schema or a grammar, not both")
        from .text.constraint import GrammarConstraint, compile_grammar, compile_schema

        compiled = compile_schema(schema) if schema is not None else compile_grammar(grammar or "")
        return GrammarConstraint(compiled, self._vocabulary)

    @cached_property
    def _vocabulary(self) -> "Vocabulary":
        from .text.constraint import Vocabulary

        return Vocabulary(self.tokenizer)

    def _report_reading(self, done: int, total: int) -> None:
        self._reporter.progress("Reading the prompt", done, total)

    def _too_long(self, count: str) -> SpecdecError:
        limit, trained = self.target.limit, self.target.file.trained_context
        remedy = "shorten it" + f", or raise --ctx (the model takes {trained:,})" * (limit < trained)
        return SpecdecError(
            f"the prompt has {count} tokens and the context holds {limit:,}, the answer included; {remedy}"
        )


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
