"""Measure `specdec batch` and `specdec serve` beside servers with eight slots, in turns.

    python scripts/peers_batch.py --server llama-server --ik-server ik/llama-server \\
        --target big.gguf --draft tiny.gguf --prompts FILE

All decode greedily. The batch's time includes starting and loading, and a server's does not.
"""

import argparse
import json
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

from servers import SPECDEC, SPECDEC_SERVE, listening, post, serving

from specdec_cli import open_session
from specdec_cli.api.request import Request
from specdec_cli.base.cores import usable_cores
from specdec_cli.measure.prompts import read_cases

SLOTS = 8
SLOT_TOKENS = 1024


def tokens_picked(count: int, reached_the_end: bool) -> int:
    """The peers count the token that ends a reply, so it is added to our counts too."""
    return count + 1 if reached_the_end else count


def model_options(options: argparse.Namespace) -> list[str]:
    return ["-m", options.target, "-md", options.draft] if options.draft else ["-m", options.target]


def server_speed(command: list[str], options: argparse.Namespace, prompts: list[list[int]]) -> float:
    common = ("-m", options.target, "-np", SLOTS, "-c", SLOTS * SLOT_TOKENS, "-t", usable_cores())
    bodies = [{"prompt": prompt, "n_predict": options.max_tokens, "temperature": 0} for prompt in prompts]
    with serving(*command, *common) as complete, ThreadPoolExecutor(SLOTS) as clients:
        started = perf_counter()
        tokens = sum(answer["timings"]["predicted_n"] for answer in clients.map(complete, bodies))
        return tokens / (perf_counter() - started)


def serve_speed(options: argparse.Namespace) -> float:
    limits = {"max_tokens": options.max_tokens, "temperature": 0}
    bodies = [
        {"messages": Request(case.prompt).messages} | limits for case in read_cases(Path(options.prompts))
    ]
    with (
        listening(*SPECDEC_SERVE, *model_options(options)) as (port, _),
        ThreadPoolExecutor(SLOTS) as clients,
    ):
        started = perf_counter()
        tokens = 0
        for answer in clients.map(partial(post, port, "/v1/chat/completions"), bodies):
            reached_the_end = answer["choices"][0]["finish_reason"] == "stop"
            tokens += tokens_picked(answer["usage"]["completion_tokens"], reached_the_end)
        return tokens / (perf_counter() - started)


def batch_speed(options: argparse.Namespace) -> float:
    command = [*SPECDEC, "batch", *model_options(options), "--prompts", options.prompts]
    command += ["--temp", "0", "-n", str(options.max_tokens)]
    started = perf_counter()
    done = subprocess.run(command, capture_output=True, check=True)
    seconds = perf_counter() - started
    tokens = 0
    for record in map(json.loads, done.stdout.splitlines()):
        tokens += tokens_picked(len(record["token_ids"]), record["finish_reason"] == "eos")
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("--server", "--ik-server", "--target", "--draft", "--prompts"):
        parser.add_argument(name, required=name in ("--target", "--prompts"))
    parser.add_argument("-n", "--max-tokens", type=int, default=96)
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()
    with open_session(options.target, options.draft) as session:  # This also runs the first-use checks.
        prompts = [session.encode(Request(case.prompt)).tokens for case in read_cases(Path(options.prompts))]
        has_head = session.target.file.has_head
    servers = {
        "llama-server": [options.server],
        "llama-server -fa off": [options.server, "-fa", "off"],
        "ik_llama.cpp": [options.ik_server],
        "ik_llama.cpp -rtr": [options.ik_server, "-rtr"],
    }
    if has_head:
        servers["llama-server, head"] = [
            options.server,
            "--spec-type",
            "draft-mtp",
            "--spec-draft-n-max",
            "1",
        ]
    servers = {name: command for name, command in servers.items() if command[0]}
    speeds = defaultdict(list)
    for _ in range(options.turns):
        for name, command in servers.items():
            speeds[name].append(server_speed(command, options, prompts))
        speeds["specdec batch"].append(batch_speed(options))
        speeds["specdec serve"].append(serve_speed(options))
    best_peer = max(max(speeds[name]) for name in servers)
    print(f"| {len(prompts)} prompts | tokens/s, by turn | best, to the best peer's |\n|---|---|---|")
    for name, turns in speeds.items():
        listed = ", ".join(f"{speed:.1f}" for speed in turns)
        print(f"| {name} | {listed} | {max(turns) / best_peer:.2f}x |")


if __name__ == "__main__":
    main()
