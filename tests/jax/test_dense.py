"""The dense layers and MLPs have the parameters and results of each library's native layers."""

from functools import partial, wraps
from importlib import import_module

import numpy as np
import pytest

jax = pytest.importorskip("jax")
jnp = jax.numpy

import elukit  # noqa: E402
import elukit.jax as ej  # noqa: E402

X = np.random.default_rng(0).normal(size=(2, 5, 8)).astype(np.float32)
KEY = jax.random.key(0)
each_library = pytest.mark.parametrize("library", ["linen", "nnx", "haiku"])


def create_network(library, variant, sizes, activation, x=X, final=False, bias=True, **options):
    """Return an MLP's parameters and `apply`.

    `variant` is "baseline" (native layers), "haiku" (`hk.nets.MLP`), or elukit's "dense" or "mlp".
    """
    framework = pytest.importorskip("haiku" if library == "haiku" else f"flax.{library}")
    elukit_layers = import_module(f"elukit.jax.{library}")
    options["with_bias" if library == "haiku" else "use_bias"] = bias
    mlp_options = {"activation": activation, "activate_final": final}
    name = "Dense" if library == "linen" else "Linear"

    def is_active(index):
        return final or index < len(sizes) - 1

    def create_layer(index, *shape, **extra_options):
        if variant == "dense" and is_active(index):
            return getattr(elukit_layers, name)(
                *shape, activation=activation, **options, **extra_options
            )
        return getattr(framework, name)(*shape, **options, **extra_options)

    def run_layers(layers, x):
        for index, layer in enumerate(layers):
            x = activation(layer(x)) if variant == "baseline" and is_active(index) else layer(x)
        return x

    def run_compact(x):
        return run_layers([create_layer(index, n) for index, n in enumerate(sizes)], x)

    if library == "haiku":
        mlp = {"mlp": elukit_layers.MLP, "haiku": framework.nets.MLP}.get(variant)
        model = framework.transform(
            lambda x: mlp(sizes, **mlp_options, **options)(x) if mlp else run_compact(x)
        )
        return model.init(KEY, x), lambda p, x: model.apply(p, None, x)
    if library == "linen":
        custom_class = type(
            "Custom",
            (framework.Module,),
            {"__call__": framework.compact(lambda _, x: run_compact(x))},
        )
        model = (
            elukit_layers.MLP(sizes, **mlp_options, **options)
            if variant == "mlp"
            else custom_class()
        )
        return model.init(KEY, x), model.apply
    rngs, fan_ins = framework.Rngs(0), [x.shape[-1], *sizes]
    if variant == "mlp":
        model = elukit_layers.MLP(fan_ins[0], sizes, **mlp_options, **options, rngs=rngs)
    else:
        model = type(
            "Custom", (framework.Module,), {"__call__": lambda self, x: run_layers(self.layers, x)}
        )()
        model.layers = framework.List(
            [create_layer(i, fan_ins[i], n, rngs=rngs) for i, n in enumerate(sizes)]
        )
    graph, state = framework.split(model)
    return state, lambda p, x: framework.merge(graph, p)(x)


def create_network_pair(library, variant, sizes, baseline_activation, activation, **options):
    baseline_variant = "haiku" if (library, variant) == ("haiku", "mlp") else "baseline"
    baseline = create_network(library, baseline_variant, sizes, baseline_activation, **options)
    return baseline, create_network(library, variant, sizes, activation, **options)


def create_gradient_function(apply):
    return jax.jit(jax.grad(lambda p, x: jnp.sin(apply(p, x)).sum()))


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float32(a), np.float32(b), tolerance, tolerance)


@each_library
@pytest.mark.parametrize("variant", ["dense", "mlp"])
@pytest.mark.parametrize(
    "options", [{}, {"final": True, "bias": False}], ids=["default", "final-no-bias"]
)
def test_a_baseline_checkpoint_gives_the_baseline_results(library, variant, options):
    (saved, baseline), (initial, apply_elukit) = create_network_pair(
        library, variant, [6, 7, 3], jax.nn.elu, ej.elu, **options
    )
    assert_close(initial, saved, 1e-7)
    trained = jax.tree.map(lambda p: p + 0.1, saved)
    assert_close(apply_elukit(trained, X), baseline(trained, X))
    assert_close(
        create_gradient_function(apply_elukit)(trained, X),
        create_gradient_function(baseline)(trained, X),
    )


@pytest.mark.parametrize("library", ["linen", "nnx"])
def test_the_result_has_the_layers_dtype(library):
    (saved, baseline), (_, apply_elukit) = create_network_pair(
        library, "mlp", [6, 3], jax.nn.elu, ej.elu, dtype=jnp.bfloat16
    )
    assert_close(apply_elukit(saved, X), baseline(saved, X), 0.02)


def test_forward_mode_batches_and_second_derivatives():
    activations = (partial(module.celu, alpha=0.5) for module in (jax.nn, ej))
    (saved, baseline), (_, apply_elukit) = create_network_pair("linen", "mlp", [6, 1], *activations)
    assert_close(
        *(jax.vmap(jax.hessian(f, 1), (None, 0))(saved, X[0]) for f in (apply_elukit, baseline))
    )


def test_an_activation_may_have_parameters_and_dropout_matches_haiku():
    hk = pytest.importorskip("haiku")
    from elukit.jax import haiku

    def init_and_apply(mlp, *dropout):
        model = hk.transform(lambda x: mlp([6, 7, 3], activation=haiku.PReLU(0.3))(x, *dropout))
        parameters = model.init(KEY, X)
        return parameters, model.apply(parameters, KEY, X)

    with jax.checking_leaks():
        assert_close(init_and_apply(haiku.MLP), init_and_apply(hk.nets.MLP))
    assert_close(init_and_apply(haiku.MLP, 0.5, KEY), init_and_apply(hk.nets.MLP, 0.5, KEY))


