"""Generates the `Args` section of docstrings, so that each argument is described once."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_PARAMETER_DESCRIPTIONS = {
    "alpha": "α",
    "scale": "λ",
    "a": "The magnitude of the limit as z → -∞",
    "b": "The divisor of z in the exponent",
    "weight": "The derivative for z < 0",
    "negative_slope": "The derivative for z < 0",
    "alpha_p": "αp",
    "alpha_n": "αn",
    "beta": "β",
    "eps": "The upper bound on the exponent",
    "threshold": "The β·z above which the result is z",
}


def document_arguments(
    descriptions: Mapping[str, str], parameter: str, default: str = ""
) -> Callable[[Function], Function]:
    """Return a decorator that inserts an `Args` section after a docstring's first paragraph.

    `parameter` describes the types that an activation's parameter accepts, and `descriptions` has
    the other arguments. An argument in neither gets `default` or, without that, raises KeyError.
    """
    all_descriptions = {
        name: f"{symbol}: {parameter}." for name, symbol in _PARAMETER_DESCRIPTIONS.items()
    }
    all_descriptions.update(descriptions)

    def decorate(function: Function) -> Function:
        formula, _, example = (inspect.getdoc(function) or "").partition("\n\n")
        names = inspect.signature(function).parameters
        texts = dict.fromkeys(names if default else (), default) | all_descriptions
        lines = [f"    {name}: {texts[name]}" for name in names]
        function.__doc__ = "\n".join([formula, "", "Args:", *lines, "", example])
        return function

    return decorate
