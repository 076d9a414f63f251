"""Sources of guesses, one a file. A new free drafter needs only its file and a line in `FREE`."""

from ..engine.drafter import Drafter
from ..engine.rounds import TARGET
from ..engine.sequence import Sequence
from .forced import ForcedDrafter
from .lookup import LookupDrafter
from .model import DRAFT, HEAD
from .recycled import RecycledDrafter

# Each with the colour of its accepted guesses on a terminal.
FREE: dict[type[Drafter], str] = {LookupDrafter: "cyan", RecycledDrafter: "blue", ForcedDrafter: "magenta"}
COLOURS = {TARGET: "", DRAFT: "green", HEAD: "green"} | {kind.source: colour for kind, colour in FREE.items()}


def free_drafters(sequence: Sequence) -> list[Drafter]:
    return [kind(sequence) for kind in FREE if kind.serves(sequence)]
