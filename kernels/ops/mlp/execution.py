"""Runs one pass of the fused MLP on base tensors, with the decomposition if its kernels fail."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._base import internals
from ...backends import availability, loading, memory
from ...backends.availability import KernelId, KernelUnavailableError
from ...backends.gpu.mlp.spec import ForwardResult, GradientMask, MLPSpec
from ...dispatch import selection
from . import decomposition


def run_forward(spec: MLPSpec, x: Tensor, parameters: Sequence[Tensor]) -> ForwardResult:
    """Return the output and the buffers for the backward pass."""
    x, *parameters = _prepare_operands(x, *parameters)
    results = spec.allocate_results(x)
    try:
        _launch_on_device(spec, x, lambda plan: plan.run_forward(x, parameters, results))
    except KernelUnavailableError as error:
        _disable_kernels(spec, False, error)
        decomposition.fill_results(spec, x, parameters, results)
    return results


def run_backward(
    spec: MLPSpec,
    mask: GradientMask,
    output_grad: Tensor,
    packed: Tensor,
    preacts: Tensor | None,
    layer_input: Tensor,
) -> list[Tensor]:
    """Return the gradients in `mask`: the input's, each weight's, then each bias's.

    `layer_input` is the staged input if the spec has one, and otherwise x.
    """
    output_grad, layer_input = _prepare_operands(output_grad, layer_input)
    # Assigning to `x.data` does not change x's version.
    expected = (
        (*output_grad.shape[:-1], spec.staged_width or spec.widths[0]),
        spec.dtype,
        packed.device,
    )
    if (actual := (layer_input.shape, layer_input.dtype, layer_input.device)) != expected:
        raise RuntimeError(
            f"mlp: the saved input was {expected} in the forward pass, and is now {actual}"
        )
    gradients = spec.allocate_gradients(mask, output_grad)
    operands = output_grad, packed, preacts, layer_input
    try:
        # After a failure in the forward pass, `preacts` may not have been written.
        if not availability.failures or not _has_forward_failure(spec):
            _launch_on_device(
                spec, packed, lambda plan: plan.run_backward(mask, *operands, gradients)
            )
            return gradients
    except KernelUnavailableError as error:
        _disable_kernels(spec, True, error)
    weights, biases = decomposition.unpack_parameters(spec, packed)
    values = decomposition.compute_gradients(spec, mask, output_grad, layer_input, weights, biases)
    return [*map(Tensor.copy_, gradients, values)]


def _prepare_operands(*tensors: Tensor) -> list[Tensor]:
    """Return the tensors as contiguous ones, or raise if the storage of one has been freed."""
    for tensor in tensors:
        memory.check_storage(tensor, memory.compute_span(tensor))
    return [t if t.is_contiguous() else t.detach().contiguous() for t in tensors]


def _launch_on_device(spec: MLPSpec, tensor: Tensor, run_plan: Callable[[Any], None]) -> None:
    """Call `run_plan` with the launch plan for the tensor's device, while that one is current."""
    device_index = tensor.get_device()
    if device_index < 0 or device_index == internals.get_current_device():
        run_plan(_get_plan(spec, device_index))
    else:
        with torch.cuda.device(device_index):
            run_plan(_get_plan(spec, device_index))


@lru_cache(maxsize=256)
def _get_plan(spec: MLPSpec, device_index: int) -> Any:
    return loading.import_kernels("triton", ".gpu.mlp.launch").LaunchPlan(spec, device_index)


def _get_kernel_id(spec: MLPSpec, is_backward: bool) -> KernelId:
    return KernelId("triton", selection.FUSED_MLP, spec.dtype, True, is_backward)


def _has_forward_failure(spec: MLPSpec) -> bool:
    return "triton" in availability.failures or _get_kernel_id(spec, False) in availability.failures


def _disable_kernels(spec: MLPSpec, is_backward: bool, error: KernelUnavailableError) -> None:
    """Send later calls to separate layers, or raise `error` if Triton is forced."""
    if spec.is_forced:
        raise error
    availability.record_failure(_get_kernel_id(spec, is_backward), error)
