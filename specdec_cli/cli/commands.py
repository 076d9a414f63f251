"""The commands and their help. Each imports its work when it runs, which keeps `--help` quick."""

from pathlib import Path
from typing import Annotated

import typer

from . import options
from .options import AsJson, Draft, Machine, Plain, Prompts, Raw, Request, Target, Watching, flag, with_groups

app = typer.Typer(
    help="Faster text from local GGUF models, by speculative decoding that changes no token.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"specdec {version('specdec-cli')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command()
@with_groups
def run(
    prompt: Annotated[str | None, typer.Argument(help="Comes after any piped input or file.")] = None,
    *,
    target: Target = None,
    draft: Draft = None,
    plain: Plain = False,
    file: Annotated[Path | None, options.file("Text to put before the prompt.", "--file", "-f")] = None,
    no_stdin: Annotated[bool, flag("--no-stdin", "Do not read piped input.")] = False,
    raw: Raw = False,
    request: Request,
    watching: Watching,
    machine: Machine,
    as_json: AsJson = False,
) -> None:
    """Generate an answer.

    \b
    specdec run --draft tiny.gguf --target big.gguf "Why is the sky blue?"
    git diff | specdec run "Write a commit message"
    """
    from .run import gather_prompt, run

    arguments = request.arguments() | {"raw": raw}
    watching.check_against(file, request.schema, request.grammar, target, draft)
    run(gather_prompt(prompt, file, no_stdin), target, draft, plain, arguments, watching, machine, as_json)


@app.command()
@with_groups
def chat(
    *,
    target: Target = None,
    draft: Draft = None,
    plain: Plain = False,
    request: Request,
    watching: Watching,
    machine: Machine,
) -> None:
    """Hold a conversation. Type /help in it for its commands."""
    from .chat import chat

    watching.check_against(request.schema, request.grammar, target, draft)
    chat(target, draft, plain, request.arguments(), watching, machine)


@app.command()
@with_groups
def bench(
    *,
    target: Target = None,
    draft: options.Drafts = None,
    plain: Annotated[bool, flag("--plain", "Race plain against plain, to see this machine's noise.")] = False,
    prompts: Prompts = None,
    raw: Raw = False,
    request: Request,
    machine: Machine,
    as_json: AsJson = False,
    markdown: Annotated[bool, flag("--markdown", "Print the report as Markdown.")] = False,
) -> None:
    """Measure how much faster a pair is on this machine.

    Unless told otherwise, it decodes greedily, 48 tokens a prompt, with seed 0.

    \b
    specdec bench --target big.gguf --draft tiny.gguf --draft small.gguf
    """
    from .bench import bench

    bench(target, draft or [], plain, prompts, request.arguments() | {"raw": raw}, machine, as_json, markdown)


@app.command()
@with_groups
def verify(
    *,
    target: Target = None,
    draft: Draft = None,
    prompts: Prompts = None,
    seeds: Annotated[
        int, options.number("Sampled runs of each prompt, besides the greedy one. Default: 2.")
    ] = 2,
    raw: Raw = False,
    request: Request,
    machine: Machine,
    as_json: AsJson = False,
) -> None:
    """Check that speculation leaves the target's output as it is.

    Unless told otherwise, it compares 40 tokens a run, with seeds from 0. It exits 1 on a fault.
    """
    from .verify import verify

    verify(target, draft, prompts, seeds, request.arguments() | {"raw": raw}, machine, as_json)


@app.command()
@with_groups
def inspect(
    *,
    target: Target = None,
    draft: Draft = None,
    remeasure: Annotated[
        bool, flag("--remeasure", "Measure the cost per width again, and store it.")
    ] = False,
    machine: Machine,
    as_json: AsJson = False,
) -> None:
    """Say whether a pair will work here. It exits 1 if the draft does not fit the target."""
    from .inspect import inspect

    inspect(target, draft, remeasure, machine, as_json)


@app.command()
def models(
    *,
    target: options.ForTarget = None,
    clear_cache: Annotated[
        bool, flag("--clear-cache", "Delete what specdec has cached, and only that.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the GGUF files already on this machine."""
    from . import models

    if clear_cache:
        models.clear_cache(as_json)
    else:
        models.list_models(target, as_json)
