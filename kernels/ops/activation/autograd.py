"""The one autograd rule, for eager, compiled and transformed calls.

Each Function's arguments end with the fields of an `ActivationCall`: the `OpSpec`, x, the residual,
the bias and each tensor parameter. It saves those operands or, with `op_spec.saves_output`, the
output instead of x and the residual.
"""

from collections.abc import Sequence
from typing import Any, Final, Literal

import torch
from torch import Tensor
from torch.nn import Parameter

from elukit._compiler.expression import ZERO, Z
from elukit._definition import ACTIVATIONS

from ..._base import internals
from ..._base.call import ActivationCall, OpSpec, cast, get_compute_dtype
from ..._base.execution_mode import COMPILED, EAGER, INTERCEPTED, TRANSFORMED, ExecutionMode
from ...backends import decomposition, memory, plan
from ..library import library
from . import operators

#: An eager call whose kernel writes into x.
_OVERWRITE: Final = "overwrite"
_Mode = ExecutionMode | Literal["overwrite"]


def apply_activation(call: ActivationCall, mode: ExecutionMode, requires_grad: bool) -> Tensor:
    """Run a call on its back end. Only this function lets a kernel write into x."""
    op_spec, x, residual, bias, tensor_params = call
    if (
        mode == EAGER
        and bias is None
        and not (tensor_params or op_spec.inplace or op_spec.backend == "torch")
    ):
        if requires_grad:
            return _apply_eagerly(EAGER, op_spec, x, residual, None)
        return plan.run_forward(call)
    overwrite = op_spec.inplace and mode == EAGER and can_overwrite(call, requires_grad)
    y: Tensor
    if mode == EAGER and not requires_grad:
        y = _compute_value(call, _OVERWRITE if overwrite else EAGER)
        if overwrite:
            torch.autograd.graph.increment_version(y)
    else:
        if requires_grad and bias is not None:
            # The baseline saves x + bias, so the bias may be modified before the backward pass.
            bias = bias.clone()
        if requires_grad and tensor_params and mode != COMPILED:
            # As in torch's PReLU, a view keeps the values if the parameter's `.data` is replaced.
            tensor_params = tuple(
                [p.view_as(p) if isinstance(p, Parameter) else p for p in tensor_params]
            )
        if mode == COMPILED:
            # Dynamo records one operator, and AOTAutograd traces the Function behind it.
            y = torch.ops.elukit.activate.default(*call._replace(bias=bias).flatten())
        elif mode == TRANSFORMED:
            y = _TransformedActivation.apply(mode, op_spec, x, residual, bias, *tensor_params)
        else:
            y = _apply_eagerly(
                _OVERWRITE if overwrite else mode, op_spec, x, residual, bias, *tensor_params
            )
    # `copy_` validates x before it writes, and every tracer supports it.
    return x.copy_(y) if op_spec.inplace and not overwrite else y


