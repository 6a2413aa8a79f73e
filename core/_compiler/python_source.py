"""Compiles expressions to Python functions of floats that return inf or NaN and never raise."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from .expression import Expression
from .polynomials import expand_to_library_functions
from .precision import PRECISIONS
from .program import Program, build_program

#: The branches that enclose a step, outermost first: the index of each `where` and of its operand.
Scope = tuple[tuple[int, int], ...]

#: Above this argument, `math.exp` and `math.expm1` raise OverflowError.
_MAX_EXPONENT = 709.782712893384

_NAMESPACE = {
    "inf": math.inf,
    "nan": math.nan,
    "decay": math.exp,
    "decay_minus_one": math.expm1,
    "exp": math.exp,
    "expm1": math.expm1,
    "divide": lambda a, b: a / b if b else a * math.copysign(math.inf, b),
    "sqrt": lambda t: math.nan if t < 0 else math.sqrt(t),
    "log": lambda t: math.log(t) if t > 0 else -math.inf if t == 0 else math.nan,
    "log1p": lambda t: math.log1p(t) if t > -1 else -math.inf if t == -1 else math.nan,
    "absolute": abs,
    "at_least": max,
    "at_most": min,
}
_INFIX_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "both": "&",
    "either": "|",
}


def compile_function(roots: Sequence[Expression], variables: Sequence[Expression]) -> Any:
    """Return a function from the variables' values to a list of the values of `roots`."""
    names = [f"v{index}" for index in range(len(variables))]
    body = _generate_source(roots, variables, "[{}]")
    return _compile_source(f"lambda {', '.join(names)}: {body}")


def compile_list_function(root: Expression, variables: Sequence[Expression]) -> Any:
    """Return a function that evaluates `root` for each item in a list of `variables[0]` values.

    Its other arguments are the values of the remaining variables.
    """
    names = ["values", *(f"v{index}" for index in range(1, len(variables)))]
    body = _generate_source([root], variables, "{}")
    return _compile_source(f"lambda {', '.join(names)}: [{body} for v0 in values]")


def _compile_source(source: str) -> Any:
    try:
        return eval(source, dict(_NAMESPACE))
    except SyntaxError as error:
        raise ValueError("the definition nests more operations than Python allows") from error


def _generate_source(
    roots: Sequence[Expression], variables: Sequence[Expression], template: str
) -> str:
    """Return a Python expression for `roots`, which are formatted into `template`.

    Each step is emitted once. One with a single use is inlined, and any other is assigned to a name
    in the innermost branch that encloses all its uses, so only the selected branch is evaluated.
    """
    program = build_program(
        [expand_to_library_functions(root, PRECISIONS["float64"]) for root in roots]
    )
    scopes, use_counts = _compute_scopes(program)
    names = {(variable.op, variable.data): f"v{index}" for index, variable in enumerate(variables)}
    assignments: dict[Scope, list[str]] = {}

    def prepend_assignments(scope: Scope, text: str) -> str:
        # No value is None, so `or` runs every assignment and returns its last operand.
        return f"({' or '.join([*assignments[scope], text])})" if scope in assignments else text

    texts: list[str] = []
    for index, (op, indices, data) in enumerate(program[0]):
        operands, scope = [texts[operand] for operand in indices], scopes[index]
        if op == "constant":
            text = f"({data!r})"
        elif not operands:
            text = names[op, data]
        elif op == "where":
            a, b = (prepend_assignments((*scope, (index, i)), operands[i]) for i in (1, 2))
            text = f"({a} if {operands[0]} else {b})"
        else:
            text = _format_operation(op, operands)
        if operands and use_counts[index] > 1:
            assignments.setdefault(scope, []).append(f"(t{index} := {text}) is None")
            text = f"t{index}"
        texts.append(text)
    return prepend_assignments((), template.format(", ".join(texts[i] for i in program[1])))


def _compute_scopes(program: Program) -> tuple[dict[int, Scope], Counter[int]]:
    """Return, by step index, the innermost scope that encloses all uses, and the number of uses."""
    steps, results = program
    scopes: dict[int, Scope] = dict.fromkeys(results, ())
    use_counts = Counter(results)
    for index, (op, indices, _) in reversed([*enumerate(steps)]):
        use_counts.update(indices)
        for position, operand in enumerate(indices):
            is_branch = op == "where" and position > 0
            scope = (*scopes[index], (index, position)) if is_branch else scopes[index]
            other = scopes.get(operand, scope)
            while other[: len(scope)] != scope:
                scope = scope[:-1]
            scopes[operand] = scope
    return scopes, use_counts


def _format_operation(op: str, operands: list[str]) -> str:
    if op in _INFIX_OPERATORS:
        return f"({operands[0]} {_INFIX_OPERATORS[op]} {operands[1]})"
    if op in ("negative", "negated"):
        return f"({'-' if op == 'negative' else 'not '}{operands[0]})"
    if op in ("exp", "expm1"):  # An inline test is faster than a wrapper function.
        return f"(inf if (u := {operands[0]}) > {_MAX_EXPONENT} else {op}(u))"
    return f"{op}({', '.join(operands)})"
