"""One reply in progress, as the engine sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from .rule import TokenRule

_HEADROOM = 512  # tokens expected of a reply with no stated limit; each cell costs time and memory at once
_MOST_HEADROOM = 4096  # for one whose limit is known, since growing later copies the whole cache


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, and then what was picked
    rule: TokenRule
    ends_reply: Callable[[int], bool]
    max_length: int
    open_ended: bool = False  # `max_length` is only the context's, and no hint of how long the reply will be
    draft_prompt: Callable[[], list[int]] | None = None  # for a draft with another vocabulary
    slot: int = -1  # in the target's cache, while it runs
    prefilled: int = 0  # prompt tokens that were evaluated for it just before it came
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

    def headroom(self, among: int) -> int:
        """Cells worth setting aside for it. Of several sequences, few will need all that they might."""
        alone = max(_HEADROOM, len(self.tokens) // 2) if self.open_ended else _MOST_HEADROOM
        return min(self.wanted, alone if among == 1 else _HEADROOM // 4)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.rule.advance(token)