def is_grad_required(tensors: list[Tensor]) -> bool:
    """Return whether grad mode is on and any of `tensors` requires a gradient."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return False


def can_overwrite(call: ActivationCall, requires_grad: bool) -> bool:
    """Return whether a kernel can write the output of an eager call directly into x."""
    x, *other_operands = call.tensors
    is_writable = internals.is_writable(x, requires_grad) and memory.is_dense(x)
    if call.op_spec.backend == "torch" or not is_writable:
        return False
    return not any(memory.may_overlap(x, other) for other in other_operands)


def get_op_spec(node: Any) -> OpSpec | None:
    """Return the `OpSpec` of the eager call that created `node`, or None for any other node."""
    return node.op_spec if internals.is_node_of(node, _Activation) and node.mode == EAGER else None


def _compute_value(call: ActivationCall, mode: _Mode) -> Tensor:
    if call.op_spec.backend == "torch":
        variant = decomposition.FOR_INDUCTOR if mode == COMPILED else decomposition.FOR_EAGER
        return decomposition.compute_value(call, variant)
    if mode in (EAGER, _OVERWRITE):
        return plan.run_forward(call, call.x if mode == _OVERWRITE else None)
    return operators.call_forward(call)


class _Activation(torch.autograd.Function):
    """The activation. The first argument is the execution mode, or `_OVERWRITE`."""

    @staticmethod
    def forward(
        ctx: Any, mode: _Mode, op_spec: OpSpec, x: Tensor, residual: Any, bias: Any, *params: Any
    ) -> Tensor:
        y = _compute_value(ActivationCall(op_spec, x, residual, bias, params), mode)
        ctx.mode, ctx.op_spec = mode, op_spec
        if mode == _OVERWRITE:
            ctx.mark_dirty(x)
        saved = (y, None, bias, *params) if op_spec.saves_output else (x, residual, bias, *params)
        _save_operands(ctx, saved)
        return y

    @staticmethod
    @internals.skip_dynamo_frame
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        needs_grad = ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs_grad)
        saved, reductions = ctx.saved_tensors, needs_grad[4:]
        call = ActivationCall(ctx.op_spec, saved[0], saved[1], saved[2], saved[3:])
        if ctx.mode == COMPILED and call.op_spec.backend != "torch" and not torch.is_grad_enabled():
            dz, *reduced_grads = operators.call_backward(call, grad, reductions)
        else:
            dz, *reduced_grads = compute_gradients(call, grad, reductions)
        dx, dresidual = dz if needs_grad[2] else None, dz if needs_grad[3] else None
        return None, None, dx, dresidual, *reduced_grads

    @staticmethod
    def jvp(ctx: Any, _: None, __: Any, *tangents: Tensor | None) -> Tensor | None:
        call = _create_call(ctx.op_spec, *ctx.saved_tensors)
        z_tangent = _compute_preact_tangent(call, tangents)
        return cast(_multiply_by_derivative(call, z_tangent), call.dtype)


class _TransformedActivation(_Activation):
    """The same rule with the separate `setup_context` that `torch.func` needs, which is slower."""

    @staticmethod
    def forward(mode: _Mode, op_spec: OpSpec, x: Tensor, *operands: Any) -> Tensor:  # type: ignore[override]
        return _compute_value(_create_call(op_spec, x, *operands), mode)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mode, ctx.op_spec = inputs[:2]
        _save_operands(ctx, (output, None, *inputs[4:]) if ctx.op_spec.saves_output else inputs[2:])

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], mode: _Mode, op_spec: OpSpec, *operands: Any) -> Any:
        batched = _batch_operands(operands, dims[2:], info.batch_size)
        return _TransformedActivation.apply(mode, op_spec, *batched), 0


class _Derivative(torch.autograd.Function):
    """The backward kernel as a differentiable function, for scalar parameters only.

    It returns dz, which is `grad` times the derivative at z, and with `reduces_bias` also dz
    reduced to the bias's shape.
    """

    @staticmethod
    def forward(grad: Tensor, reduces_bias: bool, op_spec: OpSpec, *operands: Any) -> Any:
        dz, dbias = operators.call_backward(_create_call(op_spec, *operands), grad, (reduces_bias,))
        return dz, dbias

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        grad, _, ctx.op_spec, *operands = inputs
        _save_operands(ctx, (grad, *operands))

    @staticmethod
    @internals.skip_dynamo_frame
    def backward(ctx: Any, cotangent: Tensor | None, dbias_grad: Tensor | None) -> tuple[Any, ...]:
        grad, *operands = ctx.saved_tensors
        call = _create_call(ctx.op_spec, *operands)
        needs_grad, _, _, needs_x, needs_residual, needs_bias = ctx.needs_input_grad
        if dbias_grad is not None:
            broadcast_grad = call.reshape_for_broadcast(dbias_grad).to(grad.dtype).expand_as(grad)
            cotangent = broadcast_grad if cotangent is None else cotangent + broadcast_grad
        dgrad = dz = dbias = None
        if cotangent is not None and needs_grad:
            dgrad = _multiply_by_derivative(call, cotangent)
        if cotangent is not None and (needs_x or needs_residual or needs_bias):
            dz, dbias = compute_gradients(_increment_order(call), cotangent * grad, (needs_bias,))
        return dgrad, None, None, dz if needs_x else None, dz if needs_residual else None, dbias

    @staticmethod
    def jvp(ctx: Any, grad_tangent: Tensor | None, _: None, __: Any, *tangents: Any) -> Any:
        grad, *operands = ctx.saved_tensors
        call, dz_tangent = _create_call(ctx.op_spec, *operands), None
        if any(tangent is not None for tangent in tangents):
            z_tangent = _compute_preact_tangent(call, tangents)
            dz_tangent = _multiply_by_derivative(_increment_order(call), grad * z_tangent)
        if grad_tangent is not None:
            term = _multiply_by_derivative(call, grad_tangent)
            dz_tangent = term if dz_tangent is None else dz_tangent + term
        return None if dz_tangent is None else cast(dz_tangent, grad.dtype), None

    @staticmethod
    def vmap(info: Any, dims: Any, grad: Tensor, _: bool, op_spec: OpSpec, *operands: Any) -> Any:
        grad = _move_batch_dim_to_front(grad, dims[0], info.batch_size)
        batched = _batch_operands(operands, dims[3:], info.batch_size)
        return _Derivative.apply(grad, False, op_spec, *batched), (0, None)


_apply_eagerly = internals.get_eager_apply(_Activation)
_apply_derivative_eagerly = internals.get_eager_apply(_Derivative)


def _apply_compiled(*arguments: Any) -> Any:
    op_spec, x, residual, bias, tensor_params = ActivationCall.unflatten(*arguments)
    return _apply_eagerly(COMPILED, op_spec, x, residual, bias, *tensor_params)


library.impl("activate", _apply_compiled, "CompositeImplicitAutograd")


def compute_gradients(
    call: ActivationCall, grad: Tensor, reductions: tuple[bool, ...]
) -> Sequence[Tensor | None]:
    """Return the gradient of z, then each broadcast operand's, or None if not in `reductions`.

    The implementation depends on the execution mode of the backward pass.
    """
    op_spec, x, residual, bias, tensor_params = call
    mode = internals.get_execution_mode([grad, *call.tensors])
    if op_spec.backend == "torch" or mode not in (EAGER, INTERCEPTED, TRANSFORMED):
        return _decompose_gradients(call, grad, reductions)
    if mode != TRANSFORMED and not torch.is_grad_enabled():
        run_backward = plan.run_backward if mode == EAGER else operators.call_backward
        return run_backward(call, grad, reductions)
    if op_spec.saves_output or tensor_params:
        return _decompose_gradients(call, grad, reductions)
    operands = op_spec, x, residual, bias
    if mode != TRANSFORMED:
        return tuple(_apply_derivative_eagerly(grad, reductions[0], *operands))
    if bias is None or not reductions[0]:
        return tuple(_Derivative.apply(grad, False, *operands))
    # vmap needs one reduction per sample, so a native operator sums the unrounded terms.
    terms, _ = _Derivative.apply(cast(grad, get_compute_dtype(grad.dtype)), False, *operands)
    return cast(terms, grad.dtype), decomposition.reduce_to_operand(call, terms, bias)


def _decompose_gradients(
    call: ActivationCall, grad: Tensor, reductions: tuple[bool, ...]
) -> list[Tensor | None]:
    """Return `compute_gradients` from the decomposition, with an autograd edge from dz to z."""
    dz, *reduced_grads = decomposition.compute_gradients(call, grad, reductions)
    if torch.is_grad_enabled() and _is_piecewise_linear(call.op_spec.key):
        # The derivative has no edge to z, so a second derivative would raise rather than be zero.
        assert dz is not None
        z = cast(call.x, dz.dtype) if call.op_spec.saves_output else call.compute_preact(dz.dtype)
        dz = torch.where(torch.ones_like(dz, dtype=torch.bool), dz, z)
    return [dz, *reduced_grads]


@internals.assume_constant_result
def _is_piecewise_linear(key: str) -> bool:
    activation = ACTIVATIONS[key]
    return activation.differentiate(activation.differentiate(activation.value, Z), Z) is ZERO


def _multiply_by_derivative(call: ActivationCall, cotangent: Tensor) -> Any:
    return compute_gradients(call, cotangent, (False,) * (1 + len(call.tensor_params)))[0]


def _increment_order(call: ActivationCall) -> ActivationCall:
    """Return the call whose backward pass uses the next higher derivative."""
    return call.replace_spec(order=call.op_spec.order + 1)


def _compute_preact_tangent(call: ActivationCall, tangents: Sequence[Any]) -> Tensor:
    """Return the sum of the tangents for x, the residual and the bias, in x's shape."""
    x_tangent, residual_tangent, bias_tangent, *_ = tangents
    terms = [t for t in (x_tangent, residual_tangent) if t is not None]
    if bias_tangent is not None:
        terms.append(call.reshape_for_broadcast(bias_tangent).expand_as(call.x))
    compute_dtype = get_compute_dtype(call.dtype)
    dtype = call.dtype if len(terms) == 1 and terms[0].dtype == call.dtype else compute_dtype
    return sum((cast(term, dtype) for term in terms[1:]), cast(terms[0], dtype))


def _save_operands(ctx: Any, operands: Sequence[Tensor | None]) -> None:
    # Autograd cannot save an inference tensor, but F.elu(x + bias) accepts one.
    saved = operands
    for tensor in operands:
        if tensor is not None and tensor.is_inference():
            saved = [t.clone() if t is not None and t.is_inference() else t for t in operands]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    if internals.is_transformed():
        ctx.save_for_forward(*saved)


def _create_call(
    op_spec: OpSpec, x: Tensor, residual: Any, bias: Any, *tensor_params: Tensor
) -> ActivationCall:
    return ActivationCall(op_spec, x, residual, bias, tensor_params)


def _batch_operands(
    operands: Sequence[Any], dims: Sequence[int | None], batch_size: int
) -> list[Any]:
    """Return x and the residual with a leading batch dimension, then the other operands.

    `select_implementation` rejects a broadcast operand that has a batch dimension.
    """
    batched = [
        None if operand is None else _move_batch_dim_to_front(operand, dim, batch_size)
        for operand, dim in zip(operands[:2], dims, strict=False)
    ]
    return [*batched, *operands[2:]]


def _move_batch_dim_to_front(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
