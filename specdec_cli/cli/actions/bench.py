"""The work of `specdec bench`."""

import textwrap
from dataclasses import replace
from pathlib import Path

from ...api.request import Request
from ...base.machine import readable_size
from ...loading.finding import find_drafts
from ...loading.fitting import Setup
from ...measure.bench import DEFAULTS, Benchmark
from ...measure.bench_report import BenchReport
from ...measure.prompts import SUITE, read_cases
from ..arguments.options import Machine
from ..terminal import tables
from ..terminal.console import print_json, reporting, warn
from ..terminal.safe import one_line
from ..terminal.tables import Table


def bench(
    target: str | None,
    drafts: list[str],
    plain: bool,
    prompts: list[Path] | None,
    request: Request,
    machine: Machine,
    as_json: bool,
    markdown: bool,
    details: bool,
) -> None:
    cases = read_cases(*prompts or [SUITE], notice=warn)
    defaults = {name: value for name, value in vars(DEFAULTS).items() if getattr(request, name) is None}
    request = replace(request, **defaults)
    with reporting(machine.verbose) as reporter:
        file, found = find_drafts(target, drafts, reporter, speculate=not plain)
        draft_files = [draft.file for draft in found]
        benchmark = Benchmark(file, draft_files, Setup(**machine.setup), request, reporter, plain)
        report = benchmark.run(cases, timed=not prompts)
    if as_json:
        print_json(report)
    elif markdown:
        print(_markdown(report, details))
    else:
        _print_report(report, details)
    if report.interrupted:
        raise KeyboardInterrupt


def _markdown(report: BenchReport, details: bool) -> str:
    blocks = [
        tables.markdown_text(_verdict(report)),
        textwrap.indent(one_line(report.command), "    "),
        *map(tables.markdown_table, _tables(report, details)),
        *map(tables.markdown_text, (*_findings(report), *_heading(report))),
    ]
    return "\n\n".join(blocks)


def _print_report(report: BenchReport, details: bool) -> None:
    tables.print_line(_verdict(report))
    tables.print_command(report.command)
    for table in _tables(report, details):
        tables.print_table(table)
    for line in ("", *_findings(report)):
        tables.print_line(line)
    for line in _heading(report):
        tables.print_line(line, "dim")


def _verdict(report: BenchReport) -> str:
    speed = f"{report.tokens_per_second['speculative']:.0f} tokens/s"
    return f"specdec decodes at {speed} here, {report.speedup:.1f}x llama.cpp's plain decoding."


def _heading(report: BenchReport) -> list[str]:
    settings = report.settings
    run = (
        f"{report.prompts} prompts, up to {settings.max_tokens} tokens, "
        f"temperature {settings.temp:g}, seed {settings.seed}"
    )
    if report.interrupted:
        run += " · interrupted"
    return [tables.machine_line(report.machine), f"{report.models.target} · {run}"]


def _tables(report: BenchReport, details: bool) -> list[Table]:
    shown = [_speed_table(report)]
    if len(report.ranking) > 1:
        shown.append(_ranking_table(report))
    if details:
        shown += [_round_table(report), _acceptance_table(report), tables.cost_table(report.cost_ms)]
    return shown


def _speed_table(report: BenchReport) -> Table:
    groups = [*report.groups.items(), ("all", report)]
    largest = max(group.speedup for _, group in groups)
    rows = []
    for name, group in groups:
        speeds = [f"{speed:.1f}" for speed in group.tokens_per_second.values()]
        speedup = _ratio(group.speedup, group.speedup_interval)
        rows.append([name, *speeds, speedup, tables.bar(group.speedup, largest)])
    return Table("Tokens a second", ["", "llama.cpp", "plain", "speculative", "speedup (95%)", ""], rows)


def _ranking_table(report: BenchReport) -> Table:
    rows = []
    for draft in report.ranking:
        speed = f"{draft.tokens_per_second['speculative']:.1f}"
        over_llama_cpp = _ratio(draft.speedup, draft.speedup_interval)
        over_plain = _ratio(draft.speculation_speedup, draft.speculation_speedup_interval)
        rows.append([draft.name, speed, over_llama_cpp, over_plain])
    return Table("Drafts, the fastest first", ["", "tokens/s", "over llama.cpp", "over plain"], rows)


def _round_table(report: BenchReport) -> Table:
    rows = []
    for name, group in [*report.groups.items(), ("all", report)]:
        waits = " / ".join(f"{group.first_token_seconds[way]:.2f}" for way in ("llama.cpp", "speculative"))
        stages = " / ".join(f"{milliseconds:.1f}" for milliseconds in group.round_ms.values())
        same_text = "yes" if group.identical else "no"
        rows.append([name, waits, f"{group.mean_accepted_length:.2f}", stages, same_text])
    columns = ["first token s llama.cpp/ours", "tokens a round", "ms to draft / verify / pick", "same text"]
    return Table("Rounds", ["", *columns], rows)


def _acceptance_table(report: BenchReport) -> Table:
    rows = []
    for name, group in [*report.groups.items(), ("all", report)]:
        by_depth = " ".join(f"{share:.0%}" for share in group.acceptance_by_depth[:4])
        drafters = sorted(group.acceptance_by_drafter.items())
        by_drafter = ", ".join(f"{drafter} {share:.0%}" for drafter, share in drafters)
        rows.append([name, by_depth, by_drafter])
    return Table("Guesses accepted", ["", "by depth", "by drafter"], rows)


def _findings(report: BenchReport) -> list[str]:
    kernels = _ratio(report.kernel_speedup, report.kernel_speedup_interval)
    speculation = _ratio(report.speculation_speedup, report.speculation_speedup_interval)
    overall = _ratio(report.speedup, report.speedup_interval)
    lines = [
        f"Kernels {kernels} and speculation {speculation} make {overall}.",
        f"Peak memory: {readable_size(report.peak_memory_bytes)}.",
    ]
    if report.speculation_speedup_interval[0] <= 1 <= report.speculation_speedup_interval[1]:
        lines.append("Against plain decoding, that is no difference.")
    if not report.identical:
        lines.append("Some texts differ from plain decoding's; `specdec verify` tells rounding from a fault.")
    relaxed = report.relaxed
    if relaxed:
        logs = relaxed.log_probability
        cost = (
            f"changes {relaxed.changed_share:.1%} of tokens, "
            f"and the log-probability of a token from {logs['plain']:.3f} to {logs['speculative']:.3f}"
        )
        gain = _ratio(relaxed.speedup, relaxed.speedup_interval)
        lines.append(f"--relaxed {relaxed.ratio:g} gives {gain}; it {cost}.")
    return lines


def _ratio(value: float, interval: list[float]) -> str:
    return f"{value:.2f}x ({interval[0]:.2f}-{interval[1]:.2f})"
