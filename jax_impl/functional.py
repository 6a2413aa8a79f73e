"""The activations, as functions of z = x + bias + residual. Every array is differentiable."""

import jax
from jax import Array
from jax.typing import ArrayLike

from elukit import SELU_ALPHA, SELU_SCALE
from elukit._help import document_arguments

from ._activate import NO_THRESHOLD, activate
from ._arguments import is_integer

_document_arguments = document_arguments(
    {
        "x": "A real array of any shape, or a number.",
        "bias": "A 1-D array along `axis`.",
        "residual": "An array of x's shape.",
        "axis": "The channel axis. It is static under `jax.jit`.",
        "approximate": "Whether to use the tanh approximation.",
    },
    parameter="a number, a 1-D array along `axis`, or an array that broadcasts against x",
)


@_document_arguments
def elu(
    x: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z if z > 0, else α·(exp(z) - 1).
    Here z = x + bias + residual.

    >>> y = ej.elu(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.393, 2.5]
    """
    return activate("elu", x, (alpha,), bias, residual, axis)


@_document_arguments
def selu(
    x: ArrayLike,
    *,
    alpha: ArrayLike = SELU_ALPHA,
    scale: ArrayLike = SELU_SCALE,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return λ·z if z > 0, else λ·α·(exp(z) - 1), with λ = `scale`.
    Here z = x + bias + residual.

    >>> y = ej.selu(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.692, 2.627]
    """
    return activate("selu", x, (alpha, scale), bias, residual, axis)


@_document_arguments
def celu(
    x: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z if z > 0, else α·(exp(z/α) - 1). α must not be 0.
    Here z = x + bias + residual.

    >>> y = ej.celu(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.393, 2.5]
    """
    return activate("celu", x, (alpha,), bias, residual, axis)


@_document_arguments
def pelu(
    x: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return (a/b)·z if z > 0, else a·(exp(z/b) - 1). b must be positive.
    Here z = x + bias + residual.

    >>> y = ej.pelu(jnp.array([-1.0, 2.0]), 1.5, 2.0, bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.332, 1.875]
    """
    return activate("pelu", x, (a, b), bias, residual, axis)


@_document_arguments
def prelu(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z if z ≥ 0, else weight·z.
    Here z = x + bias + residual.

    >>> y = ej.prelu(jnp.array([-1.0, 2.0]), 0.25, bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.125, 2.5]
    """
    return activate("prelu", x, (weight,), bias, residual, axis)


@_document_arguments
def leaky_relu(
    x: ArrayLike,
    negative_slope: ArrayLike = 0.01,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z if z ≥ 0, else negative_slope·z.
    Here z = x + bias + residual.

    >>> y = ej.leaky_relu(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.005, 2.5]
    """
    return activate("leaky_relu", x, (negative_slope,), bias, residual, axis)


@_document_arguments
def elu_plus_one(
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z + 1 if z > 0, else exp(z): ELU + 1, without cancellation in the tail.
    Here z = x + bias + residual.

    >>> y = ej.elu_plus_one(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [0.607, 3.5]
    """
    return activate("elu_plus_one", x, (), bias, residual, axis)


@_document_arguments
def xielu(
    x: ArrayLike,
    alpha_p: ArrayLike,
    alpha_n: ArrayLike,
    beta: ArrayLike = 0.5,
    eps: ArrayLike = -1e-6,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return αp·z² + β·z if z > 0, else αn·(expm1(min(z, eps)) - z) + β·z.
    Here z = x + bias + residual.

    >>> y = ej.xielu(jnp.array([-1.0, 2.0]), 0.8, 0.8, bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.165, 6.25]
    """
    return activate("xielu", x, (alpha_p, alpha_n, beta, eps), bias, residual, axis)


@_document_arguments
def relu(
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z if z > 0, else 0. Without a bias or residual, integers keep their dtype.
    Here z = x + bias + residual.

    >>> y = ej.relu(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [0.0, 2.5]
    """
    if bias is None and residual is None and is_integer(x):
        return jax.nn.relu(x)
    return activate("relu", x, (), bias, residual, axis)


@_document_arguments
def sigmoid(
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return 1 / (1 + exp(-z)).
    Here z = x + bias + residual.

    >>> y = ej.sigmoid(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [0.378, 0.924]
    """
    return activate("sigmoid", x, (), bias, residual, axis)


@_document_arguments
def tanh(
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return the hyperbolic tangent of z.
    Here z = x + bias + residual.

    >>> y = ej.tanh(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.462, 0.987]
    """
    return activate("tanh", x, (), bias, residual, axis)


@_document_arguments
def softplus(
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return log(1 + exp(z)).
    Here z = x + bias + residual.

    >>> y = ej.softplus(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [0.474, 2.579]
    """
    return activate("softplus", x, (1.0, NO_THRESHOLD), bias, residual, axis)


@_document_arguments
def silu(
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z·sigmoid(z).
    Here z = x + bias + residual.

    >>> y = ej.silu(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.189, 2.31]
    """
    return activate("silu", x, (), bias, residual, axis)


@_document_arguments
def mish(
    x: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z·tanh(softplus(z)).
    Here z = x + bias + residual.

    >>> y = ej.mish(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.221, 2.471]
    """
    return activate("mish", x, (), bias, residual, axis)


@_document_arguments
def gelu(
    x: ArrayLike,
    approximate: bool = True,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    axis: int = -1,
) -> Array:
    """Return z·(1 + tanh(√(2/π)·(z + 0.044715·z³))) / 2 or, unless `approximate`, z·Φ(z).
    Here z = x + bias + residual.

    >>> y = ej.gelu(jnp.array([-1.0, 2.0]), bias=jnp.array([0.5, 0.5]))
    >>> [round(value, 3) for value in y.tolist()]
    [-0.154, 2.485]
    """
    return activate(_get_gelu_key(approximate), x, (), bias, residual, axis)


def _get_gelu_key(approximate: bool) -> str:
    if isinstance(approximate, str):  # PyTorch's "none" would count as true.
        raise TypeError(f"gelu: approximate must be True or False, got {approximate!r}")
    return "gelu_tanh" if approximate else "gelu"
