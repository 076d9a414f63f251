"""`specdec run`."""

import sys
from pathlib import Path
from time import perf_counter
from typing import Any

from ..errors import SpecdecError
from ..session import open_session
from ..text.prompt import EMPTY_PROMPT
from ..text.reading import read_argument, read_file, read_stream
from .console import print_json, reporting
from .live import show_reply
from .options import Machine, Watching
from .summary import print_summary, print_warnings, reply_record
from .trace import open_trace


def gather_prompt(prompt: str | None, file: Path | None, no_stdin: bool) -> str:
    documents = [read_file(file)] if file else []
    if not no_stdin and sys.stdin and not sys.stdin.isatty():
        documents.insert(0, read_stream(sys.stdin.buffer, "the piped input"))
    parts = [*(document.strip("\n") for document in documents), read_argument(prompt or "", "the prompt")]
    if not (text := "\n\n".join(part for part in parts if part.strip())):
        raise SpecdecError(EMPTY_PROMPT)
    return text


def run(
    prompt: str,
    target: str | None,
    draft: str | None,
    plain: bool,
    request: dict[str, Any],
    watching: Watching,
    machine: Machine,
    as_json: bool,
) -> None:
    started = perf_counter()
    with (
        reporting(machine.verbose) as reporter,
        open_session(target, draft, plain=plain, reporter=reporter, **machine.setup()) as session,
    ):
        reply = session.generate(prompt, **request)
        load_seconds = perf_counter() - started
        with open_trace(watching.trace) as trace:
            show_reply(session, reply, reporter, watching.explain, trace, answer=not as_json)
        if as_json:
            print_json(reply_record(session, reply, load_seconds))
            print_warnings(session, reply)
        else:
            print_summary(session, reply)
        if not reply.complete:
            cause = {"length": "--max-tokens", "stop": "--stop"}.get(reply.finish_reason or "", "the context")
            raise SpecdecError(
                f"{cause} cut the output short, so it does not fit the schema or grammar; allow more"
            )
