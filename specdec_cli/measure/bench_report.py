"""The benchmark's figures, worked out from its timed runs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean

from ..engine.rounds import Seconds
from .environment import Curve, Environment
from .race import Run, Way
from .statistics import Ratio, Stretch, mean_ratio, speed_ratio

type Races = list[dict[Way, Run]]  # For each prompt, the run of every way.


@dataclass
class Results:
    """The ways that race, and their runs so far by group of prompts."""

    baseline: Way  # Plain decoding on llama.cpp's kernels.
    plain: Way  # Plain decoding on ours.
    contenders: list[Way]
    relaxed: Way | None = None
    groups: dict[str, Races] = field(default_factory=dict)

    @property
    def ways(self) -> list[Way]:
        ways = [self.baseline, self.plain, *self.contenders]
        if self.relaxed:
            ways.append(self.relaxed)
        return ways


@dataclass
class Figures:
    """One way of decoding against plain decoding, llama.cpp's and ours. Intervals have 95% confidence."""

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
    """A way's figures for one group, or else for all groups with each weighing the same."""
    groups = [races for name, races in results.groups.items() if group in (None, name)]
    races = [runs for group_races in groups for runs in group_races]
    overall = _ratio(groups, way, results.baseline)
    speculation = _ratio(groups, way, results.plain)
    kernels = _ratio(groups, results.plain, results.baseline)

    speeds = {}
    first_token_seconds = {}
    log_probability = {}
    compared = {"llama.cpp": results.baseline, "plain": results.plain, "speculative": way}
    for name, compared_way in compared.items():
        its_runs = [runs[compared_way] for runs in races]
        speeds[name] = geometric_mean(_speed(group_races, compared_way) for group_races in groups)
        first_token_seconds[name] = fmean(run.first_token_seconds for run in its_runs)
        log_probability[name] = _log_probability(its_runs)

    statistics = [runs[way].reply.statistics for runs in races]
    tokens = sum(runs[way].tokens for runs in races)
    rounds = sum(counts.rounds - 1 for counts in statistics)  # A reply's first round reads its prompt.
    tried_by_depth = _total(counts.tried_by_depth for counts in statistics)
    accepted_by_depth = _total(counts.accepted_by_depth for counts in statistics)
    drafted_by_source = _total(counts.drafted_by_source for counts in statistics)
    accepted_by_source = _total(counts.accepted_by_source for counts in statistics)
    round_ms = {}
    for part in Seconds._fields:
        round_ms[part] = 1e3 * sum(getattr(counts.seconds, part) for counts in statistics) / rounds

    return Figures(
        speedup=overall.value,
        speedup_interval=overall.interval,
        speculation_speedup=speculation.value,
        speculation_speedup_interval=speculation.interval,
        kernel_speedup=kernels.value,
        kernel_speedup_interval=kernels.interval,
        prompts=len(races),
        tokens_per_second=speeds,
        first_token_seconds=first_token_seconds,
        log_probability=log_probability,
        identical=all(runs[way].reply.token_ids == runs[results.plain].reply.token_ids for runs in races),
        mean_accepted_length=(tokens - len(races)) / rounds,
        acceptance_by_depth=[
            accepted_by_depth[depth] / tried for depth, tried in sorted(tried_by_depth.items())
        ],
        acceptance_by_drafter={
            source: accepted_by_source[source] / drafted for source, drafted in drafted_by_source.items()
        },
        round_ms=round_ms,
        changed_share=sum(counts.changed for counts in statistics) / tokens,
    )


def _total[Key](counters: Iterable[Counter[Key]]) -> Counter[Key]:
    return sum(counters, Counter())


def _ratio(groups: list[Races], way: Way, other: Way) -> Ratio:
    return mean_ratio([speed_ratio(_stretches(races, way), _stretches(races, other)) for races in groups])


def _stretches(races: Races, way: Way) -> list[Stretch]:
    return [stretch for runs in races for stretch in runs[way].stretches()]


def _speed(races: Races, way: Way) -> float:
    tokens, seconds = map(sum, zip(*_stretches(races, way)))
    return float(tokens / seconds)


def _log_probability(runs: list[Run]) -> float:
    """The mean log-probability that the target gave to a token of these runs."""
    return sum(run.log_probability for run in runs) / sum(run.tokens for run in runs)
