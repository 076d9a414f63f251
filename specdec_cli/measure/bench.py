"""`specdec bench`: llama.cpp's plain decoding, ours, and each way of speculating, on the same prompts."""

import contextlib
import shlex
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from .. import machine
from ..errors import SpecdecError
from ..fitting import Setup
from ..llama.model import STOCK
from ..models.file import ModelFile
from ..pair import Loaded, check_draft, load, load_draft, load_pair
from ..reporting import Reporter
from ..session import Session
from .bench_report import Results, summarise
from .environment import cost_ms, describe_machine
from .prompts import Case, check_cases
from .race import Way, race

DEFAULT_TOKENS = 48
_SUITE_SECONDS = 100  # the built-in suite covers every group, then goes on while this lasts
_LONG_PROMPT = 600  # characters; past them llama.cpp is often faster without flash attention, so both race
NO_DRAFT = "no draft"


@dataclass
class Benchmark:
    target: ModelFile
    drafts: list[ModelFile]
    setup: Setup
    request: dict[str, Any]
    reporter: Reporter
    plain_only: bool = False  # race plain against plain, which must show no difference
    relaxed: float | None = None
    _options: dict[Way, list[str]] = field(default_factory=dict)  # what selects each contender in `run`

    def run(self, cases: list[Case], timed: bool) -> dict[str, Any]:
        """After Ctrl-C, the report covers the prompts that were finished, and says `interrupted`."""
        for draft in self.drafts:
            check_draft(draft, self.target)
        with contextlib.ExitStack() as stack:
            target = self._enter_contenders(stack, self.setup, "")
            check_cases(cases, Session(target, None), self.request)
            self.reporter.progress("Warming up")
            brief = self.request | {"max_tokens": 6}
            longest = max(cases, key=lambda case: len(case.prompt))
            race([*self._options][-1:], longest.prompt, brief)
            peak = machine.peak_memory()  # before the rivals are loaded
            if target.model.placement.gpu_layers and not self.plain_only:
                self._enter_contenders(stack, replace(self.setup, gpu_layers=0), " on the CPU")
            stock = target
            if target.profile.kernels != STOCK:
                stock = stack.enter_context(
                    load(self.target, replace(self.setup, kernels=STOCK), self.reporter)
                )
            results = Results(
                Way("llama.cpp", stock, plain=True), Way("plain", target, plain=True), [*self._options]
            )
            if self.relaxed:
                results.relaxed = replace(
                    results.contenders[len(self.drafts) * (not self.plain_only)],
                    name="relaxed",
                    relaxed=self.relaxed,
                )
            race(results.ways, "Hello.", brief)
            interrupted = self._measure(results, cases, timed)
            report = summarise(results)
            best = results.contenders[
                [way.name for way in results.contenders].index(report["ranking"][0]["name"])
            ]
            options = self._options[best] + ["--kernels", "stock"] * (self.setup.kernels == STOCK)
            return report | {
                "command": shlex.join(["specdec", "run", "--target", str(self.target.path), *options]),
                "interrupted": interrupted,
                "machine": describe_machine(target),
                "models": {
                    "target": self.target.path.name,
                    "drafts": [draft.path.name for draft in self.drafts],
                },
                "settings": {name: self.request[name] for name in ("temp", "seed", "max_tokens")},
                "cost_ms": {"llama.cpp": cost_ms(stock), "specdec": cost_ms(target)},
                "width_invariant": target.profile.width_invariant,
                "peak_memory_bytes": peak,
            }

    def _enter_contenders(self, stack: contextlib.ExitStack, setup: Setup, place: str) -> Loaded:
        target, _ = stack.enter_context(load_pair(self.target, None, setup, self.reporter))
        options = ["--gpu-layers", "0"] if place else []
        if self.plain_only:
            self._options[Way("plain again", target, plain=True)] = ["--plain"]
            return target
        self._options[Way(NO_DRAFT + place, target)] = options
        for number, draft in enumerate(self.drafts, 1):
            if draft.is_head_only:
                pair = stack.enter_context(load_pair(self.target, draft, setup, self.reporter))
            else:
                pair = target, stack.enter_context(load_draft(draft, target, setup, self.reporter))
            repeated = [each.path.name for each in self.drafts].count(draft.path.name) > 1
            name = draft.path.name + f" ({number})" * repeated + place
            self._options[Way(name, *pair)] = ["--draft", str(draft.path), *options]
        return target

    def _measure(self, results: Results, cases: list[Case], timed: bool) -> bool:
        started, groups = perf_counter(), {case.group for case in cases}
        baseline = results.baseline
        unfused = replace(
            baseline, target=replace(baseline.target, model=baseline.target.model.without_flash_attention())
        )
        try:
            for index, case in enumerate(cases):
                if (
                    timed
                    and index >= len(groups)
                    and (perf_counter() - started) * (index + 1) / index > _SUITE_SECONDS
                ):
                    break
                self.reporter.progress(f"Timing {case.group}", index, len(cases))
                rivals = [unfused] * (len(case.prompt) > _LONG_PROMPT)
                runs = race([*results.ways, *rivals], case.prompt, self.request, first=index)
                runs[baseline] = max(map(runs.pop, [baseline, *rivals]), key=lambda run: run.speed)
                if all(run.tokens > 1 for run in runs.values()):
                    results.groups.setdefault(case.group, []).append(runs)
        except KeyboardInterrupt:
            if not results.groups:
                raise
            return True
        if not results.groups:
            raise SpecdecError("every answer was a single token, so there is no decoding to time; raise -n")
        return False
