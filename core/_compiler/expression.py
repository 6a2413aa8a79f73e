"""`Expression`: a formula as a directed acyclic graph, built by running a definition on symbols.

Nodes are interned, so a common subexpression is computed once and `is` compares formulas.
"""

import hashlib
import operator
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any, NoReturn

#: The operations with a boolean result.
_BOOLEAN_OPS = frozenset(
    {"less", "less_equal", "equal", "both", "either", "negated", "known_positive"}
)


class Expression:
    """An operation on `operands`, or a leaf that `data` identifies."""

    __slots__ = ("data", "digest", "leaves", "op", "operands")
    __array_ufunc__ = None  # A NumPy number on the left then defers to the operators below.

    def __init__(self, op: str, operands: tuple["Expression", ...], data: Any, digest: str) -> None:
        self.op, self.operands, self.data, self.digest = op, operands, data, digest
        is_variable = not operands and op != "constant"
        #: The variable leaves that this node depends on.
        self.leaves: frozenset[Expression] = frozenset([self] if is_variable else []).union(
            *(operand.leaves for operand in operands)
        )

    @property
    def is_condition(self) -> bool:
        return self.op in _BOOLEAN_OPS or isinstance(self.data, bool)

    def __add__(self, other: Any) -> "Expression":
        return apply("add", self, other)

    def __radd__(self, other: Any) -> "Expression":
        return apply("add", other, self)

    def __sub__(self, other: Any) -> "Expression":
        return apply("subtract", self, other)

    def __rsub__(self, other: Any) -> "Expression":
        return apply("subtract", other, self)

    def __mul__(self, other: Any) -> "Expression":
        return apply("multiply", self, other)

    def __rmul__(self, other: Any) -> "Expression":
        return apply("multiply", other, self)

    def __truediv__(self, other: Any) -> "Expression":
        return apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> "Expression":
        return apply("divide", other, self)

    def __neg__(self) -> "Expression":
        return apply("negative", self)

    def __pos__(self) -> "Expression":
        return self

    def __abs__(self) -> "Expression":
        return apply("absolute", self)

    def __pow__(self, power: Any) -> "Expression":
        if isinstance(power, Expression) or power not in (0.5, -0.5, *range(-16, 17)):
            raise TypeError("the power after ** must be ±0.5, or an integer from -16 to 16")
        if power < 0:
            return 1.0 / self**-power
        if power == 0.5:
            return apply("sqrt", self)
        if power == 0:
            return constant(1.0)
        half = self ** (power // 2)
        return half * half * self if power % 2 else half * half

    def __lt__(self, other: Any) -> "Expression":
        return apply("less", self, other)

    def __gt__(self, other: Any) -> "Expression":
        return apply("less", other, self)

    def __le__(self, other: Any) -> "Expression":
        return apply("less_equal", self, other)

    def __ge__(self, other: Any) -> "Expression":
        return apply("less_equal", other, self)

    def __eq__(self, other: Any) -> "Expression":  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Any) -> "Expression":  # type: ignore[override]
        return ~(self == other)

    def __hash__(self) -> int:
        # No two expressions share a hash, so a set or a dict never reaches `__eq__`.
        return id(self)

    def __and__(self, other: Any) -> "Expression":
        return apply("both", self, other)

    def __or__(self, other: Any) -> "Expression":
        return apply("either", self, other)

    def __invert__(self) -> "Expression":
        return apply("negated", self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "if, and, or, min and max cannot evaluate a symbolic value: "
            "use where, &, |, minimum and maximum"
        )


_interned: dict[str, Expression] = {}


def create_node(op: str, *operands: Expression, data: Any = None) -> Expression:
    """Return the interned node for `op`, without validation or simplification."""
    text = repr((op, data, [operand.digest for operand in operands]))
    digest = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
    if (node := _interned.get(digest)) is None:
        node = _interned.setdefault(digest, Expression(op, operands, data, digest))
    return node


def constant(value: Any) -> Expression:
    """Return a constant node for a real `value`. An `Expression` is returned unchanged."""
    if isinstance(value, Expression):
        return value
    if not isinstance(value, Real):
        raise TypeError(f"a {type(value).__name__} is neither a number nor an expression of z")
    return create_node("constant", data=value if isinstance(value, bool) else float(value))


