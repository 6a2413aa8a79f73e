"""`select_implementation`: its reasons, its CUDA thresholds, and that every caller uses it."""

from unittest import mock

import pytest
import torch
from dispatch_overrides import force_two_row_blocks, record_kernel_calls
from fusing import create_mlp, create_model_pair, list_kernel_calls, list_statuses
from torch import nn
from torch.testing import assert_close

import elukit.torch as ek
from elukit.torch._base import internals
from elukit.torch.backends import availability
from elukit.torch.dispatch import selection
from elukit.torch.dispatch.selection import Request, select_implementation
from elukit.torch.dispatch.thresholds import NEVER

ELU = Request(selection.MODULE, ("elu",), torch.float32, "cuda", True, scalar_params=(1.0,))
RSL_RL = ELU._replace(
    operation=selection.ROW_BLOCK_MLP, keys=("elu",) * 3, widths=(235, 512, 256, 128, 12)
)


@pytest.fixture(autouse=True)
def clear_failures(monkeypatch):
    monkeypatch.setattr(availability, "failures", {})
    with mock.patch.dict(selection.cache, clear=True):
        yield


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"device_type": "mps"}, "no kernels for mps"),
        ({"dtype": torch.int32}, "no kernels for torch.int32"),
        ({"mode": internals.TRANSFORMED}, "transformed"),
        ({"keys": ("silu",), "inplace": True}, "in place"),
        ({"keys": ("prelu",), "scalar_params": (None,), "has_saved_tensor_hooks": True}, "hooks"),
        ({"keys": ("relu",)}, "the native operator is as fast on CUDA"),
        ({"unsupported_reason": "its code has been patched"}, "patched"),
    ],
)
def test_a_kernel_that_never_runs_has_a_reason(changes, reason):
    selected = select_implementation(ELU._replace(**changes))
    assert selected.min_size == NEVER
    assert reason in selected.reason


@pytest.mark.parametrize("changes", [{"allows_tf32": True}, {"dtype": torch.bfloat16}])
def test_the_host_bound_rsl_rl_update_on_tensor_cores_stays_native(changes):
    assert select_implementation(RSL_RL._replace(**changes)).min_size > 24576
    assert select_implementation(ELU._replace(**changes)).min_size > 24576 * 512


def test_the_mlp_runs_on_cuda_where_the_step_is_device_bound():
    assert select_implementation(RSL_RL._replace(allows_tf32=True)).min_size <= 98304


def test_inference_on_cuda_never_runs_in_row_blocks():
    assert select_implementation(RSL_RL._replace(requires_grad=False)).min_size == NEVER


def test_calls_modules_mlps_and_the_report_all_use_select_implementation(large):
    def reject_request(request):
        return select_implementation(request._replace(unsupported_reason="rejected by the test"))

    x, weights = torch.randn(5, 6), [torch.randn(6, 6)] * 2
    with (
        force_two_row_blocks(),
        mock.patch.object(selection, "select_implementation", reject_request),
    ):
        _, fused, report = create_model_pair(create_mlp)
        functions = fused, ek.elu, lambda x: ek.prelu(x, x[0]), lambda x: ek.mlp(x, weights)
        assert [list_kernel_calls(function, x) for function in functions] == [[]] * 4
    assert list_statuses(report) == ["left alone"] * 2
    assert {entry.reason for entry in report} == {"rejected by the test"}


def test_a_call_on_another_device_does_not_change_the_selection_for_the_cpu(large):
    ek.fuse(module := nn.ELU())
    module(torch.randn(5, 6, device="meta"))
    assert len(list_kernel_calls(module)) == 1


def test_a_failed_elu_kernel_leaves_other_mlps_fused(large):
    kernel_id = availability.KernelId("numba", "elu", torch.float32, True, False)
    availability.failures[kernel_id] = "error"
    layers = nn.Embedding(9, 6), nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 3)
    with force_two_row_blocks() as row_block_calls:
        ek.fuse(model := nn.Sequential(*layers))
        model(torch.arange(5))
    assert len(row_block_calls) == 1


def test_a_compile_error_disables_only_that_kernel(large, monkeypatch):
    from elukit.torch.backends.cpu import compiler

    ek.fuse(module := nn.CELU(0.371))
    x = torch.randn(5, 6, dtype=torch.float16)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="for celu in") as warnings:
        patch.setattr(compiler, "_compile_function", mock.Mock(side_effect=ValueError("no LLVM")))
        patch.setattr(
            "elukit.torch.backends.cpu.launch.compile_elementwise_kernel", compile_uncached
        )
        results = module(x), module(x)
    assert len(warnings) == 1
    assert_close(results, (nn.functional.celu(x, 0.371),) * 2)
    with record_kernel_calls() as calls:
        module(x), module(x.float()), ek.elu(x)
    assert [(call.op_spec.key, call.dtype) for call in calls] == [
        ("celu", torch.float32),
        ("elu", torch.float16),
    ]


def compile_uncached(*arguments):
    from elukit.torch.backends.cpu.kernel import compile_elementwise_kernel

    return compile_elementwise_kernel.__wrapped__(*arguments)
