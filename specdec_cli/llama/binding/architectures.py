"""Which model architectures this build of llama.cpp has. It offers no list, so it is shown each name."""

from functools import cache

from . import symbols
from .library import api, log, native_call

_UNKNOWN_IN_LOG = "unknown model architecture"


@cache
def is_known(architecture: str) -> bool:
    """Try to load a model that has only this architecture's name. That fails, and the log says why."""
    metadata = symbols.gguf_init_empty()
    symbols.gguf_set_val_str(metadata, b"general.architecture", architecture.encode())
    with native_call():
        symbols.llama_model_init_from_user(metadata, None, None, api.llama_model_default_params())
    symbols.gguf_free(metadata)
    return _UNKNOWN_IN_LOG not in log.reason()
