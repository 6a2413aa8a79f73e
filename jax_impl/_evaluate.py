"""The `custom_jvp` function that evaluates every activation and its derivatives."""

import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from elukit._compiler.expression import ZERO, Expression, Z, create_node, rewrite, substitute
from elukit._compiler.polynomials import expand_to_arithmetic, expand_to_library_functions
from elukit._compiler.precision import PRECISIONS, Precision, get_working_precision
from elukit._compiler.program import Program, build_program, run_program
from elukit._formula import Formula

from . import _legacy_jax
from ._ops import JaxOps, hide_from_xla

#: "pallas" is selected only inside a Pallas kernel, before jax 0.12.2.
Implementation = Literal["xla", "pallas", "native"]
#: Identifies a derivative by the indices of its differentiation variables. () is the value.
MultiIndex = tuple[int, ...]

#: `jax.nn.leaky_relu` and Flax's PReLU have derivative 1 at zero, unlike PyTorch's.
_POSITIVE_AT_ZERO_KEYS = ("leaky_relu", "prelu")
#: XLA on a CPU treats a subnormal as zero in comparisons, so these compare the bit pattern.
_BITS, _NEGATED_BITS = (create_node("to_real", create_node("to_bits", t)) for t in (Z, -Z))
_BITWISE_COMPARISONS = {
    Z > 0: (_BITS > 0) & (Z >= 0),
    Z <= 0: (_BITS <= 0) & (Z <= 0),
    Z >= 0: (_NEGATED_BITS <= 0) & (Z >= 0),
}


class OpSpec(NamedTuple):
    """The static arguments, which are the key of the compiled code."""

    formula: Formula
    dtype: np.dtype
    #: True if there is no bias or residual. An addition flushes a subnormal z to zero.
    has_no_addends: bool
    implementation: Implementation
    #: The derivatives to compute, in one program, because they share most subexpressions.
    outputs: tuple[MultiIndex, ...] = ((),)

    def get_expression(self, wrt: MultiIndex) -> Expression:
        variables = [self.formula.variables[index] for index in wrt]
        return reduce(self.formula.activation.differentiate, variables, self.formula.value)


def evaluate(spec: OpSpec, variables: list[Array], scalars: list[Array]) -> Array:
    """Return the activation output. `variables` holds z, then the tensor parameters."""
    return _compute_results(spec, variables, scalars)[0]


def _compute_results(spec: OpSpec, variables: list[Array], scalars: list[Array]) -> list[Array]:
    # Symbolic zeros omit the terms of constant parameters, but Pallas for TPU may reject them.
    uses_symbolic_zeros = len(variables) > 1 and spec.implementation != "pallas"
    results: list[Array] = _CUSTOM_JVPS[uses_symbolic_zeros](spec, variables, scalars)
    return results


def _compute_primal(spec: OpSpec, variables: list[Array], scalars: list[Array]) -> list[Array]:
    if spec.implementation == "native":
        return _run_program(spec, variables, scalars)
    # Without jit, an untaken branch could trigger `debug_nans` or `debug_infs`.
    with jax.disable_jit(False):
        results: list[Array] = _run_compiled(spec, variables, scalars)
    return results


