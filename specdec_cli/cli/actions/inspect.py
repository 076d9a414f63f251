"""The work of `specdec inspect`."""

from ...base.machine import readable_size
from ...llama.cache.rollback import ROLLBACKS
from ...loading.finding import check_draft, find_pair
from ...loading.fitting import Setup
from ...measure.inspection import FileFacts, Inspection, KernelRace, inspect_pair
from ..arguments.options import Machine
from ..terminal.console import print_json, reporting
from ..terminal.tables import Table, cost_table, print_command, print_line, print_table


def inspect(
    target: str | None, draft: str | None, remeasure: bool, machine: Machine, as_json: bool, details: bool
) -> None:
    with reporting(machine.verbose) as reporter:
        target_file, found = find_pair(target, draft, reporter, remeasure=remeasure)
        report = inspect_pair(target_file, found, Setup(**machine.setup, remeasure=remeasure), reporter)
    if as_json:
        print_json(report)
    else:
        _print_report(report, details)
    if found:
        check_draft(found.file, target_file)


def _print_report(report: Inspection, details: bool) -> None:
    speeds = (
        f"expect about {report.expected_tokens_per_second:.0f} tokens/s, "
        f"against {report.plain_tokens_per_second:.0f} with --plain"
    )
    if report.problem:
        print_line(f"This draft does not work: {report.problem}.", "red")
    else:
        print_line(f"{'This pair' if report.draft else 'It'} works: {speeds}.")
    print_command(report.command)
    print_line("")
    print_table(Table("", ["", ""], [[*fact] for fact in _facts(report, details).items()]))
    if details:
        curves = {"target": report.cost_ms, "draft": report.draft_cost_ms}
        print_table(cost_table({name: curve for name, curve in curves.items() if curve}))


def _facts(report: Inspection, details: bool) -> dict[str, str]:
    facts = {"target": _file_line(report.target)}
    if report.draft:
        facts["draft"] = _file_line(report.draft)
        works = "works: the tokenizers match" if report.same_tokenizer else "works: tokens are translated"
        facts["pair"] = f"does not work: {report.problem}" if report.problem else works
    if report.draft_agreement is not None:
        facts["guesses"] = f"about {report.draft_agreement:.0%} right, by a short sample"
    needed = readable_size(report.memory_needed_bytes)
    free = readable_size(report.memory_free_bytes)
    declined = f" (not ours: {report.kernels_declined})" if report.kernels_declined else ""
    rounding = f"no; they moved by up to {report.rounding:.2g}" if report.rounding else "not certain"
    if report.head:
        facts["draft head"] = "in use"
    facts |= {
        "memory": f"{needed} needed, {free} free",
        "context": f"up to {report.context:,} tokens",
        "back end": f"{report.backend}, {report.threads} threads",
        "kernels": report.kernels + declined,
    }
    if report.kernel_race:
        facts["race"] = _race_line(report.kernel_race)
    facts["batch"] = _sharing_line(report)
    for number, device in enumerate(report.device_memory, 1):
        sizes = f"{readable_size(device.needed_bytes)} of {readable_size(device.free_bytes)}"
        facts[f"device {number}"] = f"{device.name}: {device.layers} layers, {sizes}"
    if report.cpu_expert_layers:
        facts["experts"] = f"those of {report.cpu_expert_layers} layers stay in RAM"
    if details:
        facts["rollback"] = ROLLBACKS[report.rollback].description
        facts["same logits at every width"] = "yes" if report.width_invariant else rounding
    return facts


def _race_line(race: KernelRace) -> str:
    speeds = f"{race.our_tokens_per_second:.1f} tokens/s against {race.stock_tokens_per_second:.1f}"
    if race.winner == race.instruction_set:
        return f"our kernels won, with {speeds} on llama.cpp's"
    return f"our kernels lost, with {speeds} on llama.cpp's; SPECDEC_ISA={race.instruction_set} uses them"


def _sharing_line(report: Inspection) -> str:
    if not report.shares_passes:
        return "one prompt at a time"
    return "many prompts share a pass" + ("" if report.shares_exactly else ", which can change a near-tie")


def _file_line(file: FileFacts) -> str:
    size = readable_size(file.bytes)
    return f"{file.name} ({file.architecture}, {size}, vocabulary of {file.vocabulary:,})"
