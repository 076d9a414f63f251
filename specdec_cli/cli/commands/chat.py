"""`specdec chat`."""

from ..arguments import options
from ..arguments.generation import Generation
lazy from ..actions import chat as action
lazy from ..trace import check_outputs


def chat(
    *,
    target: options.Target = None,
    draft: options.Draft = None,
    plain: options.Plain = False,
    session: options.SessionPath = None,
    prompt_cache: options.PromptCachePath = None,
    generation: Generation,
    watching: options.Watching,
    machine: options.Machine,
) -> None:
    """Hold a conversation.

    \b
    specdec chat -m llama3.1:8b --session trip.json

    Type /help in the conversation to see its commands, and Ctrl-D to leave.
    """
    check_outputs(watching.trace, [session, prompt_cache], generation.files)
    request = generation.request(prompt_cache=prompt_cache)
    action.chat((target, draft), plain, request, session, watching, machine)
