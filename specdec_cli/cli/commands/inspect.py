"""`specdec inspect`."""

from typing import Annotated

from ..arguments import options
from ..arguments.kinds import switch
lazy from ..actions import inspect as action

_Remeasure = Annotated[
    bool, switch("--remeasure", "Time the models on this machine again, and store the new timings.")
]


def inspect(
    *,
    target: options.Target = None,
    draft: options.Draft = None,
    remeasure: _Remeasure = False,
    machine: options.Machine,
    as_json: options.AsJson = False,
    details: options.Details = False,
) -> None:
    """Say whether a model and its draft will work here, and how fast.

    \b
    specdec inspect -m big.gguf --draft tiny.gguf

    It exits with status 1 if the draft cannot guess for the target.
    """
    action.inspect(target, draft, remeasure, machine, as_json, details)
