"""`specdec verify`: same tokens as plain decoding, the right distribution, and sound kernels."""

import contextlib
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from ..api.request import Request
from ..api.session import Session
from ..base.reporting import Reporter
from ..engine.prefill import logits_of
from ..engine.protocols import MAX_WIDTH, Logits
from ..engine.rule import TokenRule
from ..engine.sampling import Sampling, log_probabilities
from ..engine.tree import chain
from ..llama.binding.model import STOCK
from ..llama.binding.sampler import reference_distribution
from ..loading.fitting import Setup
from ..loading.pair import Loaded, load
from .comparison import FAULT, Comparison, Divergence, compare
from .environment import Environment, describe_machine
from .prompts import Case, check_cases
from .statistics import chi_square_p

DEFAULT_TOKENS = 40
SUITE_PROMPTS = 4
SIGNIFICANCE = 1e-5  # a sound rule must practically never be called broken
_DRAWS = 4000
_POSITIONS = 3


@dataclass
class Distribution:
    draws: int
    p_values: list[float]
    passed: bool


@dataclass
class KernelDistance:
    positions: int
    largest_logit_difference: float
    mean_kl_divergence: float
    same_top_token: float


@dataclass
class Relaxation:
    ratio: float
    changed_share: float
    log_probability: dict[str, float]  # of a token, plain and speculative


@dataclass
class Verification:
    identical: bool
    promise_kept: bool
    interrupted: bool
    speculates: bool
    compared: int
    accepted: int
    rejected: int
    runs: int
    divergences: list[Divergence]
    distribution: Distribution | None
    kernels_against_stock: KernelDistance | None
    relaxed: Relaxation | None
    width_invariant: bool
    machine: Environment


def verify(
    speculative: Session,
    cases: list[Case],
    request: Request,
    seeds: int,
    setup: Setup,
    reporter: Reporter,
) -> Verification:
    """After Ctrl-C, the report covers what was finished, and says `interrupted`."""
    target, first_seed, relaxed = speculative.target, request.seed or 0, request.relaxed
    sampling = speculative.sampling(request)
    variants = [replace(request, temp=0.0, seed=first_seed)]
    variants += (
        replace(request, seed=first_seed + offset) for offset in range(seeds if sampling.temp else 0)
    )
    trials = [(case, variant) for case in cases for variant in variants]
    check_cases(cases, speculative, request)
    comparisons: list[Comparison] = []
    distribution, distance, interrupted = None, None, False
    try:
        with contextlib.closing(Session(target, None, plain=True)) as plain:
            for case, variant in trials:
                reporter.progress("Comparing tokens", len(comparisons), len(trials))
                # Every other run is left to the policy, as in `run`. So are all that price relaxing.
                force = len(comparisons) % 2 == 0 and not relaxed
                comparisons.append(
                    compare(plain, speculative, replace(variant, prompt=case.prompt), case.place, force)
                )
            reporter.progress("Checking the distribution and the kernels")
            greedy = replace(request, prompt=cases[0].prompt, temp=0.0, max_tokens=MAX_WIDTH, relaxed=None)
            text, answer = plain.encode(greedy).tokens, plain.submit(greedy).wait().token_ids[:-1]
        logits = _logits_along(target, text, answer)
        never_greedy = replace(sampling, temp=sampling.temp or Sampling().temp)
        distribution = check_distribution(logits, text, answer, never_greedy)
        if target.profile.kernels != STOCK:
            with load(target.file, replace(setup, kernels=STOCK), reporter) as stock:
                distance = _distance(logits, _logits_along(stock, text, answer))
    except KeyboardInterrupt:
        if not comparisons:
            raise
        interrupted = True
    divergences = [each.divergence for each in comparisons if each.divergence]
    return Verification(
        identical=not divergences,
        promise_kept=all(each.kind != FAULT for each in divergences)
        and (not distribution or distribution.passed),
        interrupted=interrupted,
        speculates=not speculative.plain,
        compared=sum(each.compared for each in comparisons),
        accepted=sum(each.accepted for each in comparisons),
        rejected=sum(each.rejected for each in comparisons),
        runs=len(comparisons),
        divergences=divergences,
        distribution=distribution,
        kernels_against_stock=distance,
        relaxed=_relaxation(comparisons, relaxed) if relaxed else None,
        width_invariant=target.profile.width_invariant,
        machine=describe_machine(target),
    )


def check_distribution(
    logits: Logits, text: list[int], answer: list[int], sampling: Sampling
) -> Distribution:
    """Draw with our rule under many seeds, where the target is least sure, against llama.cpp's sampler."""
    p_values = []
    for index in np.argsort([log_probabilities(row).max() for row in logits])[:_POSITIONS]:
        before = text + answer[:index]
        rules = [TokenRule(sampling, seed, 0, len(text)) for seed in range(_DRAWS)]
        adjusted = rules[0].adjusted(logits[index], before)
        counts = np.bincount([rule.pick(adjusted, len(before)) for rule in rules], minlength=len(adjusted))
        p_values.append(chi_square_p(counts, reference_distribution(logits[index], sampling, before)))
    return Distribution(_DRAWS, p_values, min(p_values) > SIGNIFICANCE)


def _logits_along(model: Loaded, text: list[int], answer: list[int]) -> Logits:
    with contextlib.closing(Session(model, None, plain=True)) as session:
        return logits_of(session.engines.cache, text, chain(text[-1], answer))


def _distance(ours: Logits, stock: Logits) -> KernelDistance:
    logs = [(log_probabilities(a), log_probabilities(b)) for a, b in zip(ours, stock)]
    usable = np.isfinite(stock).all(axis=0)
    return KernelDistance(
        positions=len(ours),
        largest_logit_difference=float(np.abs(ours[:, usable] - stock[:, usable]).max()),
        mean_kl_divergence=fmean(float((np.exp(b[usable]) * (b[usable] - a[usable])).sum()) for a, b in logs),
        same_top_token=float((ours.argmax(axis=1) == stock.argmax(axis=1)).mean()),
    )


def _relaxation(comparisons: list[Comparison], ratio: float) -> Relaxation:
    logs = {
        name: [value for each in comparisons for value in each.log_probabilities[name]]
        for name in ("plain", "speculative")
    }
    return Relaxation(
        ratio=ratio,
        changed_share=sum(each.changed for each in comparisons) / len(logs["speculative"]),
        log_probability={name: fmean(values) for name, values in logs.items()},
    )
