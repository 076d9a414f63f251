"""Local files: what is not a model, what is half a model, and what can draft."""

import contextlib
import json
import random
import shutil
import sqlite3
from pathlib import Path

import pytest
from model_stores import add_to_ollama, use_private_home
from tiny_models import CYCLE, write_model

from specdec_cli.base import storage
from specdec_cli.models import folders, hub


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b'\x10\0\0\0\0\0\0\0{"a": 1}', "safetensors"),
        (b"", "empty"),
        (b"Dear diary", "not a GGUF"),
        (b"GGUF\x03\0\0\0", "cut-off or damaged GGUF (failed to read"),
    ],
)
@pytest.mark.parametrize("command", ["run", "chat", "bench", "verify", "inspect"])
def test_an_impostor_is_named(specdec, tmp_path, command, content, kind):
    (path := tmp_path / "model.gguf").write_bytes(content)
    assert specdec(command, "-m", path, stdin=b"Hi").fails_with("model.gguf", kind)


def test_a_missing_file_or_a_folder_is_never_looked_up_on_the_hub(specdec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "choose_files", None)
    (tmp_path / "models").mkdir()
    for name in ("absent/model.gguf", "models/absent", "\x1b[31mred"):
        assert specdec("run", "-m", name, "Hi").fails_with("does not exist", name.replace("\x1b", "␛"))
    assert specdec("run", "-m", "models", "Hi").fails_with("folder")


@pytest.mark.parametrize(
    ("metadata", "kind"),
    [
        ({"general.architecture": "clip"}, "projector"),
        ({"general.architecture": "eagle3"}, "EAGLE-3"),
        ({"general.architecture": "dflash"}, "DFlash"),
        ({"llama.pooling_type": 3}, "embedding model"),
        ({"llama.attention.causal": False}, "embedding model"),
        ({"llama.block_count": 0}, "without a language model"),
    ],
)
def test_other_kinds_of_gguf_are_refused_by_name_in_either_role(specdec, tiny, metadata, kind):
    assert specdec("run", "-m", tiny(**metadata), "Hi").fails_with(kind)
    assert specdec("run", "-m", tiny(), "-md", tiny(**metadata), "Hi").fails_with(kind)


def test_llama_cpps_reason_is_shown_when_a_load_fails(specdec, tiny):
    assert specdec("run", "-m", tiny(**{"llama.block_count": 3}), "Hi").fails_with("blk.2.attn_norm.weight")


def test_a_model_that_aborts_llama_cpp_gets_one_line(specdec, tiny):
    assert specdec("run", "-m", tiny(**{"llama.expert_count": 9999}), "Hi").fails_with("expert")


def test_a_head_alone_is_no_target(specdec, tiny):
    assert specdec("run", "-m", tiny("qwen35", says=CYCLE, head="only"), "Hi").fails_with("--draft")


def reordered(tokens):
    return tokens[255::-1] + tokens[256:]


def test_a_draft_with_another_tokenizer_fits_but_its_head_does_not(specdec, tiny):
    report = specdec("inspect", "-m", tiny(), "-md", tiny(rename=reordered), "--json").json
    assert (report["compatible"], report["same_tokenizer"]) == (True, False)
    pair = ("-m", tiny("qwen35"), "-md", tiny("qwen35", rename=reordered, head="only"))
    assert specdec("run", *pair, "Hi").fails_with("head of another model", "specdec models --for")
    result = specdec("inspect", *pair, "--json")
    assert (result.status, result.json["compatible"]) == (1, False)


def test_any_shard_loads_the_set_and_a_missing_one_is_named(specdec, tmp_path):
    write_model(tmp_path / "set.gguf", says=CYCLE, split=8)
    shards = sorted(tmp_path.glob("set-*"))
    assert specdec("run", "-m", shards[-1], "Go", "-n", 3).out == '!"#\n'
    shards[1].unlink()
    assert specdec("run", "-m", shards[0], "Go").fails_with(shards[1].name, "missing")


def test_broken_downloads_end_in_a_result_or_one_line(specdec, tiny, tmp_path):
    whole = Path(tiny()).read_bytes()
    path = tmp_path / "broken.gguf"
    places = random.Random(0).sample(range(6000), 20) + random.Random(0).sample(range(len(whole)), 5)
    for place in places:
        path.write_bytes(whole[:place])
        assert specdec("run", "-m", path, "Hi").fails_with("broken.gguf")
        path.write_bytes(whole[:place].ljust(len(whole), b"\0"))
        result = specdec("run", "-m", path, "Hi", "-n", 4)
        assert result.status == 0 or result.fails_with()


@pytest.fixture
def stores(tmp_path, monkeypatch):
    use_private_home(tmp_path, monkeypatch)
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path / "ours"))

    def place(name, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_model(tmp_path / name, **options)

    place("hub/models--a--b/snapshots/0/sub/set.gguf", split=8)
    place("llama/other.gguf", rename=reordered)
    place(".lmstudio/models/a/b/mmproj.gguf", **{"general.architecture": "clip"})
    place("ollama/blobs/sha256-01", says=CYCLE)
    (manifest := tmp_path / "ollama/manifests/registry/library/count/latest").parent.mkdir(parents=True)
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:01"}]})
    )
    (tmp_path / "llama/half.gguf").write_bytes(b"GGUF")
    return tmp_path


def test_models_lists_every_store_and_what_it_lists_runs(specdec, stores):
    listed = {model["name"]: model for model in specdec("models", "--json").json["models"]}
    usable = {name for name, model in listed.items() if not model["problem"]}
    assert usable == {"set-00001-of-00003.gguf", "other.gguf", "count:latest"} and len(listed) == 5
    assert listed["count:latest"]["path"] in specdec("models").out
    assert specdec("run", "-m", listed["count:latest"]["path"], "Go", "-n", 3).out == '!"#\n'


