"""`specdec run`."""

import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from ...api.prompting import Prompter
from ...api.request import Request
from ...api.session import open_session
from ...base.errors import DeviceLost, EmptyPrompt
from ...llama.binding.model import open_tokenizer
from ...loading.finding import find_files
from ...models.discovery import places_named
from ...text.messages import text_of
from ...text.reading import joined, read_argument, read_file, read_stream
from ..arguments.options import Machine, Watching
from ..conversation import Conversation
from ..terminal import stdin
from ..terminal.console import print_json, reporting
from ..terminal.live import show_reply
from ..terminal.safe import printable
from ..terminal.summary import print_summary, print_warnings, reply_record
from ..trace import open_trace

_BYTES_A_TOKEN, _ANSWER_TOKENS = 3, 2048  # to plan for, before there is a tokenizer


class Gathered(NamedTuple):
    prompt: str
    piped_lines: int


def is_a_model(word: str) -> bool:
    """Hands that know Ollama put the model first, which would make its name a part of the prompt."""
    return bool(places_named(word)) or (word.lower().endswith(".gguf") and Path(word).is_file())


def asking(options: Request, text: str, conversation: Conversation) -> Request:
    return conversation.request(options, text) if conversation.file else replace(options, prompt=text)


def gather_prompt(prompt: str, files: list[Path], no_stdin: bool, raw: bool) -> Gathered:
    parts, piped = (
        [*(read_file(file, raw) for file in files), read_argument(prompt, "the prompt", raw)],
        "",
    )
    if not no_stdin and stdin.is_piped():
        with stdin.announcing_a_wait(
            "Waiting for stdin to end; pass --no-stdin if it is not meant for the prompt."
        ):
            piped = read_stream(sys.stdin.buffer, "the piped input", raw)
    if not (text := joined([piped, *parts[:-1]], parts[-1], raw)):
        raise EmptyPrompt("the prompt is empty")
    return Gathered(text, len(piped.splitlines()))


def show_prompt(target: str | None, request: Request, machine: Machine, as_json: bool) -> None:
    with reporting(machine.verbose) as reporter:
        file, _ = find_files(target, [], reporter, speculate=False)
        with open_tokenizer(file.shards) as tokenizer:
            prompt = Prompter(file, tokenizer, machine.ctx or file.default_context).encode(request)
    if as_json:
        print_json({"prompt": prompt.text, "token_ids": prompt.tokens})
    elif sys.stdout.isatty():
        print(printable(prompt.text))
    else:
        sys.stdout.write(prompt.text)


def run(
    options: Request,
    text: str,
    piped_lines: int,
    conversation: Conversation,
    models: tuple[str | None, str | None],
    plain: bool,
    watching: Watching,
    machine: Machine,
    as_json: bool,
) -> None:
    started, request = perf_counter(), asking(options, text, conversation)
    size = sum(len(text_of(each).encode(errors="replace")) for each in request.messages)
    setup: dict[str, Any] = machine.setup() | {
        "expected_tokens": size // _BYTES_A_TOKEN + (options.max_tokens or _ANSWER_TOKENS)
    }
    with (
        reporting(machine.verbose) as reporter,
        open_session(*models, plain=plain, reporter=reporter, **setup) as session,
    ):
        reply = session.submit(request)
        load_seconds = perf_counter() - started
        with open_trace(watching.trace) as trace:
            try:
                show_reply(session, reply, reporter, watching, trace, answer=not as_json)
                if as_json:
                    print_json(reply_record(session, reply, load_seconds))
            except DeviceLost:
                if as_json and reply.token_ids:
                    print_json(reply_record(session, reply, load_seconds))
                raise
            finally:
                if conversation.file and reply.text:  # an answer that was stopped stays as far as it got
                    conversation.add(text, reply.text, options.system)
            (print_warnings if as_json else print_summary)(session, reply, piped_lines)
        if reply.misfit:
            raise reply.misfit
