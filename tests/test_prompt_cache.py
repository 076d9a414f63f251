"""`--prompt-cache`, on each kind of model and on files that cannot be trusted."""

import random
import re

import pytest

DOCUMENT = "".join(random.Random(0).choices("abcdefg hij", k=1200)).encode()


@pytest.fixture
def ask(specdec, tmp_path):
    def invoke(model, question, *options, document=DOCUMENT):
        """The tokens that it found cached, after checking its text against a run without the cache."""
        arguments = ("run", "-m", model, "-n", 24, "--seed", 1, "--json", *options, question)
        cached = specdec(*arguments, "--prompt-cache", tmp_path / "state", stdin=document).json
        assert cached["token_ids"] == specdec(*arguments, stdin=document).json["token_ids"]
        return cached["cached_tokens"]

    return invoke


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen35", "mamba"])
def test_later_questions_skip_the_document(ask, tiny, tmp_path, kind):
    assert ask(tiny(kind), "First?") == 0
    written = (tmp_path / "state").stat()
    assert ask(tiny(kind), "What else?", "-md", tiny(blur=0.1)) > 1200
    assert ask(tiny(kind), "And?", "--plain", "-t", 1) > 1200
    assert (tmp_path / "state").stat().st_mtime_ns == written.st_mtime_ns and not written.st_mode & 0o077


def test_where_batches_round_differently_only_whole_ones_are_reused(ask, tiny):
    assert [ask(tiny(), question, "--kernels", "stock", "--plain") for question in "AB"] == [0, 1024]


def test_a_target_with_a_head(ask, tiny, eager):
    assert [ask(tiny("qwen35", head="with"), question) > 1200 for question in "AB"] == [False, True]


def test_a_changed_document_is_read_from_the_change(ask, tiny):
    ask(tiny(), "A")
    assert 300 <= ask(tiny(), "A", document=DOCUMENT[:300] + b"!") < 320
    changed = DOCUMENT[:600] + b"!" + DOCUMENT[601:]
    assert 600 <= ask(tiny(), "A", document=changed) < 620
    assert ask(tiny(), "B", document=changed) > 1200


@pytest.mark.parametrize("at", [0, 5, 9, 500, 20_000, -200, -45, -30, "half", "empty"])
def test_a_damaged_cache_is_rebuilt(ask, tiny, tmp_path, at):
    ask(tiny(), "A")
    data = bytearray((tmp_path / "state").read_bytes())
    if isinstance(at, int):
        data[at] ^= 0x40
    (tmp_path / "state").write_bytes({"half": data[: len(data) // 2], "empty": b""}.get(at, data))
    assert [ask(tiny(), question) > 1200 for question in "BC"] == [False, True]


def test_another_models_or_kernels_cache_is_rebuilt(ask, tiny):
    ask(tiny(), "A")
    assert ask(tiny(seed=1), "A") == 0
    assert ask(tiny(seed=1), "A", "--kernels", "stock", "--plain") == 0


def test_another_file_is_never_overwritten(specdec, tiny, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    assert specdec("run", "-m", tiny(), "--prompt-cache", notes, "Go").fails_with("not a prompt cache")
    assert notes.read_text() == "mine"


def test_batch_and_chat_use_it_too(specdec, ask, tiny, tmp_path):
    document = tmp_path / "document"
    document.write_bytes(DOCUMENT)
    common = ("-m", tiny(), "-n", 4, "--prompt-cache", tmp_path / "state")
    specdec("batch", *common, "-f", document, stdin=b"A\nB\n")
    assert specdec("batch", *common, "-f", document, stdin=b"C\n").json["cached_tokens"] > 1200
    assert re.search(r"Read \d\d new", specdec("chat", *common, stdin=DOCUMENT + b"\n/stats\n").err)
