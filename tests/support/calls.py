"""Calls and transforms that the tests of autograd and of torch.compile share."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import elukit.torch as ek

CALLS = {
    "elu": lambda x, b, r, w: ek.elu(x, 0.7, bias=b, residual=r),
    "selu": lambda x, b, r, w: ek.selu(x, alpha=w, bias=b, residual=r),
    "celu": lambda x, b, r, w: ek.celu(x, -1.3, bias=b, residual=r),
    "pelu": lambda x, b, r, w: ek.pelu(x, w, w[0], bias=b, residual=r),
    "prelu": lambda x, b, r, w: ek.prelu(x, w, bias=b, residual=r),
    "leaky_relu": lambda x, b, r, w: ek.leaky_relu(x, bias=b, residual=r),
    "elu_plus_one": lambda x, b, r, w: ek.elu_plus_one(x, bias=b, residual=r),
    "xielu": lambda x, b, r, w: ek.xielu(x, w, w[0], bias=b, residual=r),
    "relu": lambda x, b, r, w: ek.relu(x, bias=b, residual=r),
    "silu": lambda x, b, r, w: ek.silu(x, bias=b, residual=r),
    "softplus": lambda x, b, r, w: ek.softplus(x, bias=b, residual=r),
}
parametrize_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def create_leaves(device="cpu"):
    """Return the x, bias, residual and weight that each of `CALLS` takes, in float64."""
    tensors = torch.randn(2, 3), torch.randn(3), torch.randn(2, 3), torch.rand(3) + 0.5
    return tuple(t.to(device, torch.float64).requires_grad_() for t in tensors)


def call_elukit(x, b):
    return ek.elu(x, bias=b)


def call_native(x, b):
    return F.elu(x + b)


def compute_gradients(function, x, b):
    return torch.autograd.grad(function(x, b).square().sum(), (x, b))


TRANSFORMS = {
    "vmap": lambda f: torch.func.vmap(f, (0, None)),
    "vmap over bias": lambda f: lambda x, b: torch.func.vmap(f, (None, 0))(x, x * b),
    "grad": lambda f: torch.func.grad(lambda x, b: f(x, b).sum(), (0, 1)),
    "jvp": lambda f: lambda x, b: torch.func.jvp(f, (x, b), (x, b)),
    "hessian": lambda f: torch.func.hessian(lambda x, b: f(x, b).square().sum(), 1),
    "vmap over the last axis": lambda f: lambda x, b: torch.func.vmap(f, (1, None), 1)(x, b[:2]),
    "per-sample gradients": lambda f: torch.func.vmap(TRANSFORMS["grad"](f), (0, None)),
    "jacrev": lambda f: torch.func.jacrev(f, (0, 1)),
    "jacfwd of jacfwd": lambda f: torch.func.jacfwd(torch.func.jacfwd(f, 1)),
    "jacrev of jacfwd": lambda f: torch.func.jacrev(torch.func.jacfwd(f, 1)),
    "jacrev of jacrev": lambda f: torch.func.jacrev(torch.func.jacrev(f, 1), (0, 1)),
    "backward through vmap": lambda f: partial(compute_gradients, torch.func.vmap(f, (0, None))),
    "backward through jvp": lambda f: partial(
        compute_gradients, lambda *a: torch.func.jvp(f, a, a)[1]
    ),
    "functionalize": torch.func.functionalize,
}
