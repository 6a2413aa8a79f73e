"""Runs an MLP in the Triton kernels, where `select_implementation` chooses them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._base import internals
from ..._base.execution_mode import COMPILED, EAGER, ExecutionMode
from ..._base.forced_backend import forced
from ...backends.gpu.mlp.spec import MLPSpec
from ...dispatch import selection, thresholds
from ...dispatch.arguments import validate_scalar_params
from ...dispatch.thresholds import NEVER
from . import autograd
from .arguments import create_request, has_many_rows, is_valid_mlp

#: An activation's key and its parameters as the user gave them, or None for no activation.
Activation = tuple[str, tuple[Any, ...]] | None


def is_enabled() -> bool:
    """Return whether Triton is forced, or any GPU gets the kernels by default."""
    return forced.name == "triton" or len(thresholds.FUSED_MLP) > 0


def can_be_selected(x: Any) -> bool:
    """Return False if no call on x can select the kernels, whatever its layers."""
    if not is_enabled() or type(x) not in internals.BASE_TENSOR_TYPES:
        return False
    return bool(forced.name) or is_dynamo_compiling() or has_many_rows(x)


def call_if_selected(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activations: tuple[Activation, ...],
    allows_recomputation: bool = True,
) -> Tensor | None:
    """Return the output of the layers, each with its activation, or None to fall back."""
    parameters = [*weights, *[bias for bias in biases if bias is not None]]
    tensors = [x, *parameters]
    mode = internals.get_execution_mode(tensors)
    if mode not in (EAGER, COMPILED) or not x.ndim or x.is_nested:
        return None
    if is_dynamo_compiling():
        min_row_count, spec = _select_spec(
            x, weights, biases, activations, allows_recomputation, mode
        )
        if spec is None or not internals.guard_min_numel(x, min_row_count * spec.widths[0]):
            return None
        return autograd.call_compiled(spec, x.contiguous(), parameters)

    device_type = internals.get_device_type(x)
    cache_key = (
        *[(t.shape, t.dtype, t.get_device(), t.requires_grad) for t in parameters],
        *[bias is None for bias in biases],
        (x.shape[-1], x.dtype, x.get_device(), x.requires_grad, activations, allows_recomputation),
        torch.is_grad_enabled() and (internals.has_saved_tensor_hooks(),),
        internals.get_autocast_dtype(device_type),
        internals.is_tf32_allowed(device_type),
        internals.has_function_modes(),
        forced.name,
    )
    if (selected := selection.cache.get(cache_key)) is None:
        selected = _select_spec(x, weights, biases, activations, allows_recomputation, mode)
        selection.add_to_cache(cache_key, selected)
    min_row_count, spec = selected
    if spec is None or x.numel() < min_row_count * spec.widths[0]:
        return None
    # A copy, as torch's Linear makes one, leaves the program free to modify x.
    return autograd.call_eagerly(spec, x.contiguous(), parameters)


def _select_spec(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activations: tuple[Activation, ...],
    allows_recomputation: bool,
    mode: ExecutionMode,
) -> tuple[int, MLPSpec | None]:
    """Return the row count from which the kernels run, and their spec if they ever do."""
    parameter_dtype = weights[0].dtype
    has_one_dtype = all(t is None or t.dtype == parameter_dtype for t in (*weights, *biases))
    if not (has_one_dtype and is_valid_mlp(x, weights, biases)):
        return NEVER, None
    widths = internals.specialize_scalars([x.shape[-1], *[weight.shape[0] for weight in weights]])
    first_saved_layer = _find_first_saved_layer(x, weights, biases)
    requires_grad = first_saved_layer < len(weights)
    keys = tuple([activation[0] for activation in activations if activation is not None])
    device_type = internals.get_device_type(x)
    request = create_request(
        selection.FUSED_MLP,
        keys,
        widths,
        x.dtype,
        device_type,
        requires_grad,
        allows_recomputation,
        mode,
    )
    selected, dtype = selection.get_selection(request), request.dtype
    if not selected.backend:
        return NEVER, None
    activations = tuple([a and (a[0], internals.specialize_scalars(a[1])) for a in activations])
    if (checked_activations := _check_activations(activations, dtype)) is None:
        return NEVER, None

    # torch's Linear saves x only for its weight's gradient, and under autocast it saves a copy. In
    # any other case the program may modify x. An asynchronous load needs rows aligned to 4 bytes.
    saves_x = first_saved_layer == 0 and weights[0].requires_grad and x.dtype == dtype
    is_aligned = widths[0] * dtype.itemsize % 4 == 0
    return selected.min_size, MLPSpec(
        widths,
        checked_activations,
        tuple([bias is not None for bias in biases]),
        dtype,
        x.dtype,
        parameter_dtype,
        request.allows_tf32 and dtype == torch.float32,
        first_saved_layer,
        stages_input=requires_grad and not (saves_x and is_aligned),
        is_forced=bool(request.forced_backend),
    )


def _find_first_saved_layer(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> int:
    """Return the index of the first layer whose output requires a gradient, or else the depth."""
    if torch.is_grad_enabled():
        for layer, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            if x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad):
                return layer
    return len(weights)


@internals.assume_constant_result
def _check_activations(activations: tuple[Activation, ...], dtype: torch.dtype) -> Any:
    """Return the activations with floats for parameters, or None if any parameter is invalid."""
    try:
        return tuple([a and (a[0], validate_scalar_params(a[0], a[1], dtype)) for a in activations])
    except (TypeError, ValueError):
        return None  # Fall back to the separate layers, which validate the parameters.
