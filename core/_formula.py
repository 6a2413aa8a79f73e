"""`Formula`: an activation specialised for one split into scalar and tensor parameters.

Subexpressions of only scalar parameters are evaluated on the host, in float64, and passed to a
kernel as arguments. A new value of α therefore compiles nothing, unless it makes a factor 1 or
changes a condition.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from . import activations  # noqa: F401
from ._compiler import python_source
from ._compiler.expression import (
    FALSE,
    ONE,
    TRUE,
    Expression,
    Z,
    apply,
    constant,
    create_node,
    find_maximal_subexpressions,
    rewrite,
    substitute,
)
from ._compiler.precision import PRECISIONS, Precision, get_working_precision
from ._definition import ACTIVATIONS, Activation, create_parameter_leaf

#: Each parameter's value, or None for a tensor parameter.
ScalarParams = tuple[float | None, ...]


@dataclass(frozen=True, eq=False)
class Formula:
    """Expressions whose leaves are z, tensor parameters ("array") and host scalars ("number")."""

    activation: Activation
    value: Expression
    #: The derivative as a function of the activation output, if the output determines it.
    derivative_from_output: Expression | None
    #: The differentiable leaves: z, then each tensor parameter.
    variables: tuple[Expression, ...]

    def get_precision(self, dtype: str) -> Precision:
        """Return the precision for a result that is rounded directly to `dtype`."""
        # Cancellation in a user's formula could amplify the error of a low-degree polynomial.
        return PRECISIONS[dtype] if self.activation.is_built_in else get_working_precision(dtype)


@lru_cache(maxsize=1024)
def get_formula(
    key: str, scalar_params: ScalarParams, dtype: str, are_positive: bool = False
) -> tuple[Formula, tuple[float, ...]]:
    """Return the formula, and the values of its "number" leaves, for a result of `dtype`.

    `are_positive` guarantees that all elements of the tensor parameters are positive.
    """
    activation = ACTIVATIONS[key]
    is_tensor = tuple(scalar is None for scalar in scalar_params)
    _, subexpressions, compute = _extract_scalar_subexpressions(activation, is_tensor, are_positive)
    values = compute(*(scalar for scalar in scalar_params if scalar is not None))
    folded = tuple(v if isinstance(v, bool) else "one" if v == 1 else "" for v in values)
    formula, used_indices = _specialize(activation, is_tensor, are_positive, folded)
    precision = get_working_precision(dtype)
    limits = {create_parameter_leaf(activation.parameters.index(p)) for p in activation.limits}
    for index in used_indices:
        overflows = abs(values[index]) > precision.max_finite
        if overflows and subexpressions[index].leaves <= limits:
            values[index] *= math.inf
        elif overflows:
            named_params = dict(zip(activation.parameters, scalar_params, strict=True))
            raise ValueError(
                f"{activation.name}: {named_params} needs the coefficient {values[index]:g}, "
                f"which overflows float{precision.bits}"
            )
    return formula, tuple(values[index] for index in used_indices)


@cache
def _extract_scalar_subexpressions(
    activation: Activation, is_tensor: tuple[bool, ...], are_positive: bool
) -> tuple[list[Expression], list[Expression], Callable[..., list[Any]]]:
    """Return the roots, their maximal scalar subexpressions, and a function for the latter."""
    leaves = [create_parameter_leaf(index) for index, flag in enumerate(is_tensor) if not flag]
    scalar_leaves = frozenset(leaves)

    def prune(node: Expression, *operands: Expression) -> Expression | None:
        if node.op == "known_positive":
            return operands[0] > 0 if operands[0] in scalar_leaves else constant(are_positive)
        if node.op == "with_derivatives":  # Scalar parameters have no derivative.
            pairs = zip(operands[1::2], operands[2::2], strict=True)
            kept = [term for pair in pairs if not pair[0].leaves <= scalar_leaves for term in pair]
            return apply(node.op, operands[0], *kept) if kept else operands[0]
        return None

    roots = [activation.value, activation.derivative_from_output]
    pruned = [rewrite(root, prune) for root in roots if root is not None]
    subexpressions = find_maximal_subexpressions(pruned, lambda node: node.leaves <= scalar_leaves)
    return pruned, subexpressions, python_source.compile_function(subexpressions, leaves)


@cache
def _specialize(
    activation: Activation,
    is_tensor: tuple[bool, ...],
    are_positive: bool,
    folded: tuple[bool | str, ...],
) -> tuple[Formula, list[int]]:
    """Return the formula, and the index of the scalar subexpression behind each "number" leaf.

    `folded` has an entry per subexpression: a boolean or "one" to fold it, or "" to keep a leaf.
    """
    roots, subexpressions, _ = _extract_scalar_subexpressions(activation, is_tensor, are_positive)
    leaves = [create_node("number", data=index) for index in range(len(subexpressions))]
    constants = {True: TRUE, False: FALSE, "one": ONE}
    replacements = dict(zip(subexpressions, map(constants.get, folded, leaves), strict=True))
    tensor_params = [create_parameter_leaf(index) for index, flag in enumerate(is_tensor) if flag]
    tensor_leaves = [create_node("array", data=index) for index in range(len(tensor_params))]
    replacements.update(zip(tensor_params, tensor_leaves, strict=True))
    roots = [substitute(root, replacements) for root in roots]

    used_indices = [i for i, leaf in enumerate(leaves) if any(leaf in r.leaves for r in roots)]
    renumbered = {leaves[old]: leaves[new] for new, old in enumerate(used_indices)}
    value, *from_output = (substitute(root, renumbered) for root in roots)
    if value is Z or Z not in value.leaves:  # The output must be a new tensor of z's shape.
        value = create_node("where", Z > 0, constant(value), constant(value))
    derivative = from_output[0] if from_output else None
    return Formula(activation, value, derivative, (Z, *tensor_leaves)), used_indices
