"""The native back end, `backend("stock")`: the `jax.nn` functions, which converters recognise."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import jax
from jax import Array, nn

from elukit import SELU_ALPHA, SELU_SCALE

_BACKENDS = ("elukit", "stock")
# This value is part of every JAX cache key, so the back ends share no trace.
_backend = jax.make_user_context("elukit")

#: A snapshot of `jax.nn` at import, because a program may later set `jax.nn.elu = ej.elu`.
NN = SimpleNamespace(**vars(nn))

#: By activation key: a function of the `jax.nn` namespace, z and the scalar parameters.
FUNCTIONS: dict[str, Any] = {
    "elu": lambda nn, z, alpha=1.0: nn.elu(z, alpha),
    "selu": lambda nn, z, alpha=SELU_ALPHA, scale=SELU_SCALE: (
        nn.selu(z) if (alpha, scale) == (SELU_ALPHA, SELU_SCALE) else scale * nn.elu(z, alpha)
    ),
    "celu": lambda nn, z, alpha=1.0: nn.celu(z, alpha),
    "leaky_relu": lambda nn, z, negative_slope=0.01: nn.leaky_relu(z, negative_slope),
    "prelu": lambda nn, z, negative_slope=0.01: nn.leaky_relu(z, negative_slope),
    "relu": lambda nn, z: nn.relu(z),
    "sigmoid": lambda nn, z: nn.sigmoid(z),
    "tanh": lambda nn, z: nn.tanh(z),
    "softplus": lambda nn, z, *_: nn.softplus(z),
    "silu": lambda nn, z: nn.silu(z),
    "mish": lambda nn, z: nn.mish(z),
    "gelu": lambda nn, z: nn.gelu(z, approximate=False),
    "gelu_tanh": lambda nn, z: nn.gelu(z, approximate=True),
}
#: The activations for which `jax.nn` accepts complex input. Such calls fall back to it.
COMPLEX_KEYS = frozenset({"sigmoid", "tanh", "softplus", "silu", "mish", "gelu_tanh"})


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's calls on the back end `name`: "stock", or the default, "elukit".

    "stock" calls `jax.nn`'s function of the same name or, where there is none, `exp`, `expm1` and
    `log`. It has their speed and accuracy, and is for tools that convert or inspect a model.
    A function that was jitted before is traced again.

    >>> with ej.backend("stock"):
    ...     print(ej.elu(-0.5) == jax.nn.elu(-0.5))
    True
    """
    if name not in _BACKENDS:
        raise ValueError(f"backend: name must be one of {_BACKENDS}, got {name!r}")
    with _backend(name):
        yield


def is_selected() -> bool:
    """Return whether the native back end is selected, by `backend` or by jax2onnx."""
    return _backend.value == "stock" or is_onnx_tracing()


def is_onnx_tracing() -> bool:
    """Return whether jax2onnx is tracing: it patches `jax.nn`, and cannot convert bit casts."""
    return getattr(nn.elu, "__module__", "").startswith("jax2onnx.")


def call_function(key: str, z: Array, scalar_params: tuple[Any, ...]) -> Array:
    """Return `FUNCTIONS[key]` of `z` and `scalar_params`."""
    result: Array = FUNCTIONS[key](nn if is_onnx_tracing() else NN, z, *scalar_params)
    return result
