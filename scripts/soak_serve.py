"""Send a server on loopback many mixed requests, and compare every text with plain decoding's.

    python scripts/soak_serve.py --target small.gguf --requests 2000

Some clients hang up, some send bad input, and some meet a fault at one stage of their request (see
faulty_server.py). It exits 1 on a wrong text, an unexplained status, a late answer or a gap in the log.
"""

import argparse
import contextlib
import http.client
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from servers import listening

from specdec_cli import open_session
from specdec_cli.measure.prompts import SUITE, read_cases

FAULTY_SERVE = (sys.executable, Path(__file__).with_name("faulty_server.py"), "serve")
SCHEMA = {"properties": {"sure": {"type": "boolean"}}, "required": ["sure"], "additionalProperties": False}
SURE = {"type": "json_object", "schema": {"const": "sure"}}
BAD = [
    b"{",
    b'{"messages": 3}',
    json.dumps({"messages": [{"role": "user", "content": "secret " * 200_000}]}).encode(),
    b'{"messages": [{"role": "user", "content": "a"}], "mirostat": "secret"}',
]
PASS_FAULTS = ("prefill", "decode", "hook")
OWN_FAULTS = (
    "body",
    "parse",
    "template",
    "constraint",
    "admit",
    "pick",
    "stream",
    "report",
    "validation",
    "send",
)
STALLS = ("slow_template", "slow_validation")  # They last longer than any client waits.
LEAVING = ("hung up", "hung up early", "half a body")
GOOD = ("whole", "streamed")
KINDS = [*GOOD * 16, "bad", "bad", *LEAVING, *PASS_FAULTS, *OWN_FAULTS, *STALLS]
CLIENTS = 12
LATE_SECONDS = 60
MOST_STALLS = 40  # Each keeps a place in the server's queue.


class Case(NamedTuple):
    body: dict[str, Any]
    text: str


class Outcome(NamedTuple):
    number: int
    kind: str
    result: str  # "right", "in a failed pass", or what went wrong
    seconds: float


def expected_texts(target: str, count: int) -> list[Case]:
    prompts = [case.prompt for case in read_cases(SUITE)]
    cases = []
    with open_session(target, plain=True) as session:
        for seed in range(count):
            messages = [{"role": "user", "content": f"{seed // 4}. {prompts[seed % len(prompts)]}"[:400]}]
            schema = SCHEMA if seed % 7 == 0 else None
            tokens = 4 + seed % 24
            body = {"messages": messages, "seed": seed, "max_tokens": tokens}
            if schema:
                body["response_format"] = {"type": "json_object", "schema": schema}
            reply = session.generate(messages, seed=seed, max_tokens=tokens, schema=schema).wait()
            cases.append(Case(body, reply.text))
    return cases


def shuffled_kinds(count: int, seed: int) -> list[str]:
    """Every kind occurs in each run of `len(KINDS)` requests, but for stalls past their limit."""
    chance = random.Random(seed)
    kinds: list[str] = []
    while len(kinds) < count:
        kinds += chance.sample(KINDS, len(KINDS))
    stalls = [index for index, kind in enumerate(kinds) if kind in STALLS]
    for index in stalls[MOST_STALLS:]:
        kinds[index] = "whole"
    return kinds[:count]


def read_answer(response: http.client.HTTPResponse) -> tuple[str, str | None]:
    """Return the text, and the type of the error that ended it, if any."""
    if response.getheader("content-type") == "text/event-stream":
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    else:
        events = [json.load(response)]
    choices = [choice for event in events for choice in event.get("choices", ())]
    text = "".join(choice.get("message", choice.get("delta")).get("content", "") for choice in choices)
    return text, events[-1].get("error", {}).get("type")


def exchange(connection: http.client.HTTPConnection, kind: str, case: Case, number: int) -> str:
    """Send one request of this kind, and return "right" or what went wrong."""
    chance = random.Random(number)
    stage = kind if kind in (*PASS_FAULTS, *OWN_FAULTS, *STALLS) else "none"
    body = case.body | {"stop": f"<fault {stage} {number}>", "stream": kind in ("streamed", "hung up")}
    if stage != "none":  # The schema makes the reply last long enough, and gives it something to validate.
        body |= {"stream": chance.random() < 0.5, "response_format": SURE, "max_tokens": 50}
    if kind in LEAVING:
        body["max_tokens"] = 2000
    data = chance.choice(BAD) if kind == "bad" else json.dumps(body).encode()
    sent = data[: len(data) // 2] if kind == "half a body" else data
    connection.request("POST", "/v1/chat/completions", sent, {"Content-Length": str(len(data))})
    if kind in STALLS:
        time.sleep(0.5)
    if kind in (*STALLS, "hung up early", "half a body"):
        return "right"
    with connection.getresponse() as response:
        if kind == "hung up":
            return "right" if response.readline() else "no body"
        text, error = read_answer(response)
    if kind == "bad":
        return "right" if response.status == 400 else f"status {response.status}"
    if stage != "none":
        return "right" if error == "server_error" else f"the fault gave {error}"
    if error == "server_error" and case.text.startswith(text):
        return "in a failed pass"
    return "right" if (text, error) == (case.text, None) else f"wrong text or {error}"


def send(port: int, cases: list[Case], number: int, kind: str) -> Outcome:
    started = time.perf_counter()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=LATE_SECONDS)
    with contextlib.closing(connection):
        try:
            result = exchange(connection, kind, random.Random(number).choice(cases), number)
        except TimeoutError:
            result = "late"
    return Outcome(number, kind, result, time.perf_counter() - started)


def find_faults(outcomes: list[Outcome], in_failed_passes: set[str], log: str) -> list[str]:
    faults = []
    for outcome in outcomes:
        is_excused = outcome.result == "in a failed pass" and str(outcome.number) in in_failed_passes
        if outcome.result != "right" and not is_excused:
            faults.append(f"request {outcome.number} ({outcome.kind}): {outcome.result}")
    lines = log.count("POST /v1/chat/completions ")
    if lines != len(outcomes):
        faults.append(f"the log has {lines} lines for {len(outcomes)} requests")
    if "secret" in log:
        faults.append("the log holds a client's text")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", required=True)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--cases", type=int, default=120, help="different prompts and seeds")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = expected_texts(options.target, options.cases)
    kinds = shuffled_kinds(options.requests, options.seed)
    outcomes = []
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        command = (*FAULTY_SERVE, "-m", options.target, "--parallel", 4)
        with (
            listening(*command, stdout=out, stderr=log) as (port, server),
            ThreadPoolExecutor(CLIENTS) as clients,
        ):
            for outcome in clients.map(partial(send, port, cases), range(len(kinds)), kinds):
                outcomes.append(outcome)
                if len(outcomes) % max(options.requests // 5, 1) == 0:
                    megabytes = psutil.Process(server.pid).memory_info().rss / 1e6
                    print(f"{len(outcomes)} requests: {megabytes:.0f} MB", flush=True)
            outcomes.append(send(port, cases, len(kinds), "whole"))
            server.terminate()
            status = server.wait(LATE_SECONDS)
        out.seek(0)
        log.seek(0)
        faults = find_faults(outcomes, set(out.read().split()), log.read())
    if status:
        faults.append(f"SIGTERM gave status {status}")
    seconds = [outcome.seconds for outcome in outcomes if outcome.kind in GOOD]
    print(dict(Counter(outcome.kind for outcome in outcomes)))
    print(dict(Counter(outcome.result for outcome in outcomes)))
    print(f"Good requests: {statistics.median(seconds):.2f} s at the median, {max(seconds):.2f} s at most")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
