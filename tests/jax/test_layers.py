"""Alpha dropout in JAX, and the Linen, NNX and Haiku layers."""

import pickle
import subprocess
import sys
from functools import partial
from importlib import import_module

import numpy as np
import pytest

from elukit import reference, selu_parameters
from elukit.contract import ulp_error
from elukit.self_normalizing import compute_alpha_dropout_constants

jax = pytest.importorskip("jax")
jnp = jax.numpy

import elukit.jax as ej  # noqa: E402

X = np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
#: Whether the first two features have the same sign, which no linear model can learn.
LABELS = (X[:, 0] * X[:, 1] > 0).astype(np.int32)
key = jax.random.key


def import_layers(library):
    """Return the library's module, and elukit's layers for it."""
    framework = pytest.importorskip("haiku" if library == "haiku" else f"flax.{library}")
    return framework, import_module(f"elukit.jax.{library}")


def build_layer(library, layer, x, *arguments, **options):
    """Return a layer's parameters and `apply(parameters, key, x)`, which runs it in training."""
    framework, elukit_layers = import_layers(library)
    create_module = partial(getattr(elukit_layers, layer), *arguments, **options)
    has_dropout = layer in ("AlphaDropout", "SelfNormalizingMLP")
    if library == "linen":
        model, mode = create_module(), {"deterministic": False} if has_dropout else {}
        variables = model.init(key(0), x, **mode)
        return variables, lambda p, k, x: model.apply(p, x, rngs={"dropout": k}, **mode)
    if library == "haiku":
        model = framework.transform(
            lambda x: create_module()(x, **({"is_training": True} if has_dropout else {}))
        )
        return model.init(key(0), x), model.apply
    if layer == "SelfNormalizingMLP":
        model = elukit_layers.SelfNormalizingMLP(
            x.shape[-1], *arguments, **options, rngs=framework.Rngs(0)
        )
    else:
        model = (
            create_module(x.shape[options.get("axis", -1)])
            if layer == "BiasELU"
            else create_module()
        )
    graph, parameters, rest = framework.split(model, framework.Param, ...)

    def apply(p, k, x):
        return framework.merge(graph, p, rest)(
            x, **({"rngs": framework.Rngs(k)} if has_dropout else {})
        )

    return parameters, apply


def replace_leaves(tree, *leaves):
    return jax.tree.unflatten(jax.tree.structure(tree), [jnp.asarray(leaf) for leaf in leaves])


@pytest.fixture(params=["linen", "nnx", "haiku"])
def library(request):
    return request.param


