"""What `torch.jit.script` compiles instead of each public function: native operators only.

TorchScript has no keyword-only defaults, and a file that holds a union may fail to load. So a
parameter here is a float where the native function takes one, and otherwise a tensor.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

import elukit

from .torchscript_math import (
    add_operands,
    compute_elu_plus_one,
    compute_exponential,
    compute_prelu,
    compute_xielu,
)

alpha_dropout, feature_alpha_dropout = F.alpha_dropout, F.feature_alpha_dropout


def register_scriptable(function: Any) -> None:
    """Make TorchScript compile this module's function of the same name instead of `function`.

    A function that has no version here cannot be scripted.
    """
    if (scriptable := globals().get(function.__name__)) is not None:
        function.__prepare_scriptable__ = lambda: scriptable


def elu(
    input: Tensor,
    alpha: float = 1.0,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.elu(add_operands(input, bias, residual, dim, inplace), alpha, inplace)


def selu(
    input: Tensor,
    inplace: bool = False,
    alpha: float = elukit.SELU_ALPHA,
    scale: float = elukit.SELU_SCALE,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    z = add_operands(input, bias, residual, dim, inplace)
    if alpha == elukit.SELU_ALPHA and scale == elukit.SELU_SCALE:
        return F.selu(z, inplace)
    return z.copy_(F.elu(z.clone(), alpha) * scale) if inplace else F.elu(z, alpha) * scale


def celu(
    input: Tensor,
    alpha: float = 1.0,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.celu(add_operands(input, bias, residual, dim, inplace), alpha, inplace)


def pelu(
    input: Tensor,
    a: Tensor,
    b: Tensor,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return compute_exponential(
        add_operands(input, bias, residual, dim, inplace), a / b, a, 1 / b, dim, inplace
    )


def prelu(
    input: Tensor,
    weight: Tensor,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = 1,
) -> Tensor:
    return compute_prelu(add_operands(input, bias, residual, dim, inplace), weight, dim, inplace)


def leaky_relu(
    input: Tensor,
    negative_slope: float = 0.01,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.leaky_relu(add_operands(input, bias, residual, dim, inplace), negative_slope, inplace)


def elu_plus_one(
    input: Tensor,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return compute_elu_plus_one(add_operands(input, bias, residual, dim, inplace), inplace)


def relu(
    input: Tensor,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.relu(add_operands(input, bias, residual, dim, inplace), inplace)


def silu(
    input: Tensor,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.silu(add_operands(input, bias, residual, dim, inplace), inplace)


def mish(
    input: Tensor,
    inplace: bool = False,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.mish(add_operands(input, bias, residual, dim, inplace), inplace)


def sigmoid(
    input: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return add_operands(input, bias, residual, dim, False).sigmoid()


def tanh(
    input: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return add_operands(input, bias, residual, dim, False).tanh()


def softplus(
    input: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.softplus(add_operands(input, bias, residual, dim, False), beta, threshold)


def gelu(
    input: Tensor,
    approximate: str = "none",
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return F.gelu(add_operands(input, bias, residual, dim, False), approximate=approximate)


def xielu(
    input: Tensor,
    alpha_p: Tensor,
    alpha_n: Tensor,
    beta: float = 0.5,
    eps: float = -1e-6,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    return compute_xielu(
        add_operands(input, bias, residual, dim, False), alpha_p, alpha_n, beta, eps, dim
    )
