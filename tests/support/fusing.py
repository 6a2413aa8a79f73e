"""Creates pairs of a baseline and a fused model, and compares them."""

from itertools import accumulate
from unittest import mock

import torch
from dispatch_overrides import record_kernel_calls
from torch import nn
from torch.testing import assert_close

import elukit.torch as ek
from elukit.torch.fusion import recompute


class CustomForwardMLP(nn.Sequential):
    """Like rsl_rl's MLP, this overrides `forward`, and shares one activation among its layers."""

    def __init__(self):
        shared = nn.ELU()
        super().__init__(nn.Linear(6, 8), shared, nn.Linear(8, 8), shared, nn.Linear(8, 3))

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        for layer in self:
            observations = layer(observations)
        return observations


def create_mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.ELU(), nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 3))


def create_convolution_stack():
    """Return a convolution stack for the MLP's input, which it treats as one channel."""
    layers = nn.Conv1d(1, 4, 3), nn.ELU(), nn.ConvTranspose1d(4, 3, 2), nn.PReLU(3)
    return nn.Sequential(nn.Unflatten(1, (1, 6)), *layers)


def create_model_pair(create_model=create_mlp, **options):
    """Return a baseline model, a fused one with the same weights, and the report."""
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(create_model())
    return *models, ek.fuse(models[1], **options)


def compute_results(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def assert_models_close(baseline, fused, x=None, **tolerances):
    x = torch.randn(5, 6) if x is None else x
    assert_close(compute_results(fused, x), compute_results(baseline, x), **tolerances)


def list_kernel_calls(model, x=None):
    """Return each `ActivationCall` of a forward pass, except those that verify an output."""
    skip_comparison = mock.patch.object(recompute, "_mark_by_comparison", return_value=None)
    with record_kernel_calls() as kernel_calls, skip_comparison:
        model(torch.randn(5, 6) if x is None else x)
    return kernel_calls


def measure_peak_bytes(model, x):
    """Return the peak memory of a forward and a backward pass."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        (model(x) - 1).square().mean().backward()
        model.zero_grad()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def list_statuses(report):
    return [entry.status for entry in report]
