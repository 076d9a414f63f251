"""The replies of one HTTP request, and the queue that takes their text from the engine's thread to it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import NamedTuple

from ..api.isolation import attempt
from ..api.logprobs import Logprob
from ..api.reply import Reply, joined_spans
from ..base.errors import SpecdecError
from ..text.calls.format import ToolCall


class ReplyUpdate(NamedTuple):
    """What a round added to one choice."""

    choice: int
    text: str
    thinking: str
    calls: list[ToolCall]  # all its calls so far, not only the new part
    logprobs: list[Logprob]
    finished: bool


class ReplyGroup:
    """A request has one reply for each of its choices. Create the group in the event loop."""

    def __init__(self, replies: list[Reply], stream: bool) -> None:
        self.replies = replies
        self.cancelled = False
        self._stream = stream
        self._events: asyncio.Queue[ReplyUpdate | SpecdecError] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self._logprobs_sent = [0] * len(replies)

    async def updates(self) -> AsyncIterator[ReplyUpdate]:
        """Yield updates until every choice has finished. The failure of any choice is raised."""
        unfinished = len(self.replies)
        while unfinished:
            event = await self._events.get()
            if isinstance(event, SpecdecError):
                raise event
            if event.finished:
                unfinished -= 1
            yield event

    def report(self, reply: Reply) -> None:
        """The engine's thread calls this after each of the reply's rounds."""
        attempt(reply, partial(self._post_update, reply), None)
        if reply.failure:
            self._post(reply.failure)

    def _post_update(self, reply: Reply) -> None:
        spans = [span for round_ in reply.unseen for span in round_.all_spans]
        reply.unseen.clear()
        finished = reply.finish_reason is not None
        if not (self._stream or finished):
            return
        choice = self.replies.index(reply)
        text = joined_spans(spans, thinking=False)
        thinking = joined_spans(spans, thinking=True)
        logprobs = reply.logprobs[self._logprobs_sent[choice] :]
        self._logprobs_sent[choice] = len(reply.logprobs)
        self._post(ReplyUpdate(choice, text, thinking, reply.tool_calls, logprobs, finished))

    def _post(self, event: ReplyUpdate | SpecdecError) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)
