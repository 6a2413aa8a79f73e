"""The PyTorch back ends of the shared suite."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from arrays import Result, to_float64
from dispatch_overrides import override_thresholds

import elukit.torch as ek
from elukit import contract

GPU = "cuda" if torch.cuda.is_available() else "cpu"


class Torch:
    """elukit.torch with a forced back end, or with the fallback for "small" tensors."""

    sum_bound, is_traced = contract.SUM_BOUND, False

    def __init__(self, name, device="cpu"):
        self.name, self.device = name, device
        self.is_interpreted = name == "triton" and device == "cpu"
        self.has_kernels = name in ("numba", "triton")

    def get_extra_ulp(self, name, dtype):
        return 0

    def create_tensor(self, values):
        dtype = getattr(torch, values.dtype.name)
        return torch.from_numpy(to_float64(values)).to(self.device, dtype)

    def activate_backend(self):
        return override_thresholds("small") if self.name == "small" else ek.backend(self.name)

    def call(self, function, x, **arguments):
        with self.activate_backend():
            return (function if callable(function) else getattr(ek, function))(x, **arguments)

    def run(self, function, grad=None, dim=-1, set_strides=lambda name, t: t, **arguments):
        """Run forward and backward. `set_strides` may give a tensor other strides."""
        leaves = {
            name: set_strides(name, self.create_tensor(value)).requires_grad_()
            for name, value in arguments.items()
            if isinstance(value, np.ndarray)
        }
        y = self.call(function, **{**arguments, **leaves}, dim=dim)
        grad = torch.ones_like(y) if grad is None else set_strides("grad", self.create_tensor(grad))
        values = torch.autograd.grad(y, [*leaves.values()], grad, materialize_grads=True)
        gradients = dict(zip(leaves, values, strict=True))
        return Result(
            y.detach().double().cpu().numpy(),
            {name: g.double().cpu().numpy() for name, g in gradients.items()},
            {name: str(t.dtype)[6:] for name, t in {"value": y, **gradients}.items()},
        )

    def compute_second_derivative(self, function, x, **parameters):
        x = self.create_tensor(x).requires_grad_()
        y = self.call(function, x=x, **parameters)
        (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        if not dx.requires_grad:
            return np.zeros(x.shape)
        return torch.autograd.grad(dx.sum(), x, materialize_grads=True)[0].double().cpu().numpy()


class TracedDecomposition(Torch):
    """The decomposition that torch's autograd differentiates, which a tensor subclass selects."""

    is_traced = True

    class TensorSubclass(torch.Tensor):
        pass

    def call(self, function, x, **arguments):
        y = super().call(function, x.as_subclass(self.TensorSubclass), **arguments)
        return y.as_subclass(torch.Tensor)


needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux only")
moves_to_gpu = pytest.mark.moves_to_gpu

KERNELS = [
    pytest.param(Torch("numba"), id="numba"),
    pytest.param(Torch("triton", GPU), id="triton", marks=[needs_triton, moves_to_gpu]),
]
TORCH = [
    *KERNELS,
    *(pytest.param(Torch(name, GPU), id=name, marks=moves_to_gpu) for name in ("torch", "small")),
]
ALL_IMPLEMENTATIONS = [
    *TORCH,
    pytest.param(TracedDecomposition("torch", GPU), id="traced", marks=moves_to_gpu),
]
