"""Runs Linear layers and their activations as one row-block MLP, where that is selected."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..._base import internals
from ..._base.call import OpSpec, cast
from ..._base.execution_mode import EAGER
from ...backends import matmul
from ...dispatch import selection, thresholds
from ...dispatch.arguments import validate_scalar_params
from ..activation import autograd
from . import row_block_autograd
from .arguments import create_request, is_valid_mlp
from .row_block_autograd import Layer


def call_if_selected(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activations: Sequence[tuple[str, tuple[Any, ...]]],
    release_outputs: Callable[[Tensor], None],
    allows_recomputation: bool = True,
) -> Tensor | None:
    """Return the last layer's output, or None to fall back to separate layers.

    `activations` has the key and the scalar parameters of each hidden layer's activation.
    `release_outputs(x)` frees the activation outputs that were saved before x.
    """
    tensors = [x, *weights, *(bias for bias in biases if bias is not None)]
    if internals.get_execution_mode(tensors) != EAGER or not is_valid_mlp(x, weights, biases):
        return None
    keys = tuple([key for key, _ in activations])
    widths = x.shape[-1], *[weight.shape[0] for weight in weights]
    device_type, requires_grad = internals.get_device_type(x), autograd.is_grad_required(tensors)
    request = create_request(
        selection.ROW_BLOCK_MLP,
        keys,
        widths,
        x.dtype,
        device_type,
        requires_grad,
        allows_recomputation,
    )
    backend, min_row_count, *_ = selection.get_selection(request)
    if get_row_count(x) < min_row_count:
        return None
    dtype = request.dtype
    try:
        op_specs = [
            OpSpec(key, validate_scalar_params(key, params, dtype), -1, False, False, backend)
            for key, params in activations
        ]
    except (TypeError, ValueError):
        return None  # Invalid parameters: fall back to the native operator, which validates them.

    release_outputs(x)
    layers = [
        Layer(_convert_weight(weight, dtype), None if bias is None else cast(bias, dtype), op_spec)
        for weight, bias, op_spec in zip(weights, biases, [*op_specs, None], strict=True)
    ]
    is_single_block = requires_grad and not matmul.can_accumulate(x, dtype)
    block_count = 1 if is_single_block else _count_row_blocks(x, widths, min_row_count)
    bounds = [get_row_count(x) * index // block_count for index in range(block_count + 1)]
    blocks = [slice(*pair) for pair in pairwise(bounds)]
    if x.ndim == 2:
        return row_block_autograd.run_layers(cast(x, dtype), layers, blocks)
    y = row_block_autograd.run_layers(cast(x, dtype).reshape(-1, x.shape[-1]), layers, blocks)
    return internals.reshape_without_view(y, (*x.shape[:-1], y.shape[1]))


def get_row_count(x: Tensor) -> int:
    """Return the number of rows in x, with all but the last dimension flattened."""
    return math.prod(x.shape[:-1])


def _count_row_blocks(x: Tensor, widths: tuple[int, ...], min_row_count: int) -> int:
    """Return the number of row blocks, which are of nearly equal length."""
    if not x.is_cpu:  # Each block takes as much host time as an unsplit call.
        return get_row_count(x) // min_row_count
    # Every block reads each weight again, so it needs at least as many rows as any layer is wide.
    block_row_count = max(thresholds.get_cpu_block_numel() // max(widths[1:-1]), *widths)
    return -(-get_row_count(x) // block_row_count)


def _convert_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    # torch's Linear saves a view too, which keeps the values if the weight's `.data` is replaced.
    return weight.view_as(weight) if weight.dtype == dtype else weight.to(dtype=dtype)
