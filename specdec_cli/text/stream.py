"""From tokens' bytes to text that is safe to show: whole characters, no stop string, thinking set apart."""

import codecs
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from .thinking import MARKERS


class Span(NamedTuple):
    text: str
    source: str  # who guessed its tokens, or the target
    thinking: bool = False


class _Phase(Enum):
    OPENING = auto()  # the reply may yet begin with a thought
    THINKING = auto()
    RESUMING = auto()  # the blank lines after a thought are not part of the answer
    ANSWERING = auto()


class TextStream:
    """Holds back only what might turn out to be a stop string or a marker."""

    def __init__(self, stops: Sequence[str], may_think: bool, thinking_until: str | None = None) -> None:
        self.stopped = False
        self._stops, self._closing = stops, thinking_until or ""
        self._phase = _Phase.THINKING if thinking_until else _Phase.OPENING if may_think else _Phase.ANSWERING
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held, self._sources = "", list[str]()  # a source for each held character

    def push(self, piece: bytes, source: str) -> list[Span]:
        text = self._decoder.decode(piece)
        self._held += text
        self._sources += [source] * len(text)
        spans: list[Span] = []
        if self._phase is _Phase.OPENING:
            self._look_for_opening()
        if self._phase is _Phase.THINKING:
            spans, closed = self._release_before([self._closing], thinking=True)
            if closed:
                self._take(len(self._closing))
                self._phase = _Phase.RESUMING
        if self._phase is _Phase.RESUMING:
            self._take(len(self._held) - len(self._held.lstrip("\n")))
            self._phase = _Phase.ANSWERING if self._held else _Phase.RESUMING
        if self._phase is _Phase.ANSWERING:
            answer, self.stopped = self._release_before(self._stops)
            spans += answer
        return spans

    def finish(self) -> list[Span]:
        """What was held back in vain. Half a character is dropped."""
        return [] if self.stopped else self._take(len(self._held), self._phase is _Phase.THINKING)

    def _look_for_opening(self) -> None:
        start = self._held.lstrip()
        for opening, closing in MARKERS.items():
            if start.startswith(opening):
                self._take(len(self._held) - len(start) + len(opening))
                self._phase, self._closing = _Phase.THINKING, closing
                return
        may_yet_open = any(opening.startswith(start) for opening in MARKERS)
        if not may_yet_open or any(stop in self._held for stop in self._stops):
            self._phase = _Phase.ANSWERING

    def _release_before(self, needles: Iterable[str], thinking: bool = False) -> tuple[list[Span], bool]:
        """Release the text up to the first needle, or up to what may be the start of one."""
        held = self._held
        if found := [held.index(needle) for needle in needles if needle in held]:
            return self._take(min(found), thinking), True
        starts = (
            index for index in range(len(held)) if any(needle.startswith(held[index:]) for needle in needles)
        )
        return self._take(next(starts, len(held)), thinking), False

    def _take(self, count: int, thinking: bool = False) -> list[Span]:
        runs = groupby(zip(self._held[:count], self._sources), key=lambda pair: pair[1])
        spans = [Span("".join(character for character, _ in run), source, thinking) for source, run in runs]
        self._held, self._sources = self._held[count:], self._sources[count:]
        return spans
