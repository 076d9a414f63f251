"""What is special on Arm, as far as any CPU can show it. `scripts/emulate.py arm` runs the real thing."""

import ctypes
import shutil
from dataclasses import replace

import numpy as np
import pytest
from ggml_nodes import guarded, run, tensor, weight_tensor
from kernel_cases import NATIVE, QUANTISED, multiply, random_operands

from specdec_cli import open_session
from specdec_cli.base import machine
from specdec_cli.kernels import arm_features, compiler
from specdec_cli.kernels.code import I8, I32, vector
from specdec_cli.kernels.formats import FORMATS
from specdec_cli.kernels.ggml import CustomOp
from specdec_cli.kernels.isa import ArmMatrixProduct
from specdec_cli.kernels.matmul import Matmul
from specdec_cli.kernels.paired_tile import FEWEST_TOKENS
from specdec_cli.kernels.repack import Repacker
from specdec_cli.kernels.schedule import Schedule
from specdec_cli.llama.first_use import race


class SpeltOut(ArmMatrixProduct):
    """Arm's tiles with their special instructions spelt out, as its manual defines them."""

    name = "arm-spelt-out"
    features = NATIVE[0].features

    def dot(self, total, weights, inputs, largest_weight):
        for weight, value in zip(weights, inputs):
            products = self.as_bytes(weight).to(I32) * self.as_bytes(value).to(I32)
            for byte in range(4):
                total += products.shuffle(range(byte, 16, 4))
        return total

    def matrix_dot(self, total, left, right):
        for word in (0, 1):
            rows = left.shuffle([word, word, word + 2, word + 2])
            columns = right.shuffle([word, word + 2, word, word + 2])
            total = self.dot(total, [rows], [columns], 127)
        return total

    def look_up(self, table, indices):
        found = indices.code.zeros(I8, 16)
        for index, entry in enumerate(table):
            found = (
                self.as_bytes(indices).equals(index).choose(indices.code.value(entry, vector(I8, 16)), found)
            )
        return found.view(indices.type)


WITH_PAIRS = NATIVE[0] if isinstance(NATIVE[0], ArmMatrixProduct) else SpeltOut()


@pytest.mark.parametrize("name", QUANTISED)
def test_tokens_get_the_same_bits_in_pairs_as_alone(name):
    blocks, inputs = random_operands(0, name, 45, 51)
    alone = np.concatenate([multiply(WITH_PAIRS, name, blocks, row[None]) for row in inputs])
    reference = multiply(NATIVE[0], name, blocks, inputs)
    assert np.linalg.norm(alone - reference) < 0.03 * np.linalg.norm(reference)
    for width in (FEWEST_TOKENS - 1, FEWEST_TOKENS, FEWEST_TOKENS + 1, 47, 51):
        assert np.array_equal(multiply(WITH_PAIRS, name, blocks, inputs[:width], threads=3), alone[:width])


def test_pairs_read_a_repacked_copy_and_can_be_switched_off():
    blocks, inputs = random_operands(0, "Q4_0", 300, FEWEST_TOKENS + 3)
    expected = multiply(WITH_PAIRS, "Q4_0", blocks, inputs, schedule=Schedule(pairs=False))
    weights = weight_tensor(blocks, FORMATS["Q4_0"])
    node = tensor(guarded(np.zeros_like(expected)), weights, tensor(inputs))
    kernel = Matmul.serving(node, False)
    repacker = Repacker(WITH_PAIRS, 1, 0.2)
    CustomOp.from_buffer(node.op_params).copy = ctypes.addressof(repacker.enrol(weights, kernel))
    repacker.finish()
    blocks[...] = 0
    assert np.array_equal(run(kernel.on_copy, WITH_PAIRS, node, threads=2), expected)


M1 = ("hw.optional.neon", "hw.optional.armv8_1_atomics", "hw.optional.arm.FEAT_DotProd")


@pytest.mark.parametrize(
    ("system", "told", "expected"),
    [
        ("Darwin", dict.fromkeys(M1, 1), ["arm-dotprod"]),
        ("Darwin", dict.fromkeys((*M1, "hw.optional.arm.FEAT_I8MM"), 1), ["arm-i8mm", "arm-dotprod"]),
        ("Linux", {16: 0x887}, []),  # Cortex-A72
        ("Linux", {16: 0x10119FFF}, ["arm-dotprod"]),  # Neoverse N1
        ("Linux", {16: 0x10519FFF, 26: 0x2002}, ["arm-i8mm", "arm-dotprod"]),  # with SVE too
        ("FreeBSD", {}, []),
    ],
)
def test_the_system_says_which_kernels_can_run(monkeypatch, system, told, expected):
    monkeypatch.setattr(arm_features.platform, "system", lambda: system)
    monkeypatch.setattr(arm_features, "_auxiliary_value", lambda word: told.get(word, 0))
    monkeypatch.setattr(machine, "sysctl", lambda key: told.get(key, 0))
    monkeypatch.setattr(compiler, "_host_features", arm_features.arm_features)
    assert [isa.name for isa in compiler.runnable_instruction_sets.__wrapped__()] == expected
    assert arm_features.arm_features()["sve"] is False


@pytest.fixture
def racing(monkeypatch, tiny, tmp_path):
    """A new model on a CPU whose kernels must race. Their passes take the seconds that the test puts here."""
    seconds = {}
    measured = race.load_profile

    def with_those_seconds(probe, *arguments):
        profile = measured(probe, *arguments)
        narrow, wide = seconds["stock" if profile.kernels == "stock" else "ours"]
        return replace(profile, seconds=[(1, narrow), (32, wide)], disturbed=False)

    monkeypatch.setattr(race, "load_profile", with_those_seconds)
    monkeypatch.setattr(type(NATIVE[0]), "is_timed", False)
    monkeypatch.delenv("SPECDEC_ISA")
    model = tmp_path / "model.gguf"
    shutil.copy(tiny("qwen35", head="with"), model)
    return model, seconds


def test_the_faster_way_to_decode_wins_and_stays_until_it_is_measured_again(racing, specdec, monkeypatch):
    model, seconds = racing
    seconds |= {"ours": (2.0, 9.0), "stock": (1.0, 4.0)}
    assert "our kernels lost" in specdec("inspect", "-m", model).out

    # Plain decoding loads no head, and so has a profile of its own. It must not have its own race.
    seconds |= {"ours": (1.1, 2.0), "stock": (1.0, 16.0)}
    with open_session(model, plain=True) as plain:
        assert plain.target.model.placement.kernels == "stock"
    with monkeypatch.context() as forced:
        forced.setenv("SPECDEC_ISA", NATIVE[0].name)
        report = specdec("inspect", "-m", model, "--json").json
        assert (report["kernels"], report["kernel_race"]) == (NATIVE[0].name, None)

    # Ours are now slower for one token, but faster with guesses.
    report = specdec("inspect", "-m", model, "--remeasure", "--json").json
    assert report["kernels"] == report["kernel_race"]["winner"] == NATIVE[0].name
    assert "our kernels won" in specdec("inspect", "-m", model).out
