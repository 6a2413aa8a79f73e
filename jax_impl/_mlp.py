"""The MLP of the Linen, NNX and Haiku layers. Its backward pass recomputes the activations."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from elukit._definition import get_defined_activation

from . import _native, functional

Activation = Callable[[Array], Array]
#: A layer's weight matrix, and its bias or None.
Weights = tuple[Array, Array | None]

_BUILT_IN_FUNCTIONS = tuple(
    function
    for function in vars(functional).values()
    if inspect.isfunction(function) and function.__globals__ is vars(functional)
)


def can_recompute(activation: Any) -> bool:
    """Return whether `activation` is an elukit function, or a `partial` of one with scalars.

    Any other function, including a wrapper of elukit's, may create parameters, draw keys, change
    the width or read mutable state. The native back end requires the library's own layers.
    """
    if _native.is_selected():
        return False
    if isinstance(activation, partial) and type(activation).__call__ is partial.__call__:
        values = *activation.args, *activation.keywords.values()
        return all(isinstance(v, (int, float)) for v in values) and can_recompute(activation.func)
    is_built_in = any(activation is function for function in _BUILT_IN_FUNCTIONS)
    return is_built_in or get_defined_activation(activation) is not None


def has_expected_shapes(x: Array, layers: Sequence[Weights], sizes: Sequence[int]) -> bool:
    """Return whether the weights in `layers` match the output `sizes` and the width of `x`."""
    expected = [*pairwise([*x.shape[-1:], *sizes])]
    return [weight.shape for weight, _ in layers] == expected and all(
        bias is None or bias.shape == weight.shape[1:] for weight, bias in layers
    )


def promote_dtypes(x: Array, layers: Sequence[Weights], dtype: Any) -> tuple[Array, Any]:
    """Cast `x` and `layers` to a Flax layer's `dtype` or, for None, to their promoted dtype."""
    if dtype is None:
        dtype = jnp.result_type(*jax.tree.leaves((x, layers)))
    x, layers = jax.tree.map(lambda array: jnp.asarray(array, dtype), (x, layers))
    return x, layers


def run_checkpointed(
    x: Array, layers: Sequence[Weights], activation: Activation, activate_final: bool
) -> Array:
    """Return the output of dense layers, with `activation` after each but the last."""
    # `jax.checkpoint` caches a trace by the activation's identity, but `keywords` is mutable.
    cache_key = repr(getattr(activation, "keywords", None))
    matmul_output = jnp.dot(x, layers[0][0])
    for (_, bias), (weight, _) in pairwise(layers):
        matmul_output = _activate_and_matmul(activation, cache_key, matmul_output, bias, weight)
    z = _add_bias(matmul_output, layers[-1][1])
    return activation(z) if activate_final else z


def run_sequentially(
    x: Array, layers: Sequence[Any], activation: Activation, activate_final: bool
) -> Array:
    """Return the result of `run_checkpointed` by calling the library's own `layers`."""
    for index, layer in enumerate(layers, 1):
        x = layer(x)
        if activate_final or index < len(layers):
            x = activation(x)
    return x


# The backward pass needs the activation output but not this matmul's, so no matmul is recomputed.
@partial(jax.checkpoint, static_argnums=(0, 1))
def _activate_and_matmul(
    activation: Activation, cache_key: str, matmul_output: Array, bias: Array | None, weight: Array
) -> Array:
    """Apply one layer's `bias` and `activation`, then the next layer's matmul."""
    return jnp.dot(activation(_add_bias(matmul_output, bias)), weight)


def _add_bias(matmul_output: Array, bias: Array | None) -> Array:
    return (
        matmul_output
        if bias is None
        else matmul_output + jnp.broadcast_to(bias, matmul_output.shape)
    )
