"""`Program`: expressions as a list of steps, the intermediate representation for all back ends.

A program consists of nested tuples of strings and numbers, so it can be hashed and traced.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from .expression import Expression, create_node, sort_topologically

#: An operation's name, the indices of the steps that give its operands, and its data or None.
Step = tuple[str, tuple[int, ...], Any]
#: The steps, and the indices of those that give the results.
Program = tuple[tuple[Step, ...], tuple[int, ...]]


def build_program(roots: Sequence[Expression]) -> Program:
    """Return the program that computes `roots`."""
    nodes = sort_topologically(roots, lambda _: True)
    index = {node: position for position, node in enumerate(nodes)}
    steps = tuple((p.op, tuple(index[operand] for operand in p.operands), p.data) for p in nodes)
    return steps, tuple(index[root] for root in roots)


def build_expressions(program: Program) -> list[Expression]:
    """Return the expressions that a program computes: the inverse of `build_program`."""
    steps, results = program
    nodes: list[Expression] = []
    for op, indices, data in steps:
        nodes.append(create_node(op, *(nodes[index] for index in indices), data=data))
    return [nodes[index] for index in results]


def run_program(program: Program, ops: Any, inputs: Mapping[str, Any]) -> list[Any]:
    """Evaluate `program`, calling the method of `ops` that has each operation's name.

    `inputs` maps "z" to a value, and every other leaf operation to a sequence of values.
    """
    steps, results = program
    last_use = {index: position for position, step in enumerate(steps) for index in step[1]}
    values: list[Any] = []
    for position, (op, indices, data) in enumerate(steps):
        if op in inputs:
            values.append(inputs[op] if data is None else inputs[op][data])
            continue
        operands = [values[index] for index in indices]
        values.append(getattr(ops, op)(*operands, *(() if data is None else (data,))))
        for index in indices:  # Free dead values: in eager PyTorch each has x's size.
            if last_use[index] == position and index not in results:
                values[index] = None
    return [values[index] for index in results]


class Operators:
    """The operations that Python's operators provide, for the `ops` of an array library."""

    def add(self, a: Any, b: Any) -> Any:
        return a + b

    def subtract(self, a: Any, b: Any) -> Any:
        return a - b

    def multiply(self, a: Any, b: Any) -> Any:
        return a * b

    def divide(self, a: Any, b: Any) -> Any:
        return a / b

    def negative(self, a: Any) -> Any:
        return -a

    def absolute(self, a: Any) -> Any:
        return abs(a)

    def less(self, a: Any, b: Any) -> Any:
        return a < b

    def less_equal(self, a: Any, b: Any) -> Any:
        return a <= b

    def equal(self, a: Any, b: Any) -> Any:
        return a == b

    def both(self, a: Any, b: Any) -> Any:
        return a & b

    def either(self, a: Any, b: Any) -> Any:
        return a | b

    def negated(self, a: Any) -> Any:
        return ~a

    def add_integer(self, bits: Any, addend: int) -> Any:
        return bits + addend

    def shift_left(self, bits: Any, count: int) -> Any:
        return bits << count

    def shift_right(self, bits: Any, count: int) -> Any:
        return bits >> count

    def keep_bits(self, bits: Any, mask: int) -> Any:
        return bits & mask
