"""Downloads and conversion, against a mock Hub."""

import json
import signal
from pathlib import Path

import gguf
import pexpect
import pytest
from mock_hub import COMMIT, serve
from processes import COMMAND, finish, run, start, wait_for
from tiny_models import CYCLE, write_model
from tiny_repos import safetensors_repo

from specdec_cli import SpecdecError
from specdec_cli.models import vocabulary
from specdec_cli.models.conversion import Conversion
from specdec_cli.models.hub import Remote, cached_gguf, choose_files
from specdec_cli.models.reference import DEFAULT_DRAFT, DEFAULT_TARGET


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    write_model(tmp_path / "m-Q6_K.gguf", says=b"split", split=8)
    shards = {f"Q6_K/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*")}
    small, large = (Path(tiny(says=word)).read_bytes() for word in (b"four", b"eight"))
    repos = {
        "some/many": {
            "m-Q4_K_M.gguf": small,
            "m.q8_0.gguf": large,
            "mmproj-Q8_0.gguf": b"",
            "m-UD-Q2_K_XL.gguf": b"",
            **shards,
        },
        "some/Dynamic": {
            "m-UD-Q4_K_M.gguf": small,
            "m-Q8_0.gguf": large,
            "m-UD-Q4_K_XL.gguf": large,
            **dict.fromkeys(("dspark-Q4_K_M.gguf", "m-mtp-Q4_K_M.gguf", "a-eagle3-Q4_K_XL.gguf"), b""),
        },
        "some/gated": {"m-Q8_0.gguf": small},
        "some/llama": safetensors_repo(),
        "some/qwen": safetensors_repo(architectures=["Qwen3ForCausalLM"]),
    }
    repos |= {
        name.partition(":")[0]: {"m-Q8_0.gguf": Path(tiny(says=CYCLE)).read_bytes()}
        for name in (DEFAULT_TARGET, DEFAULT_DRAFT)
    }
    with serve(repos) as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "2000000000")  # People mean "never" by that.
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path / "cache"))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield server


@pytest.mark.parametrize(("quant", "text"), [("", "four"), (":Q8_0", "eight"), (":q6_k", "split")])
def test_a_quant_is_fetched_once_and_then_needs_no_network(hub, quant, text):
    assert run("run", "-m", f"some/many{quant}", "Go").out == text + "\n"
    hub.requests.clear()
    assert run("run", "-m", f"some/many{quant}", "Go").out == text + "\n"
    assert hub.requests == []


@pytest.mark.parametrize(
    ("reference", "text"),
    [
        ("some/Dynamic", "four"),
        ("hf.co/some/Dynamic:q4_k_xl", "eight"),
        ("https://huggingface.co/some/Dynamic/blob/main/m-Q8_0.gguf", "eight"),
        ("https://huggingface.co/some/Dynamic/resolve/main/m-UD-Q4_K_M.gguf?download=true", "four"),
        (f"https://huggingface.co/some/many/resolve/{COMMIT}/Q6_K/m-Q6_K-00002-of-00003.gguf", "split"),
    ],
)
def test_urls_and_tags_name_the_model_and_then_any_case_does_offline(hub, reference, text):
    assert run("run", "-m", reference, "Go").out == text + "\n"
    hub.requests.clear()
    assert run("run", "-m", reference.swapcase(), "Go").out == text + "\n"
    assert hub.requests == []


@pytest.mark.parametrize(
    ("reference", "phrases"),
    [
        ("some/many:Q4_K", ["Q4_K_M, Q6_K, Q8_0, UD-Q2_K_XL"]),
        ("some/gated", ["gated", "hf auth login"]),
        ("some/absent", ["neither a file nor a repo"]),
        ("some/qwen", ["Qwen3ForCausalLM", "convert_hf_to_gguf.py"]),
        ("some/llama:Q9", ["Q4_K_M"]),
    ],
)
def test_what_cannot_be_fetched_gets_one_line_before_any_weights_move(hub, reference, phrases):
    assert run("run", "-m", reference, "Go").fails_with(*phrases)
    assert not [
        path for method, path in hub.requests if method == "GET" and path.endswith((".safetensors", ".gguf"))
    ]


