"""`fuse`, its report and `unfuse`, against the baseline model, with every threshold at 0."""

import copy
import io
import math
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fusing import (
    CustomForwardMLP,
    assert_models_close,
    compute_results,
    create_convolution_stack,
    create_mlp,
    create_model_pair,
    list_kernel_calls,
    list_statuses,
)
from torch import nn
from torch.nn.modules import module as module_internals
from torch.testing import assert_close

import elukit.torch as ek

pytestmark = pytest.mark.usefixtures("large")
parametrize_models = pytest.mark.parametrize(
    "create_model", [create_mlp, CustomForwardMLP, create_convolution_stack]
)

ACTIVATIONS = [
    partial(nn.ELU, 2),
    partial(nn.ELU, 0.5, inplace=True),
    nn.SELU,
    partial(nn.CELU, 0.1),
    partial(nn.LeakyReLU, 0.2),
    partial(nn.LeakyReLU, 0.2, inplace=True),
    nn.PReLU,
    partial(nn.PReLU, 8),
    nn.Sigmoid,
    nn.Tanh,
    partial(nn.Softplus, 2, 1),
    nn.SiLU,
    nn.Mish,
    nn.GELU,
    partial(nn.GELU, "tanh"),
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_runs_a_kernel_and_differentiates_twice(activation):
    baseline, fused, report = create_model_pair(
        lambda: nn.Sequential(nn.Linear(6, 8), activation()).double()
    )
    x = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)

    def compute_penalty_gradients(model):
        (gradient,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(model.parameters()))

    assert list_statuses(report) == ["swapped"]
    assert [call.bias for call in list_kernel_calls(fused, x)] == [None]
    assert_models_close(baseline, fused, x.detach())
    assert_close(
        compute_penalty_gradients(fused), compute_penalty_gradients(baseline), rtol=1e-6, atol=1e-6
    )
    with torch.inference_mode():
        assert_close(fused(x), baseline(x))


def set_attribute(module, name, value):
    setattr(module, name, value)
    return module


class DoubledELU(nn.ELU):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: nn.ELU(-1.0, inplace=True),
        lambda: nn.ELU(math.inf),
        lambda: nn.ELU(torch.tensor(0.5)),
        lambda: nn.CELU(0.0),
        lambda: set_attribute(nn.ELU(), "forward", torch.tanh),
        lambda: nn.PReLU(3),
        lambda: nn.PReLU(dtype=torch.float64),
        DoubledELU,
    ],
)
def test_an_unsupported_activation_gives_the_baselines_result_or_error(create_model):
    def get_result_or_error(model):
        try:
            return repr(compute_results(model, torch.linspace(-2, 2, 30).view(5, 6)))
        except RuntimeError as error:
            return str(error)

    baseline, fused, _ = create_model_pair(lambda: nn.Sequential(nn.Linear(6, 8), create_model()))
    assert get_result_or_error(fused) == get_result_or_error(baseline)


