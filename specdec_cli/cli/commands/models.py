"""`specdec models`."""

from typing import Annotated

import typer

from ..arguments import options
from ..arguments.kinds import model, switch
lazy from ..actions import models as action

_ForTarget = Annotated[
    str | None, model("Rank the models as drafts, which guess the next words for this one.", "--for")
]
_ClearCache = Annotated[bool, switch("--clear-cache", "Delete what specdec has cached, and only that.")]


def models(
    *, target: _ForTarget = None, clear_cache: _ClearCache = False, as_json: options.AsJson = False
) -> None:
    """List the models that are already on this machine.

    \b
    specdec models
    specdec models --for llama3.1:8b

    The list includes Ollama's models. You can give any name in it to --target or --draft.
    """
    if clear_cache and target is not None:
        raise typer.BadParameter("--clear-cache deletes what is cached for all models, so it takes no --for")
    if clear_cache:
        action.clear_cache(as_json)
    else:
        action.list_models(target, as_json)
