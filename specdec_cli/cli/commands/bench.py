"""`specdec bench`."""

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
        benchmark = Benchmark(
            file, [each.file for each in found], Setup(**machine.setup()), request, reporter, plain
        )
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
    return [
        tables.machine_line(report.machine),
        f"{report.models.target} · {run}{' · interrupted' * report.interrupted}",
    ]


def _tables(report: BenchReport, details: bool) -> list[Table]:
    groups = [*report.groups.items(), ("all", report)]
    largest = max(each.speedup for _, each in groups)
    speeds = [
        [
            name,
            *(f"{speed:.1f}" for speed in each.tokens_per_second.values()),
            _ratio(each.speedup, each.speedup_interval),
            tables.bar(each.speedup, largest),
        ]
        for name, each in groups
    ]
    rounds = [
        [
            name,
            " / ".join(f"{each.first_token_seconds[way]:.2f}" for way in ("llama.cpp", "speculative")),
            f"{each.mean_accepted_length:.2f}",
            " / ".join(f"{milliseconds:.1f}" for milliseconds in each.round_ms.values()),
            "yes" if each.identical else "no",
        ]
        for name, each in groups
    ]
    acceptance = [
        [
            name,
            " ".join(f"{share:.0%}" for share in each.acceptance_by_depth[:4]),
            ", ".join(
                f"{source} {share:.0%}" for source, share in sorted(each.acceptance_by_drafter.items())
            ),
        ]
        for name, each in groups
    ]
    ranking = [
        [
            each.name,
            f"{each.tokens_per_second['speculative']:.1f}",
            _ratio(each.speedup, each.speedup_interval),
            _ratio(each.speculation_speedup, each.speculation_speedup_interval),
        ]
        for each in report.ranking
    ]
    round_columns = [
        "",
        "first token s llama.cpp/ours",
        "tokens a round",
        "ms to draft / verify / pick",
        "same text",
    ]
    main = [Table("Tokens a second", ["", "llama.cpp", "plain", "speculative", "speedup (95%)", ""], speeds)]
    if len(ranking) > 1:
        main.append(
            Table("Drafts, the fastest first", ["", "tokens/s", "over llama.cpp", "over plain"], ranking)
        )
    specialist = [
        Table("Rounds", round_columns, rounds),
        Table("Guesses accepted", ["", "by depth", "by drafter"], acceptance),
        tables.cost_table(report.cost_ms),
    ]
    return main + specialist * details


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
    if relaxed := report.relaxed:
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
