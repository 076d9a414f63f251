"""Which model architectures this build of llama.cpp has. It offers no list, so it is shown each name."""

from ctypes import c_char_p, c_void_p
from functools import cache

from .library import api, bind, log, native_call


@cache
def is_known(architecture: str) -> bool:
    """A model with nothing but this name never loads, and the reason tells."""
    metadata, options = bind("gguf_init_empty", c_void_p)(), api.llama_model_default_params()
    set_text = bind("gguf_set_val_str", None, c_void_p, c_char_p, c_char_p)
    set_text(metadata, b"general.architecture", architecture.encode())
    load = bind("llama_model_init_from_user", c_void_p, c_void_p, c_void_p, c_void_p, api.llama_model_params)
    with native_call():
        load(metadata, None, None, options)
    bind("gguf_free", None, c_void_p)(metadata)
    return "unknown model architecture" not in log.reason()
