"""The general path: validates a call, and runs what `select_implementation` selects."""

import warnings
from typing import Any

import torch
from torch import Tensor

from elukit._definition import ACTIVATIONS

from ..._base import internals
from ..._base.call import ActivationCall, cast, get_compute_dtype
from ..._base.execution_mode import (
    COMPILED,
    EAGER,
    EXPORTED,
    INTERCEPTED,
    TRANSFORMED,
    ExecutionMode,
)
from ..._base.forced_backend import forced
from ..._base.internals import BASE_TENSOR_TYPES
from ...backends import decomposition, export, native
from ...dispatch import selection
from ...dispatch.arguments import check_inplace, create_checked_call, create_op_spec
from ...dispatch.selection import KERNEL_BACKENDS, Request, Selection
from . import autograd, operators


def check_and_run(
    key: str,
    x: Tensor,
    parameters: tuple[Any, ...],
    inplace: bool,
    bias: Tensor | None,
    residual: Tensor | None,
    dim: int,
) -> Tensor:
    """Check the arguments and return the activation `key` of x + bias + residual."""
    if bias is None and residual is None and not forced.name:
        has_integers = isinstance(x, Tensor) and not x.is_floating_point()
        is_integer_call = has_integers and key in native.INTEGER_KEYS
        if is_integer_call or _has_tensor_subclass_or_special_layout(x, *parameters):
            y = native.call_native_function(key, x, parameters, inplace, dim)
            if y is not None:
                return y
    arguments = key, x, parameters, inplace, bias, residual, dim, forced.name
    if torch.compiler.is_dynamo_compiling() or not internals.is_jit_tracing():
        return run_call(create_checked_call(*arguments))
    # The tracer warns of every comparison of sizes, but the checks do not affect the graph.
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
        return run_call(create_checked_call(*arguments))


def run_call(call: ActivationCall) -> Tensor:
    """Return the output of `call`. A non-empty `op_spec.backend` forces that back end."""
    tensors, op_spec = call.tensors, call.op_spec
    mode, requires_grad = internals.get_execution_mode(tensors), autograd.is_grad_required(tensors)
    if op_spec.inplace:
        check_inplace(call, requires_grad)
        # torch raises this too, but only after the write.
        if mode == EAGER and call.x.is_inference() and not torch.is_inference_mode_enabled():
            name = ACTIVATIONS[op_spec.key].name
            raise RuntimeError(f"{name}: input is an inference tensor, outside inference mode")

    has_hooks = requires_grad and mode != EXPORTED and internals.has_saved_tensor_hooks()
    request = _create_request(call, mode, requires_grad, has_hooks)
    selected = selection.get_selection(request)
    # A checkpoint matches the tensors saved by two runs, which may select different
    # implementations. So under hooks, every implementation saves z if the native operator does.
    if has_hooks and _is_add_then_single_operator(call, selected.operator):
        return run_call(call._replace(x=call.compute_preact(call.dtype), residual=None, bias=None))
    if op_spec.backend in KERNEL_BACKENDS and not selected.backend:
        name = ACTIVATIONS[op_spec.key].name
        raise RuntimeError(f"{name}: the {op_spec.backend} back end cannot run: {selected.reason}")

    uses_kernel = _is_above_threshold(call.x, mode, selected)
    if op_spec.inplace and _needs_copies(call, uses_kernel, mode, requires_grad):
        return call.x.copy_(run_call(_copy_operands(call, mode)))
    if uses_kernel:
        return autograd.apply_activation(
            call.replace_spec(backend=selected.backend), mode, requires_grad
        )
    if selected.fallback == selection.EXPORT:
        return export.compute_value(call)
    if selected.fallback == selection.DECOMPOSITION:
        if request.has_saved_tensor_hooks:
            mode = TRANSFORMED if internals.is_transformed() else INTERCEPTED
        return autograd.apply_activation(call.replace_spec(backend="torch"), mode, requires_grad)
    if selected.fallback == selection.NATIVE:
        return _run_native(call, selected.operator, request.is_traced)
    # Autograd saves the decomposition's input, so an in-place call passes it a copy of x.
    y = decomposition.compute_value(
        call._replace(x=call.x.clone()) if op_spec.inplace else call, decomposition.FOR_AUTOGRAD
    )
    return call.x.copy_(y) if op_spec.inplace else y


