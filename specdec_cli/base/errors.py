"""The one exception that users see."""


class SpecdecError(Exception):
    """A failure whose message is one line with the cause and, where there is one, the remedy."""


def gist(message: str) -> str:
    """A library's message, cut to fit in one of ours."""
    return " ".join(message.split())[:300]
