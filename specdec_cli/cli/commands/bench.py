"""`specdec bench`."""

from typing import Annotated

import typer

from ..arguments import options
from ..arguments.generation import Generation
from ..arguments.kinds import model, switch
lazy from ..actions import bench as action

_Drafts = Annotated[
    list[str] | None,
    model(
        "A small model that guesses the target's next tokens. Repeat this to rank several.",
        *options.DRAFT_FLAGS,
    ),
]
_Plain = Annotated[
    bool, switch("--plain", "Make no guesses on either side, to see how much this machine's timings vary.")
]
_Markdown = Annotated[bool, switch("--markdown", "Print the report as Markdown.")]


def bench(
    *,
    target: options.Target = None,
    draft: _Drafts = None,
    plain: _Plain = False,
    prompts: options.Prompts = None,
    raw: options.Raw = False,
    generation: Generation,
    machine: options.Machine,
    as_json: options.AsJson = False,
    markdown: _Markdown = False,
    details: options.Details = False,
) -> None:
    """Measure how much faster specdec is on this machine.

    \b
    specdec bench -m big.gguf --draft tiny.gguf --draft small.gguf

    It times the same prompts with llama.cpp alone, with specdec making no guesses, and with specdec guessing.
    Unless you say otherwise, it writes 48 tokens a prompt, at temperature 0 and with seed 0.
    """
    if as_json and markdown:
        raise typer.BadParameter("give --json or --markdown, not both")
    request = generation.request(raw)
    action.bench(target, draft or [], plain, prompts, request, machine, as_json, markdown, details)
