"""The range of each numeric option, for the command line and the Python API alike."""

from typing import NamedTuple

from .errors import SpecdecError

MAX_INPUT_BYTES = 16 << 20
MAX_BYTES_PER_TOKEN = 32  # a text longer than this for each token of the context is not even tokenised


class Range(NamedTuple):
    lowest: float
    highest: float

    def check(self, name: str, value: float | None) -> None:
        if value is not None and not self.lowest <= value <= self.highest:  # also true for NaN
            raise SpecdecError(f"{name} must be from {self.lowest} to {self.highest}, not {value}")


_COUNT = 2**31 - 1
LIMITS = {
    "temp": Range(0, 1000),
    "top_k": Range(-1, _COUNT),
    "top_p": Range(0, 1),
    "min_p": Range(0, 1),
    "repeat_penalty": Range(0.001, 1000),
    "presence_penalty": Range(-1000, 1000),
    "frequency_penalty": Range(-1000, 1000),
    "penalty_last_n": Range(-1, _COUNT),
    "seed": Range(0, 2**64 - 1),
    "max_tokens": Range(1, _COUNT),
    "seeds": Range(0, 1000),
    "relaxed": Range(0.001, 1),
    "ctx": Range(2, 1 << 24),
    "threads": Range(1, 256),
    "gpu_layers": Range(-1, _COUNT),
}
