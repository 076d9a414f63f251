"""`specdec inspect`."""

from typing import Any

from ..fitting import Setup
from ..llama.cache import Rollback
from ..machine import readable_size
from ..measure.inspection import inspect_pair
from ..pair import check_draft, find_files
from .console import print_json, reporting
from .options import Machine
from .tables import Table, cost_table, print_table

_ROLLBACKS = {
    Rollback.TREE: "trees of guesses, dropped from the cache",
    Rollback.CHAIN: "chains of guesses, dropped from the cache",
    Rollback.SNAPSHOTS: "chains of guesses, undone from snapshots of the recurrent state",
    Rollback.CHECKPOINT: "chains of guesses, undone by a checkpoint and a replay",
    Rollback.NONE: "none works, so it cannot speculate",
}


def inspect(target: str | None, draft: str | None, remeasure: bool, machine: Machine, as_json: bool) -> None:
    with reporting(machine.verbose) as reporter:
        target_file, drafts = find_files(target, [draft] if draft else [], reporter)
        setup = Setup(**machine.setup(), remeasure=remeasure)
        report = inspect_pair(target_file, drafts[0] if drafts else None, setup, reporter)
    if as_json:
        print_json(report)
    else:
        print_table(Table("", ["", ""], _facts(report)))
        print_table(
            cost_table(
                {
                    name: curve
                    for name, curve in (("target", report["cost_ms"]), ("draft", report["draft_cost_ms"]))
                    if curve
                }
            )
        )
    for each in drafts:
        check_draft(each, target_file)


def _facts(report: dict[str, Any]) -> list[list[str]]:
    facts = [
        [
            role,
            f"{file['path']} ({file['architecture']}, "
            f"{readable_size(file['bytes'])}, {file['vocabulary']:,} tokens)",
        ]
        for role in ("target", "draft")
        if (file := report[role])
    ]
    if report["draft"]:
        facts.append(
            [
                "pair",
                f"does not work: {report['problem']}" if report["problem"] else "works: the tokenizers match",
            ]
        )
    if report["draft_agreement"] is not None:
        facts.append(["guesses", f"about {report['draft_agreement']:.0%} right, by a short sample"])
    rounding = f"no; they moved by up to {report['rounding']:.2g}" if report["rounding"] else "not certain"
    return [
        *facts,
        ["multi-token head", "in use" if report["head"] else "none in use"],
        [
            "memory",
            f"{readable_size(report['memory_needed_bytes'])} needed, "
            f"{readable_size(report['memory_free_bytes'])} free",
        ],
        ["context", f"up to {report['context']:,} tokens"],
        ["back end", f"{report['backend']}, {report['threads']} threads"],
        [
            "kernels",
            report["kernels"]
            + (f" (not ours: {report['kernels_declined']})" if report["kernels_declined"] else ""),
        ],
        ["rollback", _ROLLBACKS[report["rollback"]]],
        ["same logits at every width", "yes" if report["width_invariant"] else rounding],
    ]
