"""`specdec pull`."""

from typing import Annotated

import typer

from ..arguments import options
from ..arguments.kinds import model_argument
lazy from ..actions import pull as action

_Name = Annotated[
    str | None, model_argument("The model to prepare, named as for --target, which you can use instead.")
]


def pull(
    model: _Name = None,
    *,
    target: options.Target = None,
    draft: options.Draft = None,
    machine: options.Machine,
) -> None:
    """Download a model and prepare it, so that the next command starts at once.

    \b
    specdec pull HuggingFaceTB/SmolLM2-360M-Instruct

    It converts the model to GGUF if need be, and runs the check that specdec makes of each new model. It does
    the same for the draft. A model that is on this machine already is not downloaded again.
    """
    if model is not None and target not in (None, model):
        raise typer.BadParameter("name the model once: as an argument, or after --target")
    action.pull(target if model is None else model, draft, machine)
