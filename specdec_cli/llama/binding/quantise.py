"""llama.cpp's quantiser."""

import contextlib
import ctypes
import os
import sys
import threading
from pathlib import Path

from ...base.errors import SpecdecError
from .library import api, log

# These are the quants that can be made without an importance matrix.
QUANTS = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
_LONGEST_WINDOWS_PATH = 32768


def quantise(source: Path, destination: Path, quant: str) -> None:
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{quant}")
    paths = (os.fsencode(source), _for_a_cpp_stream(destination))
    statuses: list[int] = []

    def work() -> None:
        statuses.append(api.llama_model_quantize(*paths, ctypes.byref(options)))

    log.forget()
    # The quantiser cannot be stopped, so it runs on a thread that Ctrl-C need not wait for.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while worker.is_alive():
        worker.join(0.1)
    if statuses != [0]:
        raise SpecdecError(f"quantising to {quant} failed: {log.reason()}; is the disk full?")


def _for_a_cpp_stream(path: Path) -> bytes:
    """Spell the path of a file that exists. On Windows, a stream takes the old code page and not UTF-8.

    A name that is not in the code page may still have a short form in ASCII.
    """
    if sys.platform != "win32":
        return os.fsencode(path)
    short_form = ctypes.create_unicode_buffer(_LONGEST_WINDOWS_PATH)
    ctypes.WinDLL("kernel32").GetShortPathNameW(str(path), short_form, len(short_form))
    for spelling in filter(None, (str(path), short_form.value)):
        with contextlib.suppress(UnicodeEncodeError):
            return spelling.encode("mbcs")
    raise SpecdecError(
        f"llama.cpp cannot write to {path.parent}, whose name has characters outside Windows' code page",
        "set SPECDEC_CACHE to a folder with an ASCII name",
    )
