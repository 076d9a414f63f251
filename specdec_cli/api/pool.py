"""Replies that share passes, and join and leave at any time. Batches and the server are built on it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from .reply import Reply
from .request import Request
from .runner import Runner


class Pool:
    def __init__(
        self,
        slots: int,
        runner: Runner,
        prepare: Callable[[Request], Reply],
        exclusively: Callable[[Runner], AbstractContextManager[None]],
        renew: Callable[[], None] | None,
    ) -> None:
        """`renew` empties the caches, where what is left of one reply could change the next."""
        self.slots, self._runner, self._exclusively, self._renew = slots, runner, exclusively, renew
        self.prepare = prepare  # checks a request; it needs no model, so one other thread may call it

    def __len__(self) -> int:
        return len(self._runner.replies)

    def add(self, reply: Reply, first: Callable[[], None] | None = None) -> None:
        with self._exclusively(self._runner):
            if self._renew:
                self._renew()
            self._runner.add(reply, first)

    def cancel(self, reply: Reply) -> None:
        with self._exclusively(self._runner):
            self._runner.remove(reply)

    def step(self) -> list[Reply]:
        """Return the replies that got a round."""
        with self._exclusively(self._runner):
            return self._runner.step()
