"""Turns a formula into the program for one pass of one back end."""

import math
import operator
from functools import cache, reduce
from itertools import compress

from elukit._compiler.differentiation import freeze_at_point
from elukit._compiler.expression import (
    ONE,
    TRUE,
    ZERO,
    Expression,
    Z,
    constant,
    create_node,
    find_maximal_subexpressions,
    rewrite,
    sort_topologically,
    substitute,
)
from elukit._compiler.polynomials import expand_to_arithmetic, expand_to_library_functions
from elukit._compiler.precision import get_working_precision
from elukit._compiler.program import Program, build_program
from elukit._formula import Formula

from .protocol import KernelPrograms

#: A backward pass: whether it reads the saved output, the derivative order of the function that it
#: differentiates, and `needs_grad` for each broadcast operand. None stands for the forward pass.
Backward = tuple[bool, int, tuple[bool, ...]]

#: The operations whose derivative is a constant, and so never infinite.
_PIECEWISE_LINEAR_OPS = ("add", "subtract", "negative", "absolute", "where", "at_least", "at_most")


@cache
def build_kernel_programs(
    formula: Formula, backward: Backward | None, dtype: str
) -> KernelPrograms:
    """Return the programs for a Numba or Triton kernel whose result has `dtype`."""
    # A reduction's terms are not rounded to `dtype`, so they need the compute dtype's precision.
    has_reductions = backward is not None and any(backward[2])
    precision = get_working_precision(dtype) if has_reductions else formula.get_precision(dtype)
    roots = _build_root_expressions(formula, backward)
    roots = [expand_to_arithmetic(root, precision, False) for root in roots]
    tensor_params = frozenset(formula.variables[1:])

    def is_coefficient(node: Expression) -> bool:
        return Z not in node.leaves and bool(node.leaves & tensor_params) and not node.is_condition

    nodes = find_maximal_subexpressions(roots, is_coefficient)
    leaves = {node: create_node("coefficient", data=index) for index, node in enumerate(nodes)}
    return KernelPrograms(
        build_program(nodes), build_program([substitute(root, leaves) for root in roots])
    )


@cache
def build_inductor_program(formula: Formula, dtype: str) -> Program:
    """Return the forward program in the kernels' polynomials, which Inductor vectorises."""
    return build_program([expand_to_arithmetic(formula.value, formula.get_precision(dtype), True)])


@cache
def build_torch_program(
    formula: Formula, backward: Backward | None, dtype: str, is_traced: bool
) -> Program:
    """Return the program in torch's functions. With `is_traced`, autograd can differentiate it."""
    roots, activation = _build_root_expressions(formula, backward), formula.activation
    if is_traced and activation.is_flat_at_zero:
        value_at_zero = substitute(formula.value, {Z: ZERO})
        if backward is None:
            derivative_at_zero = substitute(activation.differentiate(formula.value, Z), {Z: ZERO})
            tangent = value_at_zero + derivative_at_zero * Z
            # At -∞ the result has its limit, but a parameter's gradient would be 0 times infinity.
            clamped_z = create_node(
                "at_least", Z, constant(-get_working_precision(dtype).max_finite)
            )
            value = substitute(formula.value, {Z: clamped_z} if len(formula.variables) > 1 else {})
            roots = [create_node("where", Z == 0, tangent, value)]
        else:
            roots[0] = freeze_at_point(roots[0], value_at_zero if backward[0] else ZERO)
    roots = [expand_to_library_functions(root, get_working_precision(dtype)) for root in roots]
    if is_traced:
        roots = [_mask_untaken_branches(root, activation.is_built_in) for root in roots]
    return build_program(roots)


def _build_root_expressions(formula: Formula, backward: Backward | None) -> list[Expression]:
    """Return the value or, for a backward pass, the derivatives for z and reduced parameters."""
    if backward is None:
        return [formula.value]
    is_from_output, order, needs_grad = backward
    if is_from_output:
        assert formula.derivative_from_output is not None
        return [formula.derivative_from_output]
    function, differentiate = formula.value, formula.activation.differentiate
    for _ in range(order):
        function = differentiate(function, Z)
        function = freeze_at_point(function) if formula.activation.is_flat_at_zero else function
    reduced_params = compress(formula.variables[1:], needs_grad[1:])
    return [differentiate(function, variable) for variable in (Z, *reduced_params)]


