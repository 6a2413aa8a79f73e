"""Compatibility patch: importing this module modifies `jax.experimental.jet.jet_rules`.

Reason: `jet` propagates series through the operations that compute a value. It fails on any call of
a `custom_jvp` function, has no rule for `jax.checkpoint`, and would return a polynomial's higher
derivatives instead of those of the approximated function. Its only extension point is this
process-wide table, keyed by primitive. A primitive of elukit's own around every activation would
not lower in Pallas kernels.

So the `custom_jvp` call and each polynomial are inside jitted functions with a name prefix. The
replacement rule for `jit` handles those, and passes every other function to JAX's rule.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import jet
from jax.extend import core

#: The name prefixes of elukit's jitted functions.
ACTIVATION_PREFIX, APPROXIMATION_PREFIX = "elukit_", "approximate_elukit_"


def _tail_ratio(a: Array) -> Array:
    # For a > 9, the factor exp(-a²/2) that multiplies the ratio is below 10⁻¹⁷.
    a = jnp.where(a > 9.0, 9.0, a)
    return 0.5 * lax.erfc(a * math.sqrt(0.5)) * lax.exp(0.5 * a * a)


_EXACT_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    APPROXIMATION_PREFIX + "small_expm1": lax.expm1,
    APPROXIMATION_PREFIX + "small_log1p": lax.log1p,
    APPROXIMATION_PREFIX + "log": lax.log,
    APPROXIMATION_PREFIX + "tail_ratio": _tail_ratio,
}


def _propagate_series(function: Callable[..., Sequence[Array]], primals: Any, series: Any) -> Any:
    """Return the outputs of `function` and their unscaled series, as a `jet` rule must."""
    return jet.jet(function, primals, series, factorial_scaled=False)


def _apply_jit_rule(primals: Any, series: Any, **parameters: Any) -> Any:
    name = parameters["name"]
    if name in _EXACT_FUNCTIONS:
        return _propagate_series(lambda t: [_EXACT_FUNCTIONS[name](t)], primals, series)
    if name.startswith(ACTIVATION_PREFIX):
        return _propagate_series(partial(_evaluate_inlined, parameters["jaxpr"]), primals, series)
    return _original_jit_rule(primals, series, **parameters)


def _evaluate_inlined(closed: core.ClosedJaxpr, *arguments: Array) -> list[Array]:
    """Evaluate the jaxpr `closed`, inlining the body of each `custom_jvp` call."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read_values(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        if equation.primitive is core.primitives.custom_jvp_call_p:
            results = _evaluate_inlined(
                equation.params["call_jaxpr"], *read_values(equation.invars)
            )
        else:
            output = equation.primitive.bind(*read_values(equation.invars), **equation.params)
            results = output if equation.primitive.multiple_results else [output]
        values.update(zip(equation.outvars, results, strict=True))
    return read_values(jaxpr.outvars)


def _apply_checkpoint_rule(primals: Any, series: Any, *, jaxpr: Any, **_: Any) -> Any:
    """Propagate series through `jax.checkpoint`, which elukit's MLPs use."""
    return _propagate_series(core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, ())), primals, series)


_RULES: dict[Any, Any] = jet.jet_rules
_original_jit_rule = _RULES[core.primitives.jit_p]
_RULES[core.primitives.jit_p] = _apply_jit_rule
_RULES.setdefault(core.primitives.remat_p, _apply_checkpoint_rule)
