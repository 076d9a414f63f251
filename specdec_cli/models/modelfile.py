"""What an Ollama model's Modelfile adds to its weights, in our terms."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.errors import SpecdecError
from ..base.limits import LIMITS

# Ollama's parameters, each with the option that it is a default for.
_REQUEST_OPTIONS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repeat_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repeat_last_n": "penalty_last_n",
    "num_predict": "max_tokens",
    "seed": "seed",
}
_SETUP_OPTIONS = {"num_ctx": "ctx", "num_thread": "threads", "num_gpu": "gpu_layers"}
# Below these values, Ollama takes a parameter to be unset.
_LOWEST_SET_VALUES = {"num_predict": 1, "seed": 0, "num_ctx": 1, "num_thread": 1, "num_gpu": 0}
# Samplers that we lack do nothing at these values.
_NEUTRAL_VALUES = {"typical_p": 1, "tfs_z": 1, "mirostat": 0}


@dataclass(frozen=True)
class Modelfile:
    """Empty for a model that is not Ollama's."""

    name: str = ""
    system: str = ""
    messages: tuple[dict[str, Any], ...] = ()
    parameters: Mapping[str, Any] = field(default_factory=dict)
    template: str | None = None  # in Go's template language
    has_new_template: bool = False  # it replaces that of the model that this one was made from
    adapters: tuple[Path, ...] = ()
    draft: Path | None = None

    @property
    def request_options(self) -> dict[str, Any]:
        return self._options(_REQUEST_OPTIONS)

    @property
    def setup_options(self) -> dict[str, Any]:
        return self._options(_SETUP_OPTIONS)

    @property
    def stops(self) -> tuple[str, ...]:
        stops = self.parameters.get("stop")
        if not isinstance(stops, list):
            return ()
        return tuple(stop for stop in stops if stop and isinstance(stop, str))

    @property
    def unused_parameters(self) -> list[str]:
        """Those that we lack or whose value we cannot take, each with its value."""
        return [f"{name} {value!r:.40}" for name, value in self.parameters.items() if not self._is_used(name)]

    def _is_used(self, name: str) -> bool:
        value = self.parameters[name]
        if name == "stop":
            return isinstance(value, list) and list(self.stops) == value
        if self._is_unset(name) or value == _NEUTRAL_VALUES.get(name):
            return True
        option = (_REQUEST_OPTIONS | _SETUP_OPTIONS).get(name)
        return option in self.request_options | self.setup_options

    def _is_unset(self, name: str) -> bool:
        value = self.parameters.get(name)
        if name in _LOWEST_SET_VALUES and isinstance(value, int | float):
            return value < _LOWEST_SET_VALUES[name]
        return value is None

    def _options(self, names: Mapping[str, str]) -> dict[str, Any]:
        options = {}
        for parameter, option in names.items():
            if not self._is_unset(parameter):
                with contextlib.suppress(SpecdecError):  # `unused_parameters` then names it
                    options[option] = LIMITS[option].check(option, self.parameters[parameter])
        return options
