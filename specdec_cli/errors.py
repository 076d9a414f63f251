"""The one exception that users see."""


class SpecdecError(Exception):
    """A failure whose message is one line with the cause and, where there is one, the remedy."""
