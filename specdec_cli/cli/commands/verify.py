"""`specdec verify`."""

from dataclasses import replace
from pathlib import Path

from ...api.request import Request
from ...api.session import open_session
from ...base.errors import SpecdecError
from ...loading.fitting import Setup
from ...measure import verify as verification
from ...measure.prompts import SUITE, read_cases
from ..arguments.options import Machine
from ..terminal.console import print_json, reporting, warn
from ..terminal.tables import machine_line, print_line


def verify(
    target: str | None,
    draft: str | None,
    prompts: list[Path] | None,
    seeds: int,
    request: Request,
    machine: Machine,
    as_json: bool,
    details: bool,
) -> None:
    cases = read_cases(*prompts, notice=warn) if prompts else read_cases(SUITE)[: verification.SUITE_PROMPTS]
    request = replace(request, max_tokens=request.max_tokens or verification.DEFAULT_TOKENS)
    with (
        reporting(machine.verbose) as reporter,
        open_session(target, draft, reporter=reporter, **machine.setup()) as session,
    ):
        report = verification.verify(session, cases, request, seeds, Setup(**machine.setup()), reporter)
    if as_json:
        print_json(report)
    else:
        _print_report(report, details)
    if report.interrupted:
        raise KeyboardInterrupt
    if not report.promise_kept:
        raise SpecdecError(
            "the output is not the target's, which is a fault in specdec; use --plain, and report it"
        )
    if _is_inconclusive(report):
        raise SpecdecError("no guess could be made, so nothing was verified; raise -n, or use other prompts")


def _is_inconclusive(report: verification.Verification) -> bool:
    return report.speculates and not report.accepted + report.rejected


def _verdict(report: verification.Verification) -> str:
    if not report.promise_kept:
        return "The output is not the target's, which is a fault in specdec."
    if not report.speculates:
        return "This model cannot speculate, so it always decodes as with --plain."
    if _is_inconclusive(report):
        return "No guess could be made, so nothing was verified."
    if report.identical:
        return "Speculation changed no token."
    runs = f"{len(report.divergences)} of {report.runs} runs"
    return f"Every token was the target's pick, but rounding changed {runs}."


def _print_report(report: verification.Verification, details: bool) -> None:
    passed = report.promise_kept and not _is_inconclusive(report)
    print_line(_verdict(report), "" if passed else "red")
    for each in report.divergences:
        print_line(
            f"{each.prompt}, temperature {each.temp:g}, seed {each.seed}, token {each.index}:",
            "yellow",
        )
        print_line(
            f"  after {each.before!r}, plain has {each.plain.text!r} "
            f"and speculation {each.speculative.text!r}"
        )
        print_line(
            f"  margin {each.margin:.3f}, logits moved by {each.logit_difference:.3f}; "
            f"{each.kind}: {each.cause}"
        )
    compared = (
        f"{report.compared:,} tokens compared in {report.runs} runs{' before Ctrl-C' * report.interrupted}"
    )
    compared += f", with {report.accepted:,} guesses accepted and {report.rejected:,} rejected"
    if report.speculates and not _is_inconclusive(report):
        print_line(f"Identical: {compared}." if report.identical else f"{compared}.")
    if not report.width_invariant:
        print_line(
            "This back end rounds differently by batch width: "
            "each token is the target's pick, but near-ties may differ."
        )
    if distribution := report.distribution:
        verdict, p_values = "fit" if distribution.passed else "DO NOT fit", ""
        if details:
            p_values = f" (chi-square p = {', '.join(f'{each:.3g}' for each in distribution.p_values)})"
        print_line(
            f"Sampling: {distribution.draws:,} draws a position {verdict} llama.cpp's sampler{p_values}."
        )
    if details and (distance := report.kernels_against_stock):
        logits = (
            f"logits differ by up to {distance.largest_logit_difference:.2f}, "
            f"KL divergence {distance.mean_kl_divergence:.4f}"
        )
        print_line(
            f"Kernels against llama.cpp's: {logits}, "
            f"same top token at {distance.same_top_token:.0%} of {distance.positions} positions."
        )
    if relaxed := report.relaxed:
        logs = relaxed.log_probability
        print_line(
            f"Relaxed: {relaxed.changed_share:.1%} of tokens changed; "
            f"log-probability of a token {logs['speculative']:.3f}, plain {logs['plain']:.3f}."
        )
    print_line(machine_line(report.machine), "dim")
    if not passed:
        print_line("Failed.", "bold red")
    else:
        print_line("Passed, as far as it got." if report.interrupted else "Passed.", "bold green")
