"""Measures one case of the `mlp` study."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from inspect import unwrap
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

import elukit.torch as ek

from ..harness.framework import Framework
from ..harness.results import Row
from ..harness.timing import Call, Timer, run_interleaved
from ..harness.torch_framework import report_compile_errors
from ..harness.validation import require_close
from .model_specs import MLP_WIDTHS
from .torch_networks import create_mlp


def measure_case(framework: Framework, row: Row, baselines: Sequence[str], seconds: float) -> Row:
    torch.compiler.reset()
    torch.manual_seed(0)
    x = framework.create_random(row["input"], 0)
    baseline = create_mlp(MLP_WIDTHS[row["model"]], nn.ELU).to(x)
    # The forced back end affects only elukit's calls, so the baselines can run under it.
    with framework.enable_precision(row["dtype"]), ek.backend("triton"):
        calls = {
            name: _create_step(_create_provider(baseline, name), x, row)
            for name in dict.fromkeys(["eager", "elukit", *baselines])
        }
        with report_compile_errors("--peer eager"):
            framework.warm_up(calls, 3)  # CUDA graphs are recorded in the second call.
        if framework.gpu_name:  # A stub driver computes nothing.
            dtype = "float32" if row["dtype"] == "float32" else "bfloat16"
            expected, actual = (framework.to_numpy(calls[name]()) for name in ("eager", "elukit"))
            require_close(expected, actual, dtype)
        memory = {name: framework.measure_peak_bytes(calls[name]) for name in ("eager", "elukit")}
        result: Row = {"memory": memory, "wall": framework.measure_wall_times(calls, seconds)}
        if framework.gpu_name:
            timers = {name: _create_kernel_timer(call) for name, call in calls.items()}
            result["device"] = run_interleaved(timers, 0)
    return result


def _create_provider(baseline: nn.Module, name: str) -> Any:
    model = copy.deepcopy(baseline)
    if name.startswith("elukit"):
        ek.fuse(model)
    elif name == "eager":  # Bypass the wrapper that `fuse` installs on each class's `forward`.
        for module in model.modules():
            module.forward = MethodType(unwrap(type(module).forward), module)
    if name in ("eager", "elukit"):
        return model
    mode = "default" if name in ("compile", "elukit-compiled") else name
    return torch.compile(model, mode=mode, dynamic=False, fullgraph=True)


def _create_step(model: Any, x: Tensor, row: Row) -> Call:
    """Return a call that gives the output or, in training, the first weight's gradient."""
    parameters, uses_autocast = [*model.parameters()], row["dtype"] == "bfloat16"

    def run_forward() -> Any:
        with torch.autocast(x.device.type, torch.bfloat16) if uses_autocast else nullcontext():
            return model(x)

    def run_training_step() -> Any:
        (run_forward().float() - 1).square().mean().backward()
        gradient = parameters[0].grad
        for parameter in parameters:
            parameter.grad = None
        return gradient

    def run_inference() -> Any:
        with torch.inference_mode():
            return run_forward()

    return Call(run_training_step if row["step"] == "training" else run_inference)


def _create_kernel_timer(call: Call) -> Timer:
    """Return a timer for the sum of the kernels' durations, without the gaps between them."""

    def time_kernels(call_count: int) -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(call_count):
                call()
            torch.cuda.synchronize()
        microseconds = sum(event.self_device_time_total for event in profile.key_averages())
        return microseconds / 1e6 / call_count

    return time_kernels
