"""The activations on lists of numbers, in float64, with no framework."""

import math
import operator
from collections.abc import Iterable
from functools import cache
from numbers import Complex, Real
from typing import Any

from ._compiler.expression import Z, create_node
from ._compiler.python_source import compile_list_function
from ._definition import ACTIVATIONS
from ._formula import Formula, get_formula
from ._help import document_arguments
from .self_normalizing import SELU_ALPHA, SELU_SCALE

_document_arguments = document_arguments(
    {"values": "The inputs x: any iterable of real numbers."}, parameter="a number"
)


@_document_arguments
def elu(values: Iterable[float], alpha: float = 1.0) -> list[float]:
    """Return x if x > 0, else α·(exp(x) - 1), for each x.

    >>> elukit.elu([2.0, -1000.0], alpha=0.5)
    [2.0, -0.5]
    """
    return activate("elu", values, (alpha,))


@_document_arguments
def selu(
    values: Iterable[float], alpha: float = SELU_ALPHA, scale: float = SELU_SCALE
) -> list[float]:
    """Return λ·x if x > 0, else λ·α·(exp(x) - 1), with λ = `scale`, for each x.

    >>> elukit.selu([2.0, -1000.0], alpha=1.5, scale=2.0)
    [4.0, -3.0]
    """
    return activate("selu", values, (alpha, scale))


@_document_arguments
def celu(values: Iterable[float], alpha: float = 1.0) -> list[float]:
    """Return x if x > 0, else α·(exp(x/α) - 1), for each x. α must not be 0.

    >>> elukit.celu([2.0, -1000.0], alpha=0.5)
    [2.0, -0.5]
    """
    return activate("celu", values, (alpha,))


def activate(key: str, values: Iterable[float], parameters: tuple[float, ...]) -> list[float]:
    """Validate the arguments, and apply the activation `key` to each of `values`."""
    activation = ACTIVATIONS[key]
    name = activation.name
    if isinstance(values, (str, bytes, dict)) or not isinstance(values, Iterable):
        raise TypeError(f"{name}: values must be a list of numbers, got {type(values).__name__}")
    scalar_params = tuple(map(activation.check_parameter, activation.parameters, parameters))
    formula, scalars = get_formula(key, scalar_params, "float64")
    floats = values if type(values) is list else list(values)
    if operator.countOf(map(type, floats), float) != len(floats):
        floats = [_convert_to_float(name, index, x) for index, x in enumerate(floats)]
    result: list[float] = _compile_formula(formula, len(scalars))(floats, *scalars)
    return result


@cache
def _compile_formula(formula: Formula, scalar_count: int) -> Any:
    return compile_list_function(
        formula.value, [Z, *(create_node("number", data=i) for i in range(scalar_count))]
    )


def _convert_to_float(name: str, index: int, x: float) -> float:
    if isinstance(x, float):
        return float(x)
    # NumPy's strings, complex numbers and arrays have __float__ too.
    is_rejected = isinstance(x, (str, bytes, Complex)) and not isinstance(x, Real)
    if is_rejected or not hasattr(x, "__float__") or getattr(x, "ndim", 0):
        raise TypeError(f"{name}: values[{index}] must be a real number, got {type(x).__name__}")
    try:
        return float(x)
    except OverflowError:  # An integer beyond float64.
        return math.inf if x > 0 else -math.inf
