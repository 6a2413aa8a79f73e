"""torch's native activations, for the calls on which they meet the numerical contract.

They meet it only when run eagerly: Inductor rewrites them, and on a CPU computes expm1 as exp - 1.
An activation needs no entry here. Without one, its kernels run at every size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from elukit import SELU_ALPHA, SELU_SCALE

from .._base import internals
from .._base.call import cast, reshape_for_broadcast


class NativeOperator(NamedTuple):
    """An activation in torch's operators."""

    #: Its key in the tables of `dispatch.thresholds`. Unless that is "expression", it is a single
    #: operator, which needs no upcast from half precision and saves the same tensor as the kernels.
    threshold_key: str
    apply: Callable[..., Tensor]
    #: The in-place variant, if there is one.
    apply_inplace: Callable[..., Tensor] | None = None
    #: The arguments after the input.
    arguments: tuple[float, ...] = ()
    #: If False, the operator is selected only for calls that are not differentiated.
    has_exact_derivative: bool = True

    @property
    def is_single_operator(self) -> bool:
        return self.threshold_key != "expression"


def find_operator(
    key: str, scalar_params: Any, dtype: torch.dtype, is_cpu: bool
) -> NativeOperator | None:
    """Return the operator for these scalar parameters, or None if none meets the contract."""
    match key, scalar_params:
        case "elu", (alpha,):
            return _find_elu_operator(alpha, 1.0, 1.0, dtype, is_cpu)
        case "selu", (alpha, scale):
            return _find_elu_operator(alpha, scale, 1.0, dtype, is_cpu)
        case "celu", (alpha,):
            return _find_elu_operator(alpha, 1.0, 1.0 / alpha, dtype, is_cpu)
        case "pelu", (a, b):
            return _find_elu_operator(b, a / b, 1.0 / b, dtype, is_cpu)
        case "leaky_relu" | "prelu", _:
            return NativeOperator("leaky_relu", internals.leaky_relu, F.leaky_relu_, scalar_params)
        case "softplus", (beta, threshold) if beta == 1 and threshold < 80:  # Else exp overflows.
            return NativeOperator("elu", F.softplus, None, scalar_params)
    return _PARAMETERLESS_OPERATORS.get(key)


def _find_elu_operator(
    alpha: float, scale: float, k: float, dtype: torch.dtype, is_cpu: bool
) -> NativeOperator | None:
    """Return the operator for scale·z above zero, and scale·α·expm1(k·z) elsewhere."""
    # For a small or negative k, k·z underflows or its exponential overflows before the result does.
    # With both a scale and a factor k, the rounding errors can exceed the contract's bound.
    is_in_safe_range = 2**-20 < scale < 2**20 and abs(scale * alpha) < 2**20
    if (scale == 1 and k >= 0.25) or (k == 1 and is_in_safe_range):
        # Omit default arguments: parsing each takes a tenth of a small call's time.
        arguments = (alpha, scale, k) if (scale, k) != (1, 1) else (alpha,) if alpha != 1 else ()
        return NativeOperator("elu", internals.elu, F.elu_, arguments)
    if is_cpu and dtype != torch.float64 and abs(scale) > 2**-126:
        return NativeOperator("expression", _compute_elu_in_float64, None, (alpha, scale, k))
    return None


def _compute_elu_plus_one(z: Tensor) -> Tensor:
    if z.requires_grad or not internals.is_untraced():
        return torch.where(z < 0.0, z.clamp(max=0.0).exp(), z + 1.0)
    # This is faster, but its derivative at zero depends on the version of torch.
    return z.clamp(max=0.0).exp_().add_(z.relu())


def _compute_elu_in_float64(z: Tensor, *arguments: float) -> Tensor:
    result: Tensor = internals.elu(z.double(), *arguments).float()
    return result


