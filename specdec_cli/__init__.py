"""Speculative decoding for local GGUF models. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import SpecdecError
from .reporting import Reporter

if TYPE_CHECKING:
    from .reply import Reply
    from .session import Session, open_session

__all__ = ["Reply", "Reporter", "Session", "SpecdecError", "open_session"]


def __getattr__(name: str) -> Any:
    # These load llama.cpp, which `specdec --help` must neither wait for nor depend on.
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module(".session", __name__), name)
