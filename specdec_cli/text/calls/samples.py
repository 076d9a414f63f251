"""Calls with made-up arguments as a template writes them, cut down to the part that the model would write."""

import re
from itertools import takewhile
from typing import Any

from ...llama.binding.tokenizer import Tokenizer
from ..messages import TAG, split_at
from ..probes import ANSWER, ARGUMENTS, TOOL_NAME
from ..template import ChatTemplate
from ..thinking import ReplyFormat


class Unlearnable(Exception):
    """The template writes calls in a way that a `CallFormat` cannot describe."""


class Samples:
    def __init__(self, template: ChatTemplate, reply_format: ReplyFormat, tokenizer: Tokenizer) -> None:
        self.template = template
        self.replaces_header = bool(reply_format.header)  # This is settled by the first sample.
        self._reply_format = reply_format
        self._tokenizer = tokenizer

    def of(self, *arguments: dict[str, Any]) -> str:
        """Return a reply that has a call with each of these arguments, and what the template adds to it."""
        before_name, name, rest = self.template.sample_calls(arguments).partition(TOOL_NAME)
        if not name:
            raise Unlearnable
        return self._opening(before_name) + name + rest

    def headers_before_calls(self) -> tuple[str, ...]:
        """Return the header of a text before calls, if it is not that of an answer or a thought."""
        reply_format = self._reply_format
        before_text, text, _ = self.template.sample_calls([ARGUMENTS], ANSWER).partition(ANSWER)
        header = before_text.removeprefix(self.template.sample_start(with_tool=True))
        is_header = (
            text and reply_format.channel_marks and header.lstrip().startswith(reply_format.channel_marks[0])
        )
        return (header,) if is_header and header not in (reply_format.opening, reply_format.header) else ()

    def cut_at_end(self, text: str) -> str:
        """Return the text before the first token that ends a reply. A model cannot write past one."""
        specials = self._tokenizer.specials(text)
        ends = [spelling for spelling, token in specials.items() if self._tokenizer.ends_reply(token)]
        return split_at(text, ends)[0]

    def units(self, text: str) -> list[str]:
        """Split a text into tags, special tokens and single characters. No part may end within one."""
        specials = [spelling for spelling in self._tokenizer.specials(text) if spelling.strip()]
        longest_first = sorted(specials, key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, longest_first), TAG.pattern, "."]), text, re.DOTALL)

    def common_start(self, *texts: str) -> str:
        return "".join(_shared_start([self.units(text) for text in texts]))

    def common_end(self, *texts: str) -> str:
        return "".join(reversed(_shared_start([self.units(text)[::-1] for text in texts])))

    def _opening(self, before_name: str) -> str:
        """Take off the start of the turn, and any empty thought or answer that the template writes first."""
        reply_format = self._reply_format
        start = self.template.sample_start(with_tool=True).rstrip()
        start = start.removesuffix(reply_format.closing).rstrip()
        start = start.removesuffix(reply_format.opening.lstrip()).rstrip()
        if not before_name.startswith(start):
            raise Unlearnable
        text = _without(before_name.removeprefix(start), reply_format.opening)
        text = _without(text, reply_format.closing)
        answer = _without(text, reply_format.header)
        if answer != text:
            text = (
                _without(answer, reply_format.closing + reply_format.restart)
                if reply_format.restart
                else answer
            )
            self.replaces_header = text != answer
        return text if reply_format.restart else text.lstrip()


def _shared_start(rows: list[list[str]]) -> list[str]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows))]


def _without(text: str, marker: str) -> str:
    marker = marker.strip()
    return text.lstrip().removeprefix(marker) if marker and text.lstrip().startswith(marker) else text