_PARAMETERLESS_OPERATORS = {
    "elu_plus_one": NativeOperator("expression", _compute_elu_plus_one),
    "relu": NativeOperator("leaky_relu", torch.relu, torch.relu_),
    "sigmoid": NativeOperator("silu", torch.sigmoid, torch.sigmoid_, has_exact_derivative=False),
    "tanh": NativeOperator("tanh", torch.tanh, torch.tanh_, has_exact_derivative=False),
    "silu": NativeOperator("silu", F.silu, lambda z: F.silu(z, True), has_exact_derivative=False),
}

#: The activations that are `torch.prelu` if their parameter is a tensor.
PRELU_KEYS = ("prelu", "leaky_relu")


def apply_operator(
    operator: NativeOperator,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    dim: int,
    inplace: bool,
    is_traced: bool,
) -> Tensor:
    """Return the activation of x + bias + residual, which all have one dtype.

    `is_traced` says that a tracer or a transform may differentiate the call.
    """
    threshold_key, apply, apply_inplace, arguments, _ = operator
    if bias is None and residual is None and threshold_key != "expression":
        return (apply_inplace if inplace else apply)(x, *arguments)  # type: ignore[misc]
    dtype = x.dtype
    is_half = dtype.itemsize == 2
    if bias is None:
        z = x.float() if is_half else x
    else:
        bias = bias.float() if is_half else bias
        z = torch.add(x, bias if dim == -1 else reshape_for_broadcast(bias, dim, x.ndim))
    if residual is not None:
        z = torch.add(z, residual)
    # The exact derivative needs z, so z is overwritten only if the call is not differentiated.
    y = (apply if is_traced or z.requires_grad else apply_inplace or apply)(z, *arguments)
    y = y.to(dtype=dtype) if is_half else y
    return x.copy_(y) if inplace else y


def apply_prelu(z: Tensor, weight: Tensor, dim: int) -> Tensor:
    """Return `torch.prelu` with the channels in `dim`, which is counted from the end."""
    weight = cast(weight, z.dtype)
    if z.ndim == 1:
        return torch.prelu(z[None], weight)[0]
    if z.ndim == 0 or dim + z.ndim == 1:
        return torch.prelu(z, weight)
    return torch.prelu(z.movedim(dim, 1), weight).movedim(1, dim)


def call_native_function(
    key: str, x: Any, parameters: tuple[Any, ...], inplace: bool, dim: int
) -> Tensor | None:
    """Return the result of the native function for `key`, or None if it lacks these arguments.

    A quantized, nested or subclassed tensor may support that function, but not its decomposition.
    """
    are_scalars = all(isinstance(value, (float, int)) for value in parameters)
    if key == "prelu":
        is_unsupported = are_scalars or inplace or dim != 1 or may_lack_prelu(x)
        return None if is_unsupported else torch.prelu(x, *parameters)
    if not are_scalars or dim != -1 or (key == "selu" and parameters != (SELU_ALPHA, SELU_SCALE)):
        return None
    function = _NATIVE_FUNCTIONS.get(key)
    return None if function is None else function(x, *parameters, inplace)


def may_lack_prelu(x: Any) -> bool:
    """Return whether x is of a subclass such as DTensor, which cannot shard `prelu`."""
    return isinstance(x, Tensor) and type(x) not in internals.BASE_TENSOR_TYPES and not x.is_nested


#: The activations whose native function also accepts integer tensors.
INTEGER_KEYS = ("relu", "sigmoid", "tanh")

#: Each takes the input, the parameters and `inplace`, which is False if torch has no such option.
_NATIVE_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "elu": F.elu,
    "selu": lambda x, alpha, scale, inplace: F.selu(x, inplace),
    "celu": F.celu,
    "leaky_relu": F.leaky_relu,
    "relu": F.relu,
    "silu": F.silu,
    "mish": F.mish,
    "sigmoid": lambda x, _: torch.sigmoid(x),
    "tanh": lambda x, _: torch.tanh(x),
    "softplus": lambda x, beta, threshold, _: F.softplus(x, beta, threshold),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
}