def _create_request(
    call: ActivationCall, mode: ExecutionMode, requires_grad: bool, has_hooks: bool
) -> Request:
    op_spec, x, _, bias, tensor_params = call
    is_compiling, device_type = torch.compiler.is_compiling(), internals.get_device_type(x)
    is_prelu = len(tensor_params) > 0 and op_spec.key in native.PRELU_KEYS and not is_compiling
    return Request(
        selection.FUNCTION,
        (op_spec.key,),
        call.dtype,
        device_type,
        requires_grad,
        mode,
        op_spec.backend,
        has_saved_tensor_hooks=has_hooks and internals.is_all_untransformed(call.tensors),
        autocast_dtype=internals.get_autocast_dtype(device_type) if is_prelu else None,
        scalar_params=op_spec.scalar_params,
        has_no_addends=call.has_no_addends,
        inplace=op_spec.inplace,
        has_unbatched_bias=(
            mode != TRANSFORMED or bias is None or internals.unwrap_functorch(bias).ndim == 1
        ),
        allows_native=not (is_compiling or (is_prelu and native.may_lack_prelu(x))),
        is_traced=not internals.is_untraced(),
    )


def _is_add_then_single_operator(
    call: ActivationCall, native_operator: native.NativeOperator | None
) -> bool:
    """Return whether the native fallback sums z in the output's dtype, then runs one operator."""
    if native_operator is None or call.has_no_addends or call.op_spec.inplace:
        return False
    return (
        native_operator.is_single_operator
        and native_operator.has_exact_derivative
        and call.dtype == get_compute_dtype(call.dtype)
    )


def _run_native(
    call: ActivationCall, native_operator: native.NativeOperator | None, is_traced: bool
) -> Tensor:
    op_spec, x, residual, bias, tensor_params = call
    if native_operator is not None and all(t.dtype == x.dtype for t in call.tensors):
        return native.apply_operator(
            native_operator, x, bias, residual, op_spec.dim, op_spec.inplace, is_traced
        )
    z = call.compute_preact(get_compute_dtype(call.dtype))
    if native_operator is None:
        y = native.apply_prelu(z, tensor_params[0], op_spec.dim)
    else:
        y = native_operator.apply(z, *native_operator.arguments)
    return x.copy_(y) if op_spec.inplace else cast(y, call.dtype)


def _has_tensor_subclass_or_special_layout(*values: Any) -> bool:
    """Return whether any value overrides `__torch_function__`, or is not a dense strided tensor."""
    for value in values:
        if type(value) in BASE_TENSOR_TYPES:
            if value.is_quantized or value.is_nested or value.layout != torch.strided:
                return True
        elif type(value) is not float and hasattr(value, "__torch_function__"):
            return True
    return False


def _is_above_threshold(x: Tensor, mode: ExecutionMode, selected: Selection) -> bool:
    """Return whether x has the size from which the selected kernels run."""
    if not selected.backend:
        return False
    if mode == COMPILED:
        return internals.has_static_numel(x, selected.min_size)
    unwrapped = internals.unwrap_functorch(x) if mode == TRANSFORMED else x
    return unwrapped.numel() >= selected.min_size


def _needs_copies(
    call: ActivationCall, uses_kernel: bool, mode: ExecutionMode, requires_grad: bool
) -> bool:
    """Return whether the backward pass of an in-place call needs the original values of x."""
    if not requires_grad or mode == EXPORTED:
        return False
    if mode == COMPILED and not uses_kernel:
        return True  # The compiler is free to recompute anything from x.
    # The output determines the derivative only if no parameter is negative, and reading a tensor
    # parameter's sign would synchronise with the device.
    return len(call.tensor_params) > 0 or not call.op_spec.saves_output


def _copy_operands(call: ActivationCall, mode: ExecutionMode) -> ActivationCall:
    """Return the call out of place, on copies of its operands, since any may alias x."""
    copy = operators.copy_opaquely if mode == COMPILED else torch.clone
    key, scalar_params, dim, _, _, backend, _ = call.op_spec
    residual, bias = (None if t is None else copy(t) for t in (call.residual, call.bias))
    tensor_params = tuple([copy(tensor) for tensor in call.tensor_params])
    op_spec = create_op_spec(key, scalar_params, dim, False, backend)
    return ActivationCall(op_spec, copy(call.x), residual, bias, tensor_params)
