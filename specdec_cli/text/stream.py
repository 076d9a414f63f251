"""From tokens' bytes to text that is safe to show: whole characters, no stop string, thinking set apart."""

import codecs
from collections.abc import Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from .calls.format import CallStarts
from .messages import TAG, safe_length
from .thinking import ReplyFormat

_LONGEST_HEADER = 100  # characters


class Span(NamedTuple):
    text: str
    source: str  # the drafter that guessed its tokens, or the target
    thinking: bool = False


class _Phase(Enum):
    BETWEEN = auto()  # at the start or after a marker, where more markers may come
    THINKING = auto()
    ANSWERING = auto()
    CALLING = auto()


class TextStream:
    """Releases a reply's text as its tokens come, and holds back what may start a stop string or a marker.

    A marker is text that structures a reply, such as `<think>`. It is cut out, and changes the phase.
    """

    def __init__(
        self,
        stops: Sequence[str],
        reply_format: ReplyFormat,
        in_thought: bool = False,
        verbatim: bool = False,
        calls: CallStarts | None = None,
        in_answer: bool = False,
    ) -> None:
        """Set `verbatim` for a constrained answer. Nothing is cut from it, not even control tokens."""
        self.stopped_by: str | None = None  # the stop string that ended the text
        self.call_text = ""  # from the start of the first tool call, with control tokens spelt out
        self._format = reply_format
        self._verbatim = verbatim
        self._stops = stops
        self._thought_stops = [stop for stop in stops if _names_end_of_thought(stop, reply_format.closing)]
        self._calls = calls or CallStarts()
        self._answer_ends = TAG.findall(reply_format.footer)[:1]  # the markers that may follow an answer
        if reply_format.restart:
            self._answer_ends.append(reply_format.closing)
        if not verbatim:
            self._answer_ends += self._calls.within
        self._phase = _Phase.THINKING if in_thought else _Phase.BETWEEN
        if in_answer:
            self._phase = _Phase.ANSWERING
        self._seen_marker = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self._sources: list[str | None] = []  # of each held character; None if it is never to be shown

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    @property
    def thinking(self) -> bool:
        return self._phase is _Phase.THINKING

    @property
    def _calling(self) -> bool:
        return self._phase is _Phase.CALLING

    @property
    def is_holding(self) -> bool:
        """Whether some of what was pushed may yet be released."""
        undecoded, _ = self._decoder.getstate()
        return bool(self._held or undecoded)

    def push(self, piece: bytes, source: str, control: bool = False) -> list[Span]:
        """Add one token's bytes, and return the text that can now be shown.

        A `control` token is not shown. Its spelling counts only as a part of a marker or a stop string.
        """
        text = self._decoder.decode(piece)
        if self._calling:
            self.call_text += text
            return []
        hidden = control and not self._verbatim
        if hidden and not self._is_watched_for(text):
            return []
        self._held += text
        self._sources += [None if hidden else source] * len(text)
        spans: list[Span] = []
        while self._held and not self.stopped:
            phase_before = self._phase
            held_before = len(self._held)
            spans += self._advance()
            if self._phase is phase_before and len(self._held) == held_before:
                break
        return spans

    def finish(self) -> list[Span]:
        """Return the text that is still held at the end. Half a character or half a header is dropped."""
        in_header = self._phase is _Phase.BETWEEN and (self._seen_marker or TAG.match(self._held.lstrip()))
        if self.stopped or in_header:
            return []
        return self._take(len(self._held))

    def _is_watched_for(self, text: str) -> bool:
        return any(text in watched for watched in (self._format.markers, *self._calls.at_start, *self._stops))

    def _advance(self) -> list[Span]:
        """Use up as much of the held text as belongs to the current phase."""
        spans = []
        if self._phase is _Phase.BETWEEN:
            self._skip_marker()
        elif self.thinking:
            spans = self._release(self._thought_stops, [self._format.closing])
        else:
            spans = self._release(self._stops, self._answer_ends)
        if self._calling:
            self.call_text = self._held
            self._drop(len(self._held))
        return spans

    def _skip_marker(self) -> None:
        """Cut out the marker that comes next, or wait for the rest of it, or begin the answer."""
        start = self._held.lstrip()
        markers = self._expected_markers(start)
        for marker, phase in markers.items():
            if start.startswith(marker):
                blanks = len(self._held) - len(start)
                self._drop(blanks if phase is _Phase.CALLING else blanks + len(marker))
                self._phase = phase
                self._seen_marker = True
                return
        if any(marker.startswith(start) for marker in markers):
            return
        if self._seen_marker and not self._verbatim:
            # The blank lines after a thought are no part of the answer.
            self._drop(len(self._held) - len(self._held.lstrip("\n")))
        if self._held:
            self._phase = _Phase.ANSWERING

    def _expected_markers(self, start: str) -> dict[str, _Phase]:
        """Return the markers that may come here, each with the phase that it begins."""
        only_blanks = not start and not self._seen_marker
        if any(stop in self._held for stop in self._stops if only_blanks or TAG.search(stop)):
            return {}  # A stop string comes before the marker that it overlaps.
        if not self._may_begin_call(start) and (channel := self._channel_header(start)):
            return channel
        reply_format = self._format
        markers = {
            reply_format.restart: _Phase.BETWEEN,
            reply_format.header: _Phase.ANSWERING,
            **dict.fromkeys(self._calls.at_start, _Phase.CALLING),
        }
        if reply_format.restart or not self._seen_marker:
            markers[reply_format.opening] = _Phase.THINKING
        if not self._verbatim:  # Some models close a thought that they never opened.
            markers[reply_format.closing] = _Phase.BETWEEN
        if self._seen_marker and reply_format.footer:
            already_cut = self._answer_ends[0] if self._answer_ends else ""
            markers[reply_format.footer.removeprefix(already_cut).strip()] = _Phase.BETWEEN
        return {marker.lstrip(): phase for marker, phase in markers.items() if marker}

    def _may_begin_call(self, start: str) -> bool:
        """Whether this may be the start of a call, even though it looks like a channel's header."""
        start = start.removeprefix(self._format.restart).lstrip()
        return any(call.startswith(start) or start.startswith(call) for call in self._calls.at_start)

    def _channel_header(self, start: str) -> dict[str, _Phase]:
        """Return the header that begins here and names a channel, if there is one, with its phase.

        Models vary these headers, so every channel but that of the thoughts counts as the answer.
        """
        if not self._format.channel_marks:
            return {}
        before_name, after_name = self._format.channel_marks
        if not start.startswith((before_name, *TAG.findall(self._format.restart)[:1])):
            return {}
        header = start.partition(after_name)[0] + after_name
        if len(header) > _LONGEST_HEADER:
            return {}
        thought_channel = self._format.opening.lstrip()[len(before_name) : -len(after_name)]
        return {header: _Phase.THINKING if thought_channel in header else _Phase.ANSWERING}

    def _release(self, stops: Sequence[str], ends: Sequence[str]) -> list[Span]:
        """Release the text up to the first stop string or end marker, or to what may be the start of one."""
        held = self._held
        endings = [*stops, *ends]
        present = [ending for ending in endings if ending in held]
        if not present:
            return self._take(safe_length(held, endings))
        # The start of a call may begin as the end of an answer does, so it goes first and is waited for.
        call_starts = [start for start in self._calls.within if start in ends]
        first = min(present, key=lambda ending: (held.index(ending), ending not in (*stops, *call_starts)))
        before_call = safe_length(held, call_starts)
        if first not in (*stops, *call_starts) and before_call <= held.index(first):
            return self._take(before_call)
        spans = self._take(held.index(first))
        if first in stops:
            self.stopped_by = first
        elif first in call_starts:
            self._phase = _Phase.CALLING
        else:
            self._drop(len(first))
            self._phase = _Phase.BETWEEN
            self._seen_marker = True
        return spans

    def _take(self, count: int) -> list[Span]:
        """Remove the first held characters, and return a span for each run of them from one source."""
        spans = []
        start = 0
        for source, run in groupby(self._sources[:count]):
            end = start + len(list(run))
            if source:
                spans.append(Span(self._held[start:end], source, self.thinking))
            start = end
        self._drop(count)
        return spans

    def _drop(self, count: int) -> None:
        self._held = self._held[count:]
        self._sources = self._sources[count:]


def _names_end_of_thought(stop: str, closing: str) -> bool:
    """Only such a stop string cuts a thought short. The others are meant for the answer."""
    return bool(closing) and (closing in stop or stop.strip() in TAG.findall(closing))
