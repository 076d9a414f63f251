"""Running many prompts through a pool, and giving their outcomes back in the order of the prompts."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ..base.errors import Fatal, SpecdecError
from ..text.messages import Message
from .pool import Pool
from .reply import Reply
from .request import Request

# A request brings options of its own. An error stands for a prompt that could not be read.
type BatchPrompt = str | Sequence[Message] | Request | SpecdecError
Outcome = Reply | SpecdecError
_MOST_PENDING = 1024  # This many finished answers may wait behind an earlier one that is long.


def in_order(
    pool: Pool,
    started: Iterator[Outcome],
    has_input: Callable[[], bool],
    watch: Callable[[list[Reply]], None] | None,
) -> Iterator[Outcome]:
    """Yield each outcome of `started` once it has ended, and step the pool meanwhile.

    Taking an item from `started` reads a prompt and adds its reply to the pool. So one is taken only when
    the pool has room and `has_input` says that reading will not block, or when there is nothing else to do.
    """
    pending: deque[Outcome] = deque()
    while True:
        if pending and _has_ended(pending[0]):
            yield _result(pending.popleft())
            continue
        has_room = len(pending) < _MOST_PENDING and len(pool) < pool.slots
        if not pending or (has_room and has_input()):
            outcome = next(started, None)
            if outcome is not None:
                pending.append(outcome)
                continue
        if not pending:
            return
        try:
            advanced = pool.step()
        except Fatal:
            yield from map(_result, pending)  # Finished answers may be waiting behind an unfinished one.
            raise
        if watch:
            watch(advanced)
        for reply in advanced:
            reply.unseen.clear()


def _has_ended(outcome: Outcome) -> bool:
    return isinstance(outcome, SpecdecError) or outcome.ended


def _result(outcome: Outcome) -> Outcome:
    if isinstance(outcome, Reply) and outcome.failure:
        return outcome.failure
    return outcome
