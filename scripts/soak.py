"""Generate many tokens on real models and count those that differ from plain decoding's.

    python scripts/soak.py --targets a-Q8_0.gguf a-Q4_K_M.gguf --drafts tiny.gguf --tokens 300000

Each prompt is decoded alone and plainly once. Then it is decoded in batches, with random neighbours, drafts,
slots and threads. Costs are replaced by random ones, so that every draft is used and trees take many shapes.
A chat of 200 turns watches memory. It exits 1 if a token differs or memory grows.
"""

import argparse
import contextlib
import itertools
import random
import sys
from dataclasses import replace

import psutil

from specdec_cli import SpecdecError, open_session
from specdec_cli.api.request import Request
from specdec_cli.api.session import Session
from specdec_cli.base.reporting import SILENT
from specdec_cli.loading.finding import find_files
from specdec_cli.loading.fitting import Setup
from specdec_cli.loading.pair import Loaded, load
from specdec_cli.measure.prompts import SUITE, read_cases

PROMPTS = [case.prompt for case in read_cases(SUITE)]
SAMPLERS = [{"temp": 0.0}, {}, {"temp": 1.1, "top_k": 0}, {"temp": 0.4, "frequency_penalty": 0.2}]
PARALLEL = [1, 2, 3, 5, 8, 16, 32]
ALLOWED_GROWTH = 20e6


def with_costs(loaded: Loaded, one: float, widest: float) -> Loaded:
    """The model with made-up seconds for its narrowest and widest pass.

    It is marked as width-dependent, so that timing does not correct those costs.
    """
    profile = replace(loaded.profile, seconds=[(1, one), (32, widest)], width_invariant=False)
    return replace(loaded, profile=profile)


def compare(options: argparse.Namespace) -> int:
    """Return how many tokens differed from plain decoding's."""
    compared = 0
    different = 0
    runs = 0
    with contextlib.ExitStack() as stack:

        def loaded(path: str, threads: int) -> Loaded:
            return stack.enter_context(load(find_files(path, [], SILENT)[0], Setup(threads=threads), SILENT))

        targets = [[loaded(path, threads) for threads in options.threads] for path in options.targets]
        drafts = [loaded(path, options.threads[0]) for path in options.drafts]
        for seed in itertools.count():
            chance = random.Random(seed)
            copies = targets[seed % len(targets)]
            prompts = chance.sample(PROMPTS, 8)
            request = {"seed": seed, "max_tokens": chance.choice([100, 200, 500]), **chance.choice(SAMPLERS)}
            with contextlib.closing(Session(copies[0], None, plain=True)) as session:
                alone = {prompt: session.generate(prompt, **request).wait().token_ids for prompt in prompts}
            for parallel in chance.sample(PARALLEL, 4):
                target = with_costs(chance.choice(copies), 1.0, chance.choice([1.5, 4, 9]))
                draft = chance.choice([None, *drafts])
                batch = chance.choices(prompts, k=2 * parallel + 1)
                with contextlib.closing(Session(target, draft and with_costs(draft, 0.12, 0.3))) as session:
                    for prompt, reply in zip(batch, session.batch(batch, parallel=parallel, **request)):
                        pairs = itertools.zip_longest(reply.token_ids, alone[prompt])
                        different += sum(1 for token, expected in pairs if token != expected)
                        compared += len(reply.token_ids)
                        runs += 1
            print(f"{compared:,} tokens in {runs} answers, {different} different", flush=True)
            if compared >= options.tokens:
                break
    return different


def chat_growth(options: argparse.Namespace) -> float:
    """How many bytes higher memory peaks in a chat's last quarter than in its first."""
    resident = []
    messages: list[dict[str, str]] = []
    with open_session(options.targets[0], options.drafts[0], ctx=2048) as session:
        for turn in range(options.turns):
            messages.append({"role": "user", "content": PROMPTS[turn % len(PROMPTS)]})
            try:
                session.encode(Request(messages))
            except SpecdecError:
                del messages[:-1]  # The context is full, so the chat starts again.
            reply = session.generate(messages, seed=1, reply_number=turn, max_tokens=16).wait()
            messages.append({"role": "assistant", "content": reply.text})
            resident.append(psutil.Process().memory_info().rss)
    early = max(resident[: options.turns // 4])
    late = max(resident[-options.turns // 4 :])
    print(
        f"{options.turns} turns: {early / 1e6:.0f} MB resident "
        f"in the first quarter, {late / 1e6:.0f} MB in the last"
    )
    return late - early


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--targets", nargs="+", required=True)
    parser.add_argument("--drafts", nargs="+", required=True)
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 1, 3])
    parser.add_argument("--tokens", type=int, default=300_000)
    parser.add_argument("--turns", type=int, default=200)
    arguments = parser.parse_args()
    growth = chat_growth(arguments)
    differing_tokens = compare(arguments)
    sys.exit(1 if differing_tokens or growth > ALLOWED_GROWTH else 0)
