"""Many prompts in, their outcomes out in the same order, with only a bounded number in hand."""

from collections import deque
from collections.abc import Callable, Iterator

from ..base.errors import Fatal, SpecdecError
from .pool import Pool
from .reply import Reply

Outcome = Reply | SpecdecError
_BACKLOG = 1024  # answers that may be kept waiting for an earlier one that is long


def in_order(
    pool: Pool,
    started: Iterator[Outcome],
    has_input: Callable[[], bool],
    watch: Callable[[list[Reply]], None] | None,
) -> Iterator[Outcome]:
    """Taking an item from `started` adds a reply to the pool, unless its prompt is refused."""
    pending: deque[Outcome] = deque()
    while True:
        if pending and _has_ended(pending[0]):
            yield _result(pending.popleft())
            continue
        has_room = len(pending) < _BACKLOG and len(pool) < pool.slots
        if (not pending or (has_room and has_input())) and (new := next(started, None)):
            pending.append(new)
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
