"""Running replies on an engine."""

from collections.abc import Callable
from time import perf_counter

from ..base.errors import SpecdecError
from ..engine.engine import Engine
from ..engine.sequence import Sequence
from .reply import Reply


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.replies: dict[Sequence, Reply] = {}  # those that have not ended
        self._preparations: list[Callable[[], None]] = []

    def add(self, reply: Reply, prepare: Callable[[], None] | None = None) -> None:
        """`prepare` runs before the next step, in the reply's own time."""
        self._preparations += [prepare] if prepare else []
        self.replies[reply.sequence] = reply
        self.engine.add(reply.sequence)

    def remove(self, reply: Reply) -> None:
        if self.replies.pop(reply.sequence, None):
            self.engine.remove(reply.sequence)

    def step(self) -> list[Reply]:
        """Return the replies that got a round."""
        now, advanced = perf_counter(), []
        for reply in self.replies.values():
            if not reply.started_at or reply.sequence.slot < 0:  # waiting for a slot is not its own time
                reply.started_at = now
        try:
            while self._preparations:
                self._preparations.pop()()
            for sequence, round_ in self.engine.step().items():
                advanced.append(reply := self.replies[sequence])
                reply.take(round_)
                if reply.finish_reason or reply.failure:
                    self.remove(reply)
        except BaseException:
            self.abandon("an exception interrupted it; generate it again")
            raise
        return advanced

    def abandon(self, because: str) -> None:
        for sequence, reply in self.replies.items():
            reply.failure = SpecdecError(f"this reply cannot go on, because {because}")
            self.engine.remove(sequence)
        self.replies, self._preparations = {}, []
