"""The launch count, the memory for partial sums, and the fallback if Triton fails."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_backends import GPU, needs_triton

import elukit.torch as ek
from elukit.torch.backends import availability
from elukit.torch.backends.protocol import Geometry, KernelSpec
from elukit.torch.dispatch import selection

pytestmark = [needs_triton, pytest.mark.moves_to_gpu]
LAUNCH = "elukit.torch.backends.gpu.launcher.CompiledLauncher.launch"


@pytest.mark.parametrize(
    ("shape", "expected"), [((300, 100), 2), ((4, 100, 50), 2), ((8, 20011), 1)]
)
def test_a_backward_pass_with_three_reductions_takes_at_most_two_launches(
    shape, expected, monkeypatch
):
    x = torch.randn(shape, device=GPU, requires_grad=True)
    bias, a = torch.ones(2, shape[1], device=GPU, requires_grad=True)
    launchers = []
    monkeypatch.setattr(LAUNCH, lambda self, *_: launchers.append(self))
    with ek.backend("triton"):
        y = ek.selu(x, alpha=a, scale=a, bias=bias, dim=1)
    launchers.clear()
    torch.autograd.grad(y, (x, bias, a), y)
    assert len(launchers) == expected


SIZES = st.one_of(st.integers(1, 40), st.integers(1, 3000), st.just(1_000_003))


@settings(max_examples=500)
@given(SIZES, SIZES, SIZES, st.integers(1, 5), st.sampled_from(["bfloat16", "float32"]))
def test_partial_sums_take_less_than_a_quarter_of_x(outer, channels, inner, reduction_count, dtype):
    from elukit.torch.backends.gpu.elementwise import launch, tiling

    reductions, numel = tuple((i, i) for i in range(reduction_count)), outer * channels * inner
    spec = KernelSpec(
        dtype, dtype, "absent", dtype, (dtype,) * reduction_count, True, reductions, 32
    )
    strides = (1 if channels > 1 else None,) * reduction_count
    inner_size = inner if channels > 1 else numel
    geometry = Geometry(numel, channels, inner_size, 0, strides, channels * inner)
    kernels = launch._bind_kernels(spec, (None, None), (), geometry)
    workspace_bytes = 4 * sum(count for _, count in kernels.partial_counts)
    x_bytes = numel * getattr(torch, dtype).itemsize
    assert workspace_bytes < max(x_bytes / 4, tiling.SMALL_WORKSPACE_BYTES)


@pytest.fixture
def default_triton(large, monkeypatch):
    """Select Triton on this device without forcing it, and reset its failures afterwards."""
    monkeypatch.setitem(selection._DEVICE_BACKENDS, GPU, "triton")
    monkeypatch.setattr(availability, "failures", {})


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
@pytest.mark.parametrize("inplace", [False, True])
def test_an_unavailable_triton_falls_back_with_one_warning(
    failing_pass, inplace, default_triton, monkeypatch
):
    def raise_unavailable(*_):
        cause = RuntimeError("Failed to find C compiler")
        raise availability.KernelUnavailableError("triton", cause, affects_backend=True)

    def inject_failure(current_pass):
        if current_pass == failing_pass:
            monkeypatch.setattr(LAUNCH, raise_unavailable)

    x, b = (torch.randn(shape, device=GPU, requires_grad=True) for shape in ((5, 8), 8))
    expected = F.elu(x + b)
    with pytest.warns(UserWarning, match="slower operators.*C compiler") as warnings:
        for _ in range(2):
            inject_failure("forward")
            y = ek.elu(x * 1, inplace=inplace, bias=b)
            inject_failure("backward")
            assert_close(y, expected)
            assert_close(
                *(torch.autograd.grad(t.sum(), (x, b), retain_graph=True) for t in (y, expected))
            )
    assert len(warnings) == 1
    with pytest.raises(RuntimeError, match="Triton cannot run here"), ek.backend("triton"):
        ek.elu(x)


def test_a_compile_error_disables_only_that_kernel(default_triton, monkeypatch):
    from elukit.torch.backends.gpu.launcher import CompiledLauncher

    launch, launched_dtypes = CompiledLauncher.launch, []

    def fail_in_float16(self, device, tensors):
        if tensors[0].dtype == torch.float16:
            raise availability.KernelUnavailableError(
                "triton", ValueError("ptxas"), affects_backend=False
            )
        launched_dtypes.append(tensors[0].dtype)
        launch(self, device, tensors)

    monkeypatch.setattr(CompiledLauncher, "launch", fail_in_float16)
    x = torch.randn(5, 8, device=GPU)
    with pytest.warns(UserWarning, match="for elu in torch.float16.*ptxas") as warnings:
        for operand in (x.half(), x, x.half()):
            assert_close(ek.elu(operand), F.elu(operand))
    assert (len(warnings), launched_dtypes) == (1, [torch.float32])
