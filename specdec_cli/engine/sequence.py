"""One reply in progress, as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from .protocols import Spelling
from .rule import TokenRule

# Headroom is the cells that are set aside for a reply before it needs them. Each costs time and memory at
# once, but growing later copies the whole cache.
_OPEN_ENDED_HEADROOM = 512  # the least for a reply with no stated limit
_LIMITED_HEADROOM = 4096  # the most for a reply whose limit is known
_SHARED_HEADROOM = 128  # Of several sequences, few will need all that they might.


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, and then what was picked
    rule: TokenRule
    ends_reply: Callable[[int], bool]
    max_length: int
    open_ended: bool = False  # `max_length` is only the context's, and no hint of how long the reply will be
    draft_prompt: Callable[[], list[int]] | None = None  # for a draft with another vocabulary
    tokenizer: Spelling | None = None  # for drafters that go by the text, and not only by token ids
    owner: str = ""  # It shares cached prompts and remembered replies only with sequences of this owner.
    may_be_remembered: bool = True  # whether later sequences may guess from its reply
    prediction: list[int] = field(default_factory=list)  # what the caller expects the reply to be like
    is_awaited: bool = False  # whether someone waits for each token, so that no long prompt may hold it up
    slot: int = -1  # its slot in the target's cache, while it runs
    prefilled: int = 0  # prompt tokens that were evaluated for it just before it joined the engine
    reused: int = 0  # prompt tokens that were cached when it first ran
    has_run: bool = False  # it stays true if the sequence is sent back to wait for memory

    @property
    def wanted(self) -> int:
        """The most tokens still to pick."""
        return self.max_length - len(self.tokens)

    @property
    def started(self) -> bool:
        return len(self.tokens) > self.rule.prompt_tokens

    @property
    def finished(self) -> bool:
        return self.started and (not self.wanted or self.ends_reply(self.tokens[-1]))

    def headroom(self, slots: int) -> int:
        """Return how many cells are worth setting aside for the reply, in a cache with this many slots."""
        if slots > 1:
            cells = _SHARED_HEADROOM
        elif self.open_ended:
            cells = max(_OPEN_ENDED_HEADROOM, len(self.tokens) // 2)
        else:
            cells = _LIMITED_HEADROOM
        return min(self.wanted, cells)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.rule.advance(token)
