"""The command line, patched so that a request to its server can ask for a fault at one of its stages.

    python scripts/faulty_server.py serve -m small.gguf

A request asks with a stop string that never occurs, such as `<fault decode 17>`, where 17 names it. When
a pass is made to fail, the names of the requests in it are printed on stdout.
"""

import ctypes
import re
import signal
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from specdec_cli.api.prompting import Prompter
from specdec_cli.api.session import Session
from specdec_cli.cli.app import main
from specdec_cli.engine.constraint import Constraint
from specdec_cli.engine.engine import Engine
from specdec_cli.engine.policy import Policy
from specdec_cli.engine.rule import TokenRule
from specdec_cli.llama.binding.context import Context
from specdec_cli.llama.binding.library import api
from specdec_cli.server import handler, service
from specdec_cli.server.engine_thread import EngineThread
from specdec_cli.server.formats.choices import ChoicesWriter
from specdec_cli.server.reply_group import ReplyGroup

STALL_SECONDS = 120
_TAG = re.compile(r"<fault (\w+) (\d+)>")
_tags: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()  # for each sequence
_engines: list[Engine] = []  # the one in use
_next_pass: list[str] = []  # the fault that the next pass is to meet


class Death(BaseException):
    pass


def fail(*_: object) -> NoReturn:
    raise RuntimeError("a secret that no log may hold")


def run_out_of_memory(*_: object) -> NoReturn:
    raise MemoryError


def tag_in(text: object) -> tuple[str, str]:
    found = _TAG.search(str(text))
    return (found[1], found[2]) if found else ("none", "")


def stage_of(sequence: Any) -> str:
    return _tags.get(sequence, ("none", ""))[0]


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function by one that gets the original as its first argument."""
    original = getattr(owner, name)

    def install(wrapper: Callable[..., Any]) -> None:
        def replacement(*arguments: Any, **named: Any) -> Any:
            return wrapper(partial(original, **named), *arguments)

        setattr(owner, name, replacement)

    return install


class BrokenMatcher:
    """It allows anything for two tokens. The engine may be the first to go further, with a guess."""

    complete = False

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth

    def allows(self, tokens: list[int]) -> list[bool]:
        return [True] * len(tokens)

    def restrict(self, logits: Any, count: int) -> Any:
        return logits

    def forced(self) -> None:
        return None

    def after(self, token: int) -> Any:
        return BrokenMatcher(self._depth + 1) if self._depth < 2 else fail()


class BrokenRule(TokenRule):
    pick = fail


@around(handler, "read_body")
async def read_body(original, http):
    body = await original(http)
    return fail() if tag_in(body)[0] == "body" else body


@around(service, "parse_body")
def parse_body(original, body):
    return fail() if tag_in(body)[0] == "parse" else original(body)


@around(Prompter, "encode")
def encode(original, prompter, request):
    match tag_in(request.stop)[0]:
        case "template":
            fail()
        case "slow_template":
            time.sleep(STALL_SECONDS)
        case "held_gil":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Or it would wake the sleep.
            ctypes.PyDLL(None).write(1, b"holding\n", 8)
            ctypes.PyDLL(None).sleep(STALL_SECONDS)
    return original(prompter, request)


@around(Session, "new_reply")
def new_reply(original, session, request):
    reply = original(session, request)
    _tags[reply.sequence] = tag_in(request.stop)
    match stage_of(reply.sequence):
        case "constraint":
            reply.rule.constraint = Constraint(BrokenMatcher())
        case "pick":
            reply.rule.__class__ = BrokenRule
        case "stream":
            reply._stream.push = fail
        case "validation":
            reply._language = reply._language._replace(violation=fail)
        case "slow_validation":
            reply._language = reply._language._replace(violation=lambda _: time.sleep(STALL_SECONDS))
    return reply


@around(Engine, "add")
def add(original, engine, sequence):
    _engines[:] = [engine]
    return fail() if stage_of(sequence) == "admit" else original(engine, sequence)


@around(Policy, "add_guesses")
def add_guesses(original, policy, plans):
    original(policy, plans)
    for plan in plans:
        stage = stage_of(plan.sequence)
        if stage == "slow_pass":
            print("holding", flush=True)
            time.sleep(STALL_SECONDS)
        if stage in ("prefill", "hook", "every_pass") or (stage == "decode" and plan.sequence.started):
            _next_pass[:] = [stage]
            print(*(_tags[sequence][1] for sequence in _engines[-1]._scheduler.running), flush=True)


@around(api, "llama_decode")
def llama_decode(original, *arguments):
    if _next_pass in (["prefill"], ["decode"]):
        _next_pass.clear()
        return -3
    return -3 if _next_pass == ["every_pass"] else original(*arguments)


@around(Context, "decode")
def decode(original, context, *arguments):
    if _next_pass == ["hook"]:
        _next_pass.clear()
        # llama.cpp calls the hook's Python only for a node that it has not met, so this makes such a call.
        context.hook.editing.callback(run_out_of_memory)(ctypes.addressof(ctypes.create_string_buffer(1024)))
    return original(context, *arguments)


@around(ReplyGroup, "_post_update")
def post_update(original, group, reply):
    return fail() if stage_of(reply.sequence) == "report" else original(group, reply)


@around(ChoicesWriter, "_choice")
def choice(original, writer, index, *arguments):
    if stage_of(writer._replies[index].sequence) == "send":
        fail()
    return original(writer, index, *arguments)


@around(EngineThread, "_admit")
def admit(original, engine_thread):
    if any(stage_of(reply.sequence) == "death" for _, reply in engine_thread._waiting):
        raise Death
    original(engine_thread)


if __name__ == "__main__":
    main()
