"""llama.cpp's quantiser."""

import ctypes
import os
import threading
from pathlib import Path

from ...base.errors import SpecdecError
from .library import api, log

# These are the quants that can be made without an importance matrix.
QUANTS = (
    *("Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)


def quantise(source: Path, destination: Path, quant: str) -> None:
    options = api.llama_model_quantize_default_params()
    options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{quant}")
    statuses: list[int] = []

    def work() -> None:
        status = api.llama_model_quantize(
            os.fsencode(source), os.fsencode(destination), ctypes.byref(options)
        )
        statuses.append(status)

    log.forget()
    # The quantiser cannot be stopped, so it runs on a thread that Ctrl-C need not wait for.
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    while worker.is_alive():
        worker.join(0.1)
    if statuses != [0]:
        raise SpecdecError(f"quantising to {quant} failed: {log.reason()}; is the disk full?")
