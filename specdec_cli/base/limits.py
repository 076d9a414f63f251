"""The range of each numeric option, for the command line and the Python API alike."""

from numbers import Real
from typing import Any, NamedTuple

from .errors import SpecdecError

MAX_INPUT_BYTES = 16 << 20
MAX_BYTES_PER_TOKEN = 32  # a text longer than this for each token of the context is not even tokenised


class Range(NamedTuple):
    kind: type[int] | type[float]
    lowest: float
    highest: float

    def check(self, name: str, value: Any) -> Any:
        """The value as a plain `kind`. None passes, since it stands for the default."""
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, Real):
            raise SpecdecError(f"{name} must be a number, not {value!r:.40}")
        number: Any = value
        if not self.lowest <= number <= self.highest:  # also true for NaN
            raise SpecdecError(f"{name} must be from {self.lowest} to {self.highest}, not {value}")
        if self.kind is int and number % 1:
            raise SpecdecError(f"{name} must be a whole number, not {value}")
        return self.kind(number)


_COUNT = 2**31 - 1
LIMITS = {
    "temp": Range(float, 0, 1000),
    "top_k": Range(int, -1, _COUNT),
    "top_p": Range(float, 0, 1),
    "min_p": Range(float, 0, 1),
    "repeat_penalty": Range(float, 0.001, 1000),
    "presence_penalty": Range(float, -1000, 1000),
    "frequency_penalty": Range(float, -1000, 1000),
    "penalty_last_n": Range(int, -1, _COUNT),
    "seed": Range(int, 0, 2**64 - 1),
    "reply_number": Range(int, 0, 2**64 - 1),
    "max_tokens": Range(int, 1, _COUNT),
    "logprobs": Range(int, 0, 20),
    "port": Range(int, 0, 65535),
    "cache_ram": Range(int, 0, _COUNT),
    "parallel": Range(int, 1, 32),
    "seeds": Range(int, 0, 1000),
    "relaxed": Range(float, 0.001, 1),
    "ctx": Range(int, 2, 1 << 24),
    "threads": Range(int, 1, 256),
    "gpu_layers": Range(int, -1, _COUNT),
}


def check_numbers(options: Any) -> None:
    """Check those fields of a frozen dataclass that have a range, and make them plain numbers."""
    fields = vars(options)
    fields.update({name: LIMITS[name].check(name, fields[name]) for name in fields if name in LIMITS})
