"""Adapts elukit's and users' functions to the providers' positional calling convention."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .cases import Case

Function = Callable[..., Any]


def wrap_elukit_function(module: Any, case: Case, **keywords: Any) -> Function:
    """Return a function that takes `case.operand_names` positionally, and passes them by name."""
    function, names = case.definition or getattr(module, case.function_name), case.operand_names[1:]
    return lambda x, *operands: function(x, **dict(zip(names, operands, strict=True)), **keywords)


def wrap_user_function(function: Function, case: Case, **scalar_params: Any) -> Function:
    """Return a function that takes `case.operand_names` positionally.

    `function` receives by keyword each operand or parameter that its signature names. A bias or
    residual that it does not name is added to x. 1-D operands are reshaped for broadcasting,
    unless `function` takes `dim` or `axis`.
    """
    accepted: set[str] = set()
    with suppress(ValueError):  # A C function may have no signature.
        accepted = set(inspect.signature(function).parameters)
    available = {**scalar_params, "dim": case.dim, "axis": case.dim}
    keywords = {name: value for name, value in available.items() if name in accepted}
    accepts_axis, is_last_axis = accepted & {"dim", "axis"}, len(case.broadcast_shape) == 1
    names = case.operand_names[1:]

    def call_function(x: Any, *operands: Any) -> Any:
        named_operands = {}
        for name, operand in zip(names, operands, strict=True):
            is_added = name in ("bias", "residual") and name not in accepted
            if not is_last_axis and name != "residual" and (is_added or not accepts_axis):
                operand = operand.reshape(case.broadcast_shape)
            if is_added:
                x = x + operand
            else:
                named_operands[name] = operand
        return function(x, **named_operands, **keywords)

    return call_function
