"""The ways in which a reply can fail. `Pool.step` decides which replies each failure ends."""

import traceback
from pathlib import Path

from ..base.errors import SpecdecError


class UnfitOutput(SpecdecError):
    """The model's text cannot be made to fit the schema or grammar of the request."""


class InternalError(SpecdecError):
    """An unexpected exception. The message gives only its type and place, as its text could quote a user."""

    def __init__(self, error: BaseException) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        place = f" in {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        super().__init__(f"specdec failed with {type(error).__name__}{place}")
        self.__cause__ = error


def as_failure(error: BaseException) -> SpecdecError:
    return error if isinstance(error, SpecdecError) else InternalError(error)
