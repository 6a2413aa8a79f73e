"""The report of `fuse`, and the sizes that it states, at the default thresholds."""

import re
from contextlib import nullcontext

import pytest
import torch
from dispatch_overrides import enable_convolution_bias_fusion
from fusing import create_convolution_stack, list_kernel_calls, list_statuses
from torch import nn

import elukit.torch as ek


def test_report_text():
    class Custom(nn.ELU):
        pass

    body = nn.Sequential(nn.Linear(2, 2), nn.ELU(), nn.PReLU(), Custom(), ek.CELU())
    report = ek.fuse(nn.ModuleDict({"body": body, "act": nn.SELU()}))
    suffix = "recomputed from 524,288 elements"
    reason = f"elukit's CPU kernel from 16,384 elements in inference, 262,144 in training; {suffix}"
    assert str(report).splitlines() == [
        f"body.1  ELU    swapped     {reason}",
        "body.2  PReLU  swapped     elukit's CPU kernel from 262,144 elements in training; "
        + suffix,
        "body.3  ELU    left alone  Custom is a subclass, which may compute something else",
        f"body.4  CELU   swapped     it is elukit's own layer already; {suffix}",
        f"act     SELU   swapped     {reason}",
        "0 fused, 4 swapped, 1 left alone.",
        "torch's own code runs on smaller inputs, and under compile or torch.func.",
    ]
    assert "left alone  celu: alpha must not be 0" in str(ek.fuse(nn.CELU(0.0)))
    assert "left alone  the native operator is as fast" in str(ek.fuse(nn.ReLU()))
    assert str(ek.fuse(nn.Hardswish())).startswith("The model holds no activation")
    assert str(ek.fuse(nn.ELU())).startswith("(model)  ELU  swapped")


@pytest.mark.parametrize("recompute", [True, False])
def test_the_row_block_mlp_starts_at_the_reported_row_count(recompute):
    model = nn.Sequential(nn.Linear(2, 512), nn.ELU(), nn.Linear(512, 1))
    [entry] = ek.fuse(model, recompute=recompute)
    suffix = "rows;" if recompute else "rows in inference;"
    assert entry.status == "fused"
    assert entry.reason.startswith(f"one operation with its Linear layers from 2,048 {suffix}")
    assert ("recomputed" in entry.reason) == recompute
    nodes = [type(model(torch.ones(row_count, 2)).grad_fn).__name__ for row_count in (2047, 2048)]
    assert nodes == ["AddmmBackward0", "_RowBlockMLPBackward" if recompute else "AddmmBackward0"]


def test_a_bias_is_reported_as_fused_only_under_cudnn():
    assert list_statuses(ek.fuse(create_convolution_stack())) == ["swapped", "swapped"]
    with enable_convolution_bias_fusion():
        first, second = ek.fuse(create_convolution_stack())
    assert (first.status, second.status) == ("fused", "fused")
    assert "adds the Conv1d's bias" in first.reason


@pytest.mark.parametrize(
    ("module_class", "phase"), [(nn.ELU, "inference"), (nn.ELU, "training"), (nn.PReLU, "training")]
)
def test_the_kernels_start_at_the_reported_size(module_class, phase):
    module = module_class()
    [entry] = ek.fuse(module)
    size = int(re.search(rf"([\d,]+)( elements)? in {phase}", entry.reason)[1].replace(",", ""))
    with torch.no_grad() if phase == "inference" else nullcontext():
        counts = [
            len(list_kernel_calls(module, torch.ones(n, requires_grad=True)))
            for n in (size - 1, size)
        ]
    assert counts == [0, 1]


def test_a_forced_backend_runs_at_any_size():
    module = nn.ELU()
    ek.fuse(module)
    with ek.backend("numba"):
        assert len(list_kernel_calls(module)) == 1
