"""An answer in a chat. If it fills the context, old turns make room and a further reply continues it."""

from collections.abc import Iterator
from dataclasses import replace

from ...api.reply import Reply
from ...api.request import Request
from ...api.session import Session
from ...base.errors import SpecdecError
from ..context_window import ContextWindow
from ..terminal.live import tokens_in

_CONTINUATION_NUMBERS = 1 << 32  # A continuation is numbered far from every turn, so its noise is its own.


class Answer:
    """Iterating yields its replies. Generate each one to its end before taking the next."""

    def __init__(self, session: Session, window: ContextWindow, request: Request) -> None:
        self._session = session
        self._window = window
        self._request = request
        self.fitted = window.fit(request)
        self.replies = [session.submit(self.fitted.request)]

    def __iter__(self) -> Iterator[Reply]:
        yield self.replies[-1]
        while self._go_on():
            yield self.replies[-1]

    @property
    def text(self) -> str:
        return "".join(reply.text for reply in self.replies)

    def _go_on(self) -> bool:
        """Start a further reply, if the last one filled the context and another turn can leave."""
        last = self.replies[-1]
        if last.finish_reason != "context" or last.constrained:
            return False
        try:
            fitted = self._window.fit(self._continuation())
            if fitted.turns_left_out <= self.fitted.turns_left_out:
                return False
            self.replies.append(self._session.submit(fitted.request))
        except SpecdecError:
            # The answer then ends where it is, and the user is told that the context is full.
            return False
        self.fitted = fitted
        return True

    def _continuation(self) -> Request:
        request = self._request
        begun = {"role": "assistant", "content": self.text}
        if thought := "".join(reply.thinking for reply in self.replies):
            begun["reasoning_content"] = thought
        return replace(
            request,
            prompt=[*request.messages, begun],
            continue_last=True,
            max_tokens=request.max_tokens - tokens_in(self.replies) if request.max_tokens else None,
            reply_number=request.reply_number + len(self.replies) * _CONTINUATION_NUMBERS,
        )
