"""The activations outside the ELU family, and user-defined ones, as functions and layers."""

import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import TRANSFORMS, compute_gradients, create_leaves
from defined import isru, lrelu
from dispatch_overrides import record_kernel_calls
from torch import nn
from torch.testing import assert_close

import elukit
import elukit.torch as ek
from elukit import elementary as e


def native_lrelu(z):
    return (2**0.5 * F.leaky_relu(z, 0.2)).clamp(-1, 1)


def native_xielu(z):
    return torch.where(z > 0, 0.8 * z * z, 1.1 * (z.clamp(max=-1e-6).expm1() - z)) + z / 2


#: Each elukit function, and its baseline in native operators.
PAIRS = {
    **{name: (getattr(ek, name), getattr(F, name)) for name in ("relu", "silu", "mish", "gelu")},
    "sigmoid": (ek.sigmoid, torch.sigmoid),
    "tanh": (ek.tanh, torch.tanh),
    "softplus": tuple(partial(f, beta=2, threshold=1) for f in (ek.softplus, F.softplus)),
    "gelu tanh": tuple(partial(f, approximate="tanh") for f in (ek.gelu, F.gelu)),
    "xielu": (partial(ek.xielu, alpha_p=0.8, alpha_n=1.1), native_xielu),
    "lrelu": (partial(lrelu, clamp=1.0), native_lrelu),
}


#: Each derivative order is another kernel to compile, and the transforms treat them all alike.
SLOW_NAMES = ("gelu", "gelu tanh", "mish", "softplus", "tanh")


@pytest.mark.parametrize(
    ("activation", "baseline"),
    [
        pytest.param(*pair, id=name, marks=[pytest.mark.slow] * (name in SLOW_NAMES))
        for name, pair in PAIRS.items()
    ],
)
def test_every_transform_matches_the_baseline(activation, baseline, size):
    x, b, *_ = create_leaves()
    for name, transform in TRANSFORMS.items():
        actual = transform(lambda x, b: activation(x, bias=b))(x, b)
        assert_close(actual, transform(lambda x, b: baseline(x + b))(x, b), msg=name)


def test_compiled_exported_and_traced():
    """One graph holds every activation, each with its own slice of x and of b."""
    activations, baselines = zip(*PAIRS.values(), strict=True)

    class Layer(nn.Module):
        def forward(self, x, b):
            return torch.stack([f(x[index], bias=b[index]) for index, f in enumerate(activations)])

    def call_baselines(x, b):
        return torch.stack([f(x[index] + b[index]) for index, f in enumerate(baselines)])

    torch.compiler.reset()
    x = torch.randn(len(PAIRS), 2, 3, dtype=torch.float64, requires_grad=True)
    b = torch.randn(len(PAIRS), 3, dtype=torch.float64, requires_grad=True)
    expected = compute_gradients(call_baselines, x, b)
    exported = torch.export.export(Layer(), (x, b))
    assert "elukit" not in exported.graph_module.code
    for function in (
        torch.compile(Layer(), backend="aot_eager", fullgraph=True),
        exported.module(),
        pickle.loads(pickle.dumps(torch.fx.symbolic_trace(Layer()))),
    ):
        assert_close(compute_gradients(function, x, b), expected)
    grad = TRANSFORMS["grad"]
    compiled = torch.compile(grad(Layer()), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x.detach(), b.detach()), grad(call_baselines)(x, b))


