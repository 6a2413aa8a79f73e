"""Checks that tensors form an MLP, and describes the call for `select_implementation`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._base import internals
from ..._base.call import DTYPE_NAMES
from ..._base.execution_mode import EAGER, ExecutionMode
from ..._base.forced_backend import forced
from ...dispatch import thresholds
from ...dispatch.selection import Request


def create_request(
    operation: str,
    keys: tuple[str, ...],
    widths: tuple[int, ...],
    input_dtype: torch.dtype,
    device_type: str,
    requires_grad: bool,
    allows_recomputation: bool = True,
    mode: ExecutionMode = EAGER,
) -> Request:
    """Describe a call on this thread to layers of `widths`, with the activations `keys`."""
    autocast_dtype = internals.get_autocast_dtype(device_type)
    is_converted = autocast_dtype is not None and input_dtype != torch.float64
    reason = "a function mode must see the native functions"
    return Request(
        operation,
        keys,
        autocast_dtype if autocast_dtype and is_converted else input_dtype,
        device_type,
        requires_grad,
        mode,
        forced.name,
        has_saved_tensor_hooks=requires_grad and internals.has_saved_tensor_hooks(),
        autocast_dtype=autocast_dtype,
        allows_recomputation=allows_recomputation,
        widths=widths,
        allows_tf32=internals.is_tf32_allowed(device_type),
        unsupported_reason=reason if internals.has_function_modes() else "",
    )


def has_many_rows(x: Any) -> bool:
    """Return whether x has `MIN_ROW_COUNT` rows, and no tracer or transform observes the call."""
    # A tracer would record the test of the size, so tracers are ruled out first.
    if (
        type(x) not in internals.BASE_TENSOR_TYPES
        or is_dynamo_compiling()
        or internals.is_jit_tracing()
    ):
        return False
    if (
        (numel := x.numel()) < thresholds.MIN_ROW_COUNT
        or x.is_nested
        or not internals.is_untraced()
    ):
        return False
    return x.ndim > 0 and numel >= thresholds.MIN_ROW_COUNT * x.shape[-1]


def is_valid_mlp(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> bool:
    """Return whether the shapes match, on one device and in one floating-point compute dtype."""
    width = x.shape[-1:]
    for weight, bias in zip(weights, biases, strict=True):
        if weight.ndim != 2 or weight.shape[1:] != width or not weight.numel():
            return False
        width = weight.shape[:1]
        if bias is not None and bias.shape != width:
            return False
    tensors = [x, *weights, *[bias for bias in biases if bias is not None]]
    if any(t.device != x.device or t.dtype not in DTYPE_NAMES for t in tensors):
        return False
    if all(tensor.dtype == x.dtype for tensor in tensors):
        return True
    is_autocast = internals.get_autocast_dtype(internals.get_device_type(x)) is not None
    return is_autocast and all(tensor.dtype != torch.float64 for tensor in tensors)
