"""The child process in which llama.cpp is tried out: what it is asked, and how it answers.

If llama.cpp aborts there, that only tells us what it cannot do. The child prints a line of JSON as it enters
each stage, and one more with its result or its error. `parent.py` starts it and reads those lines.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ...base import machine, storage
from ...base.errors import ServerLost, SpecdecError
from ...base.wording import Words
from ...kernels.ggml import KernelsUnavailable
from ..binding import library
from ..binding.devices import Offload
from ..binding.model import STOCK, Placement
from .portable_words import words_to_json

KERNELS_STAGE = "kernels"
HEAD_STAGE = "head"
MODEL_STAGE = "model"
SHARING_STAGE = "sharing"
COMPILING = "Compiling and checking kernels"


@dataclass
class Probe:
    """What a child is to measure."""

    shards: list[str]
    head_shards: list[str]  # the same files, if the model has a head of its own; empty for no head
    threads: int
    offload: Offload
    kernels: str
    yields_cores: bool
    failed: dict[str, str] = field(default_factory=dict)  # features to leave out, and why
    cache_type: str = "f16"

    @property
    def placement(self) -> Placement:
        kernels = STOCK if KERNELS_STAGE in self.failed else self.kernels
        return Placement(self.threads, self.offload, kernels, self.yields_cores, cache_type=self.cache_type)

    @property
    def identity(self) -> str:
        """A string that changes with the model's files and cache, the CPU, llama.cpp's build and our code."""
        paths = map(Path, (*self.shards, *self.head_shards))
        files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        code = (library.build_identity(), storage.source_version("llama"))
        return repr((files, self.cache_type, machine.cpu_name(), code))


@dataclass
class Report:
    """How a child ended: the last stage that it entered, and its result or its error."""

    stage: str
    result: dict[str, Any] | None = None
    error: Words | None = None
    remedies: tuple[Words, ...] = ()
    server_lost: bool = False
    crashed: bool = False

    def failure(self) -> SpecdecError:
        """Return the child's error, which each interface can word in its own way."""
        kind = ServerLost if self.server_lost else SpecdecError
        return kind(self.error or "the first-use check gave no result", *self.remedies)


def enter(stage: str) -> None:
    """Tell the parent which stage a failure from now on belongs to."""
    _send(stage=stage)


def show(activity: str, share_done: float) -> None:
    """Tell the user how far the check has got."""
    _send(activity=activity, share_done=share_done)


def answer_parent(measure: Callable[[Probe], Any]) -> NoReturn:
    """Run `measure` on the parent's probe, send back the dataclass that it returns, and exit."""
    os.environ["GGML_NO_BACKTRACE"] = "1"  # Otherwise ggml starts a debugger when it aborts.
    fields = json.loads(sys.argv[1])
    fields["offload"] = Offload(**{name: tuple(value) for name, value in fields["offload"].items()})
    try:
        result = measure(Probe(**fields))
    except KernelsUnavailable as reason:
        _send_error(SpecdecError(str(reason)))
    except SpecdecError as error:
        _send_error(error)
    else:
        _send(result=asdict(result))
    os._exit(0)  # Freeing a GPU's buffers at exit can crash, and gains nothing.


def _send_error(error: SpecdecError) -> None:
    _send(
        error=words_to_json(error.cause),
        remedies=[words_to_json(remedy) for remedy in error.remedies],
        server_lost=isinstance(error, ServerLost),
    )


def _send(**message: Any) -> None:
    print(json.dumps(message), flush=True)
