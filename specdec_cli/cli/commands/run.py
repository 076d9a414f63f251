"""`specdec run`."""

from typing import Annotated

import typer

from ..arguments import options
from ..arguments.generation import Generation
from ..arguments.kinds import switch
lazy from ..actions import run as action
lazy from ..conversation import Conversation
lazy from ..terminal.console import warn
lazy from ..trace import check_outputs

_Words = Annotated[
    list[str] | None,
    typer.Argument(help="What to ask. It comes after any piped input or file.", metavar="PROMPT"),
]
_NoStdin = Annotated[bool, switch("--no-stdin", "Do not read piped input.")]
_ShowPrompt = Annotated[
    bool, switch("--show-prompt", "Print the text that the model would be given, and stop.")
]


def run(
    words: _Words = None,
    *,
    prompt: options.PromptOption = None,
    target: options.Target = None,
    draft: options.Draft = None,
    plain: options.Plain = False,
    files: options.Files = None,
    no_stdin: _NoStdin = False,
    raw: options.Raw = False,
    session: options.SessionPath = None,
    prompt_cache: options.PromptCachePath = None,
    show_prompt: _ShowPrompt = False,
    generation: Generation,
    watching: options.Watching,
    machine: options.Machine,
    as_json: options.AsJson = False,
) -> None:
    """Answer one prompt.

    \b
    specdec run -m llama3.1:8b --draft llama3.2:1b "Why is the sky blue?"
    git diff | specdec run "Write a commit message"

    The target is the model that answers. The draft is a small model that guesses its next tokens, which are
    words or pieces of words. The target keeps only the guesses that it would have written anyway.
    """
    check_outputs(watching.trace, [session, prompt_cache], [*(files or ()), *generation.files])
    if raw and session:
        raise typer.BadParameter("a raw prompt has no roles, so it cannot join a --session")
    # Ollama takes the model as its first argument, so people type it here too.
    if words and len(words) > 1 and action.is_a_model(words[0]):
        raise typer.BadParameter(f"{words[0]} is a model; put -m before it, or quote the whole prompt")
    if as_json and watching.view:
        warn("--view is not used, as --json prints the answer as data.")
    request = generation.request(raw, prompt_cache)
    conversation = Conversation(session)
    gathered = action.gather_prompt(options.typed_prompt(words, prompt), files or [], no_stdin, raw)
    if show_prompt:
        action.show_prompt(target, action.with_prompt(request, gathered.text, conversation), machine, as_json)
    else:
        action.run(request, gathered, conversation, (target, draft), plain, watching, machine, as_json)
