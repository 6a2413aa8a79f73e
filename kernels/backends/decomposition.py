"""The decomposition into torch operators, which every tracer, transform and device supports."""

import math
from typing import Any

import torch
from torch import Tensor

from elukit._compiler.program import Operators, run_program
from elukit._formula import get_formula

from .._base import internals
from .._base.call import DTYPE_NAMES, ActivationCall, cast, get_compute_dtype
from . import programs

#: For |t| above ln 2, exp(t) - 1 is accurate. Below that, expm1 uses its Taylor series.
_MAX_TAYLOR_ARGUMENT = 0.69
_TAYLOR_SERIES = tuple(1 / math.factorial(order) for order in range(2, 18))

#: The values of `target`: Inductor compiles the program, torch runs it eagerly, or autograd
#: differentiates it.
FOR_INDUCTOR, FOR_EAGER, FOR_AUTOGRAD = "fused", "direct", "traced"


class TorchOps(Operators):
    """A program's operations. A value is a tensor, or a Python number or bool."""

    def __init__(self, z: Tensor, target: str) -> None:
        self.dtype, self.device, self.target = z.dtype, z.device, target

    def to_tensor(self, a: Any) -> Tensor:
        if isinstance(a, Tensor):
            return a
        return torch.full((), a, dtype=self.dtype, device=self.device)

    def constant(self, value: float) -> float:
        return value

    def where(self, condition: Any, a: Any, b: Any) -> Any:
        if not isinstance(condition, Tensor):
            return a if condition else b
        return torch.where(condition, a if isinstance(b, Tensor) else self.to_tensor(a), b)

    def divide(self, a: Any, b: Any) -> Any:
        # torch computes scalar / tensor with a reciprocal, which rounds twice. Python raises on
        # scalar / 0, although a `where` may discard the result.
        is_direct = isinstance(a, Tensor) or not (isinstance(b, Tensor) or b == 0)
        return a / b if is_direct else self.to_tensor(a) / b

    def both(self, a: Any, b: Any) -> Any:
        if isinstance(a, Tensor):
            return a & b if isinstance(b, Tensor) else (a if b else False)
        return b if a else False

    def either(self, a: Any, b: Any) -> Any:
        if isinstance(a, Tensor):
            return a | b if isinstance(b, Tensor) else (True if b else a)
        return True if a else b

    def negated(self, a: Any) -> Any:
        return ~a if isinstance(a, Tensor) else not a

    def at_least(self, a: Any, b: Any) -> Any:
        return self.where(a < b, b, a)

    def at_most(self, a: Any, b: Any) -> Any:
        return self.where(a > b, b, a)

    def sqrt(self, a: Any) -> Tensor:
        return self.to_tensor(a).sqrt()

    def log(self, a: Any) -> Tensor:
        return self.to_tensor(a).log()

    def log1p(self, a: Any) -> Tensor:
        return self.to_tensor(a).log1p()

    def exp(self, a: Any) -> Tensor:
        t = self.to_tensor(a)
        # CUDA's float32 exp is up to 2 ulp off. With the roundings of autograd's chain rule, the
        # derivatives of tanh and softplus would exceed the contract.
        if self.target == FOR_AUTOGRAD and t.dtype == torch.float32 and self.device.type == "cuda":
            return t.double().exp().float()
        return t.exp()

    def decay(self, a: Any) -> Tensor:
        # As in the kernels, a subnormal result is 0: a factor z would magnify its rounding error.
        e = self.exp(a)
        return torch.where(e < torch.finfo(self.dtype).tiny, 0.0, e)

    def decay_minus_one(self, a: Any) -> Tensor:
        t = self.to_tensor(a)
        if self.target != FOR_AUTOGRAD:
            return self._compute_expm1(t)
        # torch.expm1's derivative is its result plus 1, which cancels. Use the derivative of exp.
        exponential = self.exp(t)
        return self._compute_expm1(t.detach()) + (exponential - exponential.detach())

    def expm1(self, a: Any) -> Tensor:
        t = self.to_tensor(a)
        if self.target != FOR_AUTOGRAD:
            return self._compute_expm1(t)
        is_positive, value = t > 0.0, self._compute_expm1(t)
        return torch.where(is_positive, value, self.decay_minus_one(self.at_most(t, 0.0)))

    def _compute_expm1(self, t: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            return t.expm1()
        # Inductor's expm1 on a CPU is exp(t) - 1.
        is_small, total = t.abs() < _MAX_TAYLOR_ARGUMENT, 0.0
        r: Any = torch.where(is_small, t, 0.0)
        for term in reversed(_TAYLOR_SERIES if self.dtype == torch.float64 else _TAYLOR_SERIES[:9]):
            total = total * r + term
        return torch.where(is_small, r * r * total + r, t.exp() - 1.0)

    def to_bits(self, a: Any) -> Tensor:
        return self.to_tensor(a).view(torch.int64 if self.dtype == torch.float64 else torch.int32)

    def from_bits(self, bits: Tensor) -> Tensor:
        return bits.view(self.dtype)

    def to_real(self, integer: Tensor) -> Tensor:
        return integer.to(self.dtype)


def compute_value(call: ActivationCall, target: str, ops: type[TorchOps] = TorchOps) -> Tensor:
    """Return the activation in new memory."""
    z = call.compute_preact(get_compute_dtype(call.dtype))
    (result,) = _evaluate_program(call, z, None, target, ops)
    return cast(result, call.dtype)


def compute_gradients(
    call: ActivationCall, grad: Tensor, needs_grad: tuple[bool, ...]
) -> list[Tensor | None]:
    """Return the gradient for the pre-activation, then each broadcast operand's or None."""
    dtype = get_compute_dtype(grad.dtype)
    target = FOR_AUTOGRAD if internals.is_autograd_active() else FOR_EAGER
    z = cast(call.x, dtype) if call.op_spec.saves_output else call.compute_preact(dtype)
    upcast_grad = cast(grad, dtype)
    dz, *terms = (upcast_grad * d for d in _evaluate_program(call, z, needs_grad, target, TorchOps))
    gradients = [
        reduce_to_operand(call, terms.pop(0) if i else dz, operand) if needs_grad[i] else None
        for i, operand in enumerate(call.broadcast_operands)
    ]
    return [cast(dz, grad.dtype), *gradients]


def reduce_to_operand(call: ActivationCall, terms: Tensor, operand: Tensor) -> Tensor:
    """Return the gradient for a broadcast `operand`, by summing `terms`, which have x's shape."""
    total = terms.sum_to_size(call.reshape_for_broadcast(operand).shape)
    return cast(total.reshape(operand.shape), operand.dtype)


def _evaluate_program(
    call: ActivationCall, z: Tensor, needs_grad: Any, target: str, ops: type[TorchOps]
) -> list[Any]:
    """Return the results of the forward pass or, given `needs_grad`, of the backward pass."""
    op_spec, scalar_params = call.op_spec, call.op_spec.scalar_params
    tensor_params = [call.reshape_for_broadcast(cast(t, z.dtype)) for t in call.tensor_params]
    if torch.compiler.is_dynamo_compiling():
        # Dynamo may make a scalar parameter symbolic, so pass each one as a tensor parameter.
        if needs_grad is not None:
            flags = iter(needs_grad[1:])
            needs_grad = (needs_grad[0], *[p is None and next(flags) for p in scalar_params])
        tensors = iter(tensor_params)
        tensor_params = [next(tensors) if p is None else p for p in scalar_params]
        scalar_params = (None,) * len(scalar_params)
    backward = (
        None if needs_grad is None else (op_spec.saves_output, op_spec.order, tuple(needs_grad))
    )
    dtype = DTYPE_NAMES[call.dtype if target == FOR_INDUCTOR else z.dtype]
    program, constants = _get_program(op_spec.key, scalar_params, backward, dtype, target)
    inputs = {"z": z, "array": tensor_params, "number": constants}
    return run_program(program, ops(z, target), inputs)


@internals.assume_constant_result
def _get_program(key: str, scalar_params: Any, backward: Any, dtype: str, target: str) -> Any:
    formula, constants = get_formula(key, scalar_params, dtype)
    if target == FOR_INDUCTOR:
        return programs.build_inductor_program(formula, dtype), constants
    return programs.build_torch_program(formula, backward, dtype, target == FOR_AUTOGRAD), constants
