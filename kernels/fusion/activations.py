"""Runs a fused activation module on the kernels, if `select_implementation` selects them.

`run_if_selected` is the general path. Two cache levels in front of it save host time: `call_module`
looks up the size thresholds, and `_run_cached`, for an input above them, the kernel's `OpSpec`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from .._base import internals
from .._base.call import DTYPE_NAMES, ActivationCall, OpSpec, cast
from .._base.forced_backend import forced
from .._base.internals import is_autocasting, is_eager_tensor, is_tf32_allowed
from ..backends import plan
from ..dispatch import selection, thresholds
from ..dispatch.arguments import create_checked_call, create_op_spec, validate_scalar_params
from ..dispatch.selection import Request, add_to_cache, cache
from ..ops.activation import autograd, general
from . import flags, module_specs, recompute
from .flags import KEEPS_OUTPUT
from .module_specs import LAYER_SPECS, PRELU, XIELU, ModuleSpec

_MAX_OP_SPEC_COUNT = 256
#: Constructs a NamedTuple in half the time of its constructor.
_new_tuple = tuple.__new__


class _CacheEntry(NamedTuple):
    """The cached selections for one module class, dtype, device and grad mode."""

    #: Below this size the original `forward` runs.
    min_numel: int
    #: From this size the output may be recomputed.
    min_recomputed_numel: int
    #: None for a class in `LAYER_SPECS`.
    spec: ModuleSpec | None
    #: The cache of `_run_cached`: `(min_numel, op_spec)` by the remaining fields of the request.
    op_specs: dict[tuple[Any, ...], tuple[int, OpSpec | None]]


def call_module(forward: Callable[..., Any], module: Any, x: Tensor) -> Any:
    """Return the module's output, from the kernels if they are selected and else from `forward`."""
    if (numel := x.numel()) < thresholds.MIN_MODULE_NUMEL and not forced.name:
        return forward(module, x)
    state = module.__dict__
    # With grad mode off, the selection depends on neither `requires_grad` nor `KEEPS_OUTPUT`.
    grad_state = is_grad_enabled() and (x.requires_grad, KEEPS_OUTPUT in state)
    cache_key = type(module), state.get("approximate"), x.dtype, x.is_cpu or x.device, grad_state
    if (entry := cache.get(cache_key)) is None:
        # The class of a parametrized module refers to the module, so it must not be in a key.
        if module_specs.get_spec(type(module)) is None and type(module) not in LAYER_SPECS:
            return forward(module, x)
        entry = add_to_cache(cache_key, _create_cache_entry(module, x))
    if numel < entry[0] and not forced.name:
        return forward(module, x)
    _, min_recomputed_numel, spec, op_specs = entry
    if spec is None:
        return call_activation(module, x, partial(forward, module))
    if numel >= min_recomputed_numel:
        y = recompute.call_with_recomputation(
            partial(_run_cached, spec, op_specs, module), x, module_specs.get_key(module)
        )
    else:
        y = _run_cached(spec, op_specs, module, x)
    return forward(module, x) if y is None else y


def _create_cache_entry(module: Any, x: Tensor) -> _CacheEntry:
    spec, device_type = module_specs.get_spec(type(module)), internals.get_device_type(x)
    is_recomputed = is_grad_enabled() and x.requires_grad and flags.is_recomputation_enabled(module)
    key = module_specs.get_key(module)
    request = recompute.create_request(
        key, x.dtype, device_type, allows_recomputation=is_recomputed
    )
    min_numel = min_recomputed_numel = selection.get_selection(request).min_size
    if spec is not None:
        requires_grad = is_grad_enabled() and (x.requires_grad or bool(spec.tensor_params))
        request = request._replace(operation=selection.MODULE, requires_grad=requires_grad)
        min_numel = selection.get_selection(request).min_size
    return _CacheEntry(min_numel, min_recomputed_numel, spec, {})


def _run_cached(
    spec: ModuleSpec, op_specs: dict[Any, Any], module: Any, x: Tensor
) -> Tensor | None:
    """Return `run_if_selected(module, x)`, from a cached `OpSpec` where possible."""
    state = module.__dict__
    if not is_eager_tensor(x) or state.get("inplace") or spec is XIELU:
        return run_if_selected(module, x)
    forced_backend = forced.name
    tensor_params: tuple[Tensor, ...] = ()
    cache_key: tuple[Any, ...] = (
        type(module).forward,
        getattr(spec.namespace, spec.function_name),
        forced_backend,
        is_autocasting() and internals.get_autocast_dtype(internals.get_device_type(x)),
    )
    requires_grad = x.requires_grad
    for name in spec.scalar_params:
        cache_key += (state.get(name),)
    if spec is PRELU:
        weight = internals.get_parameter(state, "weight")
        if type(weight) is not Parameter or not is_eager_tensor(weight):
            return run_if_selected(module, x)
        tensor_params, requires_grad = (weight,), requires_grad or weight.requires_grad
        cache_key += weight.shape, weight.dtype, weight.device, x.device, x.ndim, x.shape[1:2]
    if requires_grad := requires_grad and is_grad_enabled():
        cache_key += internals.has_saved_tensor_hooks(), x.is_cpu or is_tf32_allowed("cuda")
    try:
        min_numel, op_spec = op_specs[cache_key]
    except TypeError:  # A scalar parameter is unhashable, so it is invalid.
        return None
    except KeyError:
        if len(op_specs) >= _MAX_OP_SPEC_COUNT:  # A parameter may change at every step.
            op_specs.clear()
        min_numel, call = _select_call(spec, module, x, None, requires_grad)
        if call is not None and forced_backend == "torch":
            return general.run_call(call)
        op_spec = None if call is None else call.op_spec
        op_specs[cache_key] = min_numel, op_spec
    if min_numel and x.numel() < min_numel:
        return None
    if op_spec is None:  # Cached for an input below `min_numel`, or for invalid arguments.
        op_specs.pop(cache_key, None)
        return run_if_selected(module, x)
    call = _new_tuple(ActivationCall, (op_spec, x, None, None, tensor_params))
    return (
        autograd.apply_activation(call, internals.EAGER, True)
        if requires_grad
        else plan.run_forward(call)
    )


