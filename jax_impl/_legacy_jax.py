"""Workarounds for releases before jax 0.12.2, whose private names are frozen.

Their XLA parallelises a CPU loop as soon as its operation count exceeds its byte count, which for
elukit's polynomials is from 2,048 elements. Waking the threads takes longer than the loop, so a
small array is computed in sequential chunks. The platform and, under `vmap`, the size are known
only during lowering, so a primitive defers the choice until then. It lowers to standard operations,
and has a rule for every transformation.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_IS_LEGACY = jax.__version_info__ < (0, 12, 2)

#: A function of z and of scalars, with results of z's type.
Elementwise = Callable[..., list[Array]]

#: XLA uses one thread up to this many elements.
_MAX_CHUNK_SIZE = 1024
#: From this many elements, multithreading is faster.
_MIN_PARALLEL_SIZE = 65536
#: XLA does not parallelise a program of at most this many steps.
_MAX_SERIAL_STEPS = 16

_read_slice = partial(lax.dynamic_slice, allow_negative_indices=False)
_write_slice = partial(lax.dynamic_update_slice, allow_negative_indices=False)


def is_in_pallas_kernel() -> bool:
    """Return whether a legacy Pallas is tracing a kernel, which cannot contain `_chunked_p`.

    Pallas traces with its own configuration, so it shares no jit cache entry with other code.
    """
    pallas = sys.modules.get("jax._src.pallas.core") if _IS_LEGACY else None
    with suppress(AssertionError):  # Outside a kernel there is no frame.
        return pallas is not None and pallas.axis_frame() is not None
    return False


def run_single_threaded(
    function: Elementwise, step_count: int, z: Array, *scalars: Array
) -> list[Array]:
    """Return `function(z, *scalars)`, on one thread if z is too small for multithreading."""
    # Across several devices, the loop would gather a sharded array.
    is_single_cpu = _IS_LEGACY and jax.default_backend() == "cpu" and jax.device_count() == 1
    if not (is_single_cpu and step_count > _MAX_SERIAL_STEPS and _is_small(jax.typeof(z))):
        return function(z, *scalars)
    # `checkify` skips a primitive's body but checks this multiplication, which XLA eliminates.
    return [result * 1 for result in _chunked_p.bind(z, *scalars, function=function)]


def _is_small(z: Any) -> bool:
    return isinstance(z.size, int) and z.size < _MIN_PARALLEL_SIZE and z.sharding.mesh.empty


def _run_unchunked(*arguments: Array, function: Elementwise) -> list[Array]:
    return function(*arguments)


def _run_in_chunks(z: Array, *scalars: Array, function: Elementwise) -> list[Array]:
    if not _is_small(jax.typeof(z)) or z.size <= _MAX_CHUNK_SIZE:
        return function(z, *scalars)
    flat, chunk_count = z.ravel(), math.ceil(z.size / _MAX_CHUNK_SIZE)
    chunk_size = math.ceil(z.size / chunk_count)

    def run_chunk(index: Array, results: list[Array]) -> list[Array]:
        start = [index * chunk_size]  # `dynamic_slice` clamps it, so the last chunk may overlap.
        chunks = function(_read_slice(flat, start, [chunk_size]), *scalars)
        return [
            _write_slice(result, chunk, start)
            for result, chunk in zip(results, chunks, strict=True)
        ]

    empty = [jnp.zeros_like(flat) for _ in jax.eval_shape(function, z, *scalars)]
    return [result.reshape(z.shape) for result in lax.fori_loop(0, chunk_count, run_chunk, empty)]


def _infer_output_types(z: Any, *scalars: Any, function: Elementwise) -> list[Any]:
    scalar = jax.ShapeDtypeStruct((), z.dtype)
    return [z for _ in jax.eval_shape(function, scalar, *[scalar] * len(scalars))]


def _apply_batching_rule(
    arguments: Any, axes: Any, *, function: Elementwise
) -> tuple[Any, list[int]]:
    if any(axis is not None for axis in axes[1:]):
        results = jax.vmap(function, tuple(axes))(*arguments)
        return results, [0] * len(results)
    results = _chunked_p.bind(*arguments, function=function)
    return results, [axes[0]] * len(results)


def _apply_jvp_rule(primals: Any, tangents: Any, *, function: Elementwise) -> Any:
    """JAX drops the enclosing `custom_jvp` when it differentiates a `scan` twice in reverse."""
    return jax.jvp(function, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _apply_jet_rule(primals: Any, series: Any, *, function: Elementwise) -> Any:
    return jet.jet(function, primals, series, factorial_scaled=False)


_chunked_p = Primitive("elukit_small")
_chunked_p.multiple_results = True
if _IS_LEGACY:
    _chunked_p.def_impl(_run_unchunked)
    _chunked_p.def_abstract_eval(_infer_output_types)
    mlir.register_lowering(_chunked_p, mlir.lower_fun(_run_unchunked))
    mlir.register_lowering(_chunked_p, mlir.lower_fun(_run_in_chunks), platform="cpu")
    batching.primitive_batchers[_chunked_p] = _apply_batching_rule
    ad.primitive_jvps[_chunked_p] = _apply_jvp_rule
    jet.jet_rules[_chunked_p] = cast(Any, _apply_jet_rule)