@parametrize_models
def test_objects_keys_and_types_are_unchanged(create_model):
    baseline, model = create_model(), create_model()
    model.load_state_dict(baseline.state_dict())
    objects = [*model.modules(), *model.parameters()]
    optimizers = [torch.optim.SGD(variant.parameters(), 0.1) for variant in (baseline, model)]
    ek.fuse(model)
    assert len(list_kernel_calls(model)) == 2
    assert list(map(id, objects)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert list(map(type, model.modules())) == list(map(type, baseline.modules()))
    assert repr(model) == repr(baseline)

    x = torch.randn(5, 6)
    for variant, optimizer in zip((baseline, model), optimizers, strict=True):
        variant(x).square().sum().backward()
        optimizer.step()
    assert list(model.state_dict()) == list(baseline.state_dict())
    assert_close(model.state_dict(), baseline.state_dict())
    for fused_layer, baseline_layer in zip(model, baseline, strict=True):
        assert_close(fused_layer(x), baseline_layer(x))
        x = baseline_layer(x)


def test_the_input_can_be_passed_by_keyword():
    x = torch.randn(5, 6)
    for create_model, name in [
        (nn.ELU, "input"),
        (create_convolution_stack, "input"),
        (CustomForwardMLP, "observations"),
    ]:
        baseline, fused, _ = create_model_pair(create_model)
        assert_close(fused(**{name: x}), baseline(x))


def test_a_parameter_can_change_after_fuse():
    baseline, fused, _ = create_model_pair()
    baseline[1].alpha = fused[1].alpha = 0.25
    assert len(list_kernel_calls(fused)) == 2
    assert_models_close(baseline, fused)


@parametrize_models
def test_fuse_twice_then_unfuse(create_model):
    baseline, fused, report = create_model_pair(create_model)
    assert ek.fuse(fused) == report
    ek.unfuse(fused)
    assert [vars(m).keys() for m in fused.modules()] == [vars(m).keys() for m in baseline.modules()]
    assert not list_kernel_calls(fused)
    assert b"elukit" not in pickle.dumps(fused)
    assert_models_close(baseline, fused, rtol=0, atol=0)


def test_unfuse_converts_layers_that_have_a_native_class():
    model = nn.Sequential(ek.SELU(alpha=2.0), ek.SELU(), ek.ELU(), ek.PReLU(), ek.LeakyReLU())
    ek.unfuse(model)
    assert list(map(type, model)) == [ek.SELU, nn.SELU, nn.ELU, nn.PReLU, nn.LeakyReLU]


def test_unfuse_preserves_an_instance_forward():
    baseline, fused, _ = create_model_pair()
    for model in (baseline, fused):
        model[1].forward = partial(lambda inner, x: 2 * inner(x), model[1].forward)
    assert_models_close(baseline, fused)
    ek.unfuse(fused)
    assert not list_kernel_calls(fused)
    assert_models_close(baseline, fused, rtol=0, atol=0)


def test_a_class_change_after_fuse_applies_to_copies():
    baseline, fused, _ = create_model_pair()
    baseline[1].__class__ = fused[1].__class__ = nn.Tanh
    for model in (fused, copy.deepcopy(fused)):
        assert_models_close(baseline, model)


def test_only_a_module_can_be_fused():
    for function in (ek.fuse, ek.unfuse):
        with pytest.raises(TypeError, match="Module, got list"):
            function([nn.ELU()])


def save_and_load(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    with torch.serialization.safe_globals(list({type(module) for module in model.modules()})):
        return torch.load(file, weights_only=True)


@parametrize_models
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), save_and_load]
)
def test_copies_are_fused_and_independent(create_model, clone):
    baseline, fused, _ = create_model_pair(create_model)
    copied = clone(fused)
    for parameter in fused.parameters():
        nn.init.zeros_(parameter)
    assert len(list_kernel_calls(copied)) == 2
    assert_models_close(baseline, copied)


@pytest.mark.parametrize("clone", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_replica_uses_its_own_weight(clone):
    """The replica's parameters are set as DataParallel sets them."""
    _, fused, _ = create_model_pair(nn.PReLU)
    replica, x, weight = clone(fused), torch.randn(5, 6), torch.tensor([3.0])
    replica._parameters = {}
    replica.weight = weight
    assert len(list_kernel_calls(replica)) == 1
    assert_close(replica(x), F.prelu(x, weight))


@pytest.mark.parametrize("target", [0, 1, "global"])
@pytest.mark.parametrize(
    "hook_type", ["forward", "forward_pre", "full_backward", "full_backward_pre"]
)
def test_hooks_receive_the_baselines_arguments(hook_type, target):
    baseline, fused, _ = create_model_pair()
    x, hook_arguments = torch.randn(5, 6), []
    for model in (baseline, fused):
        hook_arguments.append([])
        register = (
            getattr(module_internals, f"register_module_{hook_type}_hook")
            if target == "global"
            else getattr(model[target], f"register_{hook_type}_hook")
        )
        with register(lambda _, *values: hook_arguments[-1].append(values)):
            compute_results(model, x)
    module_internals._global_is_full_backward_hook = None  # torch never resets it.
    assert hook_arguments[0]
    assert_close(hook_arguments[1], hook_arguments[0])


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (nn.ELU, "forward", lambda self, x: x.tanh()),
        (nn.ELU, "forward", nn.Tanh.forward),
        (F, "elu", F.leaky_relu),
        (F, "elu", lambda x, *_: x.tanh()),
        (nn.Sequential, "forward", lambda self, x: self[0](x)),
    ],
)
@pytest.mark.parametrize("is_patched_first", [False, True])
@pytest.mark.parametrize("create_model", [create_mlp, create_convolution_stack])
def test_patched_code_is_called(create_model, owner, name, patch, is_patched_first, monkeypatch):
    baseline, fused, _ = create_model_pair(create_model)
    monkeypatch.setattr(owner, name, patch)
    if is_patched_first:
        baseline, fused, _ = create_model_pair(create_model)
    x = torch.randn(5, 6)
    assert_close(fused(x), baseline(x))


