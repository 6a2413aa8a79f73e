"""Checks and conversions for the arguments of the JAX functions."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from elukit import _checks

from ._dtypes import FLOAT_DTYPES

_REAL_SUPERTYPES = (jnp.floating, jnp.integer, jnp.bool_)


def check_real(name: str, argument: str, value: Any) -> Any:
    """Return `value`, or raise unless it is a real scalar or array. Array-likes are converted."""
    if not isinstance(value, (Array, np.ndarray, np.generic, float, int)):
        if not (isinstance(value, Number) or hasattr(value, "dtype")):
            raise TypeError(f"{name}: {argument} must be an array, got {type(value).__name__}")
        value = jnp.asarray(value)
    _check_real_dtype(name, argument, getattr(value, "dtype", np.float32))
    return value


def convert_to_real_array(name: str, argument: str, value: Any) -> Array:
    """Return `value` as a JAX array, or raise unless it is a real number or array."""
    value = check_real(name, argument, value)
    return value if isinstance(value, Array) else jnp.asarray(value)


def _check_real_dtype(name: str, argument: str, dtype: Any) -> None:
    if dtype not in FLOAT_DTYPES and not any(
        jnp.issubdtype(dtype, supertype) for supertype in _REAL_SUPERTYPES
    ):
        raise TypeError(f"{name}: {argument} must be real, got dtype {dtype}")


def is_integer(value: Any) -> bool:
    """Return whether `value` has an integer or boolean type."""
    return isinstance(value, int) or getattr(getattr(value, "dtype", None), "kind", "f") in "iub"


def normalize_static_axis(name: str, keyword: str, axis: int, shape: Sequence[int]) -> int:
    """Return `axis` as a non-negative Python integer."""
    if isinstance(axis, jax.core.Tracer):
        raise TypeError(f"{name}: {keyword} is traced, but must be static: see static_argnames")
    return int(_checks.normalize_channel_axis(name, keyword, axis, shape))


def expand_along_axis(vector: Array, axis: int, rank: int) -> Array:
    """Reshape the 1-D `vector` to `rank` dimensions, with length 1 in all but `axis`."""
    return lax.expand_dims(vector, [d for d in range(rank) if d != axis % rank])


def is_static_scalar(value: Any) -> bool:
    """Return whether `value` is a scalar parameter, which is known at trace time."""
    return isinstance(value, (float, np.floating, np.integer)) or not hasattr(value, "dtype")


def align_tensor_params(
    name: str, tensor_params: Mapping[str, Array], shape: Sequence[int], axis: int
) -> list[Array]:
    """Return `tensor_params` reshaped to broadcast against an x of `shape`: 0-d or of full rank."""
    results, output_shape = [], tuple(shape)
    for argument, param in tensor_params.items():
        results.append(expand_along_axis(param, axis, len(shape)) if param.ndim == 1 else param)
        try:
            output_shape = jnp.broadcast_shapes(results[-1].shape, output_shape)
        except ValueError:
            widened = f", which the other parameter widens to {output_shape},"
            widened = "" if output_shape == shape else widened
            axis_text = f" along axis={axis}" if param.ndim == 1 else ""
            raise ValueError(
                f"{name}: {argument} has shape {param.shape}, which does not broadcast against "
                f"x of shape {shape}{widened}{axis_text}".rstrip(",")
            ) from None
    return [_expand_to_rank(array, len(output_shape)) for array in results]


def _expand_to_rank(array: Array, rank: int) -> Array:
    return lax.expand_dims(array, range(rank - array.ndim)) if 0 < array.ndim < rank else array
