"""A program's operations in JAX."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from elukit._compiler.expression import Z
from elukit._compiler.polynomials import APPROXIMATIONS
from elukit._compiler.precision import Precision
from elukit._compiler.program import Operators, build_program, run_program

from . import _jet_compat_patch


class JaxOps(Operators):
    """The `ops` of `run_program`, for arithmetic in `float_dtype`."""

    def __init__(self, float_dtype: np.dtype, z: Any = None) -> None:
        self.z, self.float_dtype = z, float_dtype
        self.int_dtype = np.dtype(f"int{8 * float_dtype.itemsize}")

    def constant(self, value: float | bool) -> Any:
        return np.bool_(value) if isinstance(value, bool) else self.float_dtype.type(value)

    def add(self, a: Any, b: Any) -> Any:
        # XLA would add a constant to a constant bias first, which rounds differently.
        has_constant = isinstance(a, np.generic) or isinstance(b, np.generic)
        a, b = (hide_from_xla(v, v) if has_constant and v is self.z else v for v in (a, b))
        return a + b

    def where(self, condition: Array, a: Any, b: Any) -> Array:
        # `jnp.where` would be one more call for XLA to inline.
        return lax.select(*jnp.broadcast_arrays(condition, a, b))

    def at_least(self, a: Any, b: Any) -> Array:
        return self.where(a < b, b, a)

    def at_most(self, a: Any, b: Any) -> Array:
        return self.where(a > b, b, a)

    def sqrt(self, a: Any) -> Array:
        return lax.sqrt(a)

    def approximation(self, a: Any, op_and_precision: tuple[str, Precision]) -> Array:
        return _get_approximation(*op_and_precision)(a)

    def to_bits(self, a: Any) -> Array:
        return lax.bitcast_convert_type(a, self.int_dtype)

    def from_bits(self, bits: Any) -> Array:
        return lax.bitcast_convert_type(bits, self.float_dtype)

    def to_real(self, integer: Array) -> Array:
        return integer.astype(self.float_dtype)

    # Only the native back end uses the remaining operations.

    exp = decay = staticmethod(lax.exp)
    expm1 = decay_minus_one = staticmethod(lax.expm1)
    log, log1p = staticmethod(lax.log), staticmethod(lax.log1p)


def hide_from_xla(z: Array, value: Any) -> Array:
    """Return `value` in z's shape, through a `where` that always selects it but that XLA keeps."""
    return jnp.where(z > np.inf, 0, value)


@cache
def _get_approximation(op: str, precision: Precision) -> Callable[[Array], Array]:
    """Return the polynomial for `op` as a jitted function, named for `_jet_compat_patch`."""
    program = build_program([APPROXIMATIONS[op](Z, precision)])

    def run_polynomial(t: Array) -> Any:
        return run_program(program, JaxOps(t.dtype), {"z": t})[0]

    run_polynomial.__name__ = _jet_compat_patch.APPROXIMATION_PREFIX + op
    return jax.jit(run_polynomial)