@pytest.mark.parametrize("library", ["linen", "haiku"])
def test_an_activation_may_change_the_width(library):
    (saved, baseline), (_, apply_elukit) = create_network_pair(
        library, "mlp", [6, 4, 3], jax.nn.glu, jax.nn.glu
    )
    assert_close(apply_elukit(saved, X), baseline(saved, X))


def test_an_nnx_linear_subclass_is_called():
    nnx = pytest.importorskip("flax.nnx")
    from elukit.jax.nnx import MLP

    model = MLP(8, [6, 3], rngs=nnx.Rngs(0))
    ones = jax.nn.initializers.ones
    model.layers[0] = nnx.LoRALinear(8, 6, lora_rank=2, b_initializer=ones, rngs=nnx.Rngs(1))
    assert_close(model(X), model.layers[1](ej.elu(model.layers[0](X))))


@pytest.mark.parametrize("library", ["linen", "haiku"])
def test_method_interceptors_apply_to_each_layer(library):
    (saved, baseline), (_, apply_elukit) = create_network_pair(
        library, "mlp", [6, 3], ej.elu, ej.elu
    )
    framework = import_module("haiku" if library == "haiku" else "flax.linen")
    layer_class = framework.Linear if library == "haiku" else framework.Dense

    def add_one(method, arguments, keywords, context):
        y = method(*arguments, **keywords)
        is_layer = type(context.module) is layer_class and context.method_name == "__call__"
        return y + 1 if is_layer else y

    with framework.intercept_methods(add_one):
        actual, expected = apply_elukit(saved, X), baseline(saved, X)
    assert_close(actual, expected)
    assert abs(actual - apply_elukit(saved, X)).max() > 0.1


def test_a_haiku_custom_getter_receives_the_linear_layer():
    hk = pytest.importorskip("haiku")
    from elukit.jax import haiku

    def double(next_getter, value, context):
        return next_getter(2 * value if isinstance(context.module, hk.Linear) else value)

    def run_mlp(mlp_class):
        with hk.custom_getter(double):
            return mlp_class([6, 3], activation=ej.elu)(X)

    model = hk.transform(run_mlp)
    saved = model.init(KEY, hk.nets.MLP)
    assert_close(model.apply(saved, None, haiku.MLP), model.apply(saved, None, hk.nets.MLP))


def test_nnx_captures_the_output_of_each_layer():
    nnx = pytest.importorskip("flax.nnx")
    from elukit.jax.nnx import MLP

    model = MLP(8, [6, 3], rngs=nnx.Rngs(0))
    _, captured = nnx.capture(model, nnx.Intermediate, method_outputs=nnx.Intermediate)(X)
    assert sorted(y.shape[-1] for y in jax.tree.leaves(captured)) == [3, 3, 6]


@each_library
def test_a_patched_layer_class_is_called(library, monkeypatch):
    (saved, baseline), (_, apply_elukit) = create_network_pair(
        library, "mlp", [6, 3], ej.elu, ej.elu
    )
    framework = import_module("haiku" if library == "haiku" else f"flax.{library}")
    layer_class = framework.Dense if library == "linen" else framework.Linear
    call = layer_class.__call__
    monkeypatch.setattr(layer_class, "__call__", wraps(call)(lambda self, x: call(self, x) + 1))
    assert_close(apply_elukit(saved, X), baseline(saved, X))


@elukit.activation
def leaky(z, alpha=1.0):
    return elukit.elementary.where(z > 0, z, alpha * z)


@each_library
@pytest.mark.parametrize("function", [ej.elu, leaky], ids=["built-in", "defined"])
@pytest.mark.parametrize("variant", ["wrapper", "partial of a wrapper", "subclass", "keywords"])
def test_an_activation_reads_its_current_state_in_each_call(library, function, variant):
    bound = partial(function, alpha=1.0)
    wrapper = wraps(function)(lambda z: bound(z))
    activation = {
        "wrapper": wrapper,
        "partial of a wrapper": partial(wrapper),
        "subclass": type("Subclass", (partial,), {"__call__": lambda _, z: bound(z)})(function),
        "keywords": bound,
    }[variant]
    (saved, baseline), (_, apply_elukit) = create_network_pair(
        library, "mlp", [6, 3], activation, activation
    )
    for alpha in (1.0, 0.1):
        bound.keywords["alpha"] = alpha
        assert_close(apply_elukit(saved, X), baseline(saved, X))


@each_library
@pytest.mark.parametrize("activation", [ej.elu, leaky, partial(leaky, alpha=0.5)])
def test_elukit_activations_and_their_partials_are_checkpointed(library, activation):
    saved, apply = create_network(library, "mlp", [6, 3], activation)
    assert "prevent_cse" in str(jax.make_jaxpr(apply)(saved, X))


@each_library
def test_a_deep_gradient_takes_less_memory(library):
    x = jnp.zeros((2048, 64))
    baseline_bytes, elukit_bytes = (
        create_gradient_function(apply).lower(p, x).compile().memory_analysis().temp_size_in_bytes
        for p, apply in create_network_pair(library, "mlp", [64] * 8 + [2], jax.nn.elu, ej.elu, x=x)
    )
    assert baseline_bytes >= 1.5 * elukit_bytes


@pytest.mark.parametrize("library", ["linen", "haiku"])
def test_a_checkpoint_of_other_sizes_is_refused(library):
    saved, _ = create_network(library, "mlp", [4, 2], ej.elu)
    _, apply = create_network(library, "mlp", [5, 2], ej.elu)
    with pytest.raises(Exception, match="shape"):
        apply(saved, X)
