"""A fused module holds no bound method, and its class is wrapped only while it exists."""

import copy
import gc
import inspect
import weakref
from unittest import mock

import pytest
import torch
from fusing import (
    assert_models_close,
    create_convolution_stack,
    create_mlp,
    create_model_pair,
    list_kernel_calls,
)
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import elukit.torch as ek

pytestmark = pytest.mark.usefixtures("large")
parametrize_models = pytest.mark.parametrize("create_model", [create_mlp, create_convolution_stack])


def clone_by_dict(module, transform):
    """Copy each module's `__dict__`, as meta-learning libraries do."""
    clone = object.__new__(type(module))
    clone.__dict__ = module.__dict__.copy()
    clone._parameters = {name: transform(p) for name, p in module._parameters.items()}
    clone._modules = {name: clone_by_dict(m, transform) for name, m in module._modules.items()}
    return clone


@parametrize_models
def test_a_dict_clone_is_fused_and_uses_its_own_parameters(create_model):
    baseline, fused = (
        clone_by_dict(m, lambda p: 2 * p) for m in create_model_pair(create_model)[:2]
    )
    x = torch.randn(5, 6)
    assert_close(fused(x), baseline(x))
    assert_close(fused.forward(x), baseline(x))
    assert len(list_kernel_calls(fused)) == 2


@parametrize_models
def test_a_deleted_model_is_freed_without_garbage_collection(create_model):
    gc.disable()
    try:
        model = create_model_pair(create_model)[1]
        snapshot = copy.deepcopy(model)
        model(torch.randn(5, 6)).sum().backward()
        references = [weakref.ref(p) for m in (model, snapshot) for p in m.parameters()]
        del model, snapshot
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_no_cache_keeps_a_parametrized_module_alive():
    layers = nn.Linear(6, 8), nn.PReLU(), nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 3)
    ek.fuse(model := nn.Sequential(*layers))
    references = [weakref.ref(weight_norm(layer)) for layer in layers[1:3]]
    model(torch.randn(1024, 6)).sum().backward()
    del model, layers
    gc.collect()  # A parametrized module is a reference cycle by itself.
    assert [reference() for reference in references] == [None, None]


def test_a_copy_that_was_made_under_a_patch_stays_fused():
    ek.fuse(module := nn.Mish())
    with mock.patch.object(nn.Mish, "forward", nn.Tanh.forward):
        snapshot = copy.deepcopy(module)
    del module
    assert len(list_kernel_calls(snapshot)) == 1
    assert inspect.getfullargspec(snapshot.forward).args == ["self", "input"]


def test_a_bound_forward_keeps_its_module_alive():
    baseline, fused, _ = create_model_pair()
    forward, x = fused.forward, torch.randn(5, 6)
    del fused
    assert_close(forward(x), baseline(x))


def test_a_class_is_wrapped_only_while_a_fused_instance_exists():
    gc.collect()
    original, first, second = nn.Mish.forward, nn.Mish(), nn.Mish()
    ek.fuse(first)
    ek.fuse(second)
    ek.unfuse(first)
    assert (len(list_kernel_calls(first)), len(list_kernel_calls(second))) == (0, 1)
    del second
    assert nn.Mish.forward is original
    assert not hasattr(original, "__wrapped__")


def test_a_later_patch_of_the_class_is_called_and_is_not_undone(monkeypatch):
    gc.collect()
    monkeypatch.setattr(nn.Mish, "forward", nn.Mish.forward)  # Restores the original afterwards.
    baseline, fused, _ = create_model_pair(nn.Mish)
    inner = nn.Mish.forward
    nn.Mish.forward = patch = lambda self, x: 2 * inner(self, x)
    assert_models_close(baseline, fused)
    del fused
    assert nn.Mish.forward is patch


def test_a_subclass_with_the_native_class_name_is_not_fused():
    names = {"__module__": nn.ELU.__module__, "__qualname__": "ELU"}
    subclass_instance = type("ELU", (nn.ELU,), names | {"forward": lambda self, x: x.tanh()})()
    [entry] = ek.fuse(subclass_instance)
    assert entry.status == "left alone"


@pytest.mark.parametrize("activation", [nn.PReLU, ek.PReLU])
def test_a_replaced_prelu_weight_does_not_change_the_gradient(activation):
    _, fused, _ = create_model_pair(lambda: nn.Sequential(nn.Linear(6, 8), activation()))
    parameters, loss = [*fused.parameters()], fused(torch.randn(5, 6)).square().sum()
    expected = torch.autograd.grad(loss, parameters, retain_graph=True)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(parameters) / 2, parameters)
    assert_close(torch.autograd.grad(loss, parameters), expected)


@pytest.mark.parametrize(
    "create_model",
    [nn.PReLU, nn.LeakyReLU, lambda: nn.LeakyReLU(inplace=True), ek.PReLU, ek.LeakyReLU],
)
def test_the_second_derivative_of_a_piecewise_linear_activation_is_zero(create_model):
    _, fused, _ = create_model_pair(
        lambda: nn.Sequential(nn.Linear(6, 8), create_model(), nn.Linear(8, 3))
    )
    x = torch.randn(5, 6, requires_grad=True)
    (first,) = torch.autograd.grad(fused(x).sum(), x, create_graph=True)
    assert not torch.autograd.grad(first.sum(), x)[0].any()


def test_the_last_fused_module_may_be_collected_during_a_compilation():
    fused_modules, baseline, x = [nn.Mish()], nn.Mish(), torch.ones(2)
    gc.collect()
    ek.fuse(fused_modules[0])

    @torch.compiler.assume_constant_result
    def delete_fused_modules():
        fused_modules.clear()
        return 1

    function = torch.compile(lambda x: baseline(x) * delete_fused_modules(), backend="eager")
    assert_close(function(x), baseline(x))