#: The pre-activation, x + bias + residual. In `derivative_from_output`, the activation output.
Z = create_node("z")
ZERO, ONE, TRUE, FALSE = map(constant, (0.0, 1.0, True, False))

_CONSTANT_FOLDERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "both": operator.and_,
    "either": operator.or_,
    "negated": operator.not_,
}
#: The right identity element of each binary operation.
_IDENTITY_ELEMENTS = {
    "add": ZERO,
    "subtract": ZERO,
    "multiply": ONE,
    "divide": ONE,
    "both": TRUE,
    "either": FALSE,
}
#: The number of leading boolean operands of each operation. All other operands are real.
_BOOLEAN_OPERAND_COUNTS = {"where": 1, "both": 2, "either": 2, "negated": 1}


def apply(op: str, *arguments: Any) -> Expression:
    """Return an operation on expressions or numbers, simplified where that changes no result."""
    operands = [constant(argument) for argument in arguments]
    for index, operand in enumerate(operands):
        if index < _BOOLEAN_OPERAND_COUNTS.get(op, 0):
            if not operand.is_condition:
                raise TypeError("where, &, | and ~ need a comparison, such as z > 0")
        elif operand.is_condition:  # As in NumPy, a condition counts as 1 or 0.
            operands[index] = apply("where", operand, ONE, ZERO)
    if op in _CONSTANT_FOLDERS and all(operand.op == "constant" for operand in operands):
        return constant(_CONSTANT_FOLDERS[op](*(operand.data for operand in operands)))

    first, last = operands[0], operands[-1]
    if op == "where" and (first is TRUE or first is FALSE):
        return operands[1] if first is TRUE else last
    if op == "where" and operands[1] is last and last.op == "constant":
        return last
    if op == "negative" and first.op == "negative":
        return first.operands[0]
    absorbing = {"both": FALSE, "either": TRUE}.get(op)
    if absorbing is first or absorbing is last:
        return absorbing
    identity = _IDENTITY_ELEMENTS.get(op)
    if last is identity:
        return first
    if first is identity and op != "divide":
        return -last if op == "subtract" else last
    return create_node(op, *operands)


def where(condition: Expression, a: Any, b: Any) -> Expression:
    """Return `a` where `condition` holds, else `b`."""
    return apply("where", condition, a, b)


def sort_topologically(
    roots: Iterable[Expression], can_expand: Callable[[Expression], bool]
) -> list[Expression]:
    """Return each node once, after its operands. Only nodes that pass `can_expand` are expanded."""
    visited: dict[Expression, None] = {}
    stack = [(root, False) for root in reversed([*roots])]
    while stack:
        node, is_expanded = stack.pop()
        if node in visited:
            continue
        if is_expanded or not can_expand(node):
            visited[node] = None
        else:
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return list(visited)


def rewrite(root: Expression, rule: Callable[..., Expression | None]) -> Expression:
    """Rebuild `root` bottom-up.

    `rule` receives each node and its rewritten operands, and returns a replacement or None.
    """
    rewritten: dict[Expression, Expression] = {}
    for node in sort_topologically([root], lambda _: True):
        operands = [rewritten[operand] for operand in node.operands]
        if (result := rule(node, *operands)) is None:
            is_unchanged = all(map(operator.is_, operands, node.operands))
            if is_unchanged or node.data is not None:
                result = node if is_unchanged else create_node(node.op, *operands, data=node.data)
            else:
                result = apply(node.op, *operands)
        rewritten[node] = result
    return rewritten[root]


def substitute(root: Expression, replacements: dict[Expression, Expression]) -> Expression:
    """Return `root` with each node in `replacements` replaced."""
    return rewrite(root, lambda node, *_: replacements.get(node))


def find_maximal_subexpressions(
    roots: Iterable[Expression], predicate: Callable[[Expression], bool]
) -> list[Any]:
    """Return the outermost nodes that satisfy `predicate`, excluding constants."""
    nodes = sort_topologically(roots, lambda node: not predicate(node))
    return [node for node in nodes if predicate(node) and node.op != "constant"]