def test_a_function_mode_receives_the_native_function():
    class ReplaceELUMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0].tanh() if function is F.elu else function(*args, **kwargs or {})

    baseline, fused, _ = create_model_pair()
    with ReplaceELUMode():
        assert_models_close(baseline, fused)
    with torch.device("cpu"):
        assert len(list_kernel_calls(fused)) == 2


@pytest.mark.parametrize("create_model", [create_mlp, create_convolution_stack])
def test_autocast(create_model):
    baseline, fused, _ = create_model_pair(create_model)
    with torch.autocast("cpu", torch.bfloat16):
        assert len(list_kernel_calls(fused)) == 2
        assert_models_close(baseline, fused, rtol=0.03, atol=0.06)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_accurate_as_the_baseline_if_the_bias_cancels_the_matmul(dtype):
    def create_model():
        layer = nn.Linear(128, 64, dtype=dtype)
        layer.bias.data = -100 * layer.weight.data.double().sum(1).to(dtype)
        return nn.Sequential(layer, nn.ELU())

    baseline, fused, _ = create_model_pair(create_model)
    x = (100 + 4 * torch.randn(64, 128)).to(dtype)
    expected = copy.deepcopy(baseline).double()(x.double())
    assert (fused(x) - expected).norm() <= 1.001 * (baseline(x) - expected).norm()


def test_channels_last_is_preserved():
    baseline, fused, _ = create_model_pair(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ELU(inplace=True))
    )
    x = torch.randn(2, 3, 8, 8).contiguous(memory_format=torch.channels_last)
    assert_close(fused(x), baseline(x), check_stride=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_saved_tensor_hooks_receive_the_baselines_tensors(activation):
    def list_saved_tensors(model):
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda _: None):
            model(x)
        return tensors

    baseline, fused, _ = create_model_pair(
        lambda: nn.Sequential(nn.Linear(6, 8), activation(), nn.Linear(8, 3))
    )
    x = torch.randn(5, 6)
    assert_close(list_saved_tensors(fused), list_saved_tensors(baseline))


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_rsl_rl_mlp(mode):
    modules = pytest.importorskip("rsl_rl.modules")
    baseline, fused, report = create_model_pair(lambda: modules.MLP(235, 12, [512, 256, 128]))
    x = torch.randn(32, 235)
    assert list_statuses(report) == ["fused"] * 3
    assert len(list_kernel_calls(fused, x)) == 3
    assert_models_close(baseline, fused, x)
    with mode():
        for copied in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
            assert_close(copied(x=x), baseline(x))


def test_encodec():
    transformers = pytest.importorskip("transformers")
    config = transformers.EncodecConfig(
        hidden_size=8, num_filters=2, codebook_size=16, num_lstm_layers=1
    )

    def create_model():
        model = transformers.EncodecModel(config).double()
        return nn.Sequential(model.encoder, model.decoder)

    baseline, fused, report = create_model_pair(create_model)
    assert list_statuses(report) == ["swapped"] * 26
    x = torch.randn(2, 1, 2500, dtype=torch.float64)
    assert len(list_kernel_calls(fused, x)) == 26
    assert_models_close(baseline, fused, x, rtol=1e-9, atol=1e-11)
    assert_models_close(baseline.eval(), copy.deepcopy(fused).eval(), x, rtol=1e-9, atol=1e-11)