@pytest.mark.parametrize("name", ["relu", "silu", "mish", "lrelu"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_in_place(name, has_bias, size):
    activation, baseline = PAIRS[name]

    def call(x, b):
        z = x * 1 if has_bias else x + b
        assert activation(z, inplace=True, bias=b if has_bias else None) is z
        return z

    x, b, *_ = create_leaves()
    assert_close(
        compute_gradients(call, x, b), compute_gradients(lambda x, b: baseline(x + b), x, b)
    )
    with torch.no_grad():
        assert_close(call(x, b), baseline(x + b))


def test_relu_saves_its_output_as_torchs_does(size):
    x, b, *_ = create_leaves()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t):
        y = ek.relu(x, bias=b)
    assert [t.data_ptr() for t in saved] == [y.data_ptr()]


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu"])
def test_a_small_call_uses_the_native_operator_only_without_requires_grad(name):
    x = torch.full((4,), 30.0, dtype=torch.float64, requires_grad=True)
    with record_kernel_calls() as calls:
        getattr(ek, name)(x.detach())
        assert not calls
        getattr(ek, name)(x)
        assert len(calls) == 1


def test_invalid_arguments():
    x = torch.ones(2)
    with pytest.raises(ValueError, match="approximate must be 'none' or 'tanh', got True"):
        ek.gelu(x, True)
    with pytest.raises(ValueError, match="beta must not be 0"):
        ek.softplus(x, 0)
    with pytest.raises(ValueError, match=r"^gelu: bias has shape \(3,\)"):
        ek.gelu(x, "tanh", bias=torch.ones(3))
    with pytest.raises(ValueError, match=r"^lrelu: gain has shape \(3,\)"):
        lrelu(x, gain=torch.ones(3))
    with pytest.raises(TypeError, match="axis is not an argument for a Tensor"):
        lrelu(x, axis=0)
    with pytest.raises(TypeError, match="cannot compile"):
        elukit.activation(lambda z: torch.exp(z))
    with pytest.raises(ValueError, match=r"alpha_n_init must be above beta=0\.5"):
        ek.XIELU(alpha_n_init=0.5)


def test_a_value_that_is_z_or_constant_still_gives_a_new_tensor(size):
    gate = elukit.activation(lambda z, is_enabled: e.where(is_enabled > 0, z, 0.0))
    x = torch.randn(3, requires_grad=True)
    for is_enabled in (1.0, 0.0):
        y = gate(x, is_enabled)
        assert y.data_ptr() != x.data_ptr()
        assert_close(
            (y, torch.autograd.grad(y.sum(), x)[0]), (is_enabled * x, torch.full((3,), is_enabled))
        )


@pytest.mark.parametrize(
    ("function", "z", "derivative"),
    [
        (lambda z, a: e.where(e.exp(z) < 6, e.exp(z), 6) * a, 100.0, 0.0),
        (lambda z, a: e.where(e.sqrt(z) > 1, e.sqrt(z), z) * a, -1.0, 2.0),
        (lambda z, a: e.maximum(z, 0) + a * e.minimum(e.expm1(z), 0), 100.0, 1.0),
        (lambda z, a: e.clip(e.exp(z), 0, a), 100.0, 0.0),
    ],
)
def test_autograd_gets_no_nan_from_a_branch_not_taken(function, z, derivative):
    """Under torch.func, a tensor parameter selects the traced decomposition."""
    grad = torch.func.grad(elukit.activation(function))
    assert grad(torch.tensor(z), torch.tensor(2.0)).item() == derivative


def test_a_small_call_under_torch_func_uses_the_explicit_derivative():
    assert torch.func.grad(isru)(torch.tensor(1e4)).item() == pytest.approx(1e-12, 1e-6, 0)


def test_a_small_call_under_torch_func_runs_a_kernel_only_if_autograd_is_inaccurate():
    with record_kernel_calls() as calls:
        torch.func.grad(lrelu)(torch.tensor(1.0))
    assert not calls
    naive_sigmoid = elukit.activation(lambda z: 1 / (1 + e.exp(-z)))
    assert torch.func.grad(naive_sigmoid)(torch.tensor(-400.0)).item() == 0


@pytest.mark.parametrize("a", [0.0, 0.5])
def test_tracers_take_a_negation_and_an_unused_division_by_zero(a):
    soft_exponential = elukit.activation(
        lambda z, a: e.where((a == 0) | ~(z != 0), z, e.expm1(a * z) * (1 / a))
    )

    class Layer(nn.Module):
        def forward(self, x):
            return soft_exponential(x, a)

    x = torch.tensor([-1.0, 0.0, 2.0])
    expected = torch.expm1(a * x) / a if a else x
    assert_close(torch.export.export(Layer(), (x,), strict=True).module()(x), expected)
    if hasattr(torch.jit, "trace"):
        assert_close(torch.jit.trace(Layer(), (x,))(x), expected)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh"])
def test_integer_inputs_match_the_baseline(name):
    activation, baseline = PAIRS[name]
    x = torch.tensor([-3, 0, 2**24 + 1])
    assert_close(activation(x), baseline(x), rtol=0, atol=0)


@pytest.mark.parametrize("threshold", [torch.inf, -torch.inf, 1e300])
def test_softplus_takes_an_infinite_threshold(threshold, size):
    x = torch.linspace(-30, 30, 61)
    assert_close(ek.softplus(x, 2, threshold), F.softplus(x.double(), 2, threshold).float())


def test_the_xielu_layer_shares_checkpoints_with_transformers():
    baseline = pytest.importorskip("transformers.activations").XIELUActivation(dtype=torch.float32)
    activation, x = ek.XIELU(), torch.randn(4, 8)
    assert_close(activation.state_dict(), baseline.state_dict())
    nn.init.constant_(baseline.alpha_n, 0.3)
    activation.load_state_dict(baseline.state_dict())
    results = [
        (y := m(x), torch.autograd.grad(y.sum(), [*m.parameters()])) for m in (activation, baseline)
    ]
    assert_close(*results)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.fused = ek.XIELU(), nn.Tanh()
            ek.fuse(self)

        def forward(self, x, w):
            y = ek.relu(x, bias=w) + ek.sigmoid(x) + ek.tanh(x) + ek.softplus(x, 2.0) + ek.silu(x)
            y = y + ek.mish(x) + ek.gelu(x, "tanh") + ek.xielu(x, w, w)
            return y + self.layer(x) + self.fused(x)

    model, file, inputs = Model(), io.BytesIO(), (torch.randn(3, 4), torch.rand(4))
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    assert_close(torch.jit.load(file)(*inputs), model(*inputs))


def test_a_stored_graph_resolves_an_activation_whose_formula_has_changed():
    stored, x = pickle.dumps(torch.fx.symbolic_trace(lambda x: lrelu(x))), torch.randn(3)
    digest = lrelu.activation.key.partition("@")[2].encode()
    assert digest in stored
    assert_close(pickle.loads(stored.replace(digest, b"0" * len(digest)))(x), lrelu(x))
