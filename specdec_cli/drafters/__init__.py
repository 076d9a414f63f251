"""The sources of guesses. A new free drafter needs only a file here and an entry in `FREE_DRAFTERS`."""

from ..engine.drafter import Drafter
from ..engine.sequence import Sequence
from .forced import ForcedDrafter
from .lookup import LookupDrafter
from .recycled import RecycledDrafter
from .reply_memory import ReplyMemory

FREE_DRAFTERS: tuple[type[Drafter], ...] = (RecycledDrafter, ForcedDrafter)  # besides lookup


def free_drafters(sequence: Sequence, memory: ReplyMemory | None = None) -> list[Drafter]:
    others = [kind(sequence) for kind in FREE_DRAFTERS if kind.serves(sequence)]
    return [LookupDrafter(sequence, memory), *others]
