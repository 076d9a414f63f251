"""`specdec pull`, against a mock Hub."""

from pathlib import Path

import pytest
from mock_hub import serve
from processes import run

from specdec_cli.base import storage
from specdec_cli.llama.first_use import profile


def test_after_a_pull_nothing_is_left_to_fetch_or_check(specdec, tiny, tmp_path, monkeypatch):
    model = Path(tiny(says=b"pul")).read_bytes()
    with serve({"some/model": {"m-Q8_0.gguf": model}}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("SPECDEC_TARGET", "overruled.gguf")
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        result = run("pull", "some/model", "--draft", "none")
    assert result.status == 0 and "is ready" in result.out
    cached = storage.cached_files()
    # On a busy machine, the timing alone would be repeated at a quiet moment.
    monkeypatch.setattr(profile, "is_quiet_now", lambda _: False)
    monkeypatch.setattr(profile, "_measure", lambda *_: pytest.fail("the model is checked again"))
    [pulled] = tmp_path.rglob("m-Q8_0.gguf")
    assert specdec("run", "-m", pulled, "Go").out == "pul\n" and storage.cached_files() == cached


@pytest.mark.parametrize(
    ("arguments", "cause", "status"),
    [
        (["no-such-model:8b"], "ollama pull no-such-model:8b", 1),
        (["absent.gguf"], "does not exist", 1),
        (["a.gguf", "-m", "b.gguf"], "name the model once", 2),
    ],
)
def test_what_cannot_be_pulled_is_refused(specdec, arguments, cause, status):
    assert specdec("pull", *arguments).fails_with(cause, status=status)
