"""The activations, as functions of z = input + bias + residual. Every tensor is differentiable."""

import torch.fx
from torch import Tensor

from elukit import SELU_ALPHA, SELU_SCALE
from elukit._help import document_arguments

from .ops.activation.entry import activate

# torch.fx.symbolic_trace then records one call, which runs the kernels.
torch.fx.wrap("activate")

_add_argument_docs = document_arguments(
    {
        "input": "A floating-point tensor of any shape.",
        "inplace": "Write the output into `input`. The derivative then comes from the output.",
        "bias": "A 1-D tensor along `dim`.",
        "residual": "A tensor of the input's shape.",
        "dim": "The channel dimension.",
        "approximate": '"none" or "tanh".',
    },
    parameter="a number, or a tensor that is scalar or 1-D along `dim`",
)


@_add_argument_docs
def elu(
    input: Tensor,
    alpha: float | Tensor = 1.0,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z if z > 0, else α·(exp(z) - 1).
    Here z = input + bias + residual.

    >>> ek.elu(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.3935,  2.5000]])
    """
    return activate("elu", input, (alpha,), inplace, bias, residual, dim)


@_add_argument_docs
def selu(
    input: Tensor,
    inplace: bool = False,
    *,
    alpha: float | Tensor = SELU_ALPHA,
    scale: float | Tensor = SELU_SCALE,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return λ·z if z > 0, else λ·α·(exp(z) - 1), with λ = `scale`.
    Here z = input + bias + residual.

    >>> ek.selu(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.6918,  2.6268]])
    """
    return activate("selu", input, (alpha, scale), inplace, bias, residual, dim)


@_add_argument_docs
def celu(
    input: Tensor,
    alpha: float | Tensor = 1.0,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z if z > 0, else α·(exp(z/α) - 1). α must not be 0.
    Here z = input + bias + residual.

    >>> ek.celu(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.3935,  2.5000]])
    """
    return activate("celu", input, (alpha,), inplace, bias, residual, dim)


@_add_argument_docs
def pelu(
    input: Tensor,
    a: float | Tensor,
    b: float | Tensor,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return (a/b)·z if z > 0, else a·(exp(z/b) - 1). b must be positive.
    Here z = input + bias + residual.

    >>> ek.pelu(torch.tensor([[-1.0, 2.0]]), 1.5, 2.0, bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.3318,  1.8750]])
    """
    return activate("pelu", input, (a, b), inplace, bias, residual, dim)


@_add_argument_docs
def prelu(
    input: Tensor,
    weight: float | Tensor,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = 1,
) -> Tensor:
    """Return z if z > 0, else weight·z.
    Here z = input + bias + residual.

    >>> ek.prelu(torch.tensor([[-1.0, 2.0]]), 0.25, bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.1250,  2.5000]])
    """
    return activate("prelu", input, (weight,), inplace, bias, residual, dim)


@_add_argument_docs
def leaky_relu(
    input: Tensor,
    negative_slope: float | Tensor = 0.01,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z if z > 0, else negative_slope·z.
    Here z = input + bias + residual.

    >>> ek.leaky_relu(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.0050,  2.5000]])
    """
    return activate("leaky_relu", input, (negative_slope,), inplace, bias, residual, dim)


@_add_argument_docs
def elu_plus_one(
    input: Tensor,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z + 1 if z > 0, else exp(z): ELU + 1, without cancellation for negative z.
    Here z = input + bias + residual.

    >>> ek.elu_plus_one(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[0.6065, 3.5000]])
    """
    return activate("elu_plus_one", input, (), inplace, bias, residual, dim)


@_add_argument_docs
def xielu(
    input: Tensor,
    alpha_p: float | Tensor,
    alpha_n: float | Tensor,
    beta: float | Tensor = 0.5,
    eps: float | Tensor = -1e-6,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return αp·z² + β·z if z > 0, else αn·(expm1(min(z, eps)) - z) + β·z.
    Here z = input + bias + residual.

    >>> ek.xielu(torch.tensor([[-1.0, 2.0]]), 0.8, 0.8, bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.1648,  6.2500]])
    """
    return activate("xielu", input, (alpha_p, alpha_n, beta, eps), False, bias, residual, dim)


@_add_argument_docs
def relu(
    input: Tensor,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z if z > 0, else 0.
    Here z = input + bias + residual.

    >>> ek.relu(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[0.0000, 2.5000]])
    """
    return activate("relu", input, (), inplace, bias, residual, dim)


@_add_argument_docs
def sigmoid(
    input: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return 1 / (1 + exp(-z)).
    Here z = input + bias + residual.

    >>> ek.sigmoid(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[0.3775, 0.9241]])
    """
    return activate("sigmoid", input, (), False, bias, residual, dim)


@_add_argument_docs
def tanh(
    input: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return the hyperbolic tangent of z.
    Here z = input + bias + residual.

    >>> ek.tanh(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.4621,  0.9866]])
    """
    return activate("tanh", input, (), False, bias, residual, dim)


@_add_argument_docs
def softplus(
    input: Tensor,
    beta: float | Tensor = 1.0,
    threshold: float | Tensor = 20.0,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z if β·z > threshold, else log(1 + exp(β·z)) / β. β must not be 0.
    Here z = input + bias + residual.

    >>> ek.softplus(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[0.4741, 2.5789]])
    """
    return activate("softplus", input, (beta, threshold), False, bias, residual, dim)


@_add_argument_docs
def silu(
    input: Tensor,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z·sigmoid(z).
    Here z = input + bias + residual.

    >>> ek.silu(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.1888,  2.3104]])
    """
    return activate("silu", input, (), inplace, bias, residual, dim)


@_add_argument_docs
def mish(
    input: Tensor,
    inplace: bool = False,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z·tanh(softplus(z)).
    Here z = input + bias + residual.

    >>> ek.mish(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.2207,  2.4714]])
    """
    return activate("mish", input, (), inplace, bias, residual, dim)


@_add_argument_docs
def gelu(
    input: Tensor,
    approximate: str = "none",
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    dim: int = -1,
) -> Tensor:
    """Return z·Φ(z) or, with approximate="tanh", z·(1 + tanh(√(2/π)·(z + 0.044715·z³))) / 2.
    Here z = input + bias + residual.

    >>> ek.gelu(torch.tensor([[-1.0, 2.0]]), bias=torch.tensor([0.5, 0.5]))
    tensor([[-0.1543,  2.4845]])
    """
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    key = "gelu" if approximate == "none" else "gelu_tanh"
    return activate(key, input, (), False, bias, residual, dim)
