"""Detects whether another library has patched one of torch's functions or methods."""

import sys
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch.nn.functional as F
from torch import nn

from .._base import internals
from ..compat.class_forward import get_original_forward


def find_class(module_name: str, class_name: str) -> type | None:
    """Return the class if `module_name` is already imported, and otherwise None."""
    return getattr(sys.modules.get(module_name), class_name, None)


def find_forward_owner(cls: type[nn.Module]) -> type[nn.Module]:
    """Return the class that defines the `forward` of `cls`."""
    return next(base for base in cls.__mro__ if "forward" in vars(base))


def is_original_method(method: Any, owner: type, name: str) -> bool:
    """Return whether `method` is the one that was defined as `name` in the class `owner`."""
    return _is_defined_as(method, owner.__module__, f"{owner.__name__}.{name}")


@internals.assume_constant_result
def has_original_forward(cls: type[nn.Module]) -> bool:
    """Return whether the `forward` that `cls` defines or inherits is unpatched."""
    # The class of a parametrized module refers to the module, so only the owner is in the key.
    owner = cls if "forward" in cls.__dict__ else find_forward_owner(cls)
    return _is_original_forward(owner, owner.forward)  # type: ignore[arg-type]


@lru_cache(maxsize=64)
def _is_original_forward(owner: type[nn.Module], current_forward: Any) -> bool:
    return is_original_method(get_original_forward(owner), owner, "forward")


@internals.assume_constant_result
def is_original_function(namespace: ModuleType, name: str) -> bool:
    """Return whether the function `name` of `namespace` is unpatched."""
    function = getattr(namespace, name)
    return type(function) in (FunctionType, BuiltinFunctionType) and _is_original_function(
        function, namespace, name
    )


@lru_cache(maxsize=64)
def _is_original_function(function: Any, namespace: ModuleType, name: str) -> bool:
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    return _is_defined_as(function, namespace.__name__, name)


def is_original_convolution(layer: Any, cls: type) -> bool:
    """Return whether `layer` runs only the code of `cls`, which is one of torch's convolutions."""
    convolve = internals.get_conv_forward(layer)
    return (
        is_original_method(get_original_forward(type(layer)), cls, "forward")
        and (layer.transposed or is_original_method(convolve, cls, "_conv_forward"))
        and is_original_function(F, get_convolution_name(layer))
    )


def get_convolution_name(layer: Any) -> str:
    """Return the name of the layer's function in `torch.nn.functional`."""
    return f"conv{'_transpose' if layer.transposed else ''}{len(layer.stride)}d"


def _is_defined_as(function: Any, module_name: str, qualified_name: str) -> bool:
    # `functools.wraps` copies a function's names, but not its code or its globals.
    return (
        isinstance(function, (FunctionType, MethodType))
        and function.__code__.co_qualname == qualified_name
        and function.__globals__.get("__name__") == module_name  # type: ignore[union-attr]
    )
