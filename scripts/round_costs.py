"""Show where the milliseconds of a round go, beside the floor that its bytes set.

    python scripts/round_costs.py --target model-with-a-head.gguf

The floor is the time in which the same threads do nothing but read as many bytes.
"""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from time import perf_counter

import numpy as np

from specdec_cli import open_session
from specdec_cli.api.session import Session
from specdec_cli.llama.binding.context import Context
from specdec_cli.models.file import ModelFile

READ_BYTES = 1 << 29


def bytes_a_second(memory: np.ndarray, threads: int) -> float:
    started = perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(np.max, np.array_split(memory, threads)))
    return memory.nbytes / (perf_counter() - started)


def dense_bytes(file: ModelFile) -> tuple[int, int]:
    """What every pass of the target reads, and every pass of its head before the output matrix."""
    head_layer = f"blk.{file.layers - 1}."
    sizes = {name: size for name, size in file.tensor_bytes.items() if "_exps" not in name}
    of_head = sum(size for name, size in sizes.items() if name.startswith(head_layer))
    unread = sizes["token_embd.weight"] if "output.weight" in sizes else 0
    return sum(sizes.values()) - of_head - unread, of_head


def count_passes(session: Session, totals: Counter[str]) -> None:
    """Add the bytes of every pass from now on to the totals."""
    file = session.target.file
    target_bytes, head_bytes = dense_bytes(file)
    output_bytes = file.tensor_bytes.get("output.weight") or file.tensor_bytes["token_embd.weight"]
    decode = Context.decode

    def counted(context: Context, rows: list, outputs: int, hidden: object = None) -> np.ndarray:
        logits = decode(context, rows, outputs, hidden)
        expert_bytes = context.hook._workspace.layout.expert_bytes
        if hidden is None:
            totals["rows"] += len(rows)
            totals["target bytes"] += target_bytes + expert_bytes
            return logits
        context.hook.take_expert_bytes()
        totals["head passes"] += 1
        totals["head bytes"] += head_bytes + expert_bytes
        if outputs:
            totals["head bytes"] += output_bytes * np.isfinite(logits[0, ::16]).mean()
        return logits

    Context.decode = counted


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", required=True)
    parser.add_argument("-n", "--max-tokens", type=int, default=128)
    options = parser.parse_args()
    memory = np.ones(READ_BYTES // 4, np.uint32)
    totals = Counter[str]()
    speeds = []
    with open_session(options.target) as session:
        threads = session.target.model.placement.threads
        rounds = session.generate("Why is the sky blue?", temp=0, max_tokens=options.max_tokens).rounds()
        next(rounds)  # The first one reads the prompt.
        count_passes(session, totals)
        for step in rounds:
            totals.update(step.round.seconds._asdict())
            totals.update(rounds=1, tokens=len(step.round.picks))
            if totals["rounds"] % 8 == 1:
                speeds.append(bytes_a_second(memory, threads))
    mean = {name: total / totals["rounds"] for name, total in totals.items()}
    speed = median(speeds)
    print(f"A round gives {mean['tokens']:.2f} tokens from {mean['rows']:.1f} rows.")
    print(f"The head makes {mean['head passes']:.1f} passes in it.")
    print(f"Memory reads at {speed / 1e9:.1f} GB/s.\n\n| | ms | MB | floor, ms |\n|---|---|---|---|")
    parts = {
        "the target's pass": (mean["verify"], mean["target bytes"]),
        "the head, and choosing guesses": (mean["draft"], mean["head bytes"]),
        "picking, and keeping the cache": (mean["pick"], 0),
    }
    for name, (seconds, size) in parts.items():
        print(f"| {name} | {seconds * 1e3:.0f} | {size / 1e6:.0f} | {size / speed * 1e3:.0f} |")


if __name__ == "__main__":
    main()
