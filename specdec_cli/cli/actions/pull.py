"""The work of `specdec pull`."""

import re

from ...api.session import open_session
from ...base.errors import SpecdecError
from ...loading.finding import run_command
from ...models.discovery import name_of
from ...models.reference import find_locally
from ..arguments.options import Machine
from ..terminal.console import reporting
from ..terminal.tables import print_command, print_line

_OLLAMA_NAME = re.compile(r"[\w.-]+(:[\w.-]+)?(?<!\.gguf)", re.IGNORECASE)
_TRIAL_TEXT = "1 2 3 1 2 3 1 2"  # It repeats itself, so that guesses are made.
_TRIAL_TOKENS = 4


def pull(target: str | None, draft: str | None, machine: Machine) -> None:
    if target and _OLLAMA_NAME.fullmatch(target) and not find_locally(target):
        raise SpecdecError(
            f"{target} is not on this machine, and specdec downloads only from Hugging Face",
            "name a repo there as owner/repo",
            f"run `ollama pull {target}` first",
        )
    with (
        reporting(machine.verbose) as reporter,
        open_session(target, draft, reporter=reporter, **machine.setup) as session,
    ):
        # The first reply compiles any kernel that the check had no use for.
        if session.target.limit > len(_TRIAL_TEXT):
            session.generate(_TRIAL_TEXT, raw=True, max_tokens=_TRIAL_TOKENS, seed=0).wait()
        if session.target.profile.disturbed:
            reporter.remark("Other programs were busy, so a later command will time the model once more.")
    with_draft = f", with {name_of(session.draft.file)} as its draft" if session.draft else ""
    print_line(f"{name_of(session.target.file)} is ready{with_draft}.")
    print_command(run_command(session.target.file, *(("--draft", draft) if draft else ())))
