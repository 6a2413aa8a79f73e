"""`activate`, which every public activation calls, and its fast path for common eager calls.

A small call takes a few microseconds in all, and the full argument checks would double that. The
fast path looks up the cached result of `select_implementation` for operands that need no
conversion. All other calls, including every invalid one, go to `general`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from ..._base.call import DTYPE_NAMES, ActivationCall, OpSpec
from ..._base.execution_mode import EAGER, INTERCEPTED, TRANSFORMED, ExecutionMode
from ..._base.forced_backend import forced
from ..._base.internals import (
    BASE_TENSOR_TYPES,
    can_bypass_dispatcher,
    has_saved_tensor_hooks,
    is_autocasting,
    is_tracing,
    is_transformed,
    is_untraced,
    unwrap_functorch,
)
from ...backends import native
from ...dispatch import selection
from ...dispatch.arguments import create_op_spec, validate_scalar_params
from ...dispatch.selection import KERNEL_BACKENDS, Request, cache
from . import autograd, general


class _CacheEntry(NamedTuple):
    """The parts of a `Selection` that the fast path needs."""

    min_numel: int
    #: The native operator, if that is the fallback.
    operator: native.NativeOperator | None
    #: The spec for the kernels, with a `dim` of -1.
    op_spec: OpSpec


def activate(
    key: str,
    x: Tensor,
    parameters: tuple[Any, ...],
    inplace: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    dim: int,
) -> Tensor:
    """Return the activation `key` of x + bias + residual. Traced and pickled graphs call this."""
    y = _run_cached(key, x, parameters, inplace, bias, residual, dim)
    if y is None:
        return general.check_and_run(key, x, parameters, inplace, bias, residual, dim)
    return y


def _run_cached(
    key: str,
    x: Tensor,
    parameters: tuple[Any, ...],
    inplace: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    dim: int,
) -> Tensor | None:
    """Return the activation, or None to fall back to `general`."""
    mode: ExecutionMode
    if is_untraced():
        mode = EAGER
    elif is_tracing():
        return None
    else:
        mode = TRANSFORMED if is_transformed() else INTERCEPTED
    if type(x) is not Tensor or type(dim) is not int:
        return None
    dtype, has_no_addends, requires_grad = (
        x.dtype,
        bias is None and residual is None,
        x.requires_grad,
    )
    if key == "prelu":
        is_native_call = mode is EAGER and has_no_addends and dim == 1 and not inplace
        return _run_native_prelu(x, parameters[0]) if is_native_call else None
    if dim != -1 and not -x.ndim <= dim < x.ndim:
        return None
    if bias is not None:
        if type(bias) not in BASE_TENSOR_TYPES or bias.dtype is not dtype:
            return None
        if not (shape := x.shape) or bias.shape != (shape[dim],):
            return None
        requires_grad = requires_grad or bias.requires_grad
    if residual is not None:
        if type(residual) is not Tensor or residual.dtype is not dtype or residual.shape != x.shape:
            return None
        requires_grad = requires_grad or residual.requires_grad
    has_hooks = False
    if requires_grad := requires_grad and is_grad_enabled():
        has_hooks = has_saved_tensor_hooks()
    if inplace and (not has_no_addends or x.is_inference()):
        return None

    cache_key = (
        key, parameters, dtype, x.is_cpu or x.device,
        has_no_addends, inplace, requires_grad, has_hooks, mode, forced.name,
    )  # fmt: skip
    try:
        entry = cache.get(cache_key)
    except TypeError:  # A parameter is unhashable, and so is not a scalar.
        return None
    if entry is None and (entry := _create_entry(cache_key, x)) is None:
        return None
    min_numel, operator, op_spec = entry

    unwrapped = x if mode is EAGER else unwrap_functorch(x)
    if unwrapped.numel() < min_numel:
        if operator is None or type(unwrapped) not in BASE_TENSOR_TYPES:
            return None
        if has_no_addends and not inplace and operator.threshold_key != "expression":
            return operator.apply(x, *operator.arguments)  # One call less than `apply_operator`.
        try:
            return native.apply_operator(
                operator, x, bias, residual, dim, inplace, mode is not EAGER
            )
        except RuntimeError:
            if has_no_addends:
                raise
            return None  # The devices differ: `general` raises an error that names them.
    tensors = [x] if has_no_addends else [t for t in (x, bias, residual) if t is not None]
    if mode is not EAGER or not can_bypass_dispatcher(tensors):
        return None
    if not has_no_addends and (has_hooks or not _is_on_one_device(tensors)):
        return None
    if inplace and requires_grad and not op_spec.saves_output:
        return None
    if dim != -1:
        op_spec = OpSpec(
            op_spec.key, op_spec.scalar_params, dim if dim < 0 else dim - x.ndim, *op_spec[3:]
        )
    return autograd.apply_activation(
        ActivationCall(op_spec, x, residual, bias, ()), EAGER, requires_grad
    )


def _create_entry(cache_key: tuple[Any, ...], x: Tensor) -> _CacheEntry | None:
    """Cache the selection for `_run_cached`. Return None if the arguments need full validation."""
    *fields, forced_backend = cache_key
    key, parameters, dtype, _, has_no_addends, inplace, requires_grad, has_hooks, mode = fields
    if dtype not in DTYPE_NAMES or not all(type(value) in (float, int) for value in parameters):
        return None
    try:
        scalar_params = validate_scalar_params(key, parameters, dtype)
    except ValueError:
        return None
    if inplace and min(scalar_params, default=0) < 0:
        return None
    request = Request(
        selection.FUNCTION,
        (key,),
        dtype,
        x.device.type,
        requires_grad,
        mode,
        forced_backend,
        has_saved_tensor_hooks=has_hooks,
        scalar_params=scalar_params,
        has_no_addends=has_no_addends,
        inplace=bool(inplace),
        is_traced=mode is not EAGER,
    )
    backend, min_numel, _, fallback, operator = selection.select_implementation(request)
    if forced_backend in KERNEL_BACKENDS and not backend:
        return None
    op_spec = create_op_spec(key, scalar_params, -1, bool(inplace), backend)
    entry = _CacheEntry(min_numel, operator if fallback == selection.NATIVE else None, op_spec)
    selection.add_to_cache(cache_key, entry)
    return entry


def _is_on_one_device(tensors: list[Tensor]) -> bool:
    device = tensors[0].device
    return tensors[1].device == device and tensors[-1].device == device


def _run_native_prelu(x: Tensor, weight: Any) -> Tensor | None:
    """Return `torch.prelu(x, weight)` if that is selected, and otherwise None."""
    dtype = x.dtype
    if type(weight) not in BASE_TENSOR_TYPES or weight.dtype is not dtype or is_autocasting():
        return None
    requires_grad = (x.requires_grad or weight.requires_grad) and is_grad_enabled()
    # In half precision, torch rounds each term of the weight's gradient before it sums them.
    if forced.name or (requires_grad and (dtype.itemsize == 2 or has_saved_tensor_hooks())):
        return None
    if (min_numel := cache.get(cache_key := (dtype, x.is_cpu or x.device, requires_grad))) is None:
        if dtype not in DTYPE_NAMES:
            return None
        fields = selection.FUNCTION, ("prelu",), dtype, x.device.type, requires_grad
        selected = selection.select_implementation(Request(*fields, scalar_params=(None,)))
        min_numel = selection.add_to_cache(cache_key, selected.min_size)
    if x.numel() >= min_numel:
        return None
    try:
        return torch.prelu(x, weight)
    except RuntimeError:  # The shapes or devices differ: `general` raises the error.
        return None
