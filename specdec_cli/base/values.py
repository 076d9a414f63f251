"""The values that an option may take. Pydantic checks them, and the errors are worded here.

Pydantic is imported only when the first value is checked, so that `specdec --help` does not wait for it.
"""

from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Annotated, Any, Literal, Protocol

lazy from pydantic import Field, TypeAdapter, ValidationError

from .errors import SpecdecError
from .wording import Option


class Values(Protocol):
    @property
    def kind(self) -> Any:
        """The type of a value, as an annotation gives it."""

    def check(self, name: str, value: Any) -> Any:
        """Return the value as it is to be kept, or raise a `SpecdecError` that names the option."""


@dataclass(frozen=True)
class Range:
    """The numbers from `lowest` to `highest`, with both ends. None passes, as it stands for the default."""

    kind: type[int] | type[float]
    lowest: float
    highest: float

    def check(self, name: str, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, Real):  # Pydantic would convert True and "5".
            raise SpecdecError(f"{name} must be a number, not {value!r:.40}")
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            if error.errors()[0]["type"] == "int_from_float":
                raise SpecdecError(f"{name} must be a whole number, not {value}") from None
            raise SpecdecError(f"{name} must be from {self.lowest} to {self.highest}, not {value}") from None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        bounded: Any = Annotated[self.kind, Field(ge=self.lowest, le=self.highest)]
        return TypeAdapter(bounded)


@dataclass(frozen=True)
class OfType:
    """Any value of a type. The description completes the words "it must be" in an error."""

    kind: Any
    description: str

    def check(self, name: str, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value, strict=True)
        except ValidationError:
            raise SpecdecError(t"{Option(name)} must be {self.description}, not {value!r:.40}") from None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)


TEXT = OfType(str, "text")
SWITCH = OfType(Literal[True, False, 1, 0], "True or False")
