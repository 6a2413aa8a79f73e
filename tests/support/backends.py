"""One interface to every back end, so that each test of the contract is written once.

Arrays go in as NumPy arrays of the dtype under test, and come back as float64.
"""

from importlib import import_module
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from arrays import Result, to_float64

import elukit.jax as ej
from elukit import contract


class Jax:
    """elukit.jax under jit."""

    name, is_interpreted, has_kernels, is_traced = "jax", False, True, False

    @property
    def sum_bound(self):
        return contract.JAX_GPU_SUM_BOUND if self.is_on_gpu else contract.SUM_BOUND

    @property
    def is_on_gpu(self):
        return jax.default_backend() == "gpu"

    def get_extra_ulp(self, name, dtype):
        has_division = name in (
            "celu",
            "pelu",
            "sigmoid",
            "tanh",
            "softplus",
            "silu",
            "mish",
            "gelu",
        )
        return contract.JAX_GPU_DIVISION * (self.is_on_gpu and has_division and dtype == "float32")

    def call(self, function, x, **arguments):
        """Call the JAX `function`, translating the PyTorch-style `arguments` of the tests."""
        if function == "gelu":
            arguments["approximate"] = arguments.get("approximate") == "tanh"
        if function == "softplus":
            if arguments.pop("beta", 1) != 1:
                pytest.skip("jax.nn.softplus has no beta")
            assert arguments.pop("threshold") >= 800
        return (function if callable(function) else getattr(ej, function))(x, **arguments)

    def run(self, function, grad=None, dim=-1, set_strides=None, **arguments):
        arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}

        @jax.jit
        def compute_value_and_gradients(arrays, grad):
            y, pullback = jax.vjp(
                lambda a: self.call(function, **{**arguments, **a}, axis=dim), arrays
            )
            return y, pullback(jnp.ones_like(y) if grad is None else grad)[0]

        with self.enable_x64_for(*arrays.values()):
            y, gradients = compute_value_and_gradients(arrays, grad)
        return Result(
            to_float64(y),
            {name: to_float64(g) for name, g in gradients.items()},
            {name: a.dtype.name for name, a in {"value": y, **gradients}.items()},
        )

    def compute_second_derivative(self, function, x, **parameters):
        derivative = jax.grad(lambda x: self.call(function, x, **parameters).sum())
        with self.enable_x64_for(x):
            return to_float64(jax.jit(jax.grad(lambda x: derivative(x).sum()))(x))

    def enable_x64_for(self, *arrays):
        return jax.enable_x64(any(a.dtype == np.float64 for a in arrays))


TORCH = import_module("torch_backends").ALL_IMPLEMENTATIONS if find_spec("torch") else []
ALL = [*TORCH, pytest.param(Jax(), id="jax", marks=pytest.mark.moves_to_gpu)]
