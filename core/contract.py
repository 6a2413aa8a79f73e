"""The numerical contract as code: errors in units in the last place (ulp), and their bounds."""

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from .reference import Floats, compute_details

#: The error bound of a reduction, relative to the sum of its terms' magnitudes. It excludes the
#: final rounding.
SUM_BOUND = 2.0**-20
#: On a GPU, XLA accumulates long sequences in float32 and divides approximately. These are its
#: bound for reductions, and the additional ulp for a float32 result that involves a division.
JAX_GPU_SUM_BOUND, JAX_GPU_DIVISION = 2.0**-17, 2.0

#: The number of mantissa bits, and the exponents of the smallest and largest normal numbers.
_FORMATS = {
    "float16": (10, -14, 15),
    "bfloat16": (7, -126, 127),
    "float32": (23, -126, 127),
    "float64": (52, -1022, 1023),
}


def ulp(exact: ArrayLike, dtype: str) -> Floats:
    """Return the spacing of `dtype`'s numbers at `exact`.

    >>> float(contract.ulp(1.0, "bfloat16"))
    0.0078125
    """
    bits, min_exponent, max_exponent = _FORMATS[dtype]
    size = np.clip(
        np.nan_to_num(np.abs(np.asarray(exact, np.float64))), 2.0**min_exponent, 2.0**max_exponent
    )
    return np.asarray(np.ldexp(1.0, np.frexp(size)[1] - 1 - bits))


def ulp_error(
    result: ArrayLike, exact: ArrayLike, dtype: str, size: ArrayLike | None = None
) -> Floats:
    """Return |`result` - `exact`| in ulp of `dtype` at `size`, which defaults to `exact`.

    The error is infinite where exactly one of the two is NaN. A value above the largest finite
    number counts as the next power of two, so overflow is measured as a rounding error.

    >>> float(contract.ulp_error(1.015625, 1.0, "bfloat16"))
    2.0
    """
    result, exact = np.asarray(result, np.float64), np.asarray(exact, np.float64)
    limit = np.finfo(np.float64).max if dtype == "float64" else 2.0 ** (_FORMATS[dtype][2] + 1)
    with np.errstate(over="ignore"):
        error = np.abs(result.clip(-limit, limit) - exact.clip(-limit, limit))
        error = error / ulp(exact if size is None else size, dtype)
    error = np.where(np.isinf(exact) & (result != exact), np.inf, error)
    return np.where(np.isnan(error), np.where(np.isnan(result) & np.isnan(exact), 0, np.inf), error)


def error_and_bound(
    name: str,
    quantity: Literal["value", "derivative", "slope"],
    z: ArrayLike,
    result: ArrayLike,
    dtype: str,
    **parameters: Any,
) -> tuple[Floats, Floats]:
    """Return the error of `result` at each `z`, and the contract's bound, both in ulp of `dtype`.

    `result` is the `quantity` of the activation `name` with `parameters`. "slope" is an alias of
    "derivative". Where flushing to zero is allowed, results from 0 to the exact value have error 0.

    >>> [float(x) for x in contract.error_and_bound("elu", "value", 2.0, 2.0, "float32")]
    [0.0, 2.0]
    """
    z, result = np.asarray(z, np.float64), np.asarray(result, np.float64)
    field = "derivative" if quantity == "slope" else quantity
    details = compute_details(name, z, **parameters)
    exact, t = getattr(details.exact, field), np.nan_to_num(details.exponent, nan=0.0)
    error = ulp_error(result, exact, dtype, details.magnitudes[field])

    if dtype in ("float16", "bfloat16"):
        bound = np.full(error.shape, 0.51)
    else:
        has_unit_coefficient = name == "elu_plus_one" or (
            name == "elu" and np.all(parameters.get("alpha", 1) == 1)
        )
        bound = np.full(
            error.shape, 8.0 if dtype == "float64" else 2.0 if has_unit_coefficient else 4.0
        )
        # The exponential amplifies the rounding error of a computed exponent t.
        if name in ("celu", "pelu"):
            bound += 2 * np.minimum(np.abs(t) if field == "derivative" else np.maximum(t, 0), 2000)
        elif name == "gelu" or np.any(name == "softplus" and parameters.get("beta", 1) != 1):
            rounding_count = 3 if parameters.get("approximate") in ("tanh", True) else 2
            bound += rounding_count * np.minimum(np.abs(t), 2000)

    smallest_normal = 2.0 ** _FORMATS["float64" if dtype == "float64" else "float32"][1]
    may_flush = np.abs(exact) < smallest_normal
    if field == "derivative" or name in ("silu", "mish", "gelu", "softplus"):
        may_flush |= t < np.log(smallest_normal)
    return np.where(may_flush & (np.abs(result) <= np.abs(exact)), 0.0, error), bound
