"""The row-block MLP, through `fuse`, `mlp` and `SelfNormalizingMLP`."""

import copy
import weakref
from contextlib import nullcontext
from functools import partial, wraps
from itertools import product
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from dispatch_overrides import force_two_row_blocks, override_thresholds
from fusing import (
    CustomForwardMLP,
    assert_models_close,
    compute_results,
    create_mlp,
    create_model_pair,
    measure_peak_bytes,
)
from torch import nn
from torch.testing import assert_close

import elukit
import elukit.torch as ek
from elukit.torch.backends import matmul


@pytest.fixture
def row_block_calls():
    """Run the row-block MLP on any input, two rows a block. Yield the layers of each call."""
    with override_thresholds("large"), force_two_row_blocks() as calls:
        yield calls


def create_mlp_factory(*hidden_modules):
    return lambda: nn.Sequential(nn.Linear(6, 8), *copy.deepcopy(hidden_modules), nn.Linear(8, 3))


@pytest.mark.parametrize(
    "activation",
    [
        *(nn.ELU(0.3, inplace=True), nn.SELU(), nn.CELU(2)),
        *(nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.Mish(), nn.GELU("tanh"), nn.Softplus(2, 3)),
        ek.SELU(alpha=1.2, scale=0.7),
    ],
    ids=repr,
)
def test_each_activation_matches_the_baseline(row_block_calls, activation):
    baseline, fused, _ = create_model_pair(create_mlp_factory(activation))
    assert_models_close(baseline, fused)
    assert len(row_block_calls) == 1


@pytest.mark.parametrize("shape", [(6,), (1, 6), (0, 6), (7, 6), (2, 3, 6)])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_any_shape_and_grad_mode(row_block_calls, shape, mode):
    baseline, fused, _ = create_model_pair(lambda: nn.Sequential(*create_mlp(), nn.ELU()))
    x = torch.randn(*shape[:-1], 12)[..., ::2]
    with mode():
        actual, expected = fused(x), baseline(x)
    assert_close(actual, expected, check_stride=True)
    assert (actual.requires_grad, len(row_block_calls)) == (
        expected.requires_grad,
        int(x.numel() > 0),
    )


def test_triton_backend(row_block_calls):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # The fused MLP does not support float64, so the row-block MLP runs.
    baseline, fused, _ = create_model_pair(lambda: create_mlp().to(device, torch.float64))
    with ek.backend("triton"):
        assert_models_close(baseline, fused, torch.randn(5, 6, device=device, dtype=torch.float64))
    assert row_block_calls[0][0].op_spec.backend == "triton"


def test_every_combination_of_requires_grad(row_block_calls):
    models, x = create_model_pair()[:2], torch.randn(5, 6)
    for flags in [*product([False, True], repeat=7)][1:]:
        gradients = []
        for model in models:
            tensors = map(torch.Tensor.requires_grad_, [x, *model.parameters()], flags)
            trainable = [tensor for tensor in tensors if tensor.requires_grad]
            gradients.append(torch.autograd.grad(model(x).sin().sum(), trainable))
        assert_close(*gradients)
    assert len(row_block_calls) == 127


