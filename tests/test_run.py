"""`specdec run`, as a user calls it."""

import json
import re

import pytest
from tiny_models import CYCLE

from specdec_cli import SpecdecError
from specdec_cli.base import machine
from specdec_cli.llama.binding import hooking, library
from specdec_cli.llama.binding.model import Model
from specdec_cli.llama.first_use.profile import Profile
from specdec_cli.loading import pair

COUNT = CYCLE.decode()
NUMERIC_OPTIONS = (
    "--temp --top-k --top-p --min-p --repeat-penalty --presence-penalty --frequency-penalty "
    "--seed -n -c -t -ngl --relaxed"
)
RUN_KEYS = (
    "text token_ids finish_reason seed prompt_tokens load_seconds prefill_seconds decode_seconds "
    "rounds drafted accepted lossless width_invariant kernels"
)


@pytest.fixture
def count(specdec, counter, eager):
    """Run the counting model with itself as draft, so that long guesses are accepted."""
    return lambda *arguments, **options: specdec("run", "-m", counter, "-md", counter, *arguments, **options)


def test_stdout_is_the_answer_alone_and_the_seed_is_reported(count):
    result = count("Go")
    assert (result.status, result.out) == (0, COUNT + "\n")
    assert re.search(r"94 tokens .* seed \d+", result.err)


def test_json_has_the_promised_keys(count):
    record = count("Go", "--json", "--seed", 7).json
    assert record.keys() >= set(RUN_KEYS.split())
    assert (record["text"], record["token_ids"], record["finish_reason"]) == (COUNT, list(CYCLE), "eos")
    assert record["seed"] == 7 and record["lossless"] and record["width_invariant"] and record["rounds"] < 20


@pytest.mark.parametrize(
    ("options", "text", "tokens", "reason"),
    [
        (["-n", 1], "!", 1, "length"),
        (["-n", 5], COUNT[:5], 5, "length"),
        (["--stop", "+,-", "--stop", "z"], COUNT[:10], 13, "stop"),
        (["--stop", "!"], "", 1, "stop"),
        (["--stop", "%&x", "-n", 6], COUNT[:6], 6, "length"),
        (["-c", 30], COUNT[:9], 9, "context"),
        ([], COUNT, 94, "eos"),
    ],
)
def test_an_ending_inside_an_accepted_draft_is_exact(count, options, text, tokens, reason):
    result = count("Go", "--json", *options)
    record = result.json
    assert (record["text"], len(record["token_ids"]), record["finish_reason"]) == (text, tokens, reason)
    assert record["accepted"] < tokens and 0 <= record["accepted"] + record["rounds"] - tokens <= 1
    assert ("context is full" in result.err) == (reason == "context")


def test_a_random_seed_differs_and_repeats_its_text(specdec, tiny):
    first, second = (specdec("run", "-m", tiny(), "Hi", "-n", 30, "--json").json for _ in range(2))
    again = specdec("run", "-m", tiny(), "Hi", "-n", 30, "--json", "--plain", "--seed", first["seed"]).json
    assert first["token_ids"] == again["token_ids"] != second["token_ids"]


