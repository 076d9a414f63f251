"""What an Ollama model's Modelfile adds to its weights, in our terms."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.errors import SpecdecError
from ..base.options import Declaration, Options, declarations
from ..engine.generation import GenerationOptions
from ..llama.setup_options import SetupOptions

# Samplers that we lack do nothing at these values.
_NEUTRAL_VALUES = {"typical_p": 1, "tfs_z": 1, "mirostat": 0}


@dataclass(frozen=True)
class Modelfile:
    """It is empty for a model that is not Ollama's."""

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
        return self._defaults_for(GenerationOptions)

    @property
    def setup_options(self) -> dict[str, Any]:
        return self._defaults_for(SetupOptions)

    @property
    def stops(self) -> tuple[str, ...]:
        stops = self.parameters.get("stop")
        if not isinstance(stops, list):
            return ()
        return tuple(stop for stop in stops if stop and isinstance(stop, str))

    @property
    def unused_parameters(self) -> list[str]:
        """The parameters that we lack or whose value we cannot take, each with its value."""
        return [f"{name} {value!r:.40}" for name, value in self.parameters.items() if not self._is_used(name)]

    def _is_used(self, name: str) -> bool:
        value = self.parameters[name]
        if name == "stop":
            return isinstance(value, list) and list(self.stops) == value
        if value is None or value == _NEUTRAL_VALUES.get(name):
            return True
        for option, declared in (declarations(GenerationOptions) | declarations(SetupOptions)).items():
            if name and name == declared.modelfile:
                return not self._sets(declared) or option in self.request_options | self.setup_options
        return False

    def _sets(self, declared: Declaration) -> bool:
        if not declared.modelfile:
            return False
        value = self.parameters.get(declared.modelfile)
        if declared.modelfile_lowest is not None and isinstance(value, int | float):
            return value >= declared.modelfile_lowest
        return value is not None

    def _defaults_for(self, options: type[Options]) -> dict[str, Any]:
        defaults = {}
        for name, declared in declarations(options).items():
            if self._sets(declared):
                with contextlib.suppress(SpecdecError):  # `unused_parameters` then names it
                    defaults[name] = declared.takes.check(name, self.parameters[declared.modelfile])
        return defaults