def test_higher_order_and_batched_gradients(row_block_calls):
    def call_mlp(x, w1, w2, w3, b1, b3):
        return ek.mlp(x, [w1, w2, w3], [b1, None, b3], ek.silu, activate_final=True)

    def compute_gradients(*inputs):
        return torch.autograd.grad(call_mlp(*inputs).sin().sum(), inputs, create_graph=True)

    shapes = (5, 2), (3, 2), (4, 3), (2, 4), (3,), (2,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(call_mlp, inputs, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call_mlp, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(compute_gradients, inputs, fast_mode=True)
    assert row_block_calls


def test_only_requested_gradients_are_computed(row_block_calls, monkeypatch):
    baseline, fused, _ = create_model_pair()
    monkeypatch.setattr(matmul, "accumulate_weight_gradient", None)
    x = torch.randn(5, 6, requires_grad=True)
    assert_close(*(torch.autograd.grad(m(x).sum(), [x, m[2].bias]) for m in (fused, baseline)))


@pytest.mark.parametrize("index", range(7))
def test_inplace_modification_raises_exactly_where_the_baseline_does(row_block_calls, index):
    def compute_gradients(model):
        x = torch.ones(5, 6)
        loss = model(x).add_(1).sin().sum()
        [x, *model.parameters()][index].detach().mul_(2)
        try:
            return torch.autograd.grad(loss, [*model.parameters()])
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            return ()

    baseline, fused, _ = create_model_pair()
    assert_close(compute_gradients(fused), compute_gradients(baseline))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_many_blocks_lose_no_accuracy(row_block_calls, dtype):
    baseline, fused, _ = create_model_pair()
    x = torch.randn(600, 6)
    float32_gradients = compute_results(baseline, x)[1]
    with torch.autocast("cpu", dtype):
        baseline_output, baseline_gradients = compute_results(baseline, x)
        fused_output, fused_gradients = compute_results(fused, x)
    assert fused_output.dtype == baseline_output.dtype
    assert row_block_calls
    for expected, baseline_gradient, fused_gradient in zip(
        float32_gradients, baseline_gradients, fused_gradients, strict=True
    ):
        assert (fused_gradient - expected).norm() <= 2 * (baseline_gradient - expected).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("can_accumulate", [True, False])
def test_a_weight_gradient_whose_blocks_cancel_is_rounded_once(
    row_block_calls, dtype, can_accumulate, monkeypatch
):
    monkeypatch.setattr(matmul, "_has_half_matmul", lambda: not can_accumulate)
    rows = torch.randn(100, 6).to(dtype)
    x, cotangent = torch.cat([rows, rows.roll(1, 0)]), torch.full((200, 3), 4096.0, dtype=dtype)
    cotangent[100:] *= -1  # Each row's term has an exact opposite, in a block with another row.
    _, fused, _ = create_model_pair(lambda: create_mlp().to(dtype))
    for gradient in torch.autograd.grad(fused(x), [m.weight for m in fused[::2]], cotangent):
        assert gradient.abs().max() < 0.25  # One rounding of a block's sum could be 2 or more.
    assert row_block_calls


@pytest.mark.parametrize("index", [0, 1, 3], ids=["input", "first weight", "second weight"])
def test_a_partial_backward_pass_checks_only_the_layers_that_it_reaches(row_block_calls, index):
    baseline, fused, _ = create_model_pair()
    gradients = []
    for model in (baseline, fused):
        x = torch.ones(5, 6, requires_grad=True)
        loss = model(x).sin().sum()
        [x, *model.parameters()][index].detach().mul_(2)
        gradients.append(torch.autograd.grad(loss, model[4].weight, retain_graph=True))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert_close(*gradients)


def test_per_sample_gradients_by_expanded_weights(row_block_calls):
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    models, x = create_model_pair()[:2], torch.randn(4, 3, 6)
    for model in models:
        call_for_per_sample_grads(model)(x).sum().backward()
    assert_close(*([p.grad_sample for p in model.parameters()] for model in models))


def add_doubling_hook(module):
    module.register_forward_hook(lambda module, inputs, y: y * 2)


def override_forward(module):
    module.forward = partial(lambda m, x: type(m).forward(m, x) * 2, module)


@pytest.mark.parametrize(
    ("modify_layer", "index"),
    [
        *product([add_doubling_hook, override_forward], range(3)),
        (nn.utils.parametrizations.weight_norm, 0),
    ],
)
def test_a_modified_layer_falls_back(row_block_calls, modify_layer, index):
    baseline, fused, _ = create_model_pair(create_mlp_factory(nn.ELU()))
    for model in (baseline, fused):
        modify_layer(model[index])
    assert_models_close(baseline, fused)
    assert not row_block_calls


def test_which_modules_end_a_linear_sequence(row_block_calls):
    def list_layer_counts(model):
        ek.fuse(model)
        model(torch.randn(5, 6))
        return [len(row_block_calls.pop()) for _ in range(len(row_block_calls))]

    create_with_dropout = create_mlp_factory(nn.Identity(), nn.ELU(), nn.Dropout(0.5))
    assert list_layer_counts(create_with_dropout().eval()) == [2]
    for model in create_with_dropout(), create_mlp_factory(nn.PReLU())(), CustomForwardMLP():
        assert list_layer_counts(model) == []
    model = nn.Sequential(*create_mlp(), nn.LayerNorm(3), nn.Linear(3, 6), nn.ELU(), *create_mlp())
    assert list_layer_counts(model) == [4, 3]


def test_a_piecewise_linear_network_uses_row_blocks_only_in_inference(row_block_calls):
    baseline, fused, _ = create_model_pair(create_mlp_factory(nn.LeakyReLU(0.2)))
    assert_models_close(baseline, fused)
    assert not row_block_calls
    with torch.no_grad():
        assert_close(fused(x := torch.randn(5, 6)), baseline(x))
    assert len(row_block_calls) == 1


def test_the_output_is_not_a_view(row_block_calls):
    _, fused, _ = create_model_pair()
    assert not fused(torch.randn(2, 3, 6)).detach_().requires_grad


def test_replacing_weight_data_does_not_change_the_gradient(row_block_calls):
    gradients = []
    for model in create_model_pair()[:2]:
        loss = model(torch.ones(5, 6)).sum()
        model[2].weight.data = -model[2].weight.data
        gradients.append(torch.autograd.grad(loss, model[0].weight))
    assert_close(*gradients)


@pytest.mark.parametrize(("owner", "name"), [(nn.Linear, "__call__"), (nn.Module, "_call_impl")])
@pytest.mark.parametrize("min_row_count", [1, 1024])
def test_a_patched_module_call_runs(row_block_calls, monkeypatch, owner, name, min_row_count):
    baseline, fused, _ = create_model_pair()
    original = getattr(owner, name)
    with mock.patch("elukit.torch.dispatch.thresholds.MIN_ROW_COUNT", min_row_count):
        monkeypatch.setattr(owner, name, lambda self, x: 2 * original(self, x))
        assert_models_close(baseline, fused, rtol=1e-4, atol=1e-3)


def test_invalid_inputs_raise_the_native_errors(row_block_calls):
    _, fused, _ = create_model_pair()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fused(torch.randn(5, 7))
    with pytest.raises(RuntimeError, match="same dtype"):
        fused(torch.randn(5, 6, dtype=torch.float64))


def test_onednn_matmul_matches_the_default_matmul(row_block_calls, monkeypatch):
    monkeypatch.setattr(matmul, "is_onednn_faster", lambda: True)
    monkeypatch.setattr(matmul, "_MIN_ONEDNN_WIDTH", 1)
    baseline, fused, _ = create_model_pair()
    with torch.profiler.profile() as profile:
        assert_models_close(baseline, fused, torch.randn(6, 7).t())
    assert any("_linear_pointwise" in event.name for event in profile.events())
    with torch.inference_mode():
        assert_close(fused(x := torch.randn(7, 6)), baseline(x))


@elukit.activation
def leaky_tanh(z, linear_weight=0.1):
    return elukit.elementary.tanh(z) + linear_weight * z


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        (ek.selu, {}),
        (ek.celu, {"alpha": 0.1}),
        (ek.gelu, {"approximate": "tanh"}),
        (ek.softplus, {"beta": 2}),
        (ek.xielu, {"alpha_p": 0.8, "alpha_n": 0.7}),
        (leaky_tanh, {"linear_weight": 0.3}),
        (ek.elu, {"alpha": torch.tensor(0.5)}),
    ],
)
def test_mlp_matches_separate_layers(row_block_calls, activation, parameters):
    first, _, last = create_mlp_factory(nn.ELU())()
    x, tensors = torch.randn(5, 6), [first.weight, last.weight, first.bias, last.bias]
    actual = ek.mlp(x, tensors[:2], tensors[2:], activation, **parameters)
    expected = last(activation(first(x), **parameters))
    assert_close(*((y, torch.autograd.grad(y.sum(), tensors)) for y in (actual, expected)))
    assert len(row_block_calls) == (activation is not ek.elu)


