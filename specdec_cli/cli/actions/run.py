"""The work of `specdec run`."""

import sys
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from ...api.prompting import Prompter
from ...api.request import Request
from ...api.session import open_session
from ...base.errors import DeviceLost, EmptyPrompt
from ...base.reporting import Reporter
from ...llama.binding.model import open_tokenizer
from ...loading.finding import find_files
from ...models.discovery import places_named
from ...text.messages import text_of
from ...text.reading import joined, read_argument, read_file, read_stream
from ..arguments.options import Machine, Watching
from ..context_window import ContextWindow, Fitted
from ..conversation import Conversation
from ..terminal import stdin
from ..terminal.console import print_json, remark, reporting
from ..terminal.live import show_replies
from ..terminal.safe import printable
from ..terminal.summary import plural, print_remarks_on_guesses, print_summary, print_warnings, reply_record
from ..trace import open_trace

# Memory is planned by these guesses, since there is no tokenizer before the model is loaded.
_BYTES_A_TOKEN = 3
_ANSWER_TOKENS = 2048


class GatheredPrompt(NamedTuple):
    text: str
    piped_lines: int


def is_a_model(word: str) -> bool:
    return bool(places_named(word)) or (word.lower().endswith(".gguf") and Path(word).is_file())


def with_prompt(options: Request, text: str, conversation: Conversation) -> Request:
    return conversation.request(options, text) if conversation.file else replace(options, prompt=text)


def gather_prompt(typed: str, files: list[Path], no_stdin: bool, raw: bool) -> GatheredPrompt:
    """Join the piped input, the files and what was typed, in that order."""
    documents = [read_file(file, raw) for file in files]
    instruction = read_argument(typed, "the prompt", raw)
    piped = ""
    if not no_stdin and stdin.is_piped():
        hint = "Waiting for stdin to end; pass --no-stdin if it is not meant for the prompt."
        with stdin.announcing_a_wait(hint):
            piped = read_stream(sys.stdin.buffer, "the piped input", raw)
    text = joined([piped, *documents], instruction, raw)
    if not text:
        raise EmptyPrompt("the prompt is empty")
    return GatheredPrompt(text, len(piped.splitlines()))


def show_prompt(target: str | None, request: Request, machine: Machine, as_json: bool) -> None:
    with reporting(machine.verbose) as reporter:
        file, _ = find_files(target, [], reporter, speculate=False)
        with open_tokenizer(file.shards) as tokenizer:
            context = machine.setup.get("ctx", file.default_context)
            encode = Prompter(file, tokenizer, context).encode
            fitted = ContextWindow(encode, tokenizer, context).fit(request)
            prompt = encode(fitted.request)
            _say_what_left(fitted, reporter)
    if as_json:
        print_json({"prompt": prompt.text, "token_ids": prompt.tokens})
    elif sys.stdout.isatty():
        print(printable(prompt.text))
    else:
        sys.stdout.write(prompt.text)


def run(
    options: Request,
    prompt: GatheredPrompt,
    conversation: Conversation,
    models: tuple[str | None, str | None],
    plain: bool,
    watching: Watching,
    machine: Machine,
    as_json: bool,
) -> None:
    started = perf_counter()
    request = with_prompt(options, prompt.text, conversation)
    setup: dict[str, Any] = machine.setup | {"expected_tokens": _expected_tokens(request)}
    with (
        reporting(machine.verbose) as reporter,
        open_session(*models, plain=plain, reporter=reporter, **setup) as session,
    ):
        fitted = ContextWindow(session.encode, session.tokenizer, session.target.limit).fit(request)
        reply = session.submit(fitted.request)
        _say_what_left(fitted, reporter)
        load_seconds = perf_counter() - started
        with open_trace(watching.trace) as trace:
            try:
                show_replies(session, [reply], reporter, watching, trace, answer=not as_json)
                if as_json:
                    print_json(reply_record(session, reply, load_seconds))
            except DeviceLost:
                if as_json and reply.token_ids:
                    print_json(reply_record(session, reply, load_seconds))
                raise
            finally:
                if conversation.file and reply.text:  # an answer that was stopped stays as far as it got
                    conversation.add(prompt.text, reply.text, options.system)
            if not as_json:
                print_summary(reply)
            if prompt.piped_lines:
                lines = plural(prompt.piped_lines, "line")
                remark(f"The prompt includes {lines} piped to stdin; --no-stdin leaves stdin alone.")
            print_remarks_on_guesses(session, reply)
            print_warnings([reply])
        if reply.misfit:
            raise reply.misfit


def _say_what_left(fitted: Fitted, reporter: Reporter) -> None:
    if fitted.turns_left_out:
        reporter.notice(f"{fitted.news} The session's file keeps everything.")


def _expected_tokens(request: Request) -> int:
    prompt_bytes = sum(len(text_of(message).encode(errors="replace")) for message in request.messages)
    return prompt_bytes // _BYTES_A_TOKEN + (request.max_tokens or _ANSWER_TOKENS)
