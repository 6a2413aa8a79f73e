"""Fusing a convolution's bias add. The CPU emulates cuDNN, and every threshold is 0."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from dispatch_overrides import enable_convolution_bias_fusion
from fusing import assert_models_close, create_model_pair, list_kernel_calls, list_statuses
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import elukit.torch as ek
from elukit.torch._base.internals import get_convolution_backend
from elukit.torch.backends import availability, plan
from elukit.torch.dispatch import selection
from elukit.torch.fusion.convolutions import CUDNN_BACKENDS


@pytest.fixture(autouse=True)
def emulate_cudnn(large):
    with enable_convolution_bias_fusion():
        yield


def create_network():
    return nn.Sequential(nn.Conv1d(4, 4, 1), nn.ELU(), nn.Conv1d(4, 4, 1), nn.ELU())


def create_input():
    return torch.randn(2, 4, 6)


def count_fused_biases(model, x):
    return sum(call.bias is not None for call in list_kernel_calls(model, x))


LAYERS = [
    (lambda: nn.Conv1d(4, 6, 3, padding="same", padding_mode="reflect"), (2, 4, 6)),
    (lambda: nn.Conv2d(4, 6, 3, stride=2, groups=2), (2, 4, 9, 9)),
    (lambda: nn.Conv3d(4, 6, 2, dilation=2), (2, 4, 4, 4, 4)),
    (lambda: nn.ConvTranspose1d(4, 6, 3, 3, 1, 2, groups=2, dilation=4), (2, 4, 6)),
    (lambda: nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1), (2, 4, 3, 3)),
    (lambda: nn.ConvTranspose3d(4, 6, 2), (2, 4, 2, 2, 2)),
]
ACTIVATIONS = [nn.SELU, lambda: nn.ELU(0.5, inplace=True), lambda: nn.PReLU(6)]


# Each activation follows one convolution and one transposed convolution.
@pytest.mark.parametrize(
    ("layer", "shape", "activation"),
    [(*case, activation) for case, activation in zip(LAYERS, 2 * ACTIVATIONS, strict=True)],
)
def test_the_bias_of_every_convolution_class_is_fused(layer, shape, activation):
    baseline, fused, report = create_model_pair(lambda: nn.Sequential(layer(), activation()))
    x = torch.randn(shape)
    assert list_statuses(report) == ["fused"]
    assert count_fused_biases(fused, x) == 1
    assert_models_close(baseline, fused, x, rtol=1e-5, atol=1e-4)
    with torch.inference_mode():
        assert_close(fused(x), baseline(x))


@pytest.mark.parametrize(("layer", "shape"), LAYERS)
def test_get_convolution_backend_supports_every_class(layer, shape):
    layer = layer()
    x, weight = torch.randn(shape).double(), layer.weight.double()
    assert get_convolution_backend(layer, x, weight).startswith("Slow")
    assert set(CUDNN_BACKENDS) <= set(torch._C._ConvBackend.__members__)


def test_the_bias_is_not_fused_for_an_unbatched_input():
    baseline, fused, _ = create_model_pair(create_network)
    assert count_fused_biases(fused, create_input()[0]) == 0
    assert_models_close(baseline, fused, create_input()[0])


class DoubledConv1d(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


class TensorSubclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize("is_modified_before_fuse", [True, False])
@pytest.mark.parametrize(
    "modify_layer",
    [
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        lambda layer: layer.register_forward_hook(lambda _, __, y: y + 1),
        lambda layer: setattr(layer, "__class__", DoubledConv1d),
        lambda layer: setattr(layer, "forward", lambda x: nn.Conv1d.forward(layer, 3 * x)),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: setattr(
            layer, "weight", nn.Parameter(layer.weight.as_subclass(TensorSubclass))
        ),
    ],
)
def test_a_modified_layer_falls_back(modify_layer, is_modified_before_fuse):
    baseline, fused, _ = create_model_pair(create_network)
    if is_modified_before_fuse:
        ek.unfuse(fused)
    modify_layer(baseline[2])
    modify_layer(fused[2])
    ek.fuse(fused)
    assert count_fused_biases(fused, create_input()) == 1
    assert_models_close(baseline, fused, create_input())


@pytest.mark.parametrize(
    ("owner", "name"), [(nn.Conv1d, "forward"), (nn.Conv1d, "_conv_forward"), (F, "conv1d")]
)
def test_patched_code_is_called(owner, name, monkeypatch):
    baseline, fused, _ = create_model_pair(create_network)
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: 2 * method(*arguments))
    assert_models_close(baseline, fused, create_input())


@pytest.mark.parametrize(
    ("edit_model", "expected_count"),
    [
        (lambda model: model[:3], 0),
        (lambda model: model.insert(1, nn.Tanh()), 1),
        (lambda model: model.append(model[1]), 2),
        (lambda model: (model.pop(1), model)[1], 1),
    ],
)
def test_slices_and_edits(edit_model, expected_count):
    baseline, fused = map(edit_model, create_model_pair(create_network)[:2])
    assert count_fused_biases(fused, create_input()) == expected_count
    assert_models_close(baseline, fused, create_input())


class ResidualSequential(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x) + x.mean()
        return x


class ReversedSequential(nn.Sequential):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize("module_class", [ResidualSequential, ReversedSequential])
def test_a_custom_call_order_is_preserved(module_class):
    baseline, fused, _ = create_model_pair(lambda: module_class(*create_network()))
    assert_models_close(baseline, fused, create_input())


def test_a_sequential_that_returns_none_runs_once():
    sink_inputs = []
    sink = nn.Identity()
    sink.forward = sink_inputs.append
    _, fused, _ = create_model_pair(lambda: create_network().append(sink))
    assert fused(create_input()) is None
    assert len(sink_inputs) == 1


def test_the_bias_is_not_fused_if_the_backend_is_unavailable(monkeypatch):
    baseline, fused, _ = create_model_pair(create_network)
    monkeypatch.setitem(availability.failures, "numba", "Numba cannot run here")
    selection.cache.clear()
    monkeypatch.setattr("elukit.torch.fusion.convolutions.convolve_without_bias", None)
    assert_models_close(baseline, fused, create_input(), rtol=0, atol=0)


def test_the_bias_of_a_lazy_layer_is_fused_after_initialization():
    _, fused, report = create_model_pair(lambda: nn.Sequential(nn.LazyConv1d(4, 1), nn.ELU()))
    assert list_statuses(report) == ["swapped"]
    assert [count_fused_biases(fused, create_input()) for _ in range(2)] == [0, 1]


def test_under_autocast_the_bias_stays_in_float32():
    baseline, fused, _ = create_model_pair(create_network)
    with torch.autocast("cpu", torch.bfloat16):
        assert [call.bias.dtype for call in list_kernel_calls(fused, create_input())] == [
            torch.float32
        ] * 2
        assert_models_close(baseline, fused, create_input(), rtol=0.03, atol=0.06)


def test_inference_frees_a_layers_input_before_the_activation(monkeypatch):
    _, fused, _ = create_model_pair(create_network)
    forward, outputs, live_output_counts = plan.run_forward, [], []

    def record_forward(*arguments):
        live_output_counts.append(sum(output() is not None for output in outputs))
        outputs.append(weakref.ref(y := forward(*arguments)))
        return y

    monkeypatch.setattr(plan, "run_forward", record_forward)
    with torch.no_grad():
        fused(create_input())
    assert live_output_counts == [0, 0]
