"""`specdec batch`."""

from typing import Annotated

import typer

from ..arguments import options
from ..arguments.generation import Generation
lazy from ..actions import batch as action
lazy from ..trace import check_outputs

_Words = Annotated[
    list[str] | None, typer.Argument(help="An instruction to put after every prompt.", metavar="PROMPT")
]
_AsJson = Annotated[bool, typer.Option("--json", hidden=True)]  # The output is JSON with or without it.


def batch(
    words: _Words = None,
    *,
    prompt: options.PromptOption = None,
    target: options.Target = None,
    draft: options.Draft = None,
    plain: options.Plain = False,
    prompts: options.Prompts = None,
    parallel: options.Parallel = None,
    files: options.Files = None,
    raw: options.Raw = False,
    prompt_cache: options.PromptCachePath = None,
    generation: Generation,
    trace: options.TracePath = None,
    machine: options.Machine,
    as_json: _AsJson = True,
) -> None:
    """Answer many prompts at once, each as `run` would.

    \b
    specdec batch "Translate this into French" < sentences.txt | jq -r .text
    specdec batch --prompts tickets.csv > answers.jsonl

    The prompts come from stdin or --prompts. Give one a line, or JSON Lines with a prompt or messages, or a
    CSV or TSV table with a prompt column. An object or a row may have an id. The command prints a JSON line
    for each prompt, in order.
    """
    check_outputs(trace, [prompt_cache], [*(prompts or ()), *(files or ()), *generation.files])
    request = generation.request(raw, prompt_cache)
    instruction = options.typed_prompt(words, prompt)
    action.batch(
        instruction, prompts or [], files or [], request, parallel, (target, draft), plain, trace, machine
    )
