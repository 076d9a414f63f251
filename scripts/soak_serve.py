"""Send a server on loopback many mixed requests, and compare every text with plain decoding's.

    python scripts/soak_serve.py --target small.gguf --requests 2000

Some clients hang up, and some send bad input. It exits 1 on a wrong text or an unexplained status.
"""

import argparse
import http.client
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
from servers import SPECDEC_SERVE, listening

from specdec_cli import open_session
from specdec_cli.measure.prompts import SUITE, read_cases

SCHEMA = {"properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}
BAD = [
    (b"{", 400),
    (b'{"messages": 3}', 400),
    (json.dumps({"messages": [{"role": "user", "content": "a " * 20_000}]}).encode(), 400),
    (b'{"messages": [{"role": "user", "content": "a"}], "logit_bias": {"1": 1}}', 400),
]
KINDS = ["whole"] * 3 + ["streamed"] * 3 + ["hung up", "hung up early", "bad"]
CASES, CLIENTS = 120, 12


def expected_texts(target: str) -> list[tuple[dict, str]]:
    prompts, cases = [case.prompt for case in read_cases(SUITE)], []
    with open_session(target, plain=True) as session:
        for seed in range(CASES):
            messages = [{"role": "user", "content": f"{seed // 4}. {prompts[seed % len(prompts)]}"[:400]}]
            schema, tokens = SCHEMA if seed % 7 == 0 else None, 4 + seed % 24
            body = {"messages": messages, "seed": seed, "max_tokens": tokens}
            body |= {"response_format": {"type": "json_object", "schema": schema}} if schema else {}
            cases.append(
                (body, session.generate(messages, seed=seed, max_tokens=tokens, schema=schema).wait().text)
            )
    return cases


def send(port: int, cases: list[tuple[dict, str]], number: int) -> str:
    """The kind of request, or what went wrong."""
    chance = random.Random(number)
    kind, (body, text), (bad, status) = chance.choice(KINDS), chance.choice(cases), chance.choice(BAD)
    body = (
        body | {"stream": kind in ("streamed", "hung up")} | ({"max_tokens": 2000} if "hung" in kind else {})
    )
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("POST", "/v1/chat/completions", bad if kind == "bad" else json.dumps(body))
        if kind == "hung up early":
            return kind
        with connection.getresponse() as response:
            if response.status != (status if kind == "bad" else 200):
                return f"FAULT: status {response.status}"
            if kind == "whole":
                got = json.load(response)["choices"][0]["message"]["content"]
            elif kind == "streamed":
                chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
                got = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
            else:
                return kind if response.readline() else "FAULT: no body"
            return kind if got == text else "FAULT: wrong text"
    finally:
        connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", required=True)
    parser.add_argument("--requests", type=int, default=2000)
    options = parser.parse_args()
    cases, outcomes = expected_texts(options.target), Counter[str]()
    with (
        listening(*SPECDEC_SERVE, "-m", options.target) as (port, server),
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for done, outcome in enumerate(
            clients.map(lambda each: send(port, cases, each), range(options.requests)), 1
        ):
            outcomes[outcome] += 1
            if not done % max(options.requests // 5, 1):
                print(
                    f"{done} requests: {psutil.Process(server.pid).memory_info().rss / 1e6:.0f} MB",
                    flush=True,
                )
    print(dict(outcomes))
    sys.exit(any(each.startswith("FAULT") for each in outcomes))


if __name__ == "__main__":
    main()
