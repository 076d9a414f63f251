"""From timed runs to the benchmark's figures."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean
from typing import Any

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


def summarise(results: Results) -> dict[str, Any]:
    """The headline and the groups describe the fastest contender. Overall figures weigh groups equally."""
    groups = list(results.groups.values())
    ranked = sorted(results.contenders, key=lambda way: -_ratio(groups, way, results.baseline).log)
    report = _figures(groups, ranked[0], results)
    report["groups"] = {name: _figures([races], ranked[0], results) for name, races in results.groups.items()}
    report["ranking"] = [
        {"name": way.name, "options": way.options} | _figures(groups, way, results) for way in ranked
    ]
    if results.relaxed:
        report["relaxed"] = {"ratio": results.relaxed.relaxed} | _figures(groups, results.relaxed, results)
    return report


def _figures(groups: list[Races], way: Way, results: Results) -> dict[str, Any]:
    races = [runs for group in groups for runs in group]
    compared = {"llama.cpp": results.baseline, "plain": results.plain, "speculative": way}
    ratios = {
        "speedup": _ratio(groups, way, results.baseline),
        "speculation_speedup": _ratio(groups, way, results.plain),
        "kernel_speedup": _ratio(groups, results.plain, results.baseline),
    }
    return {
        **{name: ratio.value for name, ratio in ratios.items()},
        **{f"{name}_interval": ratio.interval for name, ratio in ratios.items()},
        "prompts": len(races),
        "tokens_per_second": {
            name: geometric_mean(_speed(group, each) for group in groups) for name, each in compared.items()
        },
        "first_token_seconds": {
            name: fmean(runs[each].first_token_seconds for runs in races) for name, each in compared.items()
        },
        "log_probability": {
            name: _log_probability([runs[each] for runs in races]) for name, each in compared.items()
        },
        "identical": all(runs[way].reply.token_ids == runs[results.plain].reply.token_ids for runs in races),
        **_acceptance([runs[way] for runs in races]),
    }


def _acceptance(runs: list[Run]) -> dict[str, Any]:
    statistics = [run.reply.statistics for run in runs]
    rounds = sum(each.rounds - 1 for each in statistics)

    def total(name: str) -> Counter[Any]:
        return sum((getattr(each, name) for each in statistics), Counter())

    depths, sources = total("accepted_by_depth"), total("accepted_by_source")
    return {
        "mean_accepted_length": sum(run.tokens - 1 for run in runs) / rounds,
        "acceptance_by_depth": [
            depths[depth] / tried for depth, tried in sorted(total("tried_by_depth").items())
        ],
        "acceptance_by_drafter": {
            source: sources[source] / count for source, count in total("drafted_by_source").items()
        },
        "round_ms": {
            part: 1e3 * sum(each.seconds[part] for each in statistics) / rounds
            for part in statistics[0].seconds
        },
        "changed_share": sum(each.changed for each in statistics) / sum(run.tokens for run in runs),
    }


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
