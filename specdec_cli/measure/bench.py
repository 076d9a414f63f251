"""`specdec bench`: llama.cpp's plain decoding, ours, and each way of speculating, on the same prompts."""

import contextlib
from dataclasses import dataclass, replace
from time import perf_counter

from ..api.request import Request
from ..api.session import Session
from ..base import machine
from ..base.errors import SpecdecError
from ..base.reporting import Reporter
from ..base.wording import Option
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
_SUITE_SECONDS = 100  # The built-in suite covers every group once, and then goes on until this time is up.
_LONG_PROMPT = 600  # Past this many characters, llama.cpp is often faster without flash attention.
_WARM_UP_TOKENS = 6
NO_DRAFT = "no draft"


@dataclass
class Benchmark:
    target: ModelFile
    drafts: list[ModelFile]
    setup: Setup
    request: Request
    reporter: Reporter
    plain_only: bool = False  # Whether to race plain against plain, which must show no difference.

    def run(self, cases: list[Case], timed: bool) -> BenchReport:
        """Time every way on the prompts. If `timed`, stop early once the suite's time is up.

        After Ctrl-C, the report covers the prompts that were finished, and says `interrupted`.
        """
        for draft in self.drafts:
            check_draft(draft, self.target)
        with contextlib.ExitStack() as stack:
            contenders = self._contenders(stack, self.setup)
            check_cases(cases, Session(contenders[0].target, None), self.request)
            self.reporter.progress("Warming up")
            warm_up = replace(self.request, max_tokens=_WARM_UP_TOKENS)
            longest = max(cases, key=lambda case: case.characters)
            race(contenders[-1:], longest.prompt, warm_up)
            peak_memory = machine.peak_memory()  # It is read before the rivals add to it.
            results = self._with_rivals(stack, contenders)
            race(results.ways, "Hello.", warm_up)
            interrupted = self._measure(results, cases, timed)
        return self._report(results, peak_memory, interrupted)

    def _report(self, results: Results, peak_memory: int, interrupted: bool) -> BenchReport:
        target = results.plain.target
        ranking = fastest_first(results)
        fastest = ranking[0]
        options = list(fastest.options)
        if self.setup.kernels == STOCK:
            options += ["--kernels", STOCK]
        relaxed = None
        if results.relaxed:
            relaxed = Relaxed(**vars(figures(results, results.relaxed)), ratio=results.relaxed.relaxed or 1)
        return BenchReport(
            **vars(figures(results, fastest)),
            groups={name: figures(results, fastest, name) for name in results.groups},
            ranking=[
                Contender(**vars(figures(results, way)), name=way.name, options=way.options)
                for way in ranking
            ],
            relaxed=relaxed,
            command=run_command(self.target, *options, setup=self.setup),
            interrupted=interrupted,
            machine=describe_machine(target),
            models=Models(self.target.path.name, [draft.path.name for draft in self.drafts]),
            settings=Settings(**{name: getattr(self.request, name) for name in vars(DEFAULTS)}),
            cost_ms={"llama.cpp": cost_ms(results.baseline.target), "specdec": cost_ms(target)},
            width_invariant=target.profile.width_invariant,
            peak_memory_bytes=peak_memory,
        )

    def _contenders(self, stack: contextlib.ExitStack, setup: Setup) -> list[Way]:
        """Load the ways that are ranked: one with no draft, and one for each draft."""
        target, _ = stack.enter_context(load_pair(self.target, None, setup, self.reporter))
        if self.plain_only:
            ways = [Way("plain again", target, plain=True, options=("--plain",))]
            _stop_repacking(ways)
            return ways
        ways = [Way(NO_DRAFT, target, options=("--draft", "none"))]
        file_names = [draft.path.name for draft in self.drafts]
        for number, draft in enumerate(self.drafts, 1):
            if draft.is_head_only:
                pair = stack.enter_context(load_pair(self.target, Draft(draft), setup, self.reporter))
            else:
                pair = target, stack.enter_context(load(draft, draft_setup(draft, setup), self.reporter))
            name = draft.path.name
            if file_names.count(name) > 1:
                name += f" ({number})"
            ways.append(Way(name, *pair, options=("--draft", name_of(draft.path))))
        _stop_repacking(ways)
        return ways

    def _with_rivals(self, stack: contextlib.ExitStack, contenders: list[Way]) -> Results:
        """Add the ways that the contenders are measured against."""
        target = contenders[0].target
        ratio = self.request.relaxed
        relaxed = replace(contenders[-1], name="relaxed", relaxed=ratio) if ratio else None
        stock = target
        if target.profile.kernels != STOCK:
            stock = stack.enter_context(load(self.target, replace(self.setup, kernels=STOCK), self.reporter))
        if target.model.placement.gpu_layers and not self.plain_only:
            contenders = contenders + [
                replace(way, name=f"{way.name} on the CPU", options=(*way.options, "--gpu-layers", "0"))
                for way in self._contenders(stack, replace(self.setup, gpu_layers=0))
            ]
        baseline = Way("llama.cpp", stock, plain=True)
        plain = Way("plain", target, plain=True)
        return Results(baseline, plain, contenders, relaxed)

    def _measure(self, results: Results, cases: list[Case], timed: bool) -> bool:
        """Add a race on each prompt to the results. Return whether Ctrl-C cut that short."""
        started = perf_counter()
        groups = {case.group for case in cases}
        baseline = results.baseline
        model = baseline.target.model.placed(flash_attention=False)
        without_flash = replace(baseline, target=replace(baseline.target, model=model))
        try:
            for index, case in enumerate(cases):
                projected = (perf_counter() - started) * (index + 1) / max(index, 1)
                if timed and index >= len(groups) and projected > _SUITE_SECONDS:
                    break
                self.reporter.long_progress(f"Timing {case.group}", index, len(cases))
                rivals = [without_flash] if case.characters > _LONG_PROMPT else []
                runs = race([*results.ways, *rivals], case.prompt, self.request, first=index)
                baseline_runs = [runs.pop(way) for way in (baseline, *rivals)]
                runs[baseline] = max(baseline_runs, key=lambda run: run.speed)
                if all(run.tokens > 1 for run in runs.values()):
                    results.groups.setdefault(case.group, []).append(runs)
        except KeyboardInterrupt:
            if not results.groups:
                raise
            return True
        if not results.groups:
            cause = "every answer was a single token, so there is no decoding to time"
            raise SpecdecError(cause, t"raise {Option('max_tokens')}")
        return False


def _stop_repacking(ways: list[Way]) -> None:
    """A fresh command starts with no repacked weights but those in the cache folder, and so must each run."""
    for way in ways:
        for loaded in (way.target, way.draft):
            if loaded and loaded.model.repacker:
                loaded.model.repacker.stop()