def _compute_jvp(
    spec: OpSpec, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[list[Array], list[Array]]:
    """Compute the derivatives with the same `custom_jvp` function, which supports any order."""
    z = primals[0][0]
    # After transposition, `hide_from_xla` separates a product from its reduction. XLA on a CPU then
    # fuses the product into the derivative's loop instead of storing both factors.
    nonzero_tangents = {
        index: hide_from_xla(z, tangent) if index else tangent
        for index, tangent in enumerate(tangents[0])
        if not isinstance(tangent, SymbolicZero)
    }
    next_order = [(*wrt, index) for wrt in spec.outputs for index in nonzero_tangents]
    next_order = [wrt for wrt in next_order if spec.get_expression(wrt) is not ZERO]
    outputs = tuple(dict.fromkeys([*spec.outputs, *next_order]))
    results = _compute_results(spec._replace(outputs=outputs), *primals)
    derivatives = dict(zip(outputs, results, strict=True))

    def compute_tangent(wrt: MultiIndex) -> Array:
        terms = [
            derivatives[*wrt, i] * t for i, t in nonzero_tangents.items() if (*wrt, i) in outputs
        ]
        return reduce(operator.add, terms or [jnp.zeros_like(z)])

    return [derivatives[wrt] for wrt in spec.outputs], [*map(compute_tangent, spec.outputs)]


def _create_custom_jvp(symbolic_zeros: bool) -> Callable[..., Any]:
    function = jax.custom_jvp(_compute_primal, nondiff_argnums=(0,))
    function.defjvp(_compute_jvp, symbolic_zeros=symbolic_zeros)
    return function


#: By `symbolic_zeros`.
_CUSTOM_JVPS = {flag: _create_custom_jvp(flag) for flag in (False, True)}


@partial(jax.jit, static_argnums=0, inline=True)
def _run_compiled(spec: OpSpec, variables: list[Array], scalars: list[Array]) -> list[Array]:
    if spec.implementation != "xla" or len(variables) > 1:
        return _run_program(spec, variables, scalars)

    def run_elementwise(z: Array, *scalars: Array) -> list[Array]:
        return _run_program(spec, [z], [*scalars])

    step_count = len(_build_program(spec)[0])
    return _legacy_jax.run_single_threaded(run_elementwise, step_count, *variables, *scalars)


def _run_program(spec: OpSpec, variables: list[Array], scalars: list[Array]) -> list[Array]:
    z, *tensor_params = variables
    inputs = {"z": z, "array": tensor_params, "number": scalars}
    results = run_program(_build_program(spec), JaxOps(z.dtype, z), inputs)
    pairs = zip(spec.outputs, results, strict=True)
    return [y if Z in spec.get_expression(wrt).leaves else hide_from_xla(z, y) for wrt, y in pairs]


@cache
def _build_program(spec: OpSpec) -> Program:
    return build_program([_lower_expression(spec, wrt) for wrt in spec.outputs])


def _lower_expression(spec: OpSpec, wrt: MultiIndex) -> Expression:
    """Return the derivative with respect to `wrt`, in the operations of `JaxOps`."""
    root, dtype_name = rewrite(spec.get_expression(wrt), _rewrite_for_jax), spec.dtype.name
    if spec.formula.activation.key in _POSITIVE_AT_ZERO_KEYS:
        # Written as z·derivative, the value treats a subnormal z as zero, as other activations do.
        root = substitute(root if wrt else Z * spec.get_expression((0,)), {Z > 0: Z >= 0})
    if spec.implementation == "native":
        return expand_to_library_functions(root, get_working_precision(dtype_name))
    # A derivative may be discontinuous at zero, so the sign of a subnormal z matters.
    if spec.has_no_addends and wrt:
        root = substitute(root, _BITWISE_COMPARISONS)
    # A derivative may be reduced before it is rounded, so it needs the full-precision polynomials.
    is_rounded = not wrt and dtype_name in PRECISIONS
    precision: Precision = (
        spec.formula.get_precision(dtype_name) if is_rounded else get_working_precision(dtype_name)
    )
    return expand_to_arithmetic(root, precision, may_reassociate=True, keeps_approximations=True)


def _rewrite_for_jax(node: Expression, *operands: Expression) -> Expression | None:
    """Rewrite `minus_absolute` for `jet`, and the exponentials for `checkify`."""
    if node.op == "minus_absolute":
        return _minus_absolute(*operands)
    if node.op in ("decay", "decay_minus_one") and node.operands[0].op != "minus_absolute":
        # For a positive argument the result is unused, but `checkify` would report a NaN in it.
        return create_node(node.op, _minus_absolute(*operands))
    return None


def _minus_absolute(t: Expression) -> Expression:
    """Return -|t| as -|-t|, which has derivative 1 at zero under `jet`, as `abs` has."""
    return create_node("negative", create_node("absolute", create_node("negative", t)))
