"""How a model marks its thoughts and its answer, learnt from the way its template writes a past reply."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from .messages import TAG
from .probes import ANSWER, THOUGHT
from .template import ChatTemplate

_SHORTEST_MARKER = 3  # Two texts may share fewer characters by chance.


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
    # What the template puts between `closing` and the answer, including `restart` and `header`.
    gap: str = "\n\n"

    @cached_property
    def channel_marks(self) -> tuple[str, str] | None:
        """The text before and after a channel's name, if `opening` and `header` differ only in that name.

        For `<|channel|>final<|message|>`, these are `<|channel|>` and `<|message|>`.
        """
        before = _common_start(self.opening, self.header).lstrip()
        tags = TAG.findall(self.header)
        if len(before) >= _SHORTEST_MARKER and tags and self.opening.endswith(tags[-1]):
            return before, tags[-1]
        return None

    @cached_property
    def markers(self) -> str:
        """All the markers in one text, in which to look for a token's spelling."""
        return " ".join((self.opening, self.closing, self.restart, self.header, self.footer))

    @property
    def without_header(self) -> ReplyFormat:
        """The format up to the point where the model chooses between an answer and calls."""
        return replace(self, header="", gap=self.gap.rpartition(self.header)[0] if self.header else self.gap)

    def is_opened_by(self, prompt: str) -> bool:
        return bool(self.opening) and prompt.rstrip().endswith(self.opening.lstrip())

    def thought_length(self, answer: str) -> int:
        """Return the length of the thought that a past answer begins with. Later markers are only text."""
        if self.restart or not self.closing:
            return 0
        thought, closing, rest = answer.partition(self.closing)
        is_opened = bool(self.opening) and thought.lstrip().startswith(self.opening.strip())
        # Where the prompt opened the thought, the answer has only the closing marker, on a line of its own.
        stands_alone = thought.endswith("\n") and rest.startswith("\n") and self.opening not in thought
        return len(thought + closing) if closing and (is_opened or stands_alone) else 0

    def way_to_answer(self, prompt: str) -> str:
        """Return the text that must follow this prompt for the answer to come next, with no thought."""
        if self.is_opened_by(prompt):
            return self.closing + self.gap
        return "" if prompt.rstrip().endswith(self.header.strip()) else self.header


# These are the usual markers, for templates that never write a past thought out.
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
    """Find the model's markers. `is_token` says whether it has a special token of some spelling."""
    start = template.sample_start()
    reply_format = _from_thought(start, template.sample_reply(with_thought=True))
    if reply_format is None:
        reply_format = _by_convention(template.source, is_token)
    before_answer, answer, after_answer = template.sample_reply().partition(ANSWER)
    may_show_header = answer and before_answer.startswith(start) and reply_format.closing not in before_answer
    header = before_answer.removeprefix(start)
    if may_show_header and header.strip() and not reply_format.header:
        reply_format = replace(reply_format, header=header, gap=reply_format.gap + header)
    if TAG.search(reply_format.header):  # An answer that opens with a tag may also close with one.
        return replace(reply_format, footer=after_answer.strip())
    return reply_format


def marks_thoughts(template: ChatTemplate) -> bool:
    """Whether the template sets thoughts apart. llama-server turns thinking on only for one that does."""
    tags = " ".join(TAG.findall(template.source))
    if re.search("think|thought", tags, re.IGNORECASE):
        return True
    return THOUGHT in template.sample_reply(with_thought=True)


def _from_thought(start: str, reply: str) -> ReplyFormat | None:
    """Read the markers off a sample reply with a thought. `start` is how the template begins a new reply."""
    before_thought, _, rest = reply.partition(THOUGHT)
    between, answer, _ = rest.partition(ANSWER)
    if not answer or not between.strip():
        return None
    tags = TAG.findall(between)
    closing = tags[0] if tags else between.strip()
    gap = between.partition(closing)[2]
    restart = _restart_in(gap.strip(), start)
    header = gap.strip().removeprefix(restart)
    if restart and before_thought == start:
        # The prompt has opened the thought, so this is no new message but a name, as in <open>think<sep>.
        before_name = TAG.findall(start.removesuffix(restart))[-1:]
        return ReplyFormat("".join(before_name) + restart, closing + restart, "", header, gap=header)
    return ReplyFormat(_opening(start, before_thought, closing), closing, restart, header, gap=gap)


def _opening(start: str, before_thought: str, closing: str) -> str:
    """Return the marker that opens a thought, whether the model writes it or the template does."""
    if before_thought.startswith(start):
        written_by_model = before_thought.removeprefix(start).rstrip()
        if written_by_model:
            return written_by_model
    start_opens_it = start.startswith(before_thought) and closing not in start.removeprefix(before_thought)
    opened = start if start_opens_it else before_thought
    last_line = opened.strip().rpartition("\n")[2]
    tags: list[str] = TAG.findall(last_line)
    return tags[-1] if tags and last_line.endswith(tags[-1]) else last_line


def _restart_in(gap: str, start: str) -> str:
    """Return the longest beginning of the gap that also ends `start`, and so begins a new message."""
    for length in range(len(gap), _SHORTEST_MARKER - 1, -1):
        if start.rstrip().endswith(gap[:length]):
            return gap[:length]
    return ""


def _by_convention(source: str, is_token: Callable[[str], bool]) -> ReplyFormat:
    """Return the usual markers that the template mentions or, failing that, that the vocabulary has."""
    by_first_tag = {TAG.findall(convention.opening)[0]: convention for convention in _CONVENTIONS}
    for tag, convention in by_first_tag.items():
        if tag in source:
            return convention
    for tag, convention in by_first_tag.items():
        if is_token(tag):
            return convention
    return _CONVENTIONS[0]


def _common_start(first: str, second: str) -> str:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return first[:length]
