"""The activations in native operators, as valid TorchScript. Exported graphs use these too."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add_operands(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, dim: int, inplace: bool
) -> Tensor:
    """Return x + bias + residual, written into x if `inplace`."""
    z = x
    if bias is not None:
        z = z + _reshape_for_broadcast(bias, x, dim)
    if residual is not None:
        z = z + residual
    return x.copy_(z) if inplace and (bias is not None or residual is not None) else z


def compute_elu_plus_one(z: Tensor, inplace: bool) -> Tensor:
    """Return ELU + 1."""
    return z.copy_(F.elu(z.clone()) + 1.0) if inplace else F.elu(z) + 1.0


def compute_prelu(z: Tensor, weight: Tensor, dim: int, inplace: bool) -> Tensor:
    """Return z if z > 0, else weight·z."""
    if (dim == 1 or dim + z.dim() == 1) and not inplace:
        return F.prelu(z, weight.to(z.dtype))
    source = z.clone() if inplace else z
    y = torch.where(source > 0, source, _multiply(weight, source, dim))
    return z.copy_(y) if inplace else y


def compute_exponential(
    z: Tensor, gain: Tensor | None, alpha: Tensor, rate: Tensor | None, dim: int, inplace: bool
) -> Tensor:
    """Return gain·z if z > 0, else alpha·expm1(rate·z). A coefficient of None is 1."""
    source = z.clone() if inplace else z
    t = _multiply(rate, source.clamp(max=0.0), dim)
    # ONNX has no Expm1. Elu equals expm1 for t <= 0, and t > 0 only if `rate` is negative.
    expm1 = F.elu(t) if rate is None else torch.where(t > 0, t.exp() - 1, F.elu(t))
    y = torch.where(source > 0, _multiply(gain, source, dim), _multiply(alpha, expm1, dim))
    return z.copy_(y) if inplace else y


def compute_xielu(
    z: Tensor, alpha_p: Tensor, alpha_n: Tensor, beta: float, eps: float, dim: int
) -> Tensor:
    """Return xIELU."""
    negative_branch = _multiply(alpha_n, F.elu(z.clamp(max=eps)) - z, dim)
    return torch.where(z > 0, _multiply(alpha_p, z * z, dim), negative_branch) + beta * z


def _multiply(coefficient: Tensor | None, z: Tensor, dim: int) -> Tensor:
    return z if coefficient is None else z * _reshape_for_broadcast(coefficient, z, dim)


def _reshape_for_broadcast(operand: Tensor, x: Tensor, dim: int) -> Tensor:
    if operand.dtype != x.dtype:
        operand = operand.to(x.dtype)
    if x.dim() == 0:
        return operand.squeeze()
    trailing_rank = x.dim() - 1 - dim if dim >= 0 else -1 - dim
    return operand.reshape([-1] + [1] * trailing_rank) if trailing_rank > 0 else operand
