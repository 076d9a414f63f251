"""Many prompts in, their outcomes out in the same order, with only a bounded number in hand."""

from collections import deque
from collections.abc import Callable, Iterator

from ..base.errors import SpecdecError
from .reply import Reply

Outcome = Reply | SpecdecError
_BACKLOG = 1024  # answers that may be kept waiting for an earlier one that is long


def in_order(
    started: Iterator[Outcome], wants_more: Callable[[], bool], step: Callable[[], None]
) -> Iterator[Outcome]:
    """Taking from `started` starts a reply, and `step` moves all that are started on."""
    pending: deque[Outcome] = deque()
    while True:
        if pending and (ended := _if_ended(pending[0])):
            pending.popleft()
            yield ended
        elif (not pending or (len(pending) < _BACKLOG and wants_more())) and (new := next(started, None)):
            pending.append(new)
        elif pending:
            step()
        else:
            return


def _if_ended(outcome: Outcome) -> Outcome | None:
    if isinstance(outcome, SpecdecError) or outcome.finish_reason:
        return outcome
    return outcome.failure
