"""Fit the constants of `engine/tuning.py` on some recorded replies, and score them on the others.

    python scripts/fit_policy.py record --target big.gguf --draft tiny.gguf replies.pickle
    python scripts/fit_policy.py score replies.pickle --curves flat steep mine.json
    python scripts/fit_policy.py fit replies.pickle

The two models must share a tokenizer. Curves are named below, or are a JSON file of the same shape in
milliseconds. A recording is a pickle that holds the prompts: keep it private, and load only your own.
"""

import argparse
import json
import pickle
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from replay import Curves, Recording, record, replay

from specdec_cli import open_session
from specdec_cli.api.request import Request
from specdec_cli.engine.tuning import TUNING
from specdec_cli.measure.prompts import read_cases

WIDTHS = (1, 2, 4, 8, 16, 32)
CURVES = {  # The milliseconds of a pass at each width, for SmolLM2-1.7B and 135M on two cores.
    # Q8_0 with AVX-512
    "flat": {"target": (58, 58, 58, 59, 72, 110), "draft": (5.4, 5.7, 5.7, 6.5, 8.1, 11)},
    # Q4_K_M with AVX-512
    "middle": {"target": (36, 36, 37, 42, 63, 105), "draft": (5.4, 5.7, 5.7, 6.5, 8.1, 11)},
    # Q4_K_M with AVX2
    "steep": {"target": (32, 38, 55, 91, 160, 298), "draft": (4.5, 5.4, 7.4, 11.5, 20, 37)},
}
LEAST_GAIN = 1.001  # A smaller gain is noise.
recordings: list[Recording] = []


def curves_named(name: str) -> Curves:
    given = CURVES.get(name) or json.loads(Path(name).read_text(encoding="utf-8"))
    target = {width: ms / 1e3 for width, ms in zip(WIDTHS, given["target"])}
    draft = {width: ms / 1e3 for width, ms in zip(WIDTHS, given["draft"])}
    return Curves(target, draft, rebuild=0.5e-3, overhead=0.5e-3)


def gains(held_out: bool, name: str, with_draft: bool, tuning: dict[str, float]) -> dict[str, float]:
    """The speedup over plain decoding for each group. Every other prompt of a group is held out."""
    vars(TUNING).update(tuning)
    curves = curves_named(name)
    groups = defaultdict(list)
    for recording in recordings:
        groups[recording.group].append(recording)
    plain_token_seconds = curves.target[1] + curves.overhead - curves.rebuild
    speedups = {}
    for group, members in groups.items():
        chosen = members[1::2] if held_out else members[::2]
        tokens, seconds = zip(*(replay(recording, curves, with_draft) for recording in chosen))
        speedups[group] = plain_token_seconds * sum(tokens) / sum(seconds)
    return speedups


def load(path: Path) -> None:
    recordings[:] = pickle.loads(path.read_bytes())


def evaluate(pool: ProcessPoolExecutor, names: list[str], held_out: bool, tuning: dict[str, float]) -> dict:
    jobs = {
        (name, draft): pool.submit(gains, held_out, name, draft, tuning)
        for name in names
        for draft in (True, False)
    }
    return {key: job.result() for key, job in jobs.items()}


def overall(results: dict) -> float:
    return geometric_mean(gain for groups in results.values() for gain in groups.values())


def is_valid(tuning: dict[str, float]) -> bool:
    """Whether the probabilities of recycled guesses stay below 1."""
    return tuning["at_same_place"] + max(tuning["after_same_token"], tuning["among_common"]) < 1


def fit(pool: ProcessPoolExecutor, names: list[str], steps: list[float]) -> dict[str, float]:
    """Move one constant at a time up or down by a factor, for as long as the score rises."""
    tuning = asdict(TUNING)
    best = overall(evaluate(pool, names, False, tuning))
    for step in steps:
        for constant in tuning:
            start = tuning[constant]
            for factor in (step, 1 / step):
                while True:
                    tried = tuning | {constant: float(f"{tuning[constant] * factor:.2g}")}
                    if not is_valid(tried):
                        break
                    score = overall(evaluate(pool, names, False, tried))
                    if score < best * LEAST_GAIN:
                        break
                    tuning = tried
                    best = score
                    print(f"{constant} = {tuning[constant]:g}: {best:.3f}", flush=True)
                if tuning[constant] != start:
                    break
    return tuning


def print_scores(title: str, results: dict) -> None:
    print(f"\n| {title} | the mix | edits |\n|---|---|---|")
    for (name, with_draft), groups in results.items():
        mix = geometric_mean(gain for group, gain in groups.items() if group != "edit")
        print(f"| {name}, {'a' if with_draft else 'no'} draft | {mix:.2f}x | {groups.get('edit', 0):.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=["record", "score", "fit"])
    parser.add_argument("recording", type=Path)
    parser.add_argument("--target")
    parser.add_argument("--draft")
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("policy_prompts.jsonl"))
    parser.add_argument("--curves", nargs="+", default=list(CURVES))
    parser.add_argument("--steps", nargs="+", type=float, default=[1.6, 1.2])
    options = parser.parse_args()
    if options.job == "record":
        with open_session(options.target, options.draft) as session:
            for temp in (0.0, 0.8):
                for case in read_cases(options.prompts):
                    request = Request(case.prompt, temp=temp, seed=1, max_tokens=96)
                    recordings.append(record(session, case.group, request))
        options.recording.write_bytes(pickle.dumps(recordings))
        return
    with ProcessPoolExecutor(initializer=load, initargs=(options.recording,)) as pool:
        print_scores("held out, over plain", evaluate(pool, options.curves, True, asdict(TUNING)))
        if options.job == "fit":
            tuning = fit(pool, options.curves, options.steps)
            print_scores("the same, once fitted", evaluate(pool, options.curves, True, tuning))
            print(json.dumps(tuning, indent=1))


if __name__ == "__main__":
    main()
