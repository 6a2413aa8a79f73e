"""Symbolic differentiation. `where` selects a derivative, so an untaken branch adds no NaN."""

import operator
from collections.abc import Callable
from functools import cache, reduce

from .expression import ONE, ZERO, Expression, Z, apply, sort_topologically, substitute, where

Multiply = Callable[[Expression, Expression], Expression]
_UNBOUNDED_OPS = ("divide", "exp", "expm1", "log", "log1p", "sqrt")


@cache
def derivative(root: Expression, variable: Expression, is_guarded: bool) -> Expression:
    """Return the derivative of `root` with respect to the leaf `variable`.

    With `is_guarded`, zero times infinity is zero in the chain rule, as for sqrt(maximum(z, 0)).
    """
    derivatives: dict[Expression, Expression] = {}

    def depends_on_variable(node: Expression) -> bool:
        return variable in node.leaves and not node.is_condition

    for node in sort_topologically([root], depends_on_variable):
        if not depends_on_variable(node):
            derivatives[node] = ZERO
        elif node is variable:
            derivatives[node] = ONE
        else:
            tangents = [derivatives[operand] for operand in node.operands]
            derivatives[node] = _differentiate_node(
                node, tangents, _multiply_guarded if is_guarded else operator.mul
            )
    return derivatives[root]


def may_be_infinite(root: Expression) -> bool:
    """Return whether a node of `root` can be infinite or NaN for inputs of moderate magnitude."""
    return any(node.op in _UNBOUNDED_OPS for node in sort_topologically([root], lambda _: True))


def freeze_at_point(root: Expression, point: Expression = ZERO) -> Expression:
    """Return an expression equal to `root` whose derivative in z is 0 at z = `point`."""
    return where(point == Z, substitute(root, {Z: point}), root)


def _differentiate_node(
    node: Expression, tangents: list[Expression], multiply: Multiply
) -> Expression:
    """Return the derivative of `node`, given the derivatives of its operands in `tangents`."""
    a, b = node.operands[0], node.operands[-1]
    match node.op:
        case "where":
            return where(a, tangents[1], tangents[2])
        case "at_least":
            return where(a < b, tangents[1], tangents[0])
        case "at_most":
            return where(a > b, tangents[1], tangents[0])
        case "with_derivatives":
            return _apply_chain_rule(node.operands[2::2], tangents[1::2], multiply)
    return _apply_chain_rule(_get_partials(node, a, b), tangents, multiply)


def _get_partials(node: Expression, a: Expression, b: Expression) -> tuple[Expression, ...]:
    match node.op:
        case "add":
            return ONE, ONE
        case "subtract":
            return ONE, -ONE
        case "multiply":
            return b, a
        case "divide":
            return 1.0 / b, -node / b
        case "negative":
            return (-ONE,)
        case "absolute":
            return (where(a > 0, 1.0, where(a < 0, -1.0, 0.0)),)
        case "minus_absolute":
            return (where(a > 0, -1.0, 1.0),)
        case "sqrt":
            return (0.5 / node,)
        case "exp" | "decay":
            return (node,)
        case "expm1":
            return (apply("exp", a),)
        case "decay_minus_one":
            return (apply("decay", a),)
        case "times_expm1":
            return apply("expm1", b), a * apply("exp", b)
        case "log":
            return (1.0 / a,)
        case "log1p" | "small_log1p":
            return (1.0 / (1.0 + a),)
        case "tail_ratio":
            return (a * node - 0.3989422804014327,)
    raise NotImplementedError(f"no derivative for {node.op}")


def _apply_chain_rule(
    partials: tuple[Expression, ...], tangents: list[Expression], multiply: Multiply
) -> Expression:
    """Return the sum of partial·tangent, omitting the terms with a `ZERO` factor."""
    pairs = zip(partials, tangents, strict=True)
    terms = [multiply(a, b) for a, b in pairs if a is not ZERO and b is not ZERO]
    return reduce(Expression.__add__, terms, ZERO)


def _multiply_guarded(a: Expression, b: Expression) -> Expression:
    product = a * b
    if a.op == "constant" or b.op == "constant" or not may_be_infinite(product):
        return product
    # Replace only NaN, so that a product that crosses zero keeps its own derivative there.
    return where((product != product) & ((a == 0) | (b == 0)), 0.0, product)
