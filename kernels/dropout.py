"""Alpha dropout, which preserves the mean and variance of a self-normalising network."""

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor

from .ops.dropout import apply_alpha_dropout, can_use_native_dropout, get_dropout_constants

torch.fx.wrap("apply_alpha_dropout")


def alpha_dropout(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    mean: float = 0.0,
    var: float = 1.0,
    alpha: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """Set each element to SELU's limit with probability p, then restore `mean` and `var`.

    The result is A·x + B, where x is the `input` or the limit -λ·α. `alpha` and `scale` are those
    of the SELU before it, by default `selu_parameters(mean, var)`. At p = 1 every element becomes
    `mean`. Nothing happens unless `training`, and `inplace` writes into the input.

    >>> y = ek.alpha_dropout(torch.randn(100_000), p=0.2, training=True)
    >>> round(y.var().item(), 1)
    1.0
    """
    if can_use_native_dropout(input, p, mean, var, alpha, scale):
        return F.alpha_dropout(input, float(p), training, inplace)
    constants = get_dropout_constants(p, mean, var, alpha, scale)
    if training and p > 0:
        return apply_alpha_dropout(input, float(p), constants, False, inplace)
    return input


def feature_alpha_dropout(
    input: Tensor,
    p: float | Tensor = 0.5,
    training: bool = False,
    inplace: bool = False,
    *,
    mean: float = 0.0,
    var: float = 1.0,
    alpha: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """Set entire feature maps of an `input` of shape (batch, channels, ...) to SELU's limit.

    `p`, `training`, `inplace`, `mean`, `var`, `alpha` and `scale` are those of `alpha_dropout`.

    >>> y = ek.feature_alpha_dropout(torch.ones(2, 8, 5), p=0.5, training=True)
    >>> bool((y == y[..., :1]).all())
    True
    """
    if can_use_native_dropout(input, p, mean, var, alpha, scale) and input.ndim > 1:
        return F.feature_alpha_dropout(input, float(p), training, inplace)
    constants = get_dropout_constants(p, mean, var, alpha, scale)
    if training and p > 0:
        return apply_alpha_dropout(input, float(p), constants, True, inplace)
    return input
