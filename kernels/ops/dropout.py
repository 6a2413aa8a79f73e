"""Alpha dropout in native operators, for any fixed point."""

from typing import Any

import torch
from torch import Tensor

from elukit import SELU_ALPHA, SELU_SCALE
from elukit.self_normalizing import compute_alpha_dropout_constants

from .._base import internals

#: The (mean, var, alpha, scale) that the native operator implements.
_STANDARD_FIXED_POINTS = ((0.0, 1.0, None, None), (0.0, 1.0, SELU_ALPHA, SELU_SCALE))


def can_use_native_dropout(x: Any, p: Any, mean: float, var: float, alpha: Any, scale: Any) -> bool:
    """Return whether the faster native dropout is as accurate. In half precision it is not."""
    is_full_precision = type(x) is Tensor and x.dtype in (torch.float32, torch.float64)
    return (
        is_full_precision
        and type(p) is float
        and 0 < p < 1
        and (mean, var, alpha, scale) in _STANDARD_FIXED_POINTS
    )


def apply_alpha_dropout(
    x: Tensor, p: float, constants: tuple[float, float, float], is_featurewise: bool, inplace: bool
) -> Tensor:
    """Apply the constants of `compute_alpha_dropout_constants`. This is also valid TorchScript."""
    if not x.is_floating_point():
        raise TypeError(f"alpha_dropout: input must be of a floating-point dtype, got {x.dtype}")
    # The mask has the layout and the random draws of torch's, so a seed drops the same units.
    if is_featurewise:
        if x.dim() < 2:
            raise ValueError(
                f"feature_alpha_dropout: input needs a batch and a channel axis, got {x.shape}"
            )
        feature_maps = x
        for dim in range(2, x.dim()):
            feature_maps = feature_maps.narrow(dim, 0, min(1, x.size(dim)))
        keep_mask = torch.empty_like(
            feature_maps, dtype=torch.bool, memory_format=torch.contiguous_format
        )
    else:
        keep_mask = torch.empty_like(x, dtype=torch.bool)
    is_transformed = False
    if not torch.jit.is_scripting():
        is_transformed = internals.is_transformed()
    if p == 1.0:
        keep_mask.zero_()  # torch draws no random numbers either.
    elif is_transformed:
        keep_mask = torch.bernoulli(
            keep_mask, 1.0 - p
        )  # vmap may add a batch dimension that x lacks.
    else:
        keep_mask.bernoulli_(1.0 - p)
    gain, offset, dropped_value = constants
    y = torch.where(keep_mask, promote_to_float32(x).mul(gain).add_(offset), dropped_value)
    return x.copy_(y) if inplace else y.to(x.dtype)


def promote_to_float32(x: Tensor) -> Tensor:
    """Return x in the compute dtype: float64 if x has that dtype, and otherwise float32."""
    return x if x.dtype == torch.float64 else x.float()


def get_dropout_constants(
    p: float | Tensor, mean: float, var: float, alpha: float | None, scale: float | None
) -> tuple[float, float, float]:
    """Return the gain, offset and dropped value. torch.compile guards on the arguments."""
    arguments: list[Any] = [float(p) if isinstance(p, Tensor) else p, mean, var, alpha, scale]
    return _compute_constants(*internals.specialize_scalars(arguments))


@internals.assume_constant_result
def _compute_constants(*arguments: Any) -> tuple[float, float, float]:
    # The solver for a fixed point calls SciPy, which torch.compile cannot trace.
    return compute_alpha_dropout_constants(*arguments)
