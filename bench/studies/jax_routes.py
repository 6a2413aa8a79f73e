"""The JAX providers of `routes`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
from jax import Array

import elukit.jax as ej

from ..harness.timing import Call

_FUNCTION_PAIRS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "elu": (lambda x, _: jax.nn.elu(x), lambda x, _: ej.elu(x)),
    "elu+bias": (lambda x, b: jax.nn.elu(x + b), lambda x, b: ej.elu(x, bias=b)),
}
_LAYER_COUNT = 50


@contextmanager
def open_calls(
    name: str, route: str, x: Array, bias: Array, force_kernels: bool
) -> Iterator[dict[str, Call]]:
    """Yield the calls. JAX has no kernels to force."""
    baseline, elukit = (_create_call(f, route, x, bias) for f in _FUNCTION_PAIRS[name])
    yield {"stock": baseline, "elukit": elukit}


def compute_output(call: Call) -> Any:
    return call()


def _create_call(activate: Callable[..., Array], route: str, x: Array, bias: Array) -> Call:
    def compute_loss(x: Array, bias: Array) -> Array:
        return (activate(x, bias) * x).sum()

    def run_network(layers: list[tuple[Array, Array]], x: Array) -> Array:
        for matrix, bias in layers:
            x = activate(x @ matrix, bias)
        return (x * x).mean()

    def compile_network(x: Array, bias: Array) -> Array:
        jax.clear_caches()
        matrix = jax.ShapeDtypeStruct(bias.shape * 2, x.dtype)
        jax.jit(jax.grad(run_network)).lower([(matrix, bias)] * _LAYER_COUNT, x).compile()
        return x

    function: Any = {
        "eager": activate,
        "compiled": jax.jit(activate),
        "vmap": jax.jit(jax.vmap(activate, (0, None))),
        "grad": jax.jit(jax.grad(compute_loss)),
        "compile-time": compile_network,
    }[route]
    # Each call blocks, or asynchronous calls would overlap.
    return Call(lambda *arguments: function(*arguments).block_until_ready(), (x, bias))
