"""Speculative decoding for local GGUF models. See docs/python.md."""

# All are lazy: `specdec --help` must not depend on llama.cpp, and the command catches Ctrl-C only after this.
lazy from .api.reply import Reply
lazy from .api.session import Session, open_session
lazy from .base.errors import SpecdecError
lazy from .base.reporting import Reporter

__all__ = ["Reply", "Reporter", "Session", "SpecdecError", "open_session"]
