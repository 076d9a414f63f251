"""`specdec bench`: llama.cpp's plain decoding, ours, and each way of speculating, on the same prompts."""

import contextlib
from dataclasses import dataclass, replace
from time import perf_counter

from ..api.request import Request
from ..api.session import Session
from ..base import machine
from ..base.errors import SpecdecError
from ..base.reporting import Reporter
from ..llama.binding.model import STOCK
from ..loading.finding import Draft, check_draft, run_command
from ..loading.fitting import Setup
from ..loading.pair import load, load_pair
from ..loading.preparing import draft_setup
from ..models.discovery import name_of
from ..models.file import ModelFile
from .bench_report import BenchReport, Contender, Models, Relaxed, Results, Settings, fastest_first, figures
from .environment import cost_ms, describe_machine
from .prompts import Case, check_cases
from .race import Way, race

DEFAULTS = Settings(temp=0.0, seed=0, max_tokens=48)
_SUITE_SECONDS = 100  # the built-in suite covers every group, then goes on while this lasts
_LONG_PROMPT = 600  # characters; past them llama.cpp is often faster without flash attention, so both race
NO_DRAFT = "no draft"


@dataclass
class Benchmark:
    target: ModelFile
    drafts: list[ModelFile]
    setup: Setup
    request: Request
    reporter: Reporter
    plain_only: bool = False  # race plain against plain, which must show no difference

    def run(self, cases: list[Case], timed: bool) -> BenchReport:
        """After Ctrl-C, the report covers the prompts that were finished, and says `interrupted`."""
        for draft in self.drafts:
            check_draft(draft, self.target)
        with contextlib.ExitStack() as stack:
            contenders = self._contenders(stack, self.setup)
            target, brief = contenders[0].target, replace(self.request, max_tokens=6)
            check_cases(cases, Session(target, None), self.request)
            self.reporter.progress("Warming up")
            race(contenders[-1:], max(cases, key=lambda case: case.characters).prompt, brief)
            peak = machine.peak_memory()  # before the rivals are loaded
            results = self._with_rivals(stack, contenders)
            race(results.ways, "Hello.", brief)
            for loaded in (each for way in results.ways for each in (way.target, way.draft)):
                if loaded and loaded.model.repacker:
                    loaded.model.repacker.settle()
            interrupted = self._measure(results, cases, timed)
        ranking, relaxed = fastest_first(results), results.relaxed
        options = [*ranking[0].options, *["--kernels", STOCK] * (self.setup.kernels == STOCK)]
        return BenchReport(
            **vars(figures(results, ranking[0])),
            groups={name: figures(results, ranking[0], name) for name in results.groups},
            ranking=[
                Contender(**vars(figures(results, way)), name=way.name, options=way.options)
                for way in ranking
            ],
            relaxed=Relaxed(**vars(figures(results, relaxed)), ratio=relaxed.relaxed or 1)
            if relaxed
            else None,
            command=run_command(self.target, *options, setup=self.setup),
            interrupted=interrupted,
            machine=describe_machine(target),
            models=Models(self.target.path.name, [each.path.name for each in self.drafts]),
            settings=Settings(**{name: getattr(self.request, name) for name in vars(DEFAULTS)}),
            cost_ms={"llama.cpp": cost_ms(results.baseline.target), "specdec": cost_ms(target)},
            width_invariant=target.profile.width_invariant,
            peak_memory_bytes=peak,
        )

    def _contenders(self, stack: contextlib.ExitStack, setup: Setup) -> list[Way]:
        target, _ = stack.enter_context(load_pair(self.target, None, setup, self.reporter))
        if self.plain_only:
            return [Way("plain again", target, plain=True, options=("--plain",))]
        ways = [Way(NO_DRAFT, target, options=("--draft", "none"))]
        for number, draft in enumerate(self.drafts, 1):
            if draft.is_head_only:
                pair = stack.enter_context(load_pair(self.target, Draft(draft), setup, self.reporter))
            else:
                pair = target, stack.enter_context(load(draft, draft_setup(draft, setup), self.reporter))
            repeated = [each.path.name for each in self.drafts].count(draft.path.name) > 1
            name = f"{draft.path.name} ({number})" if repeated else draft.path.name
            ways.append(Way(name, *pair, options=("--draft", name_of(draft.path))))
        return ways

    def _with_rivals(self, stack: contextlib.ExitStack, contenders: list[Way]) -> Results:
        target = stock = contenders[0].target
        ratio = self.request.relaxed
        relaxed = replace(contenders[-1], name="relaxed", relaxed=ratio) if ratio else None
        if target.profile.kernels != STOCK:
            stock = stack.enter_context(load(self.target, replace(self.setup, kernels=STOCK), self.reporter))
        if target.model.placement.gpu_layers and not self.plain_only:
            contenders = contenders + [
                replace(way, name=f"{way.name} on the CPU", options=(*way.options, "--gpu-layers", "0"))
                for way in self._contenders(stack, replace(self.setup, gpu_layers=0))
            ]
        return Results(
            Way("llama.cpp", stock, plain=True), Way("plain", target, plain=True), contenders, relaxed
        )

    def _measure(self, results: Results, cases: list[Case], timed: bool) -> bool:
        started, groups = perf_counter(), {case.group for case in cases}
        baseline = results.baseline
        model = baseline.target.model.placed(flash_attention=False)
        unfused = replace(baseline, target=replace(baseline.target, model=model))
        try:
            for index, case in enumerate(cases):
                projected = (perf_counter() - started) * (index + 1) / max(index, 1)
                if timed and index >= len(groups) and projected > _SUITE_SECONDS:
                    break
                self.reporter.long_progress(f"Timing {case.group}", index, len(cases))
                rivals = [unfused] * (case.characters > _LONG_PROMPT)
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
