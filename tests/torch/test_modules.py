"""The PyTorch layers and alpha dropout."""

import copy
import doctest
import inspect
import io
import math
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import elukit
import elukit.torch as ek
from elukit.contract import ulp_error
from elukit.self_normalizing import compute_alpha_dropout_constants

NATIVE_LAYERS = [
    ("ELU", (0.5,)),
    ("ELU", (1.0, True)),
    ("SELU", ()),
    ("SELU", (True,)),
    ("CELU", (0.1,)),
    ("LeakyReLU", (0.2,)),
    ("PReLU", ()),
    ("PReLU", (4, 0.1)),
    ("AlphaDropout", (0.3,)),
    ("AlphaDropout", (0.3, True)),
    ("FeatureAlphaDropout", (0.3,)),
]
LEARNABLE = {
    "PReLU": lambda **factory: ek.PReLU(4, **factory),
    "PELU": lambda **factory: ek.PELU(4, **factory),
    "BiasELU": lambda **factory: ek.BiasELU(4, 0.5, learn_alpha=True, **factory),
    "SelfNormalizingMLP": lambda **factory: ek.SelfNormalizingMLP(4, [8], 4, **factory),
}
DROPOUTS = [ek.alpha_dropout, ek.feature_alpha_dropout]


def compute_value_and_gradients(module, x):
    torch.manual_seed(1)
    leaf = x.clone().requires_grad_()
    y = module(leaf.clone())
    return y, torch.autograd.grad(y.sin().sum(), [leaf, *module.parameters()])


@pytest.mark.parametrize(("name", "arguments"), NATIVE_LAYERS)
def test_a_layer_matches_the_native_layer(name, arguments, size):
    native, layer = getattr(nn, name)(*arguments), getattr(ek, name)(*arguments)
    for parameter in native.parameters():
        nn.init.normal_(parameter)
    layer.load_state_dict(native.state_dict())
    assert isinstance(layer, type(native))
    assert repr(layer) == repr(native)
    x = torch.randn(6, 4, 5)
    expected = compute_value_and_gradients(native, x)
    for module in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_close(compute_value_and_gradients(module, x), expected)
    assert_close(torch.fx.symbolic_trace(layer.eval())(input=x.clone()), native.eval()(x.clone()))


@pytest.mark.parametrize("module", [ek.ELU(), ek.SELU(), ek.CELU()], ids=repr)
def test_the_derivative_is_accurate_for_a_large_negative_input(module, size):
    x = torch.tensor([-30.0], requires_grad=True)
    module(x).backward()
    factor = elukit.SELU_ALPHA * elukit.SELU_SCALE if isinstance(module, ek.SELU) else 1
    assert ulp_error(x.grad, factor * math.exp(-30), "float32") <= 4