@pytest.fixture
def strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def test_imports_are_lazy_and_a_missing_extra_is_named():
    code = """
import importlib, sys
import elukit.jax
assert not {"flax", "haiku", "torch"} & set(sys.modules)
sys.modules.update(flax=None, haiku=None)
for name in ("linen", "nnx", "haiku"):
    try:
        exec(f"from elukit.jax import {name}")
    except ImportError as error:
        print(error)
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    for line, extra in zip(lines, ["flax", "flax", "haiku"], strict=True):
        assert f"elukit's '{extra}' extra" in line


# The dropout function


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_dropout_keeps_the_dtype_and_rounds_once(dtype, strict):
    gain, offset, dropped = compute_alpha_dropout_constants(0.3)
    with jax.enable_x64(dtype == "float64"):
        x = jnp.asarray(np.abs(X), dtype)  # Positive, so that gain·x + offset does not cancel.
        y, derivative = jax.jvp(
            lambda x: ej.alpha_dropout(key(0), x, 0.3), (x,), (jnp.ones_like(x),)
        )
    assert y.dtype == derivative.dtype == dtype
    kept = np.asarray(derivative) != 0
    assert kept.mean() == pytest.approx(0.7, abs=0.06)
    exact = np.where(kept, gain * np.asarray(x, np.float64) + offset, dropped)
    assert ulp_error(y, exact, dtype).max() <= (0.51 if dtype.endswith("16") else 2)
    assert ulp_error(derivative, kept * gain, dtype).max() <= 0.51


@pytest.mark.parametrize(("mean", "var"), [(0.0, 1.0), (-0.1, 2.0)])
def test_dropout_keeps_a_fixed_point(mean, var):
    x = np.random.default_rng(0).normal(mean, var**0.5, 200_000)
    y = np.asarray(ej.alpha_dropout(key(0), x, 0.4, mean=mean, var=var))
    assert (y.mean(), y.var()) == pytest.approx((mean, var), abs=0.02)
    alpha, scale = selu_parameters(mean, var)
    # A saturated unit has the same output whether or not it is dropped.
    x = np.full(x.shape, -alpha * scale)
    assert np.ptp(np.asarray(ej.alpha_dropout(key(0), x, 0.4, mean=mean, var=var))) < 1e-6


def test_dropout_at_rates_0_and_1():
    x = np.float32([-np.inf, -0.0, 1.5, np.nan])
    assert np.asarray(ej.alpha_dropout(key(0), x, 0)).tobytes() == x.tobytes()
    assert ej.alpha_dropout(key(0), x, 1.0, mean=0.25).tolist() == [0.25] * 4
    assert jax.grad(lambda x: ej.alpha_dropout(key(0), x, 1.0).sum())(x).tolist() == [0] * 4


def test_dropout_follows_its_key():
    f = partial(ej.alpha_dropout, x=X, rate=0.5)
    np.testing.assert_array_equal(f(key(1)), f(jax.random.PRNGKey(1)))
    batched = jax.vmap(f)(jax.vmap(key)(np.arange(2)))
    np.testing.assert_array_equal(batched[1], f(key(1)))
    assert (batched[0] != batched[1]).any()


def test_dropout_shares_its_mask_along_broadcast_dims(strict):
    y = np.asarray(ej.alpha_dropout(key(0), np.ones((4, 5, 6, 7)), 0.5, broadcast_dims=(1, -2)))
    assert not np.ptp(y, axis=(1, 2)).any()
    assert np.ptp(y, axis=0).any()
    assert np.ptp(y, axis=3).any()


@pytest.mark.parametrize("rate", [0, 0.5])
@pytest.mark.parametrize("x", [2, np.arange(3), np.ones((0, 2))])
def test_dropout_takes_integers_scalars_and_empty_arrays(x, rate):
    y = ej.alpha_dropout(key(0), x, rate)
    assert (y.shape, y.dtype) == (np.shape(x), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"rate": 1.5}, ValueError, "between 0 and 1, got 1.5"),
        ({"alpha": 1.0}, ValueError, "both alpha and scale"),
        ({"x": [1.0]}, TypeError, "x must be an array"),
        ({"broadcast_dims": (0, 2)}, IndexError, r"broadcast_dims\[1\]=2 is out of range"),
        ({"broadcast_dims": 0}, TypeError, "broadcast_dims must be a sequence"),
    ],
)
def test_dropout_refuses_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ej.alpha_dropout(key(0), **{"x": X, "rate": 0.1, **arguments})


def test_dropout_explains_a_traced_fixed_point():
    with pytest.raises(TypeError, match=r"var must be a Python number.*static"):
        jax.jit(ej.alpha_dropout)(key(0), X, 0.1, var=2.0)


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.9, 1.0])
def test_dropout_with_a_traced_rate_is_that_with_a_number(rate):
    drop = partial(ej.alpha_dropout, key(0), X, mean=0.25, var=2.0)
    np.testing.assert_allclose(jax.jit(drop)(rate), drop(rate), 1e-6, 1e-6)
    assert np.isfinite(jax.grad(lambda rate: drop(rate).sum())(rate))
    assert jax.jit(ej.alpha_dropout)(key(0), X.astype(jnp.bfloat16), rate).dtype == jnp.bfloat16


def test_dropout_takes_any_scalar_array_and_does_not_trigger_debug_nans():
    expected = ej.alpha_dropout(key(0), X, 0.5)
    for rate in (np.array(0.5), jnp.array(0.5), import_layers("nnx")[0].Variable(jnp.array(0.5))):
        with jax.debug_nans(True), jax.disable_jit():
            np.testing.assert_allclose(ej.alpha_dropout(key(0), X, rate), expected, 1e-6, 1e-6)


@pytest.mark.parametrize("library", ["linen", "haiku"])
def test_a_layer_takes_a_traced_rate(library):
    def run_network(rate):
        parameters, apply = build_layer(library, "SelfNormalizingMLP", X, [8, 8], dropout_rate=rate)
        return apply(parameters, key(1), X)

    np.testing.assert_allclose(jax.jit(run_network)(0.25), run_network(0.25), 1e-5, 1e-5)


def test_dropout_with_a_bad_array_rate():
    rates = jnp.array([-0.1, 0.5, 1.5])
    results = jax.vmap(lambda rate: ej.alpha_dropout(key(0), X, rate))(rates)
    assert np.isnan(results).mean((1, 2)).tolist() == [1, 0, 1]
    with pytest.raises(ValueError, match=r"rate must be a scalar, got shape \(3,\)"):
        ej.alpha_dropout(key(0), X, rates)


# Tests for all three libraries


@pytest.mark.parametrize(
    ("layer", "options", "name", "initial"),
    [
        ("BiasELU", {}, "elu", {"bias": 0}),
        ("BiasELU", {"alpha": 0.5, "learn_alpha": True}, "elu", {"alpha": 0.5, "bias": 0}),
        ("PELU", {"features": 8, "b_init": 2}, "pelu", {"a": 1, "b": 2}),
        ("PReLU", {"features": 8, "negative_slope_init": 0.25}, "prelu", {"weight": 0.25}),
    ],
)
def test_layers_match_the_reference(library, layer, options, name, initial, strict):
    parameters, apply = build_layer(library, layer, X.T, axis=0, **options)
    assert [p.tolist() for p in jax.tree.leaves(parameters)] == [[v] * 8 for v in initial.values()]
    values = {k: v + np.arange(8, dtype=np.float32) / 8 for k, v in initial.items()}
    parameters = replace_leaves(parameters, *values.values())
    y, pullback = jax.vjp(lambda p: apply(p, key(0), X.T), parameters)

    exact = reference.evaluate(name, X + values.pop("bias", 0), **values)
    assert ulp_error(y.T, exact.value, "float32").max() <= 4
    for k, gradient in zip(initial, jax.tree.leaves(pullback(jnp.ones_like(y))), strict=True):
        terms = exact.derivative if k == "bias" else exact.gradients[k]
        assert (np.abs(gradient - terms.sum(0)) <= 2e-6 * np.abs(terms).sum(0)).all()


@pytest.mark.parametrize("layer", ["BiasELU", "PELU", "PReLU"])
def test_layers_keep_half_precision_and_promote_integers(library, layer, strict):
    for x, dtype in [(X.astype(jnp.bfloat16), jnp.bfloat16), (X.astype(np.int32), np.float32)]:
        parameters, apply = build_layer(library, layer, x)
        assert jax.eval_shape(apply, parameters, key(0), x).dtype == dtype
        stored = dtype if library == "haiku" else np.float32
        assert all(p.dtype == stored for p in jax.tree.leaves(parameters))


@pytest.mark.parametrize("library", ["linen", "nnx"])
@pytest.mark.parametrize("layer", ["BiasELU", "PELU", "PReLU", "SelfNormalizingMLP"])
def test_flax_dtype_and_param_dtype(library, layer):
    arguments = [[8, 8]] if layer == "SelfNormalizingMLP" else []
    parameters, apply = build_layer(
        library, layer, X, *arguments, dtype=jnp.bfloat16, param_dtype=jnp.float16
    )
    assert jax.eval_shape(apply, parameters, key(0), X).dtype == jnp.bfloat16
    assert {p.dtype.name for p in jax.tree.leaves(parameters)} == {"float16"}


def test_pelu_is_reflected_at_the_floor_and_recovers(library):
    parameters, apply = build_layer(library, "PELU", X)
    target = ej.pelu(X, 1.0, 1.0)
    np.testing.assert_array_equal(apply(parameters, key(0), X), target)
    for below_floor in (np.float32([-1e9, 0.0]), np.float16([-3, 0.1])):
        reflected = ej.pelu(X, *jnp.asarray(np.float32(0.2) - below_floor.astype(np.float32)))
        np.testing.assert_array_equal(
            apply(replace_leaves(parameters, *below_floor), key(0), X), reflected
        )

    def compute_loss(values, target):
        return jnp.mean((apply(replace_leaves(parameters, *values), key(0), X) - target) ** 2)

    step = jax.jit(lambda v, target: v - 0.02 * jnp.sign(jax.grad(compute_loss)(v, target)))
    values = jnp.ones(2)
    for _ in range(600):
        values = step(values, 0 * target)
    assert values[0] == pytest.approx(0.1, abs=0.03)
    before = compute_loss(values, target)
    for _ in range(100):
        values = step(values, target)
    assert abs(values[0] - 0.1) > 0.8
    assert compute_loss(values, target) < before


@pytest.mark.parametrize("layer", ["PELU", "PReLU"])
def test_one_channel_does_not_broadcast_to_the_features(library, layer):
    x = np.ones((2, 1), np.float32)
    with pytest.raises(ValueError, match=r"shape \(5,\), but x of shape \(2, 1\)"):
        parameters, apply = build_layer(library, layer, x, features=5)
        apply(parameters, key(0), x)


@pytest.mark.parametrize("name", ["linen", "haiku"])
def test_a_feature_count_is_not_taken_for_alpha(name):
    with pytest.raises(TypeError):
        build_layer(name, "BiasELU", X, 16)


def test_dropout_layers_forward_their_options(library):
    options = {"broadcast_dims": (0,), "mean": 0.1, "var": 2.0, "alpha": 2.0, "scale": 1.5}
    x = np.ones((4, 64), np.float32)
    parameters, apply = build_layer(library, "AlphaDropout", x, 0.5, **options)
    y = np.asarray(apply(parameters, key(1), x))
    np.testing.assert_array_equal(
        np.unique(y), np.unique(ej.alpha_dropout(key(0), x, 0.5, **options))
    )
    assert (y == y[0]).all()
    assert (y == apply(parameters, key(1), x)).all()
    assert (y != apply(parameters, key(2), x)).any()


@pytest.mark.parametrize(
    ("rate", "mean", "var"), [(0, 0, 1), (0.1, 0, 1), (0.1, -0.1, 2), (0, 0.5, 1)]
)
def test_mean_and_variance_hold_through_32_layers(library, rate, mean, var):
    x = np.random.default_rng(1).normal(mean, var**0.5, (256, 256)).astype(np.float32)
    parameters, apply = build_layer(
        library,
        "SelfNormalizingMLP",
        x,
        [256] * 32,
        dropout_rate=rate,
        activate_final=True,
        mean=mean,
        var=var,
    )
    y = np.asarray(apply(parameters, key(1), x))
    assert y.mean() == pytest.approx(mean, abs=0.05)
    assert y.var() == pytest.approx(var, rel=0.1)
    assert (y != apply(parameters, key(2), x)).any() == (rate > 0)
    weights = np.array([p for p in jax.tree.leaves(parameters) if p.ndim == 2])
    assert weights.shape == (32, 256, 256)
    assert weights.var() == pytest.approx(1 / 256, rel=0.01)


def test_the_last_layer_of_an_mlp_is_linear(library):
    parameters, apply = build_layer(library, "SelfNormalizingMLP", X, [8], dropout_rate=0.5)
    _, weight = jax.tree.leaves(parameters)
    np.testing.assert_array_equal(apply(parameters, key(0), X), jnp.dot(X, weight))


@pytest.mark.parametrize(
    ("layer", "arguments", "options", "error", "message"),
    [
        ("BiasELU", [], {"alpha": np.nan}, ValueError, "alpha must be finite"),
        ("PELU", [], {"features": 0}, ValueError, "features must be positive"),
        ("PELU", [], {"b_init": 0.05}, ValueError, "b_init must be at least 0.1"),
        ("PReLU", [], {"features": 2.5}, TypeError, "features must be an integer"),
        ("PReLU", [], {"features": 3}, ValueError, r"has shape \(3,\).*\(64, 8\)"),
        ("AlphaDropout", [2.0], {}, ValueError, "between 0 and 1"),
        ("SelfNormalizingMLP", [[]], {}, ValueError, "at least one layer"),
        ("SelfNormalizingMLP", [8], {}, TypeError, "sequence of layer sizes"),
        ("SelfNormalizingMLP", [[8, -1]], {}, ValueError, r"\[1\] must be positive"),
        ("SelfNormalizingMLP", [[8]], {"dropout_rate": -1}, ValueError, "between 0 and 1"),
    ],
)
def test_layers_refuse_bad_arguments(library, layer, arguments, options, error, message):
    with pytest.raises(error, match=message):
        parameters, apply = build_layer(library, layer, X, *arguments, **options)
        apply(parameters, key(0), X)


# Library-specific tests


def cross_entropy(logits):
    return -jax.nn.log_softmax(logits)[np.arange(len(LABELS)), LABELS].mean()


def train(parameters, apply):
    """Return the parameters after some steps of Adam on `apply(parameters, key)`."""
    optax = pytest.importorskip("optax")
    optimizer = optax.adam(0.01)

    @jax.jit
    def step(p, state, seed):
        updates, state = optimizer.update(
            jax.grad(lambda p: cross_entropy(apply(p, key(seed))))(p), state
        )
        return optax.apply_updates(p, updates), state

    state = jax.jit(optimizer.init)(parameters)
    for seed in range(150):
        parameters, state = step(parameters, state, seed)
    return parameters


def assert_learned(before, after, logits):
    assert (np.argmax(logits, 1) == LABELS).mean() > 0.95
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        assert np.any(np.asarray(old) != np.asarray(new))


def test_linen_trains_saves_and_restores(tmp_path):
    nn, linen = import_layers("linen")
    serialization = import_module("flax.serialization")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = linen.BiasELU(learn_alpha=True)(nn.Dense(8, use_bias=False)(x), residual=x)
            x = linen.PReLU(features=8)(linen.PELU()(x))
            x = linen.AlphaDropout(0.02)(x, deterministic=not train)
            return linen.SelfNormalizingMLP([8, 8, 2], 0.02)(x, deterministic=not train)

    model = Model()
    initial = model.init(key(0), X, False)
    trained = train(initial, lambda p, k: model.apply(p, X, True, rngs={"dropout": k}))
    logits = model.apply(trained, X, False)
    assert_learned(initial, trained, logits)
    (tmp_path / "model").write_bytes(serialization.to_bytes(trained))
    restored = serialization.from_bytes(initial, (tmp_path / "model").read_bytes())
    np.testing.assert_array_equal(model.apply(restored, X, False), logits)


def test_nnx_trains_saves_and_restores(tmp_path):
    nnx, elukit_layers = import_layers("nnx")
    optax, serialization = pytest.importorskip("optax"), import_module("flax.serialization")

    def create_module(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(
            nnx.Linear(8, 8, use_bias=False, rngs=rngs),
            elukit_layers.BiasELU(8, learn_alpha=True),
            elukit_layers.PELU(),
            elukit_layers.PReLU(features=8),
            elukit_layers.AlphaDropout(0.02, rngs=rngs),
            elukit_layers.SelfNormalizingMLP(8, [8, 8, 2], dropout_rate=0.02, rngs=rngs),
        )

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: cross_entropy(model(X)))(model))

    model = create_module(0)
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for _ in range(150):
        step(model, optimizer)
    assert (model(X) != model(X)).any()
    model.eval()
    assert_learned(nnx.state(create_module(0), nnx.Param), nnx.state(model, nnx.Param), model(X))

    path, fresh = tmp_path / "model", create_module(1)
    path.write_bytes(serialization.to_bytes(nnx.to_pure_dict(nnx.state(model, nnx.Param))))
    template = nnx.to_pure_dict(nnx.state(fresh, nnx.Param))
    nnx.update(fresh, jax.device_put(serialization.from_bytes(template, path.read_bytes())))
    np.testing.assert_array_equal(nnx.view(fresh, deterministic=True)(X), model(X))


def test_haiku_trains_saves_and_restores(tmp_path):
    hk, haiku = import_layers("haiku")

    @hk.transform
    def model(x, is_training):
        x = haiku.BiasELU(learn_alpha=True)(hk.Linear(8, with_bias=False)(x), residual=x)
        x = haiku.AlphaDropout(0.02)(haiku.PReLU(features=8)(haiku.PELU()(x)), is_training)
        return haiku.SelfNormalizingMLP([8, 8, 2], dropout_rate=0.02)(x, is_training)

    initial = model.init(key(0), X, False)
    assert {"bias_elu", "pelu", "prelu", "self_normalizing_mlp/~/linear_2"} < set(initial)
    trained = train(initial, lambda p, k: model.apply(p, k, X, True))
    logits = model.apply(trained, None, X, False)
    assert_learned(initial, trained, logits)
    (tmp_path / "model").write_bytes(pickle.dumps(jax.device_get(trained)))
    restored = pickle.loads((tmp_path / "model").read_bytes())
    np.testing.assert_array_equal(model.apply(restored, None, X, False), logits)


def test_linen_prelu_loads_the_native_checkpoint():
    nn, linen = import_layers("linen")
    baseline = nn.PReLU(negative_slope_init=0.3)
    variables = baseline.init(key(0), X)
    np.testing.assert_array_equal(linen.PReLU().apply(variables, X), baseline.apply(variables, X))
    defaults = linen.PReLU().init(key(0), X), nn.PReLU().init(key(0), X)
    assert jax.tree.all(jax.tree.map(np.array_equal, *defaults))


def test_nnx_prelu_loads_the_native_checkpoint():
    nnx, elukit_layers = import_layers("nnx")
    baseline, layer = nnx.PReLU(0.3), elukit_layers.PReLU()
    assert layer.negative_slope[...] == nnx.PReLU().negative_slope[...]
    nnx.update(layer, nnx.state(baseline))
    np.testing.assert_array_equal(layer(X), baseline(X))


def test_linen_dropout_modes_and_rng_streams():
    _, linen = import_layers("linen")
    layer = linen.AlphaDropout(0.5, rng_collection="noise")
    np.testing.assert_array_equal(layer.apply({}, X, deterministic=True), X)
    np.testing.assert_array_equal(linen.AlphaDropout(0.0, deterministic=False).apply({}, X), X)
    assert (layer.apply({}, X, False, rngs={"noise": key(0)}) != X).all()
    np.testing.assert_array_equal(
        layer.apply({}, X, False, key(3)), ej.alpha_dropout(key(3), X, 0.5)
    )
    with pytest.raises(ValueError, match="deterministic"):
        linen.SelfNormalizingMLP([8, 8], 0.1).init(key(0), X)
    assert "rate = 0.5" in repr(layer)


def test_nnx_dropout_modes_and_rng_streams():
    nnx, elukit_layers = import_layers("nnx")
    layer = elukit_layers.AlphaDropout(0.5, rng_collection="noise")
    np.testing.assert_array_equal(layer(X, deterministic=True), X)
    np.testing.assert_array_equal(layer(X, rngs=key(3)), ej.alpha_dropout(key(3), X, 0.5))
    np.testing.assert_array_equal(
        layer(X, rngs=nnx.Rngs(noise=1)), layer(X, rngs=nnx.Rngs(1).default)
    )
    with pytest.raises(ValueError, match="give `rngs`"):
        layer(X)
    with pytest.raises(ValueError, match="give `deterministic`"):
        elukit_layers.AlphaDropout(0.5, deterministic=None)(X)
    assert "AlphaDropout" in repr(layer)
    assert "0.5" in repr(layer)


def test_nnx_bias_init_needs_rngs():
    nnx, elukit_layers = import_layers("nnx")
    init = jax.nn.initializers.normal()
    assert elukit_layers.BiasELU(8, bias_init=init, rngs=nnx.Rngs(0)).bias[...].all()
    with pytest.raises(ValueError, match="needs rngs"):
        elukit_layers.BiasELU(8, bias_init=init)


def test_haiku_modes_policies_and_repr():
    hk, haiku = import_layers("haiku")
    jmp = import_module("jmp")

    def forward(x):
        assert repr(haiku.PELU(8, axis=1)) == "PELU(features=8, axis=1)"
        with pytest.raises(ValueError, match="needs is_training"):
            haiku.SelfNormalizingMLP([8, 8], dropout_rate=0.1)(x)
        policy = jmp.get_policy("params=float32,compute=bfloat16,output=bfloat16")
        with hk.mixed_precision.push_policy(haiku.BiasELU, policy):
            assert haiku.BiasELU()(x).dtype == jnp.bfloat16

    assert hk.transform(forward).init(key(0), X)["bias_elu"]["b"].dtype == np.float32


def test_xielu_stores_and_computes_what_transformers_does(library, strict):
    parameters, apply = build_layer(library, "XIELU", X)
    stored_n, stored_p = jax.tree.leaves(parameters)
    np.testing.assert_allclose([stored_p, stored_n], np.log(np.expm1([[0.8], [0.3]])), 1e-6)
    exact = reference.evaluate("xielu", X, alpha_p=0.8, alpha_n=0.8)
    np.testing.assert_allclose(apply(parameters, key(0), X), exact.value, 1e-5, 1e-6)
    actual = jax.tree.leaves(jax.grad(lambda p: apply(p, key(0), X).sum())(parameters))
    sums = [[exact.gradients[name].sum()] for name in ("alpha_n", "alpha_p")]
    np.testing.assert_allclose(actual, sums * -np.expm1([[-0.3], [-0.8]]), 1e-5)
    assert apply(parameters, key(0), jnp.asarray(X, jnp.bfloat16)).dtype == jnp.bfloat16
