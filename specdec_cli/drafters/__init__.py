"""The sources of guesses. A new free drafter needs only a file here and an entry in `FREE_DRAFTERS`."""

from ..engine.drafter import Drafter
from ..engine.sequence import Sequence
from .forced import ForcedDrafter
from .lookup import LookupDrafter
from .recycled import RecycledDrafter

FREE_DRAFTERS: tuple[type[Drafter], ...] = (LookupDrafter, RecycledDrafter, ForcedDrafter)


def free_drafters(sequence: Sequence) -> list[Drafter]:
    return [kind(sequence) for kind in FREE_DRAFTERS if kind.serves(sequence)]
