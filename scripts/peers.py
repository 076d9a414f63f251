"""Measure specdec beside llama-server's and ik_llama.cpp's settings, in one run.

    python scripts/peers.py --server llama-server --ik-server ik/llama-server \\
        --target big.gguf --draft tiny.gguf --prompts FILE

Build llama-server from `vendor/llama.cpp` in llama-cpp-python's source distribution, so that all run the
same llama.cpp. Every contender gets the same prompt tokens with nothing cached, and they take turns on each
prompt. The peers stay loaded, while specdec is a fresh command each time. The baseline is the fastest peer in
each group.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from servers import SPECDEC, serving

from specdec_cli import open_session
from specdec_cli.api.request import Request
from specdec_cli.measure.environment import describe_machine
from specdec_cli.measure.prompts import SUITE, read_cases

DRAFTING = "-md DRAFT --spec-type draft-simple"
SERVER_SETTINGS = {
    "plain": "",
    "plain-no-flash": "-fa off",  # On a CPU, this is faster than the default once the context is long.
    "draft": DRAFTING,
    "draft-tuned": f"{DRAFTING} --spec-draft-n-max 7 --spec-draft-p-min 0.75 -fa off",
    "head": "--spec-type draft-mtp --spec-draft-n-max 2",
    "ngram-mod": "--spec-default",
    "ngram-simple": (
        "--spec-type ngram-simple -fa off --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 7"
    ),
    "ik-plain": "",
    "ik-repacked": "-rtr",
    "ik-draft": "-rtr -md DRAFT --spec-type draft:n_max=3,p_min=0.4",
    "ik-head-1": "-rtr --spec-type mtp:n_max=1,p_min=0",
    "ik-head-2": "-rtr --spec-type mtp:n_max=2,p_min=0",
    "ik-head-sure": "-rtr --spec-type mtp:n_max=2,p_min=0.4",
    "ik-suffix": "-rtr --spec-type suffix:n_max=7,n_min=1,suffix_min_match_len=3",
}
OURS = {"specdec-plain": "--plain", "specdec-no-draft": "--draft none", "specdec": ""}
WARM_UP = "Count to twenty."


class Timing(NamedTuple):
    text: str
    decoded: int  # The tokens after the first.
    decode_seconds: float
    prompt_seconds: float


type Contender = Callable[[str, list[int]], Timing]  # It takes a prompt both as text and as tokens.


def server(
    stack: contextlib.ExitStack, options: argparse.Namespace, binary: str, name: str, threads: int
) -> Contender:
    setting = [options.draft if word == "DRAFT" else word for word in SERVER_SETTINGS[name].split()]
    common = ("-m", options.target, "-c", options.ctx, "-np", 1, "-t", threads)
    complete = stack.enter_context(serving(binary, *common, *setting))

    def run(_: object, prompt: list[int]) -> Timing:
        body = {"prompt": prompt, "n_predict": options.max_tokens, "temperature": options.temp, "seed": 1}
        body["cache_prompt"] = False
        if options.schema:
            body["json_schema"] = json.loads(options.schema)
        answer = complete(body)
        times = answer["timings"]
        return Timing(
            answer["content"], times["predicted_n"] - 1, times["predicted_ms"] / 1e3, times["prompt_ms"] / 1e3
        )

    return run


def specdec(options: argparse.Namespace, name: str) -> Contender:
    command = [*SPECDEC, "run", "--json", "--quiet", "--seed", "1", "--temp", str(options.temp)]
    command += ["-m", options.target, "-n", str(options.max_tokens), *OURS[name].split()]
    if name == "specdec" and options.draft:
        command += ["--draft", options.draft]
    if options.schema:
        command += ["--schema", options.schema]

    def run(prompt: str, _: list[int]) -> Timing:
        record = json.loads(subprocess.run(command, input=prompt.encode(), stdout=subprocess.PIPE).stdout)
        seconds = record["decode_seconds"]
        decoded = round(record["tokens_per_second"] * seconds)
        return Timing(record["thinking"] + record["text"], decoded, seconds, record["prefill_seconds"])

    return run


def decode_speed(runs: list[Timing]) -> float:
    return sum(run.decoded for run in runs) / sum(run.decode_seconds for run in runs)


def print_table(timings: dict[str, dict[str, list[Timing]]], peers: list[str], prompt_tokens: int) -> None:
    speeds = {
        name: {group: decode_speed(runs) for group, runs in groups.items()}
        for name, groups in timings.items()
    }
    best = {group: max(speeds[name][group] for name in peers) for group in speeds[peers[0]]}
    mix = [group for group in best if group != "edit"] or list(best)
    columns = [
        "tokens/s",
        *best,
        "mean without edits",
        "to best peer",
        "prompt tokens/s",
        "seconds",
        "same as the first",
    ]
    rows = [columns, ["---"] * len(columns)]
    runs = {name: list(chain.from_iterable(groups.values())) for name, groups in timings.items()}
    for name, speed in speeds.items():
        # A peer's texts are compared with the first peer's, and ours with the first of ours.
        first = next(other for other in timings if (other in peers) == (name in peers))
        same = sum(1 for run, other in zip(runs[name], runs[first]) if run.text == other.text)
        mean = geometric_mean(speed[group] for group in mix)
        cells = [f"{value:.1f}" for value in (*speed.values(), mean)]
        cells.append(f"{mean / geometric_mean(best[group] for group in mix):.2f}x")
        cells.append(f"{prompt_tokens / sum(run.prompt_seconds for run in runs[name]):.0f}")
        cells.append(f"{sum(run.prompt_seconds + run.decode_seconds for run in runs[name]):.0f}")
        rows.append([name, *cells, f"{same} of {len(runs[name])}"])
    for row in rows:
        print("|", " | ".join(row), "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("--server", "--ik-server", "--target", "--draft"):
        parser.add_argument(name, required=name == "--target")
    parser.add_argument("--ctx", type=int, default=2048)
    parser.add_argument("--prompts", type=Path, default=SUITE)
    parser.add_argument("-n", "--max-tokens", type=int, default=96)
    parser.add_argument("--temp", type=float, default=0.0)
    parser.add_argument("--schema", type=lambda name: Path(name).read_text(encoding="utf-8"))
    everyone = [*SERVER_SETTINGS, *OURS]
    parser.add_argument("--only", nargs="+", default=everyone, choices=everyone)
    options = parser.parse_args()

    cases = read_cases(options.prompts)
    with open_session(options.target, options.draft) as session:  # This also runs the first-use checks.
        threads = session.target.model.placement.threads
        prompts = [session.encode(Request(case.prompt)).tokens for case in cases]
        warm_up = session.encode(Request(WARM_UP)).tokens
        has_head = session.target.file.has_head
        machine = describe_machine(session.target)
        heading = (
            f"{machine.cpu}, {machine.threads} threads, {machine.kernels}, {session.target.file.path.name}"
        )

    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, setting in SERVER_SETTINGS.items():
            binary = options.ik_server if name.startswith("ik-") else options.server
            lacks_a_model = ("DRAFT" in setting and not options.draft) or ("mtp" in setting and not has_head)
            if name in options.only and binary and not lacks_a_model:
                contenders[name] = server(stack, options, binary, name, threads)
        peers = list(contenders) or ["specdec-plain"]
        for name in OURS:
            if name in options.only or name in peers:
                contenders[name] = specdec(options, name)
        for run in contenders.values():
            run(WARM_UP, warm_up)
        timings: dict[str, dict[str, list[Timing]]] = {name: defaultdict(list) for name in contenders}
        for index, (case, tokens) in enumerate(zip(cases, prompts)):
            print(case.place, file=sys.stderr)
            order = reversed(contenders) if index % 2 else contenders
            for name in order:
                timings[name][case.group].append(contenders[name](case.prompt, tokens))
    print(heading, end="\n\n")
    print_table(timings, peers, sum(map(len, prompts)))


if __name__ == "__main__":
    main()
