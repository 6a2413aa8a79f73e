"""Alpha dropout: the dropout that keeps the mean and variance of a self-normalising network."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from elukit.self_normalizing import (
    compute_alpha_dropout_constants,
    compute_dropout_affine_map,
    resolve_dropout_fixed_point,
)

from . import _arguments, _dtypes

_NAME = "alpha_dropout"


def alpha_dropout(
    key: ArrayLike,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    broadcast_dims: Sequence[int] = (),
    mean: float = 0.0,
    var: float = 1.0,
    alpha: float | None = None,
    scale: float | None = None,
) -> Array:
    """Set each x to -λ·α with probability `rate`, then scale and shift to keep `mean` and `var`.

    The dimensions in `broadcast_dims` share one mask, so naming the spatial ones drops entire
    feature maps. `alpha` and `scale` are those of the SELU that made x, by default
    `elukit.selu_parameters(mean, var)`. Rate 0 returns x, and rate 1 returns `mean` everywhere.
    The rate may be traced. The keywords are Python values, static under `jax.jit`.

    >>> x = jax.random.normal(jax.random.key(0), [100_000])
    >>> y = ej.alpha_dropout(key=jax.random.key(1), x=x, rate=0.2)
    >>> round(y.var().item(), 1)
    1.0
    """
    x = _arguments.convert_to_real_array(_NAME, "x", x)
    constants = compute_constants(rate, mean, var, alpha, scale)
    if not isinstance(broadcast_dims, Sequence):
        raise TypeError(f"{_NAME}: broadcast_dims must be a sequence, got {broadcast_dims!r}")
    mask_broadcast_dims = frozenset(
        _arguments.normalize_static_axis(_NAME, f"broadcast_dims[{i}]", dim, x.shape)
        for i, dim in enumerate(broadcast_dims)
    )
    if not is_jax_array(rate) and rate == 0:
        return _dtypes.convert_to_type(x, _dtypes.infer_result_type(x), x)
    return _apply_dropout(mask_broadcast_dims, key, x, *constants)


def is_jax_array(rate: Any) -> bool:
    """Return whether `rate` is a JAX array, whose value may be unknown at trace time."""
    return hasattr(rate, "dtype") and not isinstance(rate, (np.ndarray, np.generic))


def compute_constants(
    rate: Any, mean: float, var: float, alpha: Any, scale: Any
) -> tuple[Any, ...]:
    """Validate the arguments, and return (keep_probability, gain, offset, dropped)."""
    for argument, value in {"mean": mean, "var": var, "alpha": alpha, "scale": scale}.items():
        if isinstance(value, Array):
            raise TypeError(
                f"{_NAME}: {argument} must be a Python number, got a JAX array. "
                "Under jax.jit, make it static."
            )
    if getattr(rate, "ndim", 0):
        raise ValueError(f"{_NAME}: the rate must be a scalar, got shape {rate.shape}")
    if is_jax_array(rate):
        fixed_point = resolve_dropout_fixed_point(mean, var, alpha, scale)
        rate = _arguments.convert_to_real_array(_NAME, "the rate", rate)
        return tuple(_compute_array_constants(rate, *fixed_point))
    rate = rate[()] if isinstance(rate, np.ndarray) else rate
    constants = compute_alpha_dropout_constants(rate, mean, var, alpha, scale)
    return 1.0 - float(rate), *constants


@partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _compute_array_constants(
    rate: Array, mean: float, var: float, limit: float
) -> tuple[Array, ...]:
    """Return `compute_constants` for an array `rate`. They are NaN if it is outside [0, 1]."""
    rate = rate.astype(_dtypes.get_compute_dtype(_dtypes.infer_result_type(rate).dtype))
    is_valid = ((rate >= 0) & (rate <= 1)).astype(rate.dtype)
    rate *= is_valid / is_valid  # A constant NaN would trigger `debug_nans`.
    gain, offset, dropped = compute_dropout_affine_map(
        jnp.where(rate == 1, 0.0, rate), mean, var, limit
    )
    return 1.0 - rate, gain, offset, jnp.where(rate == 1, mean, dropped)


@partial(jax.jit, static_argnums=0, inline=True)
def _apply_dropout(
    mask_broadcast_dims: frozenset[int],
    key: ArrayLike,
    x: Array,
    keep_probability: Array,
    *constants: Array,
) -> Array:
    result_type = _dtypes.infer_result_type(x)
    shape = [1 if dim in mask_broadcast_dims else size for dim, size in enumerate(x.shape)]
    keep_mask = jax.random.bernoulli(
        key, keep_probability, shape, out_sharding=_get_mask_sharding(x, mask_broadcast_dims)
    )
    compute_dtype = _dtypes.get_compute_dtype(result_type.dtype)
    gain, offset, dropped = (jnp.asarray(constant, compute_dtype) for constant in constants)
    return _dtypes.convert_to_type(
        jnp.where(keep_mask, gain * x.astype(compute_dtype) + offset, dropped), result_type, x
    )


def _get_mask_sharding(x: Array, mask_broadcast_dims: frozenset[int]) -> NamedSharding | None:
    """Return x's explicit sharding, if it has one, so that each device draws only its shard."""
    sharding = jax.typeof(x).sharding
    axes = [None if dim in mask_broadcast_dims else axis for dim, axis in enumerate(sharding.spec)]
    return NamedSharding(sharding.mesh, PartitionSpec(*axes)) if any(axes) else None