@pytest.mark.parametrize(
    "names",
    [
        ["m-Q4_K_S.gguf", "m-Q5_K_M.gguf", "m-F16.gguf"],
        ["m-Q8_0.gguf", "m-Q4_0.gguf", "m-Q4_K_S.gguf"],
        ["m-UD-Q4_K_XL.gguf", "m.iq4_xs.gguf", "m-Q5_K_S.gguf", "m-Q3_K_M.gguf", "m-IQ2_XXS.gguf"],
        ["m-MXFP4_MOE.gguf", "m-Q6_K.gguf", "m-TQ1_0.gguf", "m-BF16.gguf", "m-f32.gguf", "7b.gguf"],
        ["Q5_K_M/m-00001-of-00001.gguf", "F16/m-Q2_K-00001-of-00001.gguf", "m-fp16.gguf"],
    ],
    ids=lambda names: names[0],
)
def test_without_a_preferred_quant_the_nearest_to_q4_k_m_is_chosen(names, tmp_path, monkeypatch):
    """Each list is in order of choice, on the Hub and in the cache alike."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--some--repo/snapshots" / COMMIT
    for count, name in enumerate(reversed(names), 1):
        listed = ["mmproj-Q4_K_M.gguf", *names[-count:]]
        monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, listed=listed, **__: listed)
        assert choose_files(Remote("some/repo")) == [name]
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).touch()
        assert cached_gguf(Remote("some/repo")) == snapshot / name


def test_the_default_pair_is_announced_and_on_a_terminal_asked_for(hub):
    terminal = pexpect.spawn(COMMAND[0], [*COMMAND[1:], "run", "Go"], timeout=60, dimensions=(24, 200))
    terminal.expect(r"1\.7B-Instruct \(0\.4 MB\).*135M.*\[Y/n\]")
    terminal.sendline("n")
    terminal.expect("nothing was downloaded")
    assert terminal.wait() == 1 and all(
        "resolve" not in path for method, path in hub.requests if method == "GET"
    )
    result = run("run", "Go", "-n", 3)
    assert result.out == '!"#\n' and "downloads" in result.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_download_that_is_stopped_is_right_next_time(hub, number):
    hub.flowing.clear()
    process = start("run", "-m", "some/many", "Go")
    wait_for(lambda: any(method == "GET" and path.endswith(".gguf") for method, path in hub.requests))
    process.send_signal(number)
    assert finish(process).status == (130 if number == signal.SIGINT else -number)
    hub.flowing.set()
    assert run("run", "-m", "some/many", "Go").out == "four\n"


def test_conversion_interleaves_rotary_rows_and_survives_rivals_and_damage(hub, tmp_path):
    arguments = ("run", "-m", "some/llama:F16", "Go", "-n", 2, "--temp", 0)
    first, second = map(finish, [start(*arguments), start(*arguments)])
    assert (first.status, first.out) == (second.status, second.out) == (0, "zqzq\n")
    [converted] = (tmp_path / "cache/models").glob("*.gguf")
    tensors = gguf.GGUFReader(converted).tensors
    keys = next(tensor for tensor in tensors if tensor.name == "blk.0.attn_k.weight")
    assert (keys.data[:4, 0] * 64).tolist() == [1, 17, 2, 18]

    intact = converted.read_bytes()
    converted.write_bytes(intact[:-999] + bytes(999))
    (leftover := converted.with_name("specdec-abcd1234.part")).write_bytes(b"half")
    assert run(*arguments).out == "zqzq\n"
    assert converted.read_bytes() == intact and not leftover.exists()


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    result = run("run", "-m", "some/llama", "Go")
    assert result.status == 1 and "SPECDEC_CACHE" in result.err.splitlines()[-1]


def test_smollm3_converts_with_its_own_architecture_and_tokenizer(tmp_path):
    files = safetensors_repo(architectures=["SmolLM3ForCausalLM"], no_rope_layers=[1])
    steps = [{"pattern": {"Regex": vocabulary._LLAMA3_SPLIT}}, {"type": "ByteLevel", "use_regex": False}]
    tokenizer = json.loads(files["tokenizer.json"]) | {"pre_tokenizer": {"pretokenizers": steps}}
    for name, content in (files | {"tokenizer.json": json.dumps(tokenizer).encode()}).items():
        (tmp_path / name).write_bytes(content)
    Conversion("some/smol", tmp_path).write([tmp_path / "model.safetensors"], tmp_path / "m.gguf", "F16")
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    assert [fields[key].contents() for key in ("general.architecture", "tokenizer.ggml.pre")] == [
        "smollm3",
        "smaug-bpe",
    ]
    assert run("run", "-m", tmp_path / "m.gguf", "Go", "-n", 2, "--temp", 0).out == "zqzq\n"
    (tmp_path / "config.json").write_bytes(files["config.json"].replace(b"[1]", b"[0]"))
    with pytest.raises(SpecdecError, match="RoPE"):
        Conversion("some/smol", tmp_path)


def test_llama_3_rope_factors_are_those_of_llama_cpps_converter(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 8192
    for name, content in safetensors_repo(rope_scaling=scaling, rope_theta=500_000).items():
        (tmp_path / name).write_bytes(content)
    Conversion("some/llama", tmp_path).write([tmp_path / "model.safetensors"], tmp_path / "m.gguf", "F16")
    factors = gguf.GGUFReader(tmp_path / "m.gguf").tensors[0]
    assert factors.name == "rope_freqs.weight"
    assert factors.data.tolist() == pytest.approx([1] * 8 + [3.292262] + [32] * 7)
