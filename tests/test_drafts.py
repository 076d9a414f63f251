"""Drafts with other vocabularies, drafts that are chosen unasked, and drafts after long texts."""

import shutil

import pytest
from tiny_models import CYCLE, write_model

from specdec_cli import open_session
from specdec_cli.base.errors import CheckKilled, SpecdecError
from specdec_cli.llama.first_use.profile import Profile
from specdec_cli.loading import preparing
from specdec_cli.models import choice
from specdec_cli.models.file import read_model_file

COUNT = CYCLE.decode()


def speaker(tiny, style):
    """A model that counts in tokens of its own: single bytes, or other ids with some pairs among them."""
    if style == "bytes":
        return tiny(says=CYCLE)
    pairs = tuple(COUNT[start : start + 2] for start in range(0, len(COUNT), 8))
    return tiny(says=COUNT, words=pairs, sentencepiece=style == "sentencepiece", shift=7)


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        ("bytes", "pairs"),
        ("pairs", "bytes"),
        ("bytes", "sentencepiece"),
        ("sentencepiece", "bytes"),
        ("pairs", "sentencepiece"),
    ],
)
@pytest.mark.parametrize(
    "options", [{"temp": 0}, {"seed": 1}, {"grammar": "root ::= [!-~]+", "seed": 1}], ids=str
)
def test_a_draft_with_another_tokenizer_is_mostly_right(tiny, eager, target, draft, options):
    with open_session(speaker(tiny, target), speaker(tiny, draft)) as session:
        reply = session.generate("Go", **options).wait()
    assert reply.text == COUNT and reply.statistics.accepted_by_source["draft"] > 0.6 * len(reply.token_ids)


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
@pytest.mark.parametrize("swapped", [False, True])
def test_nonsense_between_tokenizers_changes_no_token(tiny, eager, kind, swapped):
    pair = [tiny(kind), tiny(kind, words=("ab", "the", "<|x|>"), sentencepiece=True, shift=7)][
        :: -1 if swapped else 1
    ]
    prompts = ["é🙂 Hi", "the <|im_end|>"]
    options = {"seed": 1, "temp": 2, "max_tokens": 150}
    with open_session(pair[0], plain=True) as plain, open_session(*pair) as session:
        expected = [plain.generate(prompt, **options).wait().token_ids for prompt in prompts]
        replies = list(session.batch(prompts, **options))
    assert [reply.token_ids for reply in replies] == expected
    assert replies[0].statistics.drafted_by_source["draft"]


def test_a_draft_still_guesses_after_a_text_longer_than_it_looks_at(tiny, eager):
    with open_session(tiny(says=CYCLE, context=9000), tiny(says=CYCLE, context=1400)) as session:
        for length in (1230, 5000):
            reply = session.generate("é" * (length // 2), user=str(length)).wait()
            assert reply.text == COUNT and reply.statistics.accepted_by_source["draft"] > 80


def test_a_draft_that_is_too_slow_leaves_the_target_its_head(specdec, tiny, eager, monkeypatch):
    monkeypatch.setattr(Profile, "is_too_slow_for", lambda *_: True)
    result = specdec("run", "-m", tiny("qwen35", says=CYCLE, head="with"), "-md", tiny(), "Go", "--json")
    assert "left out" in result.err and result.json["accepted_by_source"]["head"] > 50


@pytest.fixture
def folder(tiny, tmp_path):
    """A target beside a small sibling, a smaller stranger, a file as large as itself, and rubbish."""
    write_model(tmp_path / "target.gguf", says=CYCLE, ballast=6_000_000)
    write_model(tmp_path / "twin.gguf", says=CYCLE, ballast=6_000_000)
    write_model(tmp_path / "sibling.gguf", says=CYCLE, ballast=1_000_000)
    shutil.copy(speaker(tiny, "sentencepiece"), tmp_path / "stranger.gguf")
    (tmp_path / "rubbish.gguf").write_text("<html>")
    return tmp_path


def test_the_likeliest_draft_on_the_machine_is_chosen_and_named(specdec, folder, eager, monkeypatch):
    def drafting(*options):
        result = specdec("run", "-m", folder / "target.gguf", "Go", "--json", *options)
        assert result.json["text"] == COUNT
        return [line for line in result.err.splitlines() if "raft" in line], "draft" in result.json[
            "accepted_by_source"
        ]

    [line, *_], used = drafting()
    assert "sibling.gguf" in line and used
    assert drafting("--draft", "none") == drafting("--plain") == ([], False)
    with monkeypatch.context() as patch:
        patch.setattr(choice, "examine", None)  # no header is read again
        assert "sibling.gguf" in drafting()[0][0]
    (folder / "sibling.gguf").unlink()
    assert "stranger.gguf" in drafting()[0][0]
    (folder / "stranger.gguf").unlink()
    monkeypatch.setattr(choice, "_WORTH_A_HINT", 0)
    [line], used = drafting()
    assert "--draft HuggingFaceTB/SmolLM2-135M" in line and not used


def test_a_chosen_draft_that_does_not_run_costs_only_a_notice(specdec, folder, eager):
    write_model(folder / "sibling.gguf", ballast=1_000_000, **{"llama.block_count": 5})
    first, second = (specdec("run", "-m", folder / "target.gguf", "Go") for _ in range(2))
    assert first.out == second.out == COUNT + "\n"
    assert "will not be chosen again" in first.err and "stranger.gguf" in second.err


def run_while_the_siblings_check_fails(specdec, folder, monkeypatch, error):
    load_profile = preparing.load_fastest_profile

    def failing(probe, *arguments):
        if probe.shards[0].endswith("sibling.gguf"):
            raise error
        return load_profile(probe, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(preparing, "load_fastest_profile", failing)
        result = specdec("run", "-m", folder / "target.gguf", "Go")
    assert result.out == COUNT + "\n"
    return result


def test_a_draft_whose_check_was_killed_is_tried_again(specdec, folder, eager, monkeypatch):
    killed = run_while_the_siblings_check_fails(specdec, folder, monkeypatch, CheckKilled("killed"))
    assert "left out this time" in killed.err
    result = specdec("run", "-m", folder / "target.gguf", "Go", "--json")
    assert "sibling.gguf" in result.err and result.json["accepted_by_source"]["draft"]


def test_remeasuring_forgives_a_draft_that_failed(specdec, folder, eager, monkeypatch):
    target = folder / "target.gguf"
    run_while_the_siblings_check_fails(specdec, folder, monkeypatch, SpecdecError("crashed"))
    assert choice.choose_draft(read_model_file(target)).path.name == "stranger.gguf"
    report = specdec("inspect", "-m", target, "--remeasure", "--json").json
    assert report["draft"]["path"].endswith("sibling.gguf")
    assert choice.choose_draft(read_model_file(target)).path.name == "sibling.gguf"