def call_activation(module: Any, x: Tensor, activate: Callable[[Tensor], Any]) -> Any:
    """Return `activate(x)`, which the backward pass recomputes if `module` enables that."""
    if x.requires_grad and flags.is_recomputation_enabled(module):
        return recompute.call_with_recomputation(activate, x, module_specs.get_key(module))
    return activate(x)


def call_compiled(forward: Callable[..., Any], module: Any, x: Tensor) -> Any:
    """Return the output of `forward`, while torch.compile traces."""
    if flags.KEEPS_COMPILED_OUTPUT in vars(module) or not module_specs.is_recomputable(module):
        return forward(module, x)
    return call_activation(module, x, partial(forward, module))


def create_request(
    spec: ModuleSpec,
    module: Any,
    dtype: torch.dtype,
    device_type: str,
    requires_grad: bool,
    adds_bias: bool = False,
) -> Request:
    """Return the request for a call to `module` on this thread, with an input of `dtype`."""
    key, reason = module_specs.get_key(module), module_specs.find_unsupported_reason(spec, module)
    scalar_params: tuple[Any, ...] = (None,) * len(spec.tensor_params)
    if internals.has_function_modes():
        reason = "a function mode must see torch's own function"
    elif not (reason or spec.tensor_params) and dtype in DTYPE_NAMES:
        try:
            scalar_params = validate_scalar_params(*module_specs.get_arguments(spec, module), dtype)
        except ValueError as error:  # Fall back to the native operator, which validates them.
            reason = str(error)
    return Request(
        selection.CONVOLUTION_BIAS if adds_bias else selection.MODULE,
        (key,),
        dtype,
        device_type,
        requires_grad,
        internals.EAGER,
        forced.name,
        requires_grad and internals.has_saved_tensor_hooks(),
        internals.get_autocast_dtype(device_type),
        scalar_params,
        not adds_bias,
        spec.has_inplace and bool(module.inplace),
        allows_tf32=is_tf32_allowed(device_type),
        unsupported_reason=reason,
    )


def run_if_selected(module: Any, x: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Return `module(x + bias)` from the kernels, or None unless they are selected.

    `bias` is broadcast along dimension 1.
    """
    if (spec := module_specs.get_spec(type(module))) is None:
        return None
    tensors = [x] if bias is None else [x, bias]
    if spec.tensor_params:
        tensors += [
            t for name in spec.tensor_params if isinstance(t := getattr(module, name), Tensor)
        ]
    if internals.get_execution_mode(tensors) != internals.EAGER:
        return None  # A tensor subclass may raise even on reading `requires_grad`.
    requires_grad = autograd.is_grad_required(tensors)
    _, call = _select_call(spec, module, x, bias, requires_grad)
    if call is None:
        return None
    if call.op_spec.backend == "torch":
        return general.run_call(call)
    if call.op_spec.inplace and not autograd.can_overwrite(call, requires_grad):
        return None
    return autograd.apply_activation(call, internals.EAGER, requires_grad)


def _select_call(
    spec: ModuleSpec, module: Any, x: Tensor, bias: Tensor | None, requires_grad: bool
) -> tuple[int, ActivationCall | None]:
    """Return the kernels' `min_numel`, and the call, or None if they are not selected for x."""
    device_type = internals.get_device_type(x)
    request = create_request(spec, module, x.dtype, device_type, requires_grad, bias is not None)
    backend, min_numel, *_ = selection.get_selection(request)
    if x.numel() < min_numel:
        return min_numel, None
    if spec.tensor_params:
        autocast_dtype = request.autocast_dtype
        return min_numel, _create_parametric_call(spec, module, x, bias, backend, autocast_dtype)
    dim = -1 if bias is None else 1 - x.ndim
    op_spec = create_op_spec(request.keys[0], request.scalar_params, dim, request.inplace, backend)
    op_spec = op_spec._replace(saves_output=True) if spec.saves_output else op_spec
    return min_numel, ActivationCall(op_spec, x, None, bias, ())


def _create_parametric_call(
    spec: ModuleSpec,
    module: Any,
    x: Tensor,
    bias: Tensor | None,
    backend: str,
    autocast_dtype: torch.dtype | None,
) -> ActivationCall | None:
    """Return a PReLU's or an xIELU's call, or None if its parameters are incompatible with x."""
    key, parameters = module_specs.get_arguments(spec, module)
    if spec is PRELU:
        is_converted = autocast_dtype is not None and parameters[0].dtype != torch.float64
        if x.dtype != (autocast_dtype if is_converted else parameters[0].dtype):
            return None
    elif not x.ndim or any(parameter.numel() != 1 for parameter in parameters):
        return None
    else:
        x = cast(x, torch.promote_types(x.dtype, parameters[0].dtype))
    dim = 1 if spec is PRELU or bias is not None else -1
    try:
        return create_checked_call(key, x, parameters, False, bias, None, dim, backend)
    except (TypeError, ValueError, IndexError):
        return None  # Invalid parameters: fall back to the native operator, which validates them.
