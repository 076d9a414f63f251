"""What we take from llama.cpp beside its Python binding is as we expect it in this build."""

import contextlib
import ctypes
import re
import sys
from pathlib import Path

import pytest

from specdec_cli.base.errors import SpecdecError
from specdec_cli.llama.binding import library, symbols
from specdec_cli.llama.binding.architectures import is_known
from specdec_cli.llama.binding.breakdown import memory_breakdown
from specdec_cli.llama.binding.context import Context, ContextSize
from specdec_cli.llama.binding.model import Model, Placement

FUNCTIONS = [name for name in vars(symbols) if name.startswith(("gguf_", "ggml_", "llama_"))]
CPP_FUNCTION = "llama_get_memory_breakdown"  # No installed header declares it.
INCLUDE = Path(library.api.__file__).parent.parent / "include"
C_TYPES = {
    "void": None,
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "size_t": ctypes.c_size_t,
    "int64_t": ctypes.c_int64,
    "uint32_t": ctypes.c_uint32,
    "struct gguf_init_params": symbols.GgufInitParams,
    "struct llama_model_params": library.api.llama_model_params,
}
POINTER_TYPES = (ctypes.c_void_p, ctypes.c_char_p, ctypes._Pointer, ctypes._CFuncPtr)


@pytest.fixture(scope="module")
def headers():
    if not (INCLUDE / "gguf.h").exists():
        pytest.skip("this llama-cpp-python came without its C headers")
    text = "".join(path.read_text(encoding="utf-8") for path in INCLUDE.glob("*.h"))
    return re.sub(r"//.*", "", text)


def matches(c_type, ours):
    c_type = " ".join(c_type.split())
    if c_type in C_TYPES:
        return ours is C_TYPES[c_type]
    if c_type.startswith("enum "):
        return ours is ctypes.c_int
    is_pointer = "*" in c_type or re.fullmatch(r"(ggml|llama)_\w+_t", c_type)
    return bool(is_pointer) and issubclass(ours, POINTER_TYPES)


def test_every_function_resolves_if_this_build_should_have_it():
    expected = set()
    if not library.api.llama_supports_rpc():
        expected.add("ggml_backend_rpc_add_server")
    if sys.platform == "win32" and symbols.llama_get_memory_breakdown is None:  # MinGW's build has it.
        expected.add(CPP_FUNCTION)
    assert {name for name in FUNCTIONS if getattr(symbols, name) is None} == expected


def test_a_missing_function_is_named():
    with pytest.raises(SpecdecError, match="lacks ggml_absent; run"):
        library.bind("ggml_absent", None)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != CPP_FUNCTION])
def test_a_signature_is_the_one_in_the_c_header(headers, name):
    function = getattr(symbols, name)
    if function is None:
        pytest.skip("this build lacks it")
    result, parameters = re.search(rf"_API\s+([\w\s*]+?)\s*\b{name}\s*\(([^)]*)\)", headers).groups()
    c_types = [
        re.sub(r"\w+\s*$", "", parameter) for parameter in parameters.split(",") if parameter != "void"
    ]
    assert matches(result, function.restype)
    for c_type, ours in zip(c_types, function.argtypes, strict=True):
        assert matches(c_type, ours), c_type


def test_the_log_tells_known_architectures_from_unknown_ones():
    assert is_known("llama")
    assert is_known("qwen35")
    assert not is_known("no-such-architecture")


@pytest.mark.skipif(not symbols.llama_get_memory_breakdown, reason="the C++ function has another name here")
def test_the_walk_through_the_map_finds_what_llama_cpp_logs(tiny, monkeypatch):
    lines = []
    monkeypatch.setattr(library.log, "listener", lines.append)
    with (
        contextlib.closing(Model([Path(tiny(context=50_000))], Placement(1))) as model,
        contextlib.closing(Context(model, ContextSize(40_960))) as context,
    ):
        [ram] = memory_breakdown(context, [])

    def logged_bytes(kinds):
        sizes = re.findall(rf"(?:{kinds}) buffer size = +([\d.]+) MiB", "".join(lines))
        return sum(map(float, sizes)) * 2**20

    rounding = 0.02 * 2**20
    assert ram.weights > rounding
    assert ram.weights == pytest.approx(logged_bytes("model"), abs=rounding)
    assert ram.state == pytest.approx(logged_bytes("KV|compute"), abs=rounding)