def _mask_untaken_branches(root: Expression, is_built_in: bool) -> Expression:
    """Return an equal expression in which no gradient leaves an untaken branch of a `where`.

    Autograd sends a zero into that branch, and zero times an infinite derivative is NaN. A node is
    live at the elements where it reaches the result. Each edge that could carry such a NaN to a
    variable, or to a node that is live elsewhere, becomes `where(is_live, operand, 1)`.

    The conditions read the unmasked nodes, so a node is computed at most twice.
    """
    if not is_built_in:  # In a built-in, no discarded operand of a clamp overflows.
        root = rewrite(root, _expand_clamp)
    nodes = [node for node in sort_topologically([root], _has_gradient) if _has_gradient(node)]

    # For each node, the liveness of each of its uses, and whether that use may send it a NaN.
    uses: dict[Expression, list[tuple[Expression, bool]]] = {root: [(TRUE, False)]}
    liveness: dict[Expression, Expression] = {}
    sends_nan: dict[Expression, bool] = {}
    for node in reversed(nodes):
        is_live = liveness[node] = _compute_union([edge for edge, _ in uses[node]])
        receives_nan = any(has_nan and edge is is_live for edge, has_nan in uses[node])
        sends_nan[node] = is_live is not TRUE and (
            receives_nan or _has_unbounded_derivative(node, is_built_in)
        )
        for operand, edge in zip(node.operands, _get_edge_liveness(node, is_live), strict=True):
            uses.setdefault(operand, []).append((edge, sends_nan[node]))

    masked: dict[Expression, Expression] = {}
    for node in nodes:
        operands = []
        edges = _get_edge_liveness(node, liveness[node])
        for operand, edge in zip(node.operands, edges, strict=True):
            masked_operand = masked.get(operand, operand)
            is_boundary = operand in masked and not (operand.operands and liveness[operand] is edge)
            if is_boundary and sends_nan[node]:
                masked_operand = create_node("where", liveness[node], masked_operand, ONE)
            operands.append(masked_operand)
        masked[node] = create_node(node.op, *operands, data=node.data)
    return masked.get(root, root)


def _expand_clamp(node: Expression, *operands: Expression) -> Expression | None:
    """Rewrite `at_least` and `at_most` as a `where`."""
    if node.op not in ("at_least", "at_most"):
        return None
    t, bound = operands
    return create_node("where", t < bound if node.op == "at_least" else t > bound, bound, t)


def _get_edge_liveness(node: Expression, is_live: Expression) -> list[Expression]:
    """Return, for each operand, the condition under which it reaches the result through `node`."""
    if node.op != "where":
        return [is_live] * len(node.operands)
    return [is_live, is_live & node.operands[0], is_live & ~node.operands[0]]


def _compute_union(conditions: list[Expression]) -> Expression:
    """Return the disjunction of conditions, with a & c | a & ~c and a & c | a simplified to a."""
    terms = dict.fromkeys(conditions)
    for term in [*terms]:
        outer, inner = term.operands if term.op == "both" else (TRUE, term)
        if outer & ~inner in terms:
            terms[outer] = None
    simplified = [term for term in terms if not (term.op == "both" and term.operands[0] in terms)]
    return reduce(operator.or_, simplified)


def _has_gradient(node: Expression) -> bool:
    return not node.is_condition and any(leaf.op != "number" for leaf in node.leaves)


def _has_unbounded_derivative(node: Expression, is_built_in: bool) -> bool:
    """Return whether the derivative of `node` for an operand may be infinite or NaN."""

    def is_finite(factor: Expression) -> bool:
        if factor.op == "constant":
            return math.isfinite(factor.data)
        return is_built_in and factor.op == "number"  # A user's parameter may be infinite.

    is_scaling = node.op == "multiply" and any(map(is_finite, node.operands))
    return bool(node.operands) and not (is_scaling or node.op in _PIECEWISE_LINEAR_OPS)
