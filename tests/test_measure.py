"""bench, verify and inspect."""

import re
import shlex

import numpy as np
import pytest

from specdec_cli.engine.costs import Costs
from specdec_cli.engine.rule import TokenRule
from specdec_cli.llama.binding.context import Context
from specdec_cli.llama.cache.branches import Branches
from specdec_cli.llama.first_use.profile import Profile
from specdec_cli.measure import bench, race, verify
from specdec_cli.measure.prompts import read_cases
from specdec_cli.measure.statistics import speed_ratio


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text(
        '{"group": "[a|b]", "prompt": "One"}\n{"prompt": "Two"}\n'
    )
    return path


@pytest.fixture
def virtual_clock(monkeypatch):
    """Passes cost what their width says, so that a benchmark's arithmetic can be checked exactly."""
    now = [0.0]
    decode = Context.decode

    def ticking(self, rows, *arguments):
        now[0] += (1 + 0.01 * len(rows)) * (0.01 if self._model.placement.kernels != "stock" else 0.02)
        return decode(self, rows, *arguments)

    monkeypatch.setattr(Context, "decode", ticking)
    monkeypatch.setattr(race, "perf_counter", lambda: now[0])


def test_plain_against_plain_is_no_difference(specdec, tiny, prompts, virtual_clock):
    report = specdec("bench", "-m", tiny(), "--plain", "--prompts", prompts, "--json").json
    assert report["speculation_speedup"] == pytest.approx(1) and report["speedup"] == pytest.approx(2)
    assert list(report["groups"]) == ["[a|b]", "prompts"] and report["identical"] and report["machine"]["cpu"]


def test_drafts_are_ranked_with_no_draft_among_them(specdec, tiny, counter, prompts, eager, virtual_clock):
    result = specdec(
        "bench", "-m", counter, "-md", tiny(seed=1), "--prompts", prompts, "--relaxed", 0.5, "--json"
    )
    names = [contender["name"] for contender in result.json["ranking"]]
    assert names[0] == "no draft" and len(names) == 2 and result.json["relaxed"]["changed_share"] == 0
    assert result.json["command"] == f"specdec run --target {counter} --draft none"


def test_nothing_carries_over_between_runs_of_one_prompt(specdec, tiny, tmp_path, eager, virtual_clock):
    (path := tmp_path / "same.jsonl").write_text(
        "".join(f'{{"group": {n}, "prompt": "Hi"}}\n' for n in range(3))
    )
    groups = specdec("bench", "-m", tiny(), "--prompts", path, "--json").json["groups"].values()
    assert len({group["mean_accepted_length"] for group in groups}) == 1
    assert len({round(group["first_token_seconds"]["speculative"], 9) for group in groups}) == 1


def test_reports_keep_names_as_text(specdec, tiny, prompts):
    arguments = ("bench", "-m", tiny(), "--prompts", prompts, "-n", 8)
    text = specdec(*arguments).out
    assert "[a|b]" in text and "█" in text
    assert text.splitlines()[1].startswith("  specdec run")
    assert r"| \[a\|b\] |" in specdec(*arguments, "--markdown").out


@pytest.mark.parametrize(
    ("command", "module", "name", "calls"), [("bench", bench, "race", 3), ("verify", verify, "compare", 1)]
)
def test_ctrl_c_prints_the_results_so_far(specdec, tiny, prompts, monkeypatch, command, module, name, calls):
    function = getattr(module, name)
    allowed = iter(range(calls))

    def interrupted(*arguments, **options):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, interrupted)
    result = specdec(command, "-m", tiny(), "--prompts", prompts, "--json")
    assert (
        result.status == 130
        and result.json["interrupted"]
        and result.json.get("prompts", result.json.get("runs")) == 1
    )


