"""`specdec serve`."""

from typing import Annotated

from ...base.limits import LIMITS
from ..arguments import options
from ..arguments.generation import Generation
from ..arguments.kinds import number
from ..arguments.listening import Listening
lazy from ..actions import serve as action

_CacheRam = Annotated[
    int | None,
    number(
        LIMITS["cache_ram"],
        "Keep recent conversations in this many MiB, so that they need not be read again. "
        "Default: 2048, if memory allows.",
    ),
]


def serve(
    *,
    target: options.Target = None,
    draft: options.Draft = None,
    plain: options.Plain = False,
    listening: Listening,
    parallel: options.Parallel = None,
    cache_ram: _CacheRam = None,
    generation: Generation,
    machine: options.Machine,
) -> None:
    """Keep a model loaded, and answer OpenAI's and Anthropic's APIs.

    \b
    specdec serve -m llama3.1:8b

    Then point a client at http://127.0.0.1:8080/v1. Options such as --temp apply to each request that does
    not set its own.
    """
    action.serve((target, draft), plain, listening, parallel, cache_ram, generation.request(), machine)
