"""`specdec batch`."""

from pathlib import Path
from typing import Annotated

import typer

from ..arguments import options
from ..arguments.generation import Generation
from ..arguments.kinds import file, switch
lazy from ..actions import batch as action
lazy from ..batching.output import Destination
lazy from ..trace import check_outputs, refuse_an_input

_Words = Annotated[
    list[str] | None, typer.Argument(help="An instruction to put after every prompt.", metavar="PROMPT")
]
_Field = Annotated[
    str | None,
    typer.Option(help="Take the prompts from this column or key. Default: prompt.", metavar="NAME"),
]
_Output = Annotated[
    Path | None,
    file(
        "Write the answers to FILE: a table if its name ends in .csv or .tsv, and otherwise JSON Lines.",
        *("--output", "-o"),
    ),
]
_Resume = Annotated[
    bool, switch("--resume", "Answer only what the --output lacks. The input and options must be the same.")
]
_Overwrite = Annotated[bool, switch("--overwrite", "Replace the --output if it exists.")]
_AsJson = Annotated[bool, typer.Option("--json", hidden=True)]  # The output is JSON with or without it.


def batch(
    words: _Words = None,
    *,
    prompt: options.PromptOption = None,
    target: options.Target = None,
    draft: options.Draft = None,
    plain: options.Plain = False,
    prompts: options.Prompts = None,
    field: _Field = None,
    output: _Output = None,
    resume: _Resume = False,
    overwrite: _Overwrite = False,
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
    specdec batch "Sum this up" --prompts tickets.csv --field body --output answers.csv --resume

    The prompts come from stdin or --prompts. Give one a line, or JSON Lines with a prompt or messages, or a
    CSV or TSV table with a prompt column, or lines for OpenAI's Batch API. An object or a row may have an id.
    Without --output, the command prints a JSON line for each prompt, in order.
    """
    if field is not None and not field.strip():
        raise typer.BadParameter("--field needs the name of a column or key")
    destination = _destination(output, resume, overwrite)
    inputs = [*(prompts or ()), *(files or ()), *generation.files]
    check_outputs(trace, [prompt_cache, output], inputs)
    if output:
        refuse_an_input("--output", output, inputs)
    request = generation.request(raw, prompt_cache)
    task = action.Task(options.typed_prompt(words, prompt), prompts or [], field, files or [], destination)
    action.batch(task, request, parallel, (target, draft), plain, trace, machine)


def _destination(output: Path | None, resume: bool, overwrite: bool) -> Destination | None:
    if resume and overwrite:
        raise typer.BadParameter("give --resume or --overwrite, not both")
    if output and str(output) != "-":  # As in other tools, a dash stands for stdout.
        return Destination(output, resume, overwrite)
    if resume or overwrite:
        raise typer.BadParameter(f"{'--resume' if resume else '--overwrite'} needs a file, named by --output")
    return None