def test_an_interval_holds_the_true_ratio_95_times_in_100():
    random = np.random.default_rng(0)
    held = 0
    for _ in range(1000):
        fast, slow = ([(10, base * random.lognormal(0, 0.1)) for _ in range(4)] for base in (1, 2))
        low, high = speed_ratio(fast, slow).interval
        if low <= 2 <= high:
            held += 1
    assert 930 < held < 970


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"prompt": "a"}\n\n{"prompt": "b",}', "line 3: not JSON"),
        ('{"prompt": "a"}\n{"text": "b"}', 'line 2: expected an object whose "prompt"'),
        ("\n \n", "no prompts"),
        ("fine\n" + "x" * 5000, "line 2: the prompt has 5,019 tokens"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_bad_prompt_file_gets_its_line_and_cause(specdec, tiny, tmp_path, command, text, cause):
    (tmp_path / "list").write_text(text)
    assert specdec(command, "-m", tiny(), "--prompts", tmp_path / "list").fails_with(cause)


@pytest.mark.parametrize("text", ['\n{"prompt": "é\u2028"}\n\n{"prompt": "b"}', "é\n\nb\n"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_prompt_lists_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "list").write_text(text, encoding, newline="\r\n")
    assert [case.prompt.strip() for case in read_cases(tmp_path / "list")] == ["é", "b"]


@pytest.fixture
def verified(specdec, tiny, prompts, eager):
    return lambda *options: specdec(
        "verify", "-m", tiny(), "-md", tiny(seed=1), "--prompts", prompts, *options
    )


def test_verify_passes_a_sound_pair(verified):
    result = verified("--json")
    assert (result.status, result.json["identical"], result.json["compared"]) == (0, True, 240)
    assert (
        result.json["distribution"]["passed"]
        and result.json["kernels_against_stock"]["mean_kl_divergence"] < 0.01
    )


def test_verify_catches_a_broken_acceptance_rule(verified, monkeypatch):
    monkeypatch.setattr(TokenRule, "relax", lambda self, logits, picked, guesses: next(iter(guesses), picked))
    result = verified()
    assert (
        result.status == 1
        and "fault: a token was accepted" in result.out
        and result.out.endswith("Failed.\n")
    )


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_verify_catches_a_broken_rollback(verified, monkeypatch, kernels):
    def keeping_any_guess(self, tokens):
        return [self._trunk] * min(len(tokens), self.trunk_guesses)

    monkeypatch.setattr(Branches, "path", keeping_any_guess)
    result = verified("--json", "--kernels", kernels)
    assert result.status == 1 and {found["kind"] for found in result.json["divergences"]} == {"fault"}


def test_verify_catches_a_biased_sampler(verified, monkeypatch):
    noise = TokenRule.noise
    monkeypatch.setattr(TokenRule, "noise", lambda *arguments: 0.6 * noise(*arguments))
    result = verified("--json")
    assert (result.status, result.json["identical"], result.json["distribution"]["passed"]) == (
        1,
        True,
        False,
    )


def test_verify_calls_a_near_tie_on_stock_kernels_rounding(specdec, real, prompts):
    flat = ("--temp", 1000, "--top-k", 300, "--top-p", 1, "--min-p", 0)  # so that near-ties are common
    arguments = (
        "verify",
        "-m",
        real("Q4_K_M"),
        "--kernels",
        "stock",
        "--prompts",
        prompts,
        "-n",
        60,
        "--json",
    )
    result = specdec(*arguments, *flat, "--seeds", 2)
    if result.json["width_invariant"]:
        pytest.skip("llama.cpp's kernels for this CPU round alike at every width")
    assert result.status == 0 and {found["kind"] for found in result.json["divergences"]} == {"rounding"}


def test_verify_forces_guesses_where_none_would_pay(specdec, tiny, prompts, monkeypatch):
    monkeypatch.setattr(Profile, "costs", lambda *_: Costs({1: 1.0, 32: 99.0}))
    assert specdec("run", "-m", tiny(), "One", "-n", 40, "--json").json["drafted"] == 0
    arguments = ("verify", "-m", tiny(), "--prompts", prompts, "--seeds", 0)
    report = specdec(*arguments, "--json").json
    assert report["identical"] and report["accepted"] > 20 and report["rejected"] > 10
    assert re.search(r"Identical: .* \d+ guesses accepted and \d+\srejected", specdec(*arguments).out)


def test_verify_fails_if_no_guess_could_be_made(specdec, tiny, prompts):
    result = specdec("verify", "-m", tiny(), "--prompts", prompts, "-n", 1)
    assert result.status == 1 and "Identical" not in result.out and "nothing was verified" in result.err


def test_bench_fails_if_there_is_no_decoding_to_time(specdec, tiny, prompts):
    result = specdec("bench", "-m", tiny(), "--prompts", prompts, "-n", 1)
    assert result.status == 1 and "no decoding to time; raise --max-tokens" in result.err


def test_every_list_of_prompts_is_used(specdec, tiny, prompts):
    arguments = ("--prompts", prompts, "--prompts", prompts, "--seeds", 0, "-n", 8, "--json")
    assert specdec("verify", "-m", tiny(), *arguments).json["runs"] == 4


def test_verify_prices_relaxed_acceptance(verified):
    report = verified("--relaxed", 0.01, "--json").json
    logs = report["relaxed"]["log_probability"]
    assert report["promise_kept"] and {found["kind"] for found in report["divergences"]} == {"relaxed"}
    assert report["relaxed"]["changed_share"] > 0 and logs["speculative"] < logs["plain"]


def test_inspect_describes_a_pair(specdec, tiny):
    arguments = ("inspect", "-m", tiny("mamba"), "-md", tiny())
    report = specdec(*arguments, "--json").json
    assert (report["compatible"], report["width_invariant"], report["rollback"]) == (True, True, "checkpoint")
    assert report["cost_ms"]["1"] > 0 and "undone by a checkpoint" in specdec(*arguments, "--details").out


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("bench", "specdec decodes at"),
        ("verify", "Speculation changed no token."),
        ("inspect", "This pair works"),
    ],
)
def test_a_report_opens_with_its_verdict_and_fits_80_columns(specdec, tiny, prompts, eager, command, verdict):
    arguments = [command, "-m", tiny(), "-md", tiny(blur=0.1)]
    if command != "inspect":
        arguments += ["--prompts", prompts]
    brief = specdec(*arguments).out
    detailed = specdec(*arguments, "--details").out
    assert brief.startswith(verdict) and len(brief) < len(detailed)
    assert [line for line in (brief + detailed).splitlines() if len(line) > 80 and "tiny-" not in line] == []
    if command == "verify":
        assert brief.endswith("\nPassed.\n") and "chi-square" in detailed and "chi-square" not in brief
    else:
        typed = shlex.split(re.search(r"specdec run(.*\\\n)*.*", brief)[0].replace("\\\n", ""))
        assert specdec(*typed[1:], "-n", 2, "Go").status == 0
