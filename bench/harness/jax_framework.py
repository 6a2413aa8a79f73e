"""The JAX implementation of `Framework`, and its providers."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array, nn
from numpy.typing import NDArray

import elukit.jax as ej

from .adapters import wrap_elukit_function, wrap_user_function
from .cases import Arrays, Case, Functions
from .framework import Framework
from .timing import Call, Timer, create_wall_timer

# By default JAX preallocates 75% of the GPU's memory, which PyTorch may need.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

#: The number of calls in the jitted program that measures device time.
_UNROLL_COUNT = 8


class JittedFunction:
    """A jitted function. On a CPU each call blocks, or asynchronous calls would overlap."""

    def __init__(self, function: Callable[..., Any], is_blocking: bool) -> None:
        self.jit, self.is_blocking = jax.jit(function), is_blocking

    def __call__(self, *arguments: Any) -> Any:
        result = self.jit(*arguments)
        if self.is_blocking:
            result[0].block_until_ready()
        return result


class JaxFramework(Framework):
    name = "jax"
    baseline_names = ("jax.nn",)
    elukit, native = ej, nn

    def __init__(self, allow_gpu: bool) -> None:
        uses_gpu = allow_gpu and jax.default_backend() == "gpu"
        self.device = jax.devices("gpu" if uses_gpu else "cpu")[0]
        self.gpu_name = self.device.device_kind if uses_gpu else ""
        # XLA starts a thread for each core that the process may use.
        process = psutil.Process()
        self.thread_count = (
            len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
        )

    def enable_precision(self, dtype: str) -> AbstractContextManager[Any]:
        return jax.enable_x64(dtype == "float64")

    def get_free_gpu_bytes(self) -> int:
        stats = self.device.memory_stats()
        return int(stats["bytes_limit"] - stats["bytes_in_use"])

    def from_numpy(self, values: NDArray[Any], dtype: str = "float32") -> Array:
        return jax.device_put(values.astype(jnp.dtype(dtype)), self.device)

    def to_numpy(self, array: Array, axis: int = 0, indices: Any = None) -> NDArray[Any]:
        values = np.asarray(array)
        return (values if indices is None else values.take(indices, axis)).astype(np.float64)

    def create_call(self, function: Callable[..., Any], operands: Sequence[Any], grad: Any) -> Call:
        if grad is None:
            run_forward = JittedFunction(lambda *arrays: (function(*arrays),), not self.gpu_name)
            return Call(run_forward, tuple(operands))

        # A constant cotangent, or an unused value, would let XLA eliminate part of the work.
        def run_forward_backward(grad: Array, *arrays: Array) -> tuple[Array, ...]:
            y, vjp = jax.vjp(function, *arrays)
            return y, *vjp(grad)

        return Call(JittedFunction(run_forward_backward, not self.gpu_name), (grad, *operands))

    def create_calls(
        self, case: Case, dtype: str, inputs: Arrays, grad: Any, providers: Functions
    ) -> dict[str, Call]:
        operands, calls = [self.from_numpy(values, dtype) for values in inputs.values()], {}
        grad = None if grad is None else self.from_numpy(grad, dtype)
        params = case.scalar_params
        if case.function_name == "gelu":
            params = {"approximate": case.activation == "gelu_tanh"}
        for name, user_function in providers.items():
            if name == "copy":
                calls[name] = self.create_call(jnp.copy, operands[:1], None)
            elif user_function:
                function = wrap_user_function(user_function, case, **params)
                calls[name] = self.create_call(function, operands, grad)
            elif name == "elukit":
                function = wrap_elukit_function(ej, case, **params, axis=case.dim)
                calls[name] = self.create_call(function, operands, grad)
            elif name in self.baseline_names:
                calls[name] = self.create_call(partial(_run_baseline, case), operands, grad)
        return calls

    def create_sgd_step(self, loss: Callable[..., Any], learning_rate: float) -> Callable[..., Any]:
        def update_weights(weights: list[Array], *batch: Array) -> list[Array]:
            grads = jax.grad(loss)(weights, *batch)
            return [w - learning_rate * g for w, g in zip(weights, grads, strict=True)]

        return JittedFunction(update_weights, not self.gpu_name)

    def synchronize(self, result: Any) -> None:
        jax.block_until_ready(result)

    def create_device_timers(self, calls: Mapping[str, Call]) -> dict[str, Timer]:
        return {name: _create_unrolled_timer(call) for name, call in calls.items()}

    def measure_peak_bytes(self, call: Call) -> int:
        jitted: Any = call.function
        analysis = jitted.jit.lower(*call.arguments).compile().memory_analysis()
        return int(analysis.output_size_in_bytes + analysis.temp_size_in_bytes)


def _run_baseline(case: Case, z: Array, *operands: Array) -> Array:
    """Run the native function, or the equivalent expression of native operators."""
    if case.has_bias:
        z = z + operands[0].reshape(case.broadcast_shape)
    if case.has_residual:
        z = z + operands[case.has_bias]
    if case.definition:
        with ej.backend("stock"):
            return case.definition(z)
    if case.activation == "selu" and not case.param_mode:
        return nn.selu(z)
    addend_count = case.has_bias + case.has_residual
    params = [param.reshape(case.broadcast_shape) for param in operands[addend_count:]]
    return _NATIVE_FUNCTIONS[case.activation](z, *params, *case.scalar_params.values())


_NATIVE_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "elu": nn.elu,
    "selu": lambda z, alpha, scale: scale * nn.elu(z, alpha),
    "celu": nn.celu,
    "pelu": lambda z, a, b: a * nn.elu(z / b),
    "prelu": nn.leaky_relu,
    "leaky_relu": nn.leaky_relu,
    "elu_plus_one": lambda z: nn.elu(z) + 1,
    "xielu": lambda z, alpha_p, alpha_n: jnp.where(
        z > 0, alpha_p * z * z + 0.5 * z, (jnp.expm1(jnp.minimum(z, -1e-6)) - z) * alpha_n + 0.5 * z
    ),
    "relu": nn.relu,
    "sigmoid": nn.sigmoid,
    "tanh": nn.tanh,
    "softplus": nn.softplus,
    "silu": nn.silu,
    "mish": nn.mish,
    "gelu": lambda z, _: nn.gelu(z, approximate=False),
    "gelu_tanh": lambda z, _: nn.gelu(z),
}


def _create_unrolled_timer(call: Call) -> Timer:
    """Time one program that makes several calls, each on its own buffers.

    JAX has no public device events or graph capture. Unrolling amortizes the dispatch.
    """
    jitted: Any = call.function

    def run_unrolled(copies: list[Any]) -> list[Any]:
        outputs: list[Any] = [()]
        for arguments in copies:
            # The barrier keeps the calls in order, and prevents XLA from merging them.
            outputs[-1], arguments = jax.lax.optimization_barrier((outputs[-1], arguments))
            outputs.append(jitted.jit(*arguments))
        return outputs

    copies = [[jnp.copy(a) for a in call.arguments] for _ in range(_UNROLL_COUNT)]
    timer = create_wall_timer(Call(jax.jit(run_unrolled), (copies,)), jax.block_until_ready)
    timer(1)
    return lambda call_count: timer(call_count) / _UNROLL_COUNT
