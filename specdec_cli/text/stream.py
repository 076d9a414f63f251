"""From tokens' bytes to text that is safe to show: whole characters, no stop string, thinking set apart."""

import codecs
from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from .calls import CallFormat
from .messages import TAG
from .thinking import ReplyFormat

_LONGEST_HEADER = 100  # characters


class Span(NamedTuple):
    text: str
    source: str  # who guessed its tokens, or the target
    thinking: bool = False


class _Phase(Enum):
    BETWEEN = auto()  # at the start or after a marker, where more markers may come
    THINKING = auto()
    ANSWERING = auto()
    CALLING = auto()


class TextStream:
    """Holds back only what might turn out to be a stop string or a marker."""

    def __init__(
        self,
        stops: Sequence[str],
        reply_format: ReplyFormat,
        in_thought: bool = False,
        verbatim: bool = False,
        calls: CallFormat | None = None,
    ) -> None:
        """A `verbatim` answer is a grammar's: nothing is cut from it, and control tokens are spelt out."""
        self.stopped = False
        self.call_text = ""  # from the start of the first tool call, with control tokens spelt out
        self._trigger = calls.trigger if calls else ""
        self._late_triggers = [self._trigger] if calls and calls.is_tagged and not verbatim else []
        self._stops, self._format, self._verbatim = stops, reply_format, verbatim
        self._phase = _Phase.THINKING if in_thought else _Phase.BETWEEN
        self._marked = False  # whether a marker has been cut out yet
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._sources: list[str | None] = []  # of each held character; None if it is never to be shown
        # A thought is not what the user asked to cut, unless the stop string names its end.
        closing = reply_format.closing
        self._thought_stops = [
            stop for stop in stops if closing and (closing in stop or stop.strip() in TAG.findall(closing))
        ]
        self._answer_ends = [*TAG.findall(reply_format.footer)[:1], *[closing] * bool(reply_format.restart)]

    @property
    def thinking(self) -> bool:
        return self._phase is _Phase.THINKING

    @property
    def _calling(self) -> bool:
        return self._phase is _Phase.CALLING

    @property
    def is_holding(self) -> bool:
        """Whether some of what was pushed may yet be released."""
        return bool(self._held or self._decoder.getstate()[0])

    def push(self, piece: bytes, source: str, control: bool = False) -> list[Span]:
        """The spelling of a `control` token counts only as a part of a marker or a stop string."""
        text, hidden = self._decoder.decode(piece), control and not self._verbatim
        if self._calling:
            self.call_text += text
            return []
        if hidden and not any(text in each for each in (self._format.markers, self._trigger, *self._stops)):
            return []
        self._held += text
        self._sources += [None if hidden else source] * len(text)
        spans: list[Span] = []
        while self._held and not self.stopped:
            before = self._phase, len(self._held)
            if self._phase is _Phase.BETWEEN:
                self._skip_marker()
            elif self.thinking:
                spans += self._release(self._thought_stops, [self._format.closing])
            else:
                spans += self._release(self._stops, self._answer_ends + self._late_triggers)
            if self._calling:
                self.call_text, self._held, self._sources = self._trigger + self._held, "", []
            if (self._phase, len(self._held)) == before:
                break
        return spans

    def finish(self) -> list[Span]:
        """What was held back in vain. Half a character is dropped, and so is half a header."""
        in_header = self._phase is _Phase.BETWEEN and (self._marked or TAG.match(self._held.lstrip()))
        return [] if self.stopped or in_header else self._take(len(self._held), self.thinking)

    def _skip_marker(self) -> None:
        """Cut out the marker that comes next, or wait for the rest of it, or begin the answer."""
        start, markers = self._held.lstrip(), self._next_markers()
        only_blanks = not (start or self._marked)
        if any(stop in self._held for stop in self._stops if only_blanks or TAG.search(stop)):
            markers = {}
        elif (channel := self._channel(start)) is not None:
            markers = channel
        for marker, phase in markers.items():
            if start.startswith(marker):
                self._take(len(self._held) - len(start) + len(marker))
                self._phase, self._marked = phase, True
                return
        if not any(marker.startswith(start) for marker in markers):
            if (
                self._marked and not self._verbatim
            ):  # the blank lines after a thought are no part of the answer
                self._take(len(self._held) - len(self._held.lstrip("\n")))
            self._phase = _Phase.ANSWERING if self._held else _Phase.BETWEEN

    def _next_markers(self) -> dict[str, _Phase]:
        form = self._format
        markers = {form.restart: _Phase.BETWEEN, form.header: _Phase.ANSWERING, self._trigger: _Phase.CALLING}
        if form.restart or not self._marked:
            markers[form.opening] = _Phase.THINKING
        if not self._verbatim:
            markers[form.closing] = _Phase.BETWEEN  # some models close a thought that they never opened
        if self._marked and form.footer:
            markers[form.footer.removeprefix(self._answer_ends[0] if self._answer_ends else "").strip()] = (
                _Phase.BETWEEN
            )
        return {marker.lstrip(): phase for marker, phase in markers.items() if marker}

    def _channel(self, start: str) -> dict[str, _Phase] | None:
        """If a header that names a channel begins here, that header. Any but the thoughts' is answer."""
        if not self._format.channel_marks or len(start) > _LONGEST_HEADER:
            return None
        before, after = self._format.channel_marks
        if not start.startswith((before, *TAG.findall(self._format.restart)[:1])):
            return None
        header, name = (
            start.partition(after)[0] + after,
            self._format.opening.lstrip()[len(before) : -len(after)],
        )
        return {header: _Phase.THINKING if name in header else _Phase.ANSWERING}

    def _release(self, stops: Sequence[str], ends: Sequence[str]) -> list[Span]:
        """Release the text up to the first stop string or end marker, or to what may be the start of one."""
        held, needles = self._held, [*stops, *ends]
        found = min((each for each in needles if each in held), key=held.index, default=None)
        if found is None:
            starts = (
                index for index in range(len(held)) if any(each.startswith(held[index:]) for each in needles)
            )
            return self._take(next(starts, len(held)), self.thinking)
        spans = self._take(held.index(found), self.thinking)
        if found in stops:
            self.stopped = True
        else:
            self._take(len(found))
            self._phase, self._marked = _Phase.CALLING if found == self._trigger else _Phase.BETWEEN, True
        return spans

    def _take(self, count: int, thinking: bool = False) -> list[Span]:
        runs = groupby(zip(self._held[:count], self._sources), key=lambda pair: pair[1])
        spans = [Span("".join(each for each, _ in run), source, thinking) for source, run in runs if source]
        self._held, self._sources = self._held[count:], self._sources[count:]
        return spans
