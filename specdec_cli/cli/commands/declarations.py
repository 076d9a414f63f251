"""The commands and their help. Their work is imported lazily, which keeps `--help` quick."""

from typing import Annotated
lazy from importlib import metadata

import typer

from ..arguments import options
from ..arguments.command import Command
from ..arguments.options import (
    AsJson,
    Draft,
    Generation,
    Machine,
    Plain,
    Prompts,
    Raw,
    Target,
    Watching,
    flag,
    with_groups,
)
from ..arguments.parsing import ParsingGroup
lazy from ..conversation import Conversation
lazy from ..trace import check_outputs
lazy from . import batch as batch_command
lazy from . import bench as bench_command
lazy from . import chat as chat_command
lazy from . import inspect as inspect_command
lazy from . import models as models_command
lazy from . import run as run_command
lazy from . import serve as serve_command
lazy from . import verify as verify_command

app = typer.Typer(
    cls=ParsingGroup,
    help="Faster text from local GGUF models, by speculative decoding that changes no token.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"specdec {metadata.version('specdec-cli')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


@app.command(cls=Command)
@with_groups
def run(
    words: options.Words = None,
    *,
    prompt: options.PromptOption = None,
    target: Target = None,
    draft: Draft = None,
    plain: Plain = False,
    files: options.Files = None,
    no_stdin: Annotated[bool, flag("--no-stdin", "Do not read piped input.")] = False,
    raw: Raw = False,
    session: options.Session = None,
    prompt_cache: options.PromptCache = None,
    show_prompt: Annotated[
        bool, flag("--show-prompt", "Print the text that the model would be given, and stop.")
    ] = False,
    generation: Generation,
    watching: Watching,
    machine: Machine,
    as_json: AsJson = False,
) -> None:
    """Generate an answer.

    \b
    specdec run --draft tiny.gguf --target big.gguf "Why is the sky blue?"
    git diff | specdec run "Write a commit message"
    """
    check_outputs(watching.trace, [session, prompt_cache], [*(files or ()), *generation.files])
    if raw and session:
        raise typer.BadParameter("a raw prompt has no roles, so it cannot join a --session")
    if words and len(words) > 1 and run_command.is_a_model(words[0]):
        raise typer.BadParameter(f"{words[0]} is a model; put -m before it, or quote the whole prompt")
    request, conversation = generation.request(raw, prompt_cache), Conversation(session)
    typed = options.typed_prompt(words, prompt)
    text, piped_lines = run_command.gather_prompt(typed, files or [], no_stdin, raw)
    if show_prompt:
        run_command.show_prompt(target, run_command.asking(request, text, conversation), machine, as_json)
    else:
        run_command.run(
            request, text, piped_lines, conversation, (target, draft), plain, watching, machine, as_json
        )


@app.command(cls=Command)
@with_groups
def batch(
    words: Annotated[
        list[str] | None, typer.Argument(help="Comes after each line's own prompt.", metavar="PROMPT")
    ] = None,
    *,
    prompt: options.PromptOption = None,
    target: Target = None,
    draft: Draft = None,
    plain: Plain = False,
    prompts: Prompts = None,
    parallel: options.Parallel = None,
    files: options.Files = None,
    raw: Raw = False,
    prompt_cache: options.PromptCache = None,
    generation: Generation,
    trace: options.Trace = None,
    machine: Machine,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Answer many prompts at once, each as `run` would.

    It reads stdin or --prompts: a prompt a line, or JSON Lines with prompt or messages and an optional id. It
    prints a JSON line for each, in order.

    \b
    specdec batch "Translate this into French" < sentences.txt | jq -r .text
    """
    check_outputs(trace, [prompt_cache], [*(prompts or ()), *(files or ()), *generation.files])
    request, prompt = generation.request(raw, prompt_cache), options.typed_prompt(words, prompt)
    batch_command.batch(
        prompt, prompts or [], files or [], request, parallel, (target, draft), plain, trace, machine
    )


@app.command(cls=Command)
@with_groups
def chat(
    *,
    target: Target = None,
    draft: Draft = None,
    plain: Plain = False,
    session: options.Session = None,
    prompt_cache: options.PromptCache = None,
    generation: Generation,
    watching: Watching,
    machine: Machine,
) -> None:
    """Hold a conversation. Type /help in it for its commands."""
    check_outputs(watching.trace, [session, prompt_cache], generation.files)
    chat_command.chat(
        (target, draft), plain, generation.request(prompt_cache=prompt_cache), session, watching, machine
    )


@app.command(cls=Command)
@with_groups
def serve(
    *,
    target: Target = None,
    draft: Draft = None,
    plain: Plain = False,
    listening: options.Listening,
    parallel: options.Parallel = None,
    cache_ram: Annotated[
        int | None, options.number("MiB for recent conversations. Default: 2048, memory allowing.")
    ] = None,
    generation: Generation,
    machine: Machine,
) -> None:
    """Keep the model loaded, and answer OpenAI's API.

    The options for generating are the defaults of requests.
    """
    serve_command.serve((target, draft), plain, listening, parallel, cache_ram, generation.request(), machine)


@app.command(cls=Command)
@with_groups
def bench(
    *,
    target: Target = None,
    draft: options.Drafts = None,
    plain: Annotated[bool, flag("--plain", "Race plain against plain, to see this machine's noise.")] = False,
    prompts: Prompts = None,
    raw: Raw = False,
    generation: Generation,
    machine: Machine,
    as_json: AsJson = False,
    markdown: Annotated[bool, flag("--markdown", "Print the report as Markdown.")] = False,
    details: options.Details = False,
) -> None:
    """Measure how much faster a pair is on this machine.

    Unless told otherwise, it decodes greedily, 48 tokens a prompt, with seed 0.

    \b
    specdec bench --target big.gguf --draft tiny.gguf --draft small.gguf
    """
    if as_json and markdown:
        raise typer.BadParameter("give --json or --markdown, not both")
    bench_command.bench(
        target, draft or [], plain, prompts, generation.request(raw), machine, as_json, markdown, details
    )


@app.command(cls=Command)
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
    generation: Generation,
    machine: Machine,
    as_json: AsJson = False,
    details: options.Details = False,
) -> None:
    """Check that speculation leaves the target's output as it is.

    Unless told otherwise, it compares 40 tokens a run, with seeds from 0. It exits 1 on a fault.
    """
    verify_command.verify(target, draft, prompts, seeds, generation.request(raw), machine, as_json, details)


@app.command(cls=Command)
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
    details: options.Details = False,
) -> None:
    """Say whether a pair will work here, and how fast. It exits 1 if the draft does not fit the target."""
    inspect_command.inspect(target, draft, remeasure, machine, as_json, details)


@app.command(cls=Command)
def models(
    *,
    target: options.ForTarget = None,
    clear_cache: Annotated[
        bool, flag("--clear-cache", "Delete what specdec has cached, and only that.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the models already on this machine, by names that --target takes."""
    if clear_cache and target is not None:
        raise typer.BadParameter("--clear-cache deletes what is cached for all models, so it takes no --for")
    if clear_cache:
        models_command.clear_cache(as_json)
    else:
        models_command.list_models(target, as_json)
