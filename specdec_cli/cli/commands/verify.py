"""`specdec verify`."""

from typing import Annotated

from ...base.limits import LIMITS
from ..arguments import options
from ..arguments.generation import Generation
from ..arguments.kinds import number
lazy from ..actions import verify as action

_Seeds = Annotated[
    int | None,
    number(
        LIMITS["seeds"], "Run each prompt with this many seeds, besides once at temperature 0. Default: 2."
    ),
]


def verify(
    *,
    target: options.Target = None,
    draft: options.Draft = None,
    prompts: options.Prompts = None,
    seeds: _Seeds = None,
    raw: options.Raw = False,
    generation: Generation,
    machine: options.Machine,
    as_json: options.AsJson = False,
    details: options.Details = False,
) -> None:
    """Check that guessing leaves a model's text as it is.

    \b
    specdec verify -m big.gguf --draft tiny.gguf

    It answers each prompt with and without guesses, and compares the two. Unless you say otherwise, it
    compares 40 tokens a run, and counts the seeds up from 0. It exits with status 1 if it finds a fault.
    """
    action.verify(target, draft, prompts, seeds, generation.request(raw), machine, as_json, details)
