"""Result type inference. It follows `jax.nn`, including weak types."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from elukit._compiler.precision import PRECISIONS

from . import _native

FLOAT_DTYPES = frozenset(jnp.dtype(name) for name in PRECISIONS)


class ResultType(NamedTuple):
    dtype: np.dtype
    #: A weak type, such as a Python scalar's, is promoted to the dtype of the other operand.
    is_weak: bool


def _get_type(value: Any) -> ResultType:
    aval = jax.typeof(value)
    return ResultType(aval.dtype, aval.weak_type)


def infer_result_type(
    x: Any, residual: Any = None, other_operands: Sequence[Any] = (), key: str = ""
) -> ResultType:
    """Return the type of a function of x + residual. `key` names it, if it is an activation.

    `other_operands` are the bias and the parameters. They affect the type only if x + residual is
    integer or weakly typed, so they never promote half precision.
    """
    input_type = _get_type(x)
    if residual is not None and _get_type(residual) != input_type:
        input_type = _promote_types(None, (input_type, _get_type(residual)), jax.enable_x64.value)
    if input_type.dtype in FLOAT_DTYPES and not input_type.is_weak:
        return input_type
    other_types = [_get_type(other) for other in other_operands if hasattr(other, "dtype")]
    return _promote_types(key, (input_type, *other_types), jax.enable_x64.value)


@cache
def _promote_types(key: str | None, types: tuple[ResultType, ...], _has_x64: bool) -> ResultType:
    """Return the type of a sum or, unless `key` is None, that of a function of the sum."""

    def promote(first: Array, *rest: Array) -> Array:
        total = sum(rest, first)
        if key in _native.FUNCTIONS:
            with suppress(TypeError):  # `sigmoid` and `silu` reject integers.
                return _native.FUNCTIONS[key](_native.NN, total)
        return total if key is None else total * 1.0

    scalars = [jax.ShapeDtypeStruct((), dtype, weak_type=is_weak) for dtype, is_weak in types]
    with jax.numpy_dtype_promotion("standard"):
        result = jax.eval_shape(promote, *scalars)
    return ResultType(result.dtype, result.weak_type)


def get_compute_dtype(dtype: np.dtype) -> type:
    """Return the dtype in which a result of `dtype` is computed."""
    return np.float64 if dtype == np.float64 else np.float32


def convert_to_type(array: Array, target: ResultType, x: Array) -> Array:
    """Cast `array` to `target`, a type that `infer_result_type` returned for `x`."""
    if not target.is_weak:
        return array.astype(target.dtype)
    # `full_like` is the one public function that gives a value another's weak type.
    prototype = x if _get_type(x) == target else 0.0
    result: Array = jnp.vectorize(lambda value: lax.full_like(prototype, value, shape=()))(array)
    return result
