"""From timed runs to the benchmark's figures."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean
from typing import Any

from ..engine.rounds import Seconds
from .environment import Curve, Environment
from .race import Run, Way
from .statistics import Ratio, mean_ratio, speed_ratio

Races = list[dict[Way, Run]]


@dataclass
class Results:
    baseline: Way
    plain: Way
    contenders: list[Way]
    relaxed: Way | None = None
    groups: dict[str, Races] = field(default_factory=dict)

    @property
    def ways(self) -> list[Way]:
        return [self.baseline, self.plain, *self.contenders, *filter(None, [self.relaxed])]


@dataclass
class Figures:
    """One way of decoding against plain decoding, llama.cpp's and ours. An interval is at 95%."""

    speedup: float
    speedup_interval: list[float]
    speculation_speedup: float
    speculation_speedup_interval: list[float]
    kernel_speedup: float
    kernel_speedup_interval: list[float]
    prompts: int
    tokens_per_second: dict[str, float]
    first_token_seconds: dict[str, float]
    log_probability: dict[str, float]
    identical: bool
    mean_accepted_length: float
    acceptance_by_depth: list[float]
    acceptance_by_drafter: dict[str, float]
    round_ms: dict[str, float]
    changed_share: float


@dataclass
class Contender(Figures):
    name: str
    options: tuple[str, ...]


@dataclass
class Relaxed(Figures):
    ratio: float


@dataclass
class Models:
    target: str
    drafts: list[str]


@dataclass
class Settings:
    temp: float
    seed: int
    max_tokens: int


@dataclass
class BenchReport(Figures):
    """The headline and the groups describe the fastest contender."""

    groups: dict[str, Figures]
    ranking: list[Contender]
    relaxed: Relaxed | None
    command: str
    interrupted: bool
    machine: Environment
    models: Models
    settings: Settings
    cost_ms: dict[str, Curve]
    width_invariant: bool
    peak_memory_bytes: int


def fastest_first(results: Results) -> list[Way]:
    groups = list(results.groups.values())
    return sorted(results.contenders, key=lambda way: -_ratio(groups, way, results.baseline).log)


def figures(results: Results, way: Way, group: str | None = None) -> Figures:
    """Over one group, or over all with each weighing the same."""
    groups = [races for name, races in results.groups.items() if group in (None, name)]
    races = [runs for each in groups for runs in each]
    compared = {"llama.cpp": results.baseline, "plain": results.plain, "speculative": way}
    pairs = (way, results.baseline), (way, results.plain), (results.plain, results.baseline)
    overall, speculation, kernels = (_ratio(groups, *pair) for pair in pairs)
    statistics = [runs[way].reply.statistics for runs in races]
    tokens, rounds = sum(runs[way].tokens for runs in races), sum(each.rounds - 1 for each in statistics)

    def total(name: str) -> Counter[Any]:
        return sum((getattr(each, name) for each in statistics), Counter())

    depths, sources = total("accepted_by_depth"), total("accepted_by_source")
    seconds = zip(Seconds._fields, zip(*(each.seconds for each in statistics)))
    return Figures(
        overall.value,
        overall.interval,
        speculation.value,
        speculation.interval,
        kernels.value,
        kernels.interval,
        prompts=len(races),
        tokens_per_second={
            name: geometric_mean(_speed(races, each) for races in groups) for name, each in compared.items()
        },
        first_token_seconds={
            name: fmean(runs[each].first_token_seconds for runs in races) for name, each in compared.items()
        },
        log_probability={
            name: _log_probability([runs[each] for runs in races]) for name, each in compared.items()
        },
        identical=all(runs[way].reply.token_ids == runs[results.plain].reply.token_ids for runs in races),
        mean_accepted_length=(tokens - len(races)) / rounds,
        acceptance_by_depth=[
            depths[depth] / tried for depth, tried in sorted(total("tried_by_depth").items())
        ],
        acceptance_by_drafter={
            name: sources[name] / count for name, count in total("drafted_by_source").items()
        },
        round_ms={part: 1e3 * sum(each) / rounds for part, each in seconds},
        changed_share=sum(each.changed for each in statistics) / tokens,
    )


def _ratio(groups: list[Races], way: Way, other: Way) -> Ratio:
    return mean_ratio([speed_ratio(_stretches(races, way), _stretches(races, other)) for races in groups])


def _stretches(races: Races, way: Way) -> list[tuple[float, float]]:
    return [stretch for runs in races for stretch in runs[way].stretches()]


def _speed(races: Races, way: Way) -> float:
    tokens, seconds = map(sum, zip(*_stretches(races, way)))
    return float(tokens / seconds)


def _log_probability(runs: list[Run]) -> float:
    """The target's, for each token of its text."""
    return sum(run.log_probability for run in runs) / sum(run.tokens for run in runs)