@pytest.mark.parametrize("create_module", LEARNABLE.values(), ids=LEARNABLE)
def test_device_dtype_and_reset_parameters(create_module):
    module = create_module(device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in module.parameters()} == {("meta", torch.float64)}
    assert module(torch.empty(3, 4, device="meta", dtype=torch.float64)).shape == (3, 4)
    module.to_empty(device="cpu")
    new_module = create_module(dtype=torch.float64)
    for instance in (module, new_module):
        torch.manual_seed(0)
        instance.reset_parameters()
    assert_close(module.state_dict(), new_module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("create_module", LEARNABLE.values(), ids=LEARNABLE)
def test_learnable_modules_compile_and_trace(create_module):
    module, x = create_module(), torch.randn(5, 4)
    expected = compute_value_and_gradients(module, x)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_close(compute_value_and_gradients(compiled, x), expected)
    assert_close(torch.fx.symbolic_trace(module)(x), expected[0])


@pytest.mark.parametrize(
    "name", [name for name in ek.__all__ if getattr(ek, name).__module__ == "elukit.torch.modules"]
)
def test_a_layer_documents_each_argument_and_has_an_example_that_runs(name):
    text = inspect.getdoc(getattr(ek, name))
    assert set(inspect.signature(getattr(ek, name)).parameters) <= set(re.findall(r"\w+", text))
    examples = doctest.DocTestParser().get_doctest(text, {"ek": ek, "torch": torch}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


def test_repr():
    assert repr(ek.PELU(3, dim=1)) == "PELU(num_parameters=3, dim=1)"
    assert repr(ek.BiasELU(3)) == "BiasELU(3, alpha=1.0, dim=-1)"
    assert "alpha=2.0, learn_alpha=True" in repr(ek.BiasELU(3, 2, learn_alpha=True))
    assert repr(ek.SELU(True, alpha=2, scale=1)) == "SELU(inplace=True, alpha=2.0, scale=1.0)"
    assert "var=2" in repr(ek.AlphaDropout(0.1, var=2))


@pytest.mark.parametrize("learn_alpha", [False, True])
def test_bias_elu(learn_alpha, size):
    module = ek.BiasELU(4, 0.5, learn_alpha=learn_alpha, dim=1)
    assert list(module.state_dict()) == ["bias", "alpha"][: 1 + learn_alpha]
    assert not module.bias.any()
    nn.init.normal_(module.bias)
    x = torch.randn(3, 4, 5)
    assert_close(module(x), F.elu(x + module.bias[:, None], 0.5))
    assert module(x.bfloat16()).dtype == torch.bfloat16
    module(x).sum().backward()
    assert all(parameter.grad.any() for parameter in module.parameters())


def test_pelu_starts_as_elu():
    x = torch.randn(100)
    assert_close(ek.PELU()(x), F.elu(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_pelu_below_the_floor_is_reflected(dtype):
    module = ek.PELU(3, dtype=dtype)
    module.load_state_dict({"a": torch.tensor([-1e4, 0, 2]), "b": torch.tensor([0.5, -3, 0.01])})
    compute_dtype = torch.promote_types(dtype, torch.float32)
    a, b = (p.detach().to(compute_dtype, copy=True) for p in (module.a, module.b))
    a[:2], b[1:] = 0.2 - a[:2], 0.2 - b[1:]
    a, b = a.requires_grad_(), b.requires_grad_()
    x = torch.randn(8, 3, dtype=dtype)
    y, expected = module(x), ek.pelu(x, a, b)
    assert torch.equal(y, expected)
    (y.sum() + expected.sum()).backward()
    assert torch.equal(module.a.grad, a.grad.to(dtype) * torch.tensor([-1, -1, 1]))
    assert torch.equal(module.b.grad, b.grad.to(dtype) * torch.tensor([1, -1, -1]))


def test_pelu_stays_at_the_floor_in_training_and_can_leave_it():
    module, x = ek.PELU(), torch.linspace(-3, 3, 64)
    optimizer = torch.optim.Adam(module.parameters(), 0.02, (0.5, 0.9))

    def train_towards(target):
        for _ in range(300):
            optimizer.zero_grad()
            F.mse_loss(module(x), target).backward()
            optimizer.step()

    train_towards(0 * x)
    assert module.a.item() == pytest.approx(0.1, abs=0.03)
    train_towards(ek.pelu(x, 1.0, 2.0))
    assert_close(module(x), ek.pelu(x, 1.0, 2.0), rtol=0, atol=0.05)


@pytest.mark.parametrize("dropout", DROPOUTS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("p", [0.4, torch.tensor(0.4)], ids=["number", "tensor"])
def test_dropout_draws_the_same_mask_as_torch(dropout, layout, p):
    x = torch.randn(8, 6, 5, 3).contiguous(memory_format=layout)
    results = []
    for function in (dropout, getattr(F, dropout.__name__)):
        torch.manual_seed(3)
        results.append((function(input=x, p=p, training=True), function(x, p, True), torch.rand(1)))
    assert_close(*results, check_stride=True)


@pytest.mark.parametrize("dropout", DROPOUTS)
def test_dropout_at_rates_0_and_1(dropout):
    x = torch.tensor([[1.0, -math.inf, math.nan]], requires_grad=True)
    state = torch.get_rng_state()
    assert dropout(x, 0.0, True) is x
    assert dropout(x, 0.5) is x
    y = dropout(x, 1.0, True, mean=-0.125, var=2.0)
    assert torch.equal(torch.get_rng_state(), state)
    assert y.tolist() == [[-0.125] * 3]
    y.sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_dropout_rounds_half_precision_once(dtype):
    x = torch.randn(10000).to(getattr(torch, dtype)).requires_grad_()
    y = ek.alpha_dropout(x, 0.2, True)
    y.sum().backward()
    gain, offset, dropped_value = compute_alpha_dropout_constants(0.2)
    keep_mask = (x.grad != 0).numpy()
    exact = np.where(keep_mask, gain * x.detach().double().numpy() + offset, dropped_value)
    assert y.dtype == x.dtype
    # Where gain·x cancels the offset, the rounding error of float32 dominates.
    assert ulp_error(y.detach().double(), exact, dtype)[abs(exact) > 0.02].max() <= 0.51
    assert ulp_error(x.grad.double(), gain * keep_mask, dtype).max() <= 0.51


@pytest.mark.parametrize("dropout", DROPOUTS)
@pytest.mark.parametrize(("mean", "var"), [(0.0, 1.0), (-0.1, 2.0)])
def test_dropout_preserves_the_fixed_point(dropout, mean, var):
    x = mean + math.sqrt(var) * torch.randn(500, 500, 2, dtype=torch.float64)
    y = dropout(x, 0.3, True, mean=mean, var=var)
    assert y.dtype == x.dtype
    assert (y.mean().item(), y.var().item()) == pytest.approx((mean, var), abs=0.015)


def test_feature_dropout_drops_entire_feature_maps():
    y = ek.feature_alpha_dropout(torch.ones(20, 30, 4, 5), 0.5, True).flatten(2)
    assert (y == y[..., :1]).all()
    assert len(y[0].unique()) == len(y[:, 0].unique()) == 2
    assert ek.feature_alpha_dropout(torch.ones(2, 3, 0), 0.5, True).shape == (2, 3, 0)


@pytest.mark.parametrize("dropout", DROPOUTS)
def test_dropout_in_place(dropout):
    x = torch.randn(8, 8)
    expected = compute_value_and_gradients(wrap_in_module(lambda t: dropout(t, 0.5, True)), x)
    actual = compute_value_and_gradients(wrap_in_module(lambda t: dropout(t, 0.5, True, True)), x)
    assert_close(actual, expected)
    assert dropout(x, 0.5, True, True) is x


def wrap_in_module(function):
    module = nn.Module()
    module.forward = function
    return module


@pytest.mark.parametrize("dropout", DROPOUTS)
def test_dropout_compiles_without_a_graph_break(dropout):
    torch.compiler.reset()

    def function(x, p, var):
        return dropout(x, p, True, var=var)

    compiled, x = torch.compile(function, backend="aot_eager", fullgraph=True), torch.ones(99, 99)
    for p, var in [(0.25, 1.0), (0.5, 2.0), (1.0, 3.0)]:
        y = compiled(x, p, var)
        gain, offset, dropped_value = compute_alpha_dropout_constants(p, var=var)
        is_dropped = y == dropped_value
        assert is_dropped.float().mean() == pytest.approx(p, abs=0.02)
        assert_close(y, torch.where(is_dropped, dropped_value, gain + offset))


def test_dropout_module_follows_its_mode_and_rate():
    module, x = ek.AlphaDropout(0.5, var=2.0), torch.ones(100, 100)
    for call in (module, torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)):
        for module.p in (0.5, 0.1):
            dropped_value = compute_alpha_dropout_constants(module.p, var=2.0)[2]
            assert (call(x) == dropped_value).float().mean() == pytest.approx(module.p, abs=0.02)
    assert module.eval()(x) is x


@pytest.mark.parametrize("var", [1.0, 2.0])
@pytest.mark.parametrize("is_batched", [False, True])
def test_dropout_under_vmap_draws_for_each_sample(var, is_batched):
    def apply_dropout(row):
        return ek.alpha_dropout(row if is_batched else torch.ones(64), 0.5, True, var=var)

    first, second = torch.vmap(apply_dropout, randomness="different")(torch.ones(2, 64))
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ek.alpha_dropout(torch.ones(2), 1.5), ValueError, "between 0 and 1, got 1.5"),
        (lambda: ek.AlphaDropout(-0.1), ValueError, "between 0 and 1, got -0.1"),
        (lambda: ek.AlphaDropout(alpha=2.0), ValueError, "both alpha and scale"),
        (lambda: ek.alpha_dropout(torch.ones(2).long(), 0.5, True), TypeError, "torch.int64"),
        (lambda: ek.feature_alpha_dropout(torch.ones(2), 0.5, True), ValueError, "channel"),
        (lambda: ek.BiasELU(2, math.nan), ValueError, "alpha must be finite"),
        (lambda: ek.SELU(scale=math.inf), ValueError, "scale must be finite"),
        (lambda: ek.SelfNormalizingMLP(2, [], 2, dropout=2), ValueError, "between 0 and 1"),
    ],
)
def test_invalid_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("dropout", "mean", "var"), [(0.0, 0.0, 1.0), (0.1, 0.0, 1.0), (0.1, 0.0, 2.0), (0.1, 0.5, 1.0)]
)
def test_mean_and_variance_hold_through_32_layers(dropout, mean, var):
    model = ek.SelfNormalizingMLP(384, [384] * 32, 1, dropout=dropout, mean=mean, var=var)
    moments = []
    for layer in model.layers[2::3]:
        layer.register_forward_hook(lambda _, __, y: moments.append((y.mean(), y.var())))
    with torch.no_grad():
        model(mean + math.sqrt(var) * torch.randn(256, 384))
    means, variances = torch.tensor(moments).T
    assert len(moments) == 32
    assert (means - mean).abs().max() < 0.1 * math.sqrt(var)
    assert (variances / var - 1).abs().max() < 0.15


def test_train_save_and_restore():
    def create_module():
        return nn.Sequential(
            nn.Linear(2, 16, bias=False),
            ek.BiasELU(16, learn_alpha=True),
            nn.Linear(16, 16),
            ek.PELU(),
            nn.Linear(16, 16),
            ek.PReLU(16),
            ek.SelfNormalizingMLP(16, [16], 2, dropout=0.05),
        )

    x = torch.randn(512, 2)
    labels = (x[:, 0] * x[:, 1] > 0).long()
    model = create_module()
    initial_state = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
    assert (model.eval()(x).argmax(1) == labels).float().mean() > 0.95
    assert not any(
        torch.equal(initial_state[key], value) for key, value in model.state_dict().items()
    )

    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    restored = create_module().eval()
    restored.load_state_dict(torch.load(file))
    assert torch.equal(restored(x), model(x))
