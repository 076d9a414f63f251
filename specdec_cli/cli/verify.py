"""`specdec verify`."""

from dataclasses import replace
from pathlib import Path

from ..api.request import Request
from ..api.session import open_session
from ..base.errors import SpecdecError
from ..loading.fitting import Setup
from ..measure import verify as verification
from ..measure.prompts import SUITE, read_cases
from .console import print_json, reporting
from .options import Machine
from .tables import machine_line, print_line


def verify(
    target: str | None,
    draft: str | None,
    prompts: list[Path] | None,
    seeds: int,
    request: Request,
    machine: Machine,
    as_json: bool,
) -> None:
    cases = read_cases(*prompts) if prompts else read_cases(SUITE)[: verification.SUITE_PROMPTS]
    request = replace(request, max_tokens=request.max_tokens or verification.DEFAULT_TOKENS)
    with (
        reporting(machine.verbose) as reporter,
        open_session(target, draft, reporter=reporter, **machine.setup()) as session,
    ):
        report = verification.verify(session, cases, request, seeds, Setup(**machine.setup()), reporter)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if report.interrupted:
        raise KeyboardInterrupt
    if not report.promise_kept:
        raise SpecdecError(
            "the output is not the target's, which is a fault in specdec; use --plain, and report it"
        )
    if report.speculates and not report.accepted + report.rejected:
        raise SpecdecError("no guess could be made, so nothing was verified; raise -n, or use other prompts")


def _print_report(report: verification.Verification) -> None:
    print_line(machine_line(report.machine), "dim")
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
    if not report.speculates:
        print_line("This model cannot speculate, so it always decodes as with --plain.")
    elif report.identical and not report.accepted + report.rejected:
        print_line(f"Inconclusive: {compared}.", "yellow")
    elif report.identical:
        print_line(f"Identical: {compared}.", "green")
    else:
        print_line(
            f"{len(report.divergences)} runs diverged; {compared}.",
            "yellow" if report.promise_kept else "red",
        )
    if not report.width_invariant:
        print_line(
            "This back end rounds differently by batch width: "
            "each token is the target's pick, but near-ties may differ."
        )
    if distribution := report.distribution:
        p_values = ", ".join(f"{each:.3g}" for each in distribution.p_values)
        verdict = "fit" if distribution.passed else "DO NOT fit"
        print_line(
            f"Sampling: {distribution.draws:,} draws a position "
            f"{verdict} llama.cpp's sampler (chi-square p = {p_values})."
        )
    if distance := report.kernels_against_stock:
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