@pytest.mark.parametrize("activation", [ek.elu, leaky_tanh])
def test_mlp_calls_a_wrapper_around_an_activation(row_block_calls, activation):
    doubled = wraps(activation)(lambda z: 2 * activation(z))
    x, weights = torch.randn(5, 6), torch.randn(2, 6, 6, requires_grad=True)
    expected = F.linear(doubled(F.linear(x, weights[0])), weights[1])
    assert_close(ek.mlp(x, weights, activation=doubled), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_mlp_under_compile_and_vmap(row_block_calls):
    x, weights = torch.randn(5, 6), torch.randn(2, 6, 6, requires_grad=True)
    expected = F.linear(F.elu(F.linear(x, weights[0])), weights[1])
    assert_close(torch.compile(ek.mlp, backend="aot_eager", fullgraph=True)(x, weights), expected)
    assert_close(torch.vmap(ek.mlp, (0, None))(x, weights), expected)


def test_mlp_rejects_invalid_arguments():
    x, w = torch.randn(5, 6), torch.randn(6, 6)
    with pytest.raises(TypeError, match="one matrix a layer"):
        ek.mlp(x, w)
    with pytest.raises(ValueError, match="2 weights and 1 biases"):
        ek.mlp(x, [w, w], [None])
    for activation in (F.elu, "elu", partial(ek.elu, alpha=2), nn.ELU()):
        with pytest.raises(TypeError, match="must be a function such as"):
            ek.mlp(x, [w, w], activation=activation)


def test_self_normalizing_mlp(row_block_calls):
    model = ek.SelfNormalizingMLP(6, [8, 8], 3, dropout=0.1, var=2.0).eval()
    assert_models_close(nn.Sequential(*model.layers), model)
    assert len(row_block_calls) == 1
    weight = weakref.ref(model.layers[0].weight)
    del model, row_block_calls[:]
    assert weight() is None


def test_one_block_frees_each_pre_activation_during_the_backward_pass(row_block_calls):
    layers = nn.Linear(4, 512), nn.ELU(), nn.Linear(512, 256), nn.ELU(), nn.Linear(256, 128)
    _, fused, _ = create_model_pair(
        lambda: copy.deepcopy(nn.Sequential(*layers, nn.ELU(), nn.Linear(128, 1)))
    )
    x = torch.randn(8192, 4)
    with mock.patch("elukit.torch.ops.mlp.row_blocks._count_row_blocks", return_value=1):
        # The widest z, its output or gradient, and the next layer's gradient.
        assert measure_peak_bytes(fused, x) < 1.05 * 8192 * (512 + 512 + 256) * 4


def test_rsl_rl_mlp_trains_in_half_the_memory_at_default_thresholds():
    modules = pytest.importorskip("rsl_rl.modules")
    baseline, fused, _ = create_model_pair(lambda: modules.MLP(235, 12, [512, 256, 128]))
    x, thread_count = torch.randn(24576, 235), torch.get_num_threads()
    torch.set_num_threads(2)  # More threads take larger blocks.
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            assert measure_peak_bytes(baseline, x) >= 2 * measure_peak_bytes(fused, x)
    finally:
        torch.set_num_threads(thread_count)
    assert_close(
        *(compute_results(model, x[:4099]) for model in (fused, baseline)), rtol=1e-4, atol=1e-3
    )