def test_the_ggufs_sampling_keys_are_defaults(specdec, tiny):
    def ids(path, *options):
        return specdec("run", "-m", path, "Hi", "-n", 30, "--json", *options).json["token_ids"]

    cold = tiny(**{"general.sampling.temp": 0.0, "general.sampling.top_p": 7.0})
    assert ids(cold) == ids(tiny(), "--temp", 0) != ids(cold, "--temp", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_and_pipes_come_before_the_prompt_however_they_were_saved(
    specdec, tiny, tmp_path, encoding, newline
):
    def ids(*arguments, **options):
        return specdec("run", "-m", tiny(), "--temp", 0, "-n", 8, "--json", *arguments, **options).json[
            "token_ids"
        ]

    path = tmp_path / "mes données.txt"
    path.write_bytes("café\nau lait\n".replace("\n", newline).encode(encoding))
    expected = ids("café\nau lait\n\nSum up")
    assert ids("Sum up", "-f", path) == ids("Sum up", stdin=path.read_bytes()) == expected
    assert ids("Sum up", "--no-stdin", stdin=path.read_bytes()) != expected


@pytest.mark.parametrize(
    ("arguments", "stdin", "phrases"),
    [
        ([], b" \n", ["empty"]),
        (["x"], "one\ncafé".encode("cp1252"), ["0xE9", "line 2", "legacy code page"]),
        (["caf\udce9"], b"", ["0xE9"]),
        (["x"], b"ab\0cdefg", ["binary"]),
        (["x"], b"y\n" * (9 << 20), ["16 MiB"]),
        (["x" * 3000], b"", ["3,019", "2,048"]),
        (["x"], b"y " * 500_000, ["over", "2,048"]),
        (["x" * 100, "-c", 64], b"", ["119", "64", "--ctx"]),
        (["x", "-f", "absent.txt"], b"", ["absent.txt", "No such file"]),
        (["x", "--stop", ""], b"", ["stop string"]),
        (["x", "--raw", "--system", "y"], b"", ["raw"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_gets_one_line(specdec, tiny, arguments, stdin, phrases):
    assert specdec("run", "-m", tiny(), *arguments, stdin=stdin).fails_with(*phrases)


@pytest.mark.parametrize("value", ["nan", "-2000", "1e30", "inf", str(10**30)])
@pytest.mark.parametrize("option", NUMERIC_OPTIONS.split())
def test_values_past_their_limits_are_usage_errors(specdec, option, value):
    assert specdec("run", "x", option, value).fails_with(option, status=2)


@pytest.mark.parametrize(
    "options",
    [
        "--temp 1000 --top-k -1 --top-p 1 --min-p 0 --repeat-penalty 0.001 --presence-penalty -1000",
        "--temp 1e-320 --top-k 2147483647 --top-p 0 --min-p 1 --repeat-penalty 1000 --frequency-penalty 1000",
        "--seed 18446744073709551615 --relaxed 0.001 -ngl -1 -t 16",
        "--raw -c 2",
    ],
)
def test_values_at_their_limits_work(specdec, tiny, options):
    assert specdec("run", "-m", tiny(), "x", "-n", 4, "--json", *options.split()).json["token_ids"]


def test_escape_codes_are_verbatim_in_a_pipe(specdec, tiny):
    assert specdec("run", "-m", tiny(says=b"\x1b[bold]\r\t"), "Go").out == "\x1b[bold]\r\t\n"


def test_a_character_cut_by_the_limit_is_dropped(specdec, tiny):
    path = tiny(says="aé🙂".encode())
    assert [specdec("run", "-m", path, "Go", "-n", limit).out for limit in (2, 3, 6, 7)] == [
        "a\n",
        "aé\n",
        "aé\n",
        "aé🙂\n",
    ]


def test_trace_and_explain_show_rejected_guesses(specdec, tiny, counter, eager, tmp_path):
    swapped, trace = tiny(says=CYCLE.replace(b"KL", b"LK")), tmp_path / "trace.jsonl"
    result = specdec("run", "-m", counter, "-md", swapped, "Go", "--explain", "--trace", trace)
    assert result.out == COUNT + "\n" and re.search(r"J~~LK.*?~~K", result.err)
    rounds = [json.loads(line) for line in trace.read_text().splitlines()]
    assert [pick["token"] for each in rounds for pick in each["picks"]][:-1] == list(CYCLE)
    verdicts = {
        (guess["text"], guess["source"], guess["verdict"]) for each in rounds for guess in each["guesses"]
    }
    assert verdicts >= {("J", "draft", "accepted"), ("L", "draft", "rejected"), ("K", "draft", "unreached")}


def test_relaxed_runs_are_marked_lossy(specdec, tiny, eager):
    arguments = ("run", "-m", tiny(), "-md", tiny(seed=1), "Hi", "-n", 60, "--seed", 1, "--relaxed", 0.01)
    record = specdec(*arguments, "--json").json
    assert not record["lossless"] and record["changed"] > 0
    assert f"Lossy: {record['changed']} tokens" in specdec(*arguments).err


@pytest.mark.parametrize("useless", [True, False])
def test_the_summary_says_when_the_draft_did_not_help(specdec, tiny, eager, monkeypatch, useless):
    monkeypatch.setattr(Profile, "token_seconds", 1e-9 if useless else 1e3)
    result = specdec("run", "-m", tiny(), "-md", tiny(seed=int(useless)), "Hi", "-n", 30, "--seed", 1)
    assert ("draft did not help here" in result.err) == useless and "left out" not in result.err


def test_a_draft_as_slow_as_its_target_is_left_out(specdec, tiny):
    assert "it is left out" in specdec("run", "-m", tiny(), "-md", tiny(), "Hi", "-n", 3).err


def test_a_draft_with_a_short_context_drops_out(specdec, tiny, counter, eager):
    record = specdec("run", "-m", counter, "-md", tiny(says=CYCLE, context=60), "Go", "--json").json
    assert record["text"] == COUNT and 20 < record["accepted_by_source"]["draft"] <= 40


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_vocabularies_that_differ_by_padding_or_a_name_work(specdec, tiny, eager, padded):
    sibling = tiny(padding=40, rename=lambda tokens: [token.replace("<think>", "<idea>") for token in tokens])
    target, draft = (sibling, tiny()) if padded == "target" else (tiny(), sibling)
    arguments = ("run", "-m", target, "Hi", "-n", 200, "--seed", 1, "--temp", 2, "--json")
    record = specdec(*arguments, "-md", draft).json
    assert record["drafted"] and record["token_ids"] == specdec(*arguments, "--plain").json["token_ids"]
    assert (max(record["token_ids"]) > 261) == (padded == "target")


def test_too_little_memory_drops_the_draft_then_warns_then_refuses(specdec, count, counter, monkeypatch):
    needed = specdec("inspect", "-m", counter, "-md", "none", "--json").json["memory_needed_bytes"]

    def with_memory(spare):
        monkeypatch.setattr(machine, "available_memory", lambda: needed + spare)
        return count("Go", "-n", 3)

    assert "Dropping the draft" in (result := with_memory(100_000)).err and "from disk" not in result.err
    assert "from disk" in (result := with_memory(-100_000)).err and result.out == COUNT[:3] + "\n"
    assert with_memory(200_000_000 - needed).fails_with("besides its weights", "200 MB is free")


@pytest.mark.parametrize("failing", ["target", "draft"])
def test_if_one_of_a_pair_does_not_load_the_other_is_closed(specdec, tiny, eager, monkeypatch, failing):
    paths, opened = {"target": tiny(), "draft": tiny(seed=1)}, []

    def open_model(shards, *arguments, **options):
        if str(shards[0]) == paths[failing]:
            raise SpecdecError(f"no {failing}")
        opened.append(Model(shards, *arguments, **options))
        return opened[-1]

    monkeypatch.setattr(pair, "Model", open_model)
    assert specdec("run", "-m", paths["target"], "-md", paths["draft"], "Go").fails_with(f"no {failing}")
    assert [each.handle for each in opened] == [None]


def test_another_release_runs_on_stock_kernels(count, monkeypatch):
    monkeypatch.setattr(hooking, "RELEASE", "0.3.1")
    result = count("Go", "--json")
    assert (result.json["kernels"], result.json["text"]) == ("stock", COUNT) and "0.3.1" in result.err


def test_llama_cpps_log_is_silent_unless_asked_for(count, monkeypatch):
    monkeypatch.setattr(library.log, "listener", None)
    assert "llama_model_loader" not in count("Go").err
    assert "llama_model_loader" in count("Go", "--verbose").err
