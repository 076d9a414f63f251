"""Loading llama.cpp, reaching its unbound functions, and catching its log."""

import contextlib
import ctypes
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from ...base.errors import SpecdecError
from ...base.signals import Hold, call_held, holding

TESTED_RELEASE = "0.3.38"
_REINSTALL = f"run `pip install --force-reinstall --no-cache-dir llama-cpp-python=={TESTED_RELEASE}`"
_GGML_PARTS = ("ggml-base", "ggml", "ggml-rpc")

try:
    import llama_cpp as api
except (ImportError, OSError, RuntimeError, AttributeError) as error:
    raise SpecdecError(f"llama-cpp-python does not load ({error})", _REINSTALL) from None

__all__ = ["api"]
RELEASE: str = api.__version__
FOLDER = Path(api.llama_cpp._base_path)

if not all(hasattr(api.llama_context_params, name) for name in ("n_rs_seq", "n_outputs_max", "ctx_type")):
    raise SpecdecError(f"llama-cpp-python {RELEASE} lacks functions that specdec needs", _REINSTALL)


@cache
def _libraries() -> list[Any]:
    """Return the libraries in which to look for a function.

    A wheel holds several copies of each library, so opening one by name would give a second ggml with its
    own back ends and log. Only Windows, which does not search a library's dependencies, has to do that.
    There llama.cpp has loaded them already, so the same path gives the same copy.
    """
    libraries = [api.llama_cpp._lib]
    if sys.platform == "win32":
        paths = [path for name in _GGML_PARTS for path in FOLDER.glob(f"*{name}.dll")]
        libraries += [ctypes.CDLL(str(path)) for path in paths]
    return libraries


@cache
def bind(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of llama.cpp, or of the very ggml that it uses. `symbols.py` declares them."""
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))
    raise SpecdecError(f"llama-cpp-python {RELEASE} lacks {name}", _REINSTALL)


def build_identity() -> str:
    """Return a string that changes when llama.cpp is rebuilt, for another back end or release."""
    files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in FOLDER.iterdir())
    with native_call():
        return repr((RELEASE, api.llama_print_system_info(), files))


class _Log:
    """llama.cpp's log: silent unless someone listens, with the errors kept to explain a failure."""

    _ERROR = 4  # ggml's `GGML_LOG_LEVEL_ERROR`

    def __init__(self) -> None:
        self.listener: Callable[[str], None] | None = None
        self._errors: deque[str] = deque(maxlen=16)
        self._callback = api.llama_log_callback(self._receive)
        api.llama_log_set(self._callback, None)

    def _receive(self, level: int, line: bytes, _: object) -> None:
        if level == self._ERROR:
            self._errors.append(line.decode(errors="replace"))
        if self.listener:
            call_held(self.listener, line.decode(errors="replace"))

    def forget(self) -> None:
        self._errors.clear()

    def reason(self) -> str:
        """Return the first error since `forget`, without the name of the function that logged it."""
        first = self._errors[0] if self._errors else "llama.cpp gave no reason"
        return " ".join(first.split(": ", 1)[-1].split())

    def failure(self, what: str, kind: type[SpecdecError] = SpecdecError) -> SpecdecError:
        """Return the error for a call that has just failed."""
        return kind(f"{what}: {self.reason()}")


log = _Log()


@contextlib.contextmanager
def native_call() -> Iterator[Hold]:
    """Surround each call that may log or otherwise call back into Python. See `signals`."""
    log.forget()
    with holding() as hold:
        yield hold


with native_call():
    api.llama_backend_init()
