"""Speculative decoding for local GGUF models. See docs/python.md."""

from .base.errors import SpecdecError
from .base.reporting import Reporter

TYPE_CHECKING = False  # importing typing would lengthen the moment in which the command cannot catch Ctrl-C
if TYPE_CHECKING:
    from .api.reply import Reply
    from .api.session import Session, open_session

__all__ = ["Reply", "Reporter", "Session", "SpecdecError", "open_session"]


def __getattr__(name: str) -> object:
    # These load llama.cpp, which `specdec --help` must neither wait for nor depend on.
    if name not in __all__:
        raise AttributeError(name)
    from .api import session

    return getattr(session, name)
