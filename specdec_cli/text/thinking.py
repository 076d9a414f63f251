"""How a model marks its thoughts and its answer, learnt from the way its template writes a past reply."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from .messages import TAG
from .template import ANSWER, THOUGHT, ChatTemplate


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is `opening`, a thought, `closing`, `restart`, `header`, the answer and `footer`.

    Most models have only the first two markers. Some send the thought and the answer as separate messages.
    """

    opening: str = ""
    closing: str = ""
    restart: str = ""  # starts another message of the same reply
    header: str = ""
    footer: str = ""
    gap: str = (
        "\n\n"  # what the template puts between `closing` and the answer, `restart` and `header` included
    )

    @cached_property
    def channel_marks(self) -> tuple[str, str] | None:
        """The text before and after the name, where `opening` and `header` differ only in a channel."""
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(self.opening, self.header))
        before = "".join(character for character, _ in shared).lstrip()
        after = TAG.findall(self.header)[-1:]
        return (before, after[0]) if len(before) > 2 and after and self.opening.endswith(after[0]) else None

    @cached_property
    def markers(self) -> str:
        return " ".join((self.opening, self.closing, self.restart, self.header, self.footer))

    def is_opened_by(self, prompt: str) -> bool:
        return bool(self.opening) and prompt.rstrip().endswith(self.opening.lstrip())

    def thought_length(self, answer: str) -> int:
        """How much of a past answer's start is a thought. A marker anywhere else is only text."""
        if self.restart or not self.closing:
            return 0
        thought, closing, rest = answer.partition(self.closing)
        is_opened = bool(self.opening) and thought.lstrip().startswith(self.opening.strip())
        # Where the prompt opened the thought, the answer has only the closing marker, on a line of its own.
        stands_alone = thought.endswith("\n") and rest.startswith("\n") and self.opening not in thought
        return len(thought + closing) if closing and (is_opened or stands_alone) else 0

    def way_to_answer(self, prompt: str) -> str:
        """What must follow this prompt for the answer to come next, with no thought."""
        if self.is_opened_by(prompt):
            return self.closing + self.gap
        return "" if prompt.rstrip().endswith(self.header.strip()) else self.header


# For templates that never write a thought out.
_CONVENTIONS = (
    ReplyFormat("<think>", "</think>"),
    ReplyFormat("[THINK]", "[/THINK]", gap=""),
    ReplyFormat("<seed:think>", "</seed:think>"),
    ReplyFormat("<|channel>thought", "<channel|>", gap=""),
    ReplyFormat("<|START_THINKING|>", "<|END_THINKING|>", gap=""),
    ReplyFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        restart="<|start|>assistant",
        header="<|channel|>final<|message|>",
        gap="<|start|>assistant<|channel|>final<|message|>",
    ),
)


def learn_format(template: ChatTemplate, is_token: Callable[[str], bool]) -> ReplyFormat:
    """`is_token` says whether the model has a special token of that spelling."""
    start, thoughtful = template.sample(), template.sample(answered=True, thought=True)
    plain = template.sample(answered=True)
    reply_format = _from_thought(start, thoughtful) or _by_convention(template.source, is_token)
    before, answered, after = plain.partition(ANSWER)
    if answered and before.startswith(start) and not (reply_format.header or reply_format.closing in before):
        header = before.removeprefix(start) if before.removeprefix(start).strip() else ""
        reply_format = replace(reply_format, header=header, gap=reply_format.gap + header)
    if TAG.search(reply_format.header):  # an answer that opens with a tag may also close with one
        return replace(reply_format, footer=after.strip())
    return reply_format


def marks_thoughts(template: ChatTemplate) -> bool:
    """llama-server turns thinking on only for such a template, whose thoughts it can set apart."""
    tags = " ".join(TAG.findall(template.source))
    return bool(re.search("(?i)think|thought", tags)) or THOUGHT in template.sample(
        answered=True, thought=True
    )


def _from_thought(start: str, thoughtful: str) -> ReplyFormat | None:
    """`start` is how a reply begins. `thoughtful` is a whole reply with a thought."""
    before, _, rest = thoughtful.partition(THOUGHT)
    between, answered, _ = rest.partition(ANSWER)
    if not (answered and between.strip()):
        return None
    closing = next(iter(TAG.findall(between)), between.strip())
    opening = before.removeprefix(start).rstrip() if before.startswith(start) else ""
    if not opening:  # the template opens the thought itself
        opened = start if start.startswith(before) and closing not in start[len(before) :] else before
        last_line = opened.strip().rpartition("\n")[2]
        opening = next((tag for tag in TAG.findall(last_line)[-1:] if last_line.endswith(tag)), last_line)
    gap = between.partition(closing)[2]
    marks = gap.strip()
    restart = next(
        (marks[:end] for end in range(len(marks), 2, -1) if start.rstrip().endswith(marks[:end])), ""
    )
    return ReplyFormat(opening, closing, restart, marks.removeprefix(restart), gap=gap)


def _by_convention(source: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    """The pair of markers that the template mentions or, failing that, that the vocabulary has."""
    for is_known in (source.__contains__, is_token):
        for convention in _CONVENTIONS:
            if is_known(TAG.findall(convention.opening)[0]):
                return convention
    return _CONVENTIONS[0]
