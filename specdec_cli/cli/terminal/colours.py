"""The colour of text on a terminal, by who guessed it."""

_COLOURS = {
    "target": "",
    "draft": "green",
    "head": "green",
    "lookup": "cyan",
    "recycled": "blue",
    "grammar": "magenta",
}
_ANY_OTHER_DRAFTER = "yellow"


def colour_of(source: str) -> str:
    return _COLOURS.get(source, _ANY_OTHER_DRAFTER)