def test_every_listed_name_runs_in_any_case(specdec, stores, tiny):
    for folder, word in (("one", b"one"), ("two", b"two")):
        (stores / ".lmstudio/models" / folder).mkdir()
        shutil.copy(tiny(says=word), stores / ".lmstudio/models" / folder / "model.gguf")
    usable = [model for model in specdec("models", "--json").json["models"] if not model["problem"]]
    for model in usable:
        report = specdec("inspect", "-m", model["name"], "-md", "none", "--json").json
        assert report["target"]["path"] == model["path"]
    assert len(usable) > 4 and specdec("run", "-m", "COUNT", "-n", 2, "Go").out == '!"\n'
    assert specdec("run", "-m", "model.gguf", "Go").fails_with("several files")
    assert specdec("run", "-m", "cuont:latest", "Go").fails_with("did you mean count:latest?")
    assert specdec("run", "count", "Go").fails_with("put -m before it", status=2)


def test_an_architecture_that_llama_cpp_lacks_is_listed_as_such(specdec, stores):
    path = stores / ".lmstudio/models/future.gguf"
    write_model(path)
    path.write_bytes(path.read_bytes().replace(b"llama", b"llomo"))
    problems = {model["name"]: model["problem"] for model in specdec("models", "--json").json["models"]}
    assert problems["future.gguf"] == "this llama.cpp lacks its architecture, llomo"


def test_models_ranks_drafts_and_says_why_others_do_not_fit(specdec, stores, tiny):
    (stores / "own").mkdir()
    ranked = specdec("models", "--for", shutil.copy(tiny("experts"), stores / "own"), "--json").json["models"]
    assert [model["problem"] is None for model in ranked] == [True, True, True, False, False]
    assert ranked[2]["name"] == "other.gguf" and "projector" in str([model["problem"] for model in ranked])


def test_clearing_the_cache_deletes_only_what_we_wrote(specdec, stores):
    storage.write_entry("kernels", "key", b"code")
    (storage.make_section("models") / "a--b-Q8_0.v1.gguf").write_bytes(b"converted")
    (storage.make_section("models") / "mine.gguf").write_bytes(b"a user's own")
    before = {path for path in stores.rglob("*") if path.is_file()}
    assert specdec("models", "--clear-cache", "--json").json == {"freed_bytes": 45}
    assert (
        len([path for path in before if not path.exists()]) == 2
        and (stores / "ours/models/mine.gguf").exists()
    )


def listed_names(specdec):
    return [model["name"] for model in specdec("models", "--json").json["models"]]


def test_a_moved_lm_studio_is_found_by_its_pointer_and_its_settings(specdec, stores, tiny):
    for folder, name in (("new home/models/a/b", "moved.gguf"), ("disk é/a/b", "downloaded.gguf")):
        (stores / folder).mkdir(parents=True)
        shutil.copy(tiny(), stores / folder / name)
    (stores / ".lmstudio-home-pointer").write_text(f"{stores / 'new home'}\r\n")
    (stores / "new home/settings.json").write_text(json.dumps({"downloadsFolder": str(stores / "disk é")}))
    assert {"moved.gguf", "downloaded.gguf", "mmproj.gguf"} <= set(listed_names(specdec))


@pytest.mark.parametrize("content", ["", "[]", '{"downloadsFolder": ""}', '{"downloadsFolder": 3}', "\0"])
def test_other_programs_broken_settings_change_nothing(specdec, stores, monkeypatch, content):
    before = listed_names(specdec)
    write_model(stores / "stray.gguf")
    monkeypatch.chdir(stores)
    (stores / ".ollama").mkdir()
    for name in (".lmstudio/settings.json", ".lmstudio-home-pointer", ".ollama/db.sqlite"):
        (stores / name).write_text(content)
    assert listed_names(specdec) == before


def test_a_moved_ollama_is_found_by_its_app_and_by_its_service(specdec, stores, tiny):
    add_to_ollama(stores / "app", "from-app", tiny())
    (stores / ".ollama").mkdir()
    with contextlib.closing(sqlite3.connect(stores / ".ollama/db.sqlite", autocommit=True)) as database:
        database.execute("CREATE TABLE settings AS SELECT ? AS models", [str(stores / "app")])
    add_to_ollama(stores / "big disk", "from-service", tiny())
    (overrides := folders._SYSTEMD / "ollama.service.d").mkdir(parents=True)
    unit = f'[Service]\nEnvironment="OLLAMA_DEBUG=1" "OLLAMA_MODELS={stores / "big disk"}"\n'
    (overrides / "override.conf").write_text(unit)
    assert {"from-app:latest", "from-service:latest", "count:latest"} <= set(listed_names(specdec))


def test_linked_folders_are_entered_once_and_loops_end(specdec, stores, tiny):
    before = listed_names(specdec)
    (outside := stores / "outside").mkdir()
    shutil.copy(tiny(), outside / "linked.gguf")
    write_model(stores / "stray.gguf")
    models = stores / ".lmstudio/models"
    links = {"one": outside, "two": outside, "self": models, "home": stores, "knot": models / "knot"}
    for name, destination in links.items():
        (models / name).symlink_to(destination)
    (outside / "back").symlink_to(outside)
    (models / "loop.gguf").symlink_to(models / "loop.gguf")
    assert sorted(listed_names(specdec)) == sorted([*before, "linked.gguf", "loop.gguf"])
