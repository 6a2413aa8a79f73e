"""Argument validation shared by all frameworks. `name` is the calling function, for messages."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

_FLOAT64_MAX = 1.7976931348623157e308


def check_number(name: str, argument: str, value: Any, may_be_infinite: bool = False) -> float:
    """Return `value` as a float. It must be real, not NaN, and finite unless `may_be_infinite`."""
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name}: {argument} must be a number, got {type(value).__name__}")
    # Comparisons, unlike math.isfinite, also trace when torch.compile makes the float symbolic.
    if not -_FLOAT64_MAX <= (value if isinstance(value, int) else float(value)) <= _FLOAT64_MAX:
        if may_be_infinite and value == value:
            return -math.inf if value < 0 else math.inf
        constraint = "not be NaN" if may_be_infinite else "be finite"
        raise ValueError(f"{name}: {argument} must {constraint}, got {value}")
    return float(value)


def normalize_channel_axis(name: str, keyword: str, axis: int, shape: Sequence[int]) -> int:
    """Return `axis` as a non-negative index. A 0-d input has one channel, as in torch."""
    if not (isinstance(axis, int) or hasattr(axis, "__index__")):
        raise TypeError(f"{name}: {keyword} must be an integer, got {axis!r}")
    rank = max(len(shape), 1)
    if not -rank <= axis < rank:
        raise IndexError(f"{name}: {keyword}={axis} is out of range for x of shape {tuple(shape)}")
    return axis % rank


def check_broadcast_operand(
    name: str, argument: str, actual: Sequence[int], keyword: str, axis: int, shape: Sequence[int]
) -> None:
    """Raise unless `actual` is the shape of a 1-D operand along `axis` of an x of `shape`."""
    channel_count = shape[axis] if len(shape) else 1
    if len(actual) != 1 or actual[0] != channel_count:
        raise ValueError(
            f"{name}: {argument} has shape {tuple(actual)}, but x of shape {tuple(shape)} "
            f"needs ({channel_count},) along {keyword}={axis}"
        )


def check_residual(name: str, actual: Sequence[int], shape: Sequence[int]) -> None:
    """Raise unless the residual's shape, `actual`, equals x's `shape`."""
    if tuple(actual) != tuple(shape):
        raise ValueError(
            f"{name}: residual has shape {tuple(actual)}, but x has shape {tuple(shape)}"
        )
