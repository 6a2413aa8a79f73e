"""Validates a public function's arguments, and converts them to an `ActivationCall`."""

import operator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from elukit import _checks
from elukit._definition import ACTIVATIONS
from elukit._formula import get_formula

from .._base.call import DTYPE_NAMES, ActivationCall, OpSpec, get_compute_dtype, get_result_dtype


def create_checked_call(
    key: str,
    x: Tensor,
    parameters: tuple[Any, ...],
    inplace: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    dim: int,
    backend: str,
) -> ActivationCall:
    """Return the call, or raise an error that names the invalid argument."""
    activation = ACTIVATIONS[key]
    name = activation.name
    _check_tensor(name, "input", x, x)
    shape = x.shape
    # F.prelu takes a 0-d or 1-D input with one weight, although its channels are in dimension 1.
    has_channels = not (key == "prelu" and len(shape) < 2 and dim == 1)
    if has_channels:
        _checks.normalize_channel_axis(name, "dim", dim, shape)
    if bias is not None:
        _check_tensor(name, "bias", bias, x)
        _check_broadcast_operand(name, "bias", bias, shape, dim)
    if residual is not None:
        _check_tensor(name, "residual", residual, x)
        _checks.check_residual(name, residual.shape, shape)

    compute_dtype = get_compute_dtype(get_result_dtype(x, residual))
    scalar_params: list[float | None] = []
    tensor_params = []
    for argument, value in zip(activation.parameters, parameters, strict=True):
        if type(value) is float or not isinstance(value, Tensor):
            scalar_params.append(activation.check_parameter(argument, value))
            continue
        # torch accepts a 0-d CPU tensor as a scalar, in any real dtype and with x on any device.
        if value.ndim == 0 and value.is_cpu and not (value.is_floating_point() and x.is_cpu):
            value = value.to(x.device, torch.promote_types(value.dtype, compute_dtype))
        _check_tensor(name, argument, value, x)
        if value.ndim > 1 or value.numel() != 1:
            _check_broadcast_operand(name, argument, value, shape, dim)
        scalar_params.append(None)
        tensor_params.append(value)
    if not torch.compiler.is_dynamo_compiling():  # A compiled graph checks this when it is lowered.
        get_formula(key, tuple(scalar_params), DTYPE_NAMES[compute_dtype])

    rank = len(shape) or 1
    negative_dim = operator.index(dim) % rank - rank if has_channels else -1
    op_spec = create_op_spec(key, tuple(scalar_params), negative_dim, bool(inplace), backend)
    return ActivationCall(op_spec, x, residual, bias, tuple(tensor_params))


def create_op_spec(
    key: str, scalar_params: tuple[Any, ...], dim: int, inplace: bool, backend: str
) -> OpSpec:
    """Return the `OpSpec`. It saves the output if that is exact, or if x is overwritten."""
    activation = ACTIVATIONS[key]
    saves_output = activation.saves_output or (inplace and activation.has_derivative_from_output)
    return OpSpec(key, scalar_params, dim, inplace, saves_output, backend)


@lru_cache(maxsize=256)
def validate_scalar_params(
    key: str, parameters: tuple[float, ...], dtype: torch.dtype
) -> tuple[float, ...]:
    """Return scalar `parameters` as floats, or raise ValueError if one is invalid for `dtype`."""
    activation = ACTIVATIONS[key]
    scalar_params = tuple(map(activation.check_parameter, activation.parameters, parameters))
    get_formula(key, scalar_params, DTYPE_NAMES[dtype])
    return scalar_params


def check_inplace(call: ActivationCall, requires_grad: bool) -> None:
    """Raise if x cannot hold the output, or if the output does not determine the derivative."""
    name = ACTIVATIONS[call.op_spec.key].name
    if call.residual is not None and call.dtype != call.x.dtype:
        raise TypeError(
            f"{name}: inplace=True cannot write into an input of dtype {call.x.dtype} "
            f"with a residual of dtype {call.residual.dtype}"
        )
    if requires_grad and call.op_spec.saves_output:
        for value in call.parameters:
            if value.requires_grad if isinstance(value, Tensor) else value < 0:
                raise RuntimeError(
                    f"{name}: inplace=True saves only the output, which does not determine the "
                    f"gradients for a {'learnable' if isinstance(value, Tensor) else 'negative'} "
                    "parameter. Use inplace=False."
                )


def _check_tensor(name: str, argument: str, value: Any, x: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: {argument} must be a Tensor, got {type(value).__name__}")
    if value.dtype not in DTYPE_NAMES:
        raise TypeError(
            f"{name}: {argument} must be float16, bfloat16, float32 or float64, got {value.dtype}"
        )
    if value is not x and value.device != x.device:
        raise ValueError(f"{name}: {argument} is on {value.device}, but input is on {x.device}")


def _check_broadcast_operand(
    name: str, argument: str, operand: Tensor, shape: torch.Size, dim: int
) -> None:
    _checks.normalize_channel_axis(name, "dim", dim, shape)
    _checks.check_broadcast_operand(name, argument, operand.shape, "dim", dim, shape)
