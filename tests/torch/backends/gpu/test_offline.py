"""The Triton kernels compile for four GPU targets, and their sm_90 machine code is efficient."""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from torch_backends import needs_triton

pytestmark = needs_triton

#: The most shared memory of one program. sm_80's code also runs on sm_86, which has less.
MAX_SHARED_MEMORY = {"sm_80": 99 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10, "gfx942": 64 << 10}
ELEMENTWISE = ("forward", "backward", "reduce_partial_sums")
MLP_MATMULS = ("mlp_forward", "mlp_backward", "mlp_parameter_gradients")


@cache
def run_offline_script(mode):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("offline.py"), mode]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def list_kernels(names, target="sm_90", case=None):
    records = run_offline_script(target)
    kernels = [r for r in records if r["name"] in names and case in (None, r["case"])]
    assert {kernel["name"] for kernel in kernels} == set(names)
    return kernels


def find_opcodes(kernel, *prefixes):
    return {opcode for opcode in kernel["opcodes"] if opcode.startswith(prefixes)}


@pytest.mark.parametrize("target", MAX_SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_the_gpu(target):
    for kernel in list_kernels((*ELEMENTWISE, "mlp_pack", *MLP_MATMULS), target):
        label = kernel["case"], kernel["name"]
        assert kernel["binary_bytes"] > 0, label
        assert kernel["shared_memory_bytes"] <= MAX_SHARED_MEMORY[target], label
        assert kernel["tensor_memory_columns"] <= 512, label
        assert kernel["uses_tensor_cores"] == (kernel["name"] in MLP_MATMULS), label


def test_a_corrupt_cache_file_is_recompiled(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    expected, actual = run_offline_script("corrupt-cache")
    assert actual == expected


def test_no_kernel_spills_registers():
    for kernel in list_kernels(ELEMENTWISE + MLP_MATMULS):
        assert not find_opcodes(kernel, "LDL", "STL"), (kernel["case"], kernel["name"])


def test_the_elementwise_kernels_use_no_atomics():
    for kernel in list_kernels(ELEMENTWISE):
        assert not find_opcodes(kernel, "ATOM", "RED."), kernel["case"]


def test_full_size_operands_have_128_bit_loads_and_stores():
    for kernel in list_kernels(["forward", "backward"]):
        opcodes, case = kernel["opcodes"], kernel["case"]
        access_count = kernel["numel_per_thread"] * kernel["itemsize"] // 16
        assert opcodes.count("LDG.E.128") >= access_count * kernel["input_count"], case
        assert opcodes.count("STG.E.128") >= access_count, case
        if kernel["name"] == "forward" and not kernel["is_unaligned"]:
            assert find_opcodes(kernel, "STG") == {"STG.E.128"}, case


@pytest.mark.parametrize("case", ["column mode", "400 channels", "row mode", "no bias"])
def test_bfloat16_forward_takes_at_most_24_instructions_per_element(case):
    (kernel,) = list_kernels(["forward"], case=f"bfloat16 {case}")
    assert len(kernel["opcodes"]) / kernel["numel_per_thread"] <= 24


@pytest.mark.parametrize(
    ("case", "names"),
    [("bfloat16 column mode", ("forward", "backward")), ("float32 mlp", MLP_MATMULS)],
)
def test_a_new_row_count_does_not_recompile(case, names):
    expected, actual = (
        {kernel["hash"] for kernel in list_kernels(names, case=case + suffix)}
        for suffix in ("", ", 4099 rows")
    )
    assert actual == expected
    assert len(actual) == len(names)


def test_scalar_parameters_reach_a_float64_kernel_in_64_bits():
    (kernel,) = list_kernels(["forward"], case="float64 selu")
    assert "f32" not in kernel["parameter_types"]


@pytest.mark.parametrize("mode", ["autocast", "tf32", "float32"])
def test_the_mlp_kernels_use_wgmma_and_128_bit_asynchronous_loads(mode):
    for kernel in list_kernels(MLP_MATMULS, case=f"{mode} mlp"):
        assert find_opcodes(kernel, "HGMMA"), kernel["name"]
        assert "LDGSTS.E.BYPASS.128" in find_opcodes(kernel, "LDGSTS"), kernel["name"]


@pytest.mark.skipif(not find_spec("fake_gpu"), reason="needs a stub CUDA driver")
def test_an_mlp_step_is_six_launches_on_a_stub_driver():
    assert run_offline_script("stub") == [6, 6]
