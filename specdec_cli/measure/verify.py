"""`specdec verify`: checking that speculation changes no token, and that sampling and kernels are sound."""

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
SIGNIFICANCE = 1e-5  # It is this low so that a sound rule is practically never called broken.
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
    log_probability: dict[str, float]  # The mean for a token, in plain and in speculative decoding.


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
    """Compare each prompt greedily and under `seeds` seeds, and then check the sampler and the kernels.

    After Ctrl-C, the report covers what was finished, and says `interrupted`.
    """
    target = speculative.target
    first_seed = request.seed or 0
    relaxed = request.relaxed
    sampling = speculative.sampling(request)
    variants = [replace(request, temp=0.0, seed=first_seed)]
    if sampling.temp:
        variants += [replace(request, seed=first_seed + offset) for offset in range(seeds)]
    trials = [(case, variant) for case in cases for variant in variants]
    check_cases(cases, speculative, request)
    comparisons: list[Comparison] = []
    distribution = None
    distance = None
    interrupted = False
    try:
        with contextlib.closing(Session(target, None, plain=True)) as plain:
            for case, variant in trials:
                reporter.progress("Comparing tokens", len(comparisons), len(trials))
                # Every other run is left to the policy, as in `run`. So are all relaxed runs, since
                # forced guesses would misstate how much relaxing changes.
                force = len(comparisons) % 2 == 0 and not relaxed
                comparisons.append(
                    compare(plain, speculative, replace(variant, prompt=case.prompt), case.place, force)
                )
            reporter.progress("Checking the distribution and the kernels")
            greedy = replace(request, prompt=cases[0].prompt, temp=0.0, max_tokens=MAX_WIDTH, relaxed=None)
            text = plain.encode(greedy).tokens
            answer = plain.submit(greedy).wait().token_ids[:-1]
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
    divergences = [comparison.divergence for comparison in comparisons if comparison.divergence]
    has_fault = any(divergence.kind == FAULT for divergence in divergences)
    is_biased = distribution is not None and not distribution.passed
    return Verification(
        identical=not divergences,
        promise_kept=not (has_fault or is_biased),
        interrupted=interrupted,
        speculates=not speculative.plain,
        compared=sum(comparison.compared for comparison in comparisons),
        accepted=sum(comparison.accepted for comparison in comparisons),
        rejected=sum(comparison.rejected for comparison in comparisons),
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
    """Test our rule's draws against llama.cpp's sampler, at the positions where the target is least sure."""
    p_values = []
    for index in np.argsort([log_probabilities(row).max() for row in logits])[:_POSITIONS]:
        before = text + answer[:index]
        rules = [TokenRule(sampling, seed, 0, len(text)) for seed in range(_DRAWS)]
        adjusted = rules[0].adjusted(logits[index], before)
        counts = np.bincount([rule.pick(adjusted, len(before)) for rule in rules], minlength=len(adjusted))
        p_values.append(chi_square_p(counts, reference_distribution(logits[index], sampling, before)))
    return Distribution(_DRAWS, p_values, min(p_values) > SIGNIFICANCE)


def _logits_along(model: Loaded, text: list[int], answer: list[int]) -> Logits:
    """The model's logits after the text, and after each token of the answer."""
    with contextlib.closing(Session(model, None, plain=True)) as session:
        return logits_of(session.engines.cache, text, chain(text[-1], answer))


def _distance(ours: Logits, stock: Logits) -> KernelDistance:
    usable = np.isfinite(stock).all(axis=0)
    kl_divergences = []
    for our_row, stock_row in zip(ours, stock):
        our_logs = log_probabilities(our_row)[usable]
        stock_logs = log_probabilities(stock_row)[usable]
        kl_divergences.append(float((np.exp(stock_logs) * (stock_logs - our_logs)).sum()))
    return KernelDistance(
        positions=len(ours),
        largest_logit_difference=float(np.abs(ours[:, usable] - stock[:, usable]).max()),
        mean_kl_divergence=fmean(kl_divergences),
        same_top_token=float((ours.argmax(axis=1) == stock.argmax(axis=1)).mean()),
    )


def _relaxation(comparisons: list[Comparison], ratio: float) -> Relaxation:
    logs = {
        name: [value for comparison in comparisons for value in comparison.log_probabilities[name]]
        for name in ("plain", "speculative")
    }
    return Relaxation(
        ratio=ratio,
        changed_share=sum(comparison.changed for comparison in comparisons) / len(logs["speculative"]),
        log_probability={name: fmean(values) for name, values in logs.items()},
    )
