"""Tests that need a real GPU. The contract suite also runs on the GPU if there is one."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
from arrays import make_array, to_float64
from backends import Jax
from checks import check_call, sample_inputs
from dispatch_overrides import force_two_row_blocks
from fusing import (
    assert_models_close,
    create_convolution_stack,
    create_mlp,
    create_model_pair,
    list_kernel_calls,
    list_statuses,
)
from torch_backends import Torch

import elukit.jax as ej
import elukit.torch as ek
from elukit import SELU_SCALE

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("large")]

TRITON = Torch("triton", "cuda")


def create_operands(shape=(4099, 400), device="cuda"):
    x, grad = torch.randn(2, *shape, device=device)
    return x.requires_grad_(), torch.randn(shape[1], device=device, requires_grad=True), grad


def run_step(x, b, grad):
    y = ek.elu(x, bias=b, dim=1)
    return y.detach(), *torch.autograd.grad(y, (x, b), grad)


def assert_equal(results, expected):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(results, expected, strict=True))


def test_the_default_is_the_compiled_kernel():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run_step(*create_operands())
        torch.cuda.synchronize()
    assert sum("elukit_activation" in event.name for event in profiler.events()) == 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_rounds_to_nearest_even(dtype):
    """x + x/2 is exact in float32, and a tie for many x."""
    x = sample_inputs(dtype)
    x = x[(to_float64(x) > 1e-3) & (to_float64(x) < 1e4)]
    result = TRITON.run("elu", x=x, residual=make_array(to_float64(x) / 2, dtype)).value
    np.testing.assert_array_equal(result, to_float64(make_array(to_float64(x) * 1.5, dtype)))


def test_float64_scalars_keep_full_precision():
    x = torch.tensor([1.0, -1000.0], dtype=torch.float64, device="cuda")
    assert ek.selu(x)[0].item() == SELU_SCALE
    assert ek.elu(x, 0.1)[1].item() == -0.1


def test_capture_and_replay_in_a_cuda_graph():
    static_operands = create_operands()
    warmup_stream = torch.cuda.Stream()
    warmup_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warmup_stream):
        run_step(*static_operands)
    torch.cuda.current_stream().wait_stream(warmup_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_step(*static_operands)
    for _ in range(2):
        new_operands = create_operands()
        for target, source in zip(static_operands, new_operands, strict=True):
            target.detach().copy_(source.detach())
        graph.replay()
        assert_equal(results, run_step(*new_operands))


@pytest.mark.parametrize("is_forced", [False, True], ids=["expression", "kernel"])
def test_compiled_with_cuda_graphs(is_forced):
    def forward(x, b):
        with ek.backend("triton" if is_forced else "torch"):
            return ek.silu(ek.elu(x, bias=b))

    compiled = torch.compile(forward, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # A graph is warmed up, recorded and then replayed.
        x, b, grad = create_operands()
        results = [
            (y := f(x, b), *torch.autograd.grad(y, (x, b), grad)) for f in (compiled, forward)
        ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_work_is_ordered_on_a_side_stream():
    x, b, grad = create_operands()
    expected, delayed_x = run_step(x, b, grad), torch.zeros_like(x)
    matrix = torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):  # A launch on any other stream would run before the copy below.
            matrix @ matrix
        results = run_step(
            delayed_x.copy_(x.detach()).requires_grad_(), b.detach().requires_grad_(), grad
        )
    torch.cuda.synchronize()
    assert_equal(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device_than_the_current_one():
    x, b, grad = create_operands(device="cuda:1")
    with torch.cuda.device(0):
        results = run_step(x, b, grad)
        assert torch.cuda.current_device() == 0
    assert {t.device for t in results} == {x.device}
    assert_equal(
        results, run_step(*(t.detach().to("cuda:0").requires_grad_() for t in (x, b, grad)))
    )


@pytest.mark.parametrize("shape", [(200_003, 100), (64, 48, 1001)], ids=str)
def test_gradients_are_deterministic(shape):
    arguments = create_operands(shape)
    first = run_step(*arguments)
    for _ in range(5):
        assert_equal(run_step(*arguments), first)


def test_misaligned_operands():
    def misalign(name, t):
        return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)

    x, grad = make_array(np.random.default_rng(0).standard_normal((2, 300, 128)), "bfloat16")
    check_call(TRITON, "elu", grad, -1, misalign, x=x, bias=x[0])


def test_fuse_moves_a_cudnn_convolution_bias_into_the_kernel():
    baseline, fused, report = create_model_pair(
        lambda: create_convolution_stack().to("cuda", torch.float64)
    )
    x = torch.randn(5, 6, device="cuda", dtype=torch.float64)
    assert list_statuses(report) == ["fused", "fused"]
    assert [call.bias is not None for call in list_kernel_calls(fused, x)] == [
        not torch.version.hip
    ] * 2
    assert_models_close(baseline, fused, x)


@pytest.mark.parametrize("name", ["launch_enter_hook", "launch_exit_hook"])
def test_a_launch_hook_may_be_a_function_or_none(name, monkeypatch):
    from triton import knobs

    x, calls = torch.randn(8, 32, device="cuda"), []
    for hook in (calls.append, None):
        monkeypatch.setattr(knobs.runtime, name, hook)
        torch.testing.assert_close(ek.elu(x), torch.nn.functional.elu(x))
    assert len(calls) == 1


def test_the_first_launch_in_tritons_async_compile_mode():
    import triton

    x = torch.randn(8, 32, device="cuda", dtype=torch.float16)
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        y = ek.softplus(x, residual=x.double())
    torch.testing.assert_close(y, torch.nn.functional.softplus(2 * x.double()))


def test_jax_runs_on_the_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU plugin")
    x, grad = make_array(np.random.default_rng(0).standard_normal((2, 5120, 256)), "float32")
    assert {device.platform for device in ej.elu(x).devices()} == {"gpu"}
    check_call(Jax(), "elu", grad, -1, x=x, bias=x[0])


def test_a_missing_c_compiler_falls_back_with_one_warning(tmp_path):
    code = """
import torch, elukit.torch as ek
x = torch.randn(64, 64, device="cuda", requires_grad=True)
for _ in range(2):
    torch.testing.assert_close(ek.mish(x), torch.nn.functional.mish(x))
"""
    environment = {"CC": str(tmp_path / "cc"), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-P", "-W", "always", "-c", code]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("UserWarning: elukit uses torch's slower operators") == 1


@pytest.mark.parametrize("create_model", [create_mlp, create_convolution_stack])
def test_fused_mlps_and_recomputed_outputs_match_the_baseline(create_model):
    baseline, fused, _ = create_model_pair(lambda: create_model().double().cuda())
    with force_two_row_blocks() as mlp_calls:
        assert_models_close(baseline, fused, torch.randn(5, 6, dtype=torch.float64, device="cuda"))
    assert len(mlp_calls) == (create_model is create_mlp)
