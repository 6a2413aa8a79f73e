"""The host cost of a training step, against the baseline: launches, reads and Python calls."""

import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from dispatch_overrides import force_two_row_blocks, record_kernel_calls
from fusing import create_mlp, create_model_pair
from torch import nn

from elukit.torch.dispatch import selection
from elukit.torch.fusion import recompute

#: The operators that read a value back from the device.
SYNCHRONIZING_OPERATORS = {
    "aten::item",
    "aten::_local_scalar_dense",
    "aten::equal",
    "aten::is_nonzero",
}
#: The operators that launch no kernel of their own.
METADATA_OPERATORS = (
    *("empty", "view", "as_strided", "detach", "expand", "transpose", "::t", "slice", "narrow"),
    *("resolve_", "alias", "_lazy_clone", "squeeze", "select", "resize_", "set_", "reshape"),
    "zero_",  # `allocation` zeroes the padding of a CPU output.
)


def create_convolutions(**options):
    layers = [m for _ in range(4) for m in (nn.Conv1d(4, 4, 3, padding=1, **options), nn.ELU())]
    return nn.Sequential(*layers)


def run_step(model, x):
    torch.autograd.grad(model(x).square().mean(), [*model.parameters()])


def list_operators(model, x):
    """Return the name of each outermost operator of a step, and of every operator."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_step(model, x)
    events = [event for event in profile.events() if event.name.startswith("aten::")]
    outermost = [e.name for e in events if not (e.cpu_parent and e.cpu_parent.name[:6] == "aten::")]
    return outermost, {event.name for event in events}


def count_launches(model, x):
    with record_kernel_calls() as kernel_calls:
        operators, _ = list_operators(model, x)
    native_count = sum(
        not any(substring in name for substring in METADATA_OPERATORS) for name in operators
    )
    return native_count + len(kernel_calls)


@contextmanager
def record_python_calls():
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def count_python_calls(function, *arguments):
    function(*arguments)
    with record_python_calls() as calls:
        function(*arguments)
    return len(calls)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate"])
def test_recomputation_reads_no_value_and_compares_nothing(large, padding_mode):
    _, fused, _ = create_model_pair(lambda: create_convolutions(padding_mode=padding_mode))
    x = torch.randn(2, 4, 4096)
    with (
        mock.patch.object(recompute, "_mark_by_comparison", None),
        record_kernel_calls() as kernel_calls,
    ):
        _, operators = list_operators(fused, x)
    assert not operators & SYNCHRONIZING_OPERATORS
    assert len(kernel_calls) == 4 + 4 + 3  # Forward, backward, and all outputs but the last.


@pytest.mark.parametrize(("recompute", "extra_count"), [(False, 0), (True, 3)])
def test_a_step_launches_one_more_kernel_for_each_recomputed_output(large, recompute, extra_count):
    baseline, fused, _ = create_model_pair(create_convolutions, recompute=recompute)
    x = torch.randn(2, 4, 4096)
    assert count_launches(fused, x) == count_launches(baseline, x) + extra_count


def test_the_row_block_mlp_reads_no_value(large):
    with force_two_row_blocks() as row_block_calls:
        _, operators = list_operators(create_model_pair()[1], torch.randn(5, 6))
    assert row_block_calls and not operators & SYNCHRONIZING_OPERATORS


def test_a_small_step_runs_the_baselines_operators():
    baseline, fused, _ = create_model_pair()
    x = torch.randn(5, 6)
    assert list_operators(fused, x) == list_operators(baseline, x)


def test_a_native_call_adds_at_most_three_python_calls():
    baseline, fused, _ = create_model_pair(nn.ELU)
    baseline.forward = nn.ELU.forward.__wrapped__.__get__(baseline)
    x = torch.randn(5, 6, requires_grad=True)
    assert count_python_calls(fused, x) <= count_python_calls(baseline, x) + 3


@pytest.mark.parametrize("row_count", [1, 4096])
def test_an_mlp_below_the_thresholds_adds_few_python_calls(row_count):
    baseline, fused, _ = create_model_pair(create_mlp)
    x = torch.randn(row_count, 6)
    counts = [count_python_calls(run_step, model, x) for model in (baseline, fused)]
    assert counts[1] <= counts[0] + 24


@pytest.mark.parametrize(("requires_grad", "max_call_count"), [(False, 28), (True, 36)])
def test_a_kernel_call_makes_few_python_calls(large, requires_grad, max_call_count):
    _, fused, _ = create_model_pair(nn.ELU, recompute=False)
    x = torch.randn(5, 6, requires_grad=requires_grad)
    assert count_python_calls(fused, x) <= max_call_count


def test_a_repeated_step_takes_every_selection_from_the_cache(size):
    _, fused, _ = create_model_pair(create_convolutions)
    run_step(fused, x := torch.randn(2, 4, 8))
    with mock.patch.object(selection, "select_implementation", None):
        run_step(fused, x)
    assert selection.cache
