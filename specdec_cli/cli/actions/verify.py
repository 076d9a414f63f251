"""The work of `specdec verify`."""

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

_DEFAULT_SEEDS = 2


def verify(
    target: str | None,
    draft: str | None,
    prompts: list[Path] | None,
    seeds: int | None,
    request: Request,
    machine: Machine,
    as_json: bool,
    details: bool,
) -> None:
    cases = read_cases(*prompts, notice=warn) if prompts else read_cases(SUITE)[: verification.SUITE_PROMPTS]
    request = replace(request, max_tokens=request.max_tokens or verification.DEFAULT_TOKENS)
    with (
        reporting(machine.verbose) as reporter,
        open_session(target, draft, reporter=reporter, **machine.setup) as session,
    ):
        if seeds and session.sampling(request).temp == 0:
            reporter.notice("--seeds is not used, as every seed gives the same text at temperature 0.")
        if seeds is None:
            seeds = _DEFAULT_SEEDS
        report = verification.verify(session, cases, request, seeds, Setup(**machine.setup), reporter)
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
    return report.speculates and report.accepted + report.rejected == 0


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
    _print_divergences(report)
    if report.speculates and not _is_inconclusive(report):
        _print_counts(report)
    if not report.width_invariant:
        print_line(
            "This back end rounds differently by batch width: "
            "each token is the target's pick, but near-ties may differ."
        )
    _print_statistics(report, details)
    print_line(machine_line(report.machine), "dim")
    if not passed:
        print_line("Failed.", "bold red")
    else:
        print_line("Passed, as far as it got." if report.interrupted else "Passed.", "bold green")


def _print_divergences(report: verification.Verification) -> None:
    for place in report.divergences:
        print_line(
            f"{place.prompt}, temperature {place.temp:g}, seed {place.seed}, token {place.index}:", "yellow"
        )
        picks = f"plain has {place.plain.text!r} and speculation {place.speculative.text!r}"
        print_line(f"  after {place.before!r}, {picks}")
        figures = f"margin {place.margin:.3f}, logits moved by {place.logit_difference:.3f}"
        print_line(f"  {figures}; {place.kind}: {place.cause}")


def _print_counts(report: verification.Verification) -> None:
    counts = f"{report.compared:,} tokens compared in {report.runs} runs"
    if report.interrupted:
        counts += " before Ctrl-C"
    counts += f", with {report.accepted:,} guesses accepted and {report.rejected:,} rejected."
    print_line(f"Identical: {counts}" if report.identical else counts)


def _print_statistics(report: verification.Verification, details: bool) -> None:
    distribution = report.distribution
    if distribution:
        verdict = "fit" if distribution.passed else "DO NOT fit"
        line = f"Sampling: {distribution.draws:,} draws a position {verdict} llama.cpp's sampler"
        if details:
            p_values = ", ".join(f"{p_value:.3g}" for p_value in distribution.p_values)
            line += f" (chi-square p = {p_values})"
        print_line(f"{line}.")
    distance = report.kernels_against_stock
    if details and distance:
        print_line(
            f"Kernels against llama.cpp's: logits differ by up to {distance.largest_logit_difference:.2f}, "
            f"KL divergence {distance.mean_kl_divergence:.4f}, "
            f"same top token at {distance.same_top_token:.0%} of {distance.positions} positions."
        )
    relaxed = report.relaxed
    if relaxed:
        logs = relaxed.log_probability
        print_line(
            f"Relaxed: {relaxed.changed_share:.1%} of tokens changed; "
            f"log-probability of a token {logs['speculative']:.3f}, plain {logs['plain']:.3f}."
        )
