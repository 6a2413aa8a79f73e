"""Compatibility with `jax.nn`: types, derivatives at zero, JAX's tools, and the back ends."""

import threading
from functools import partial
from importlib import import_module

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from defined import all_operations, isru
from jax.experimental import checkify, jet, pallas

import elukit.jax as ej
from elukit import reference

#: The activations that `jax.nn` also has.
SHARED_NAMES = ["elu", "selu", "celu", "leaky_relu", "relu", "sigmoid", "tanh", "softplus", "silu"]
SHARED_NAMES += ["mish", "gelu"]
FUNCTIONS = {name: getattr(ej, name) for name in [*SHARED_NAMES, "elu_plus_one"]} | {
    "exact gelu": partial(ej.gelu, approximate=False),
    "celu at 0.1": partial(ej.celu, alpha=0.1),
    "pelu": partial(ej.pelu, a=1.5, b=0.5),
    "prelu": partial(ej.prelu, weight=0.25),
    "xielu": partial(ej.xielu, alpha_p=0.8, alpha_n=1.25),
    "celu with an array": lambda x: ej.celu(x, jnp.float32(0.5)),
    "prelu with an array": lambda x: ej.prelu(x, jnp.float32(0.25)),
    "user-defined": isru,
}
each_shared_name = pytest.mark.parametrize("name", SHARED_NAMES)
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
X = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)


def infer_type(function, *arguments):
    result = jax.eval_shape(function, *arguments)
    return result.dtype, result.weak_type


def differentiate(function):
    return jax.grad(lambda x: function(x).sum())


# Types


@each_shared_name
@pytest.mark.parametrize("has_x64", [False, True])
def test_dtypes_and_weak_types_are_those_of_jax_nn(name, has_x64):
    with jax.enable_x64(has_x64):
        inputs = [-0.5, jnp.full(3, 0.5), np.float32(1), jnp.ones(3, jnp.bfloat16)]
        if name not in ("sigmoid", "silu"):  # `jax.nn.sigmoid` and `jax.nn.silu` reject integers.
            inputs += [2, jnp.arange(3), np.int32([1]), np.uint8([1])]
        for x in inputs:
            assert infer_type(getattr(ej, name), x) == infer_type(getattr(jax.nn, name), x), x


@pytest.mark.parametrize("other", [0.5, np.float32(0.5), jnp.bfloat16(0.5), jnp.full(3, 0.5)])
def test_a_weak_input_takes_the_type_of_the_other_operand(other):
    x, vector = jnp.full(3, -1.0), jnp.broadcast_to(other, 3)
    for candidate, baseline in [
        (ej.elu(x, other), jax.nn.elu(x, other)),
        (ej.elu(x, bias=vector), jax.nn.elu(x + vector)),
        (ej.elu(x, residual=vector), jax.nn.elu(x + vector)),
    ]:
        assert jax.typeof(candidate) == jax.typeof(baseline)
        np.testing.assert_allclose(np.float32(candidate), np.float32(baseline), 1e-2)


@pytest.mark.parametrize(
    "function",
    [ej.elu, ej.elu_plus_one, isru, partial(ej.alpha_dropout, jax.random.key(0), rate=0.5)],
)
def test_a_weak_carry_is_not_promoted(function):
    def accumulate(rows):
        return jax.lax.scan(lambda c, row: (function(c) + row, None), jnp.full(8, 0.0), rows)[0]

    rows = jnp.ones((4, 8), jnp.bfloat16)
    assert accumulate(rows).dtype == differentiate(accumulate)(rows).dtype == jnp.bfloat16
    assert jax.grad(function)(-1.0) == jax.grad(function)(jnp.float32(-1))


def test_other_inputs_that_jax_nn_takes():
    for name in ("sigmoid", "tanh", "softplus", "silu", "mish", "gelu"):
        assert getattr(ej, name)(0.5 + 1j) == getattr(jax.nn, name)(0.5 + 1j)
    assert infer_type(ej.relu, np.array([True])) == infer_type(jax.nn.relu, np.array([True]))
    weak = pytest.importorskip("flax.nnx").Param(jnp.full(3, -1.0))
    assert jax.typeof(ej.elu(weak)) == jax.typeof(jax.nn.elu(weak))


# Derivatives at zero


@each_shared_name
def test_the_derivative_at_zero_is_that_of_jax_nn(name):
    zeros = np.float32([0.0, -0.0])
    expected = differentiate(getattr(jax.nn, name))(zeros)
    for options in ({}, {"bias": np.zeros(2, np.float32)}):
        np.testing.assert_allclose(
            differentiate(partial(getattr(ej, name), **options))(zeros), expected, 1e-6
        )


def test_prelu_at_zero_matches_flax():
    linen = pytest.importorskip("flax.linen")
    from elukit.jax.linen import PReLU

    x = np.float32([-1, 0, 1])
    variables = linen.PReLU().init(jax.random.key(0), x)
    candidate, baseline = (
        differentiate(partial(layer().apply, variables))(x) for layer in (PReLU, linen.PReLU)
    )
    assert candidate.tolist() == baseline.tolist() == [np.float32(0.01), 1, 1]


# Taylor mode

ORDER = 7
MPMATH_FUNCTIONS = {
    "elu": lambda z: z if z > 0 else mpmath.expm1(z),
    "celu with an array": lambda z: z if z > 0 else mpmath.expm1(2 * z) / 2,
    "xielu": lambda z: (0.8 * z * z if z > 0 else 1.25 * (mpmath.expm1(z) - z)) + z / 2,
    "sigmoid": mpmath.sigmoid,
    "tanh": mpmath.tanh,
    "softplus": lambda z: mpmath.log1p(mpmath.exp(z)),
    "silu": lambda z: z * mpmath.sigmoid(z),
    "mish": lambda z: z * mpmath.tanh(mpmath.log1p(mpmath.exp(z))),
    "exact gelu": lambda z: z * mpmath.ncdf(z),
    "user-defined": lambda z: z / mpmath.sqrt(1 + z * z),
}


def compute_series(function, x, order):
    series = [jnp.ones_like(x), *[jnp.zeros_like(x)] * (order - 1)]
    value, terms = jet.jet(function, (x,), (series,), factorial_scaled=False)
    return jnp.stack([value, *terms])


@pytest.mark.parametrize("name", MPMATH_FUNCTIONS)
def test_jet_gives_the_true_series(name):
    """The polynomials have degree 6, so their own coefficient of order 7 would be 0."""
    is_piecewise = "elu" in name and "gelu" not in name
    points = [-12, -3, -0.5, -0.1, 0.3, 2, 12] + ([] if is_piecewise else [0])
    with mpmath.workdps(40):
        exact = np.float64([mpmath.taylor(MPMATH_FUNCTIONS[name], z, ORDER) for z in points]).T
    actual = jax.jit(lambda x: compute_series(FUNCTIONS[name], x, ORDER))(np.float32(points))
    np.testing.assert_allclose(actual, exact, 2e-5, 2e-6 * (not is_piecewise) + 1e-12)


@pytest.mark.parametrize("name", ["all", *(n for n in FUNCTIONS if n not in MPMATH_FUNCTIONS)])
def test_jet_agrees_with_repeated_differentiation(name):
    function = FUNCTIONS.get(name, all_operations)

    @jax.jit
    def compute_both_series(x):
        first = differentiate(function)
        second = differentiate(first)
        return compute_series(function, x, 2), jnp.stack([function(x), first(x), second(x) / 2])

    np.testing.assert_allclose(*compute_both_series(X), 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["exact gelu", "celu with an array"])
def test_jet_inside_and_around_other_transformations(name):
    function, x = FUNCTIONS[name], np.float32([-200, -2, -0.3, 0.4, 200])
    second = differentiate(differentiate(function))(x)
    for actual in [
        2 * compute_series(jax.jit(jax.vmap(function)), x, 2)[2],
        compute_series(differentiate(function), x, 1)[1],
        differentiate(lambda x: compute_series(function, x, 1)[1])(x),
    ]:
        np.testing.assert_allclose(actual, second, 1e-4, 1e-6)


def test_jet_through_an_mlp_and_through_a_parameter():
    pytest.importorskip("flax")
    from elukit.jax.linen import MLP

    def celu(x, alpha):
        return alpha * jax.nn.elu(x / alpha)

    variables = MLP([8, 8, 1]).init(jax.random.key(0), X)
    candidate, baseline = (MLP([8, 8, 1], activation=f) for f in (ej.elu, jax.nn.elu))
    series = (
        compute_series(partial(model.apply, variables), X, 3) for model in (candidate, baseline)
    )
    np.testing.assert_allclose(*series, 1e-4, 1e-5)
    series = (compute_series(partial(f, X), jnp.float32(0.7), 3) for f in (ej.celu, celu))
    np.testing.assert_allclose(*series, 1e-4, 1e-5)


# Pallas


def wrap_in_pallas_kernel(function, platform="tpu", **options):
    def kernel(x, result):
        y, pullback = jax.vjp(function, x[...])
        result[...] = function(y) + pullback(y)[0]

    shape = jax.ShapeDtypeStruct((32, 128), np.float32)
    if platform == "cuda" and jax.__version_info__ >= (0, 12):
        return import_module("jax.experimental.pallas.mosaic_gpu").kernel(kernel, out_type=shape)
    if platform == "cuda":
        options["compiler_params"] = import_module(
            "jax.experimental.pallas.triton"
        ).CompilerParams()
    return pallas.pallas_call(kernel, out_shape=shape, **options)


@each_function
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_pallas_kernel_lowers(function, platform):
    x, function = X.reshape(32, 128), jax.jit(function)
    function(x)  # Cache a trace for XLA, which the kernel must not reuse.
    device_kind = {"tpu": "TPU v5e", "cuda": "NVIDIA H100"}[platform]
    device = jax.sharding.AbstractDevice(device_kind=device_kind, num_cores=1, platform=platform)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(wrap_in_pallas_kernel(function, platform)).trace(x)
        assert "custom_call" in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", ["elu", "celu with an array"])
def test_an_interpreted_pallas_kernel(name):
    function, x = FUNCTIONS[name], X.reshape(32, 128)
    expected = function(function(x)) + function(x) * differentiate(function)(x)
    np.testing.assert_allclose(wrap_in_pallas_kernel(function, interpret=True)(x), expected, 1e-6)


# Debugging tools

EXTREMES = np.float32([-3e38, -1e10, -200, -88, -1, 0, 1, 88, 88.7, 89, 200, 1e10, 1e18])


@each_function
def test_debugging_tools_report_no_false_positive(function):
    x = EXTREMES[1:] if function is isru else EXTREMES
    with jax.debug_infs(True), jax.debug_nans(True), jax.disable_jit():
        assert np.isfinite([function(x), differentiate(function)(x)]).all()
    if function not in (isru, FUNCTIONS["xielu"]):
        x = np.append(x, np.float32([3e38, np.inf]))
    for checked in (function, differentiate(function)):
        assert checkify.checkify(checked, checkify.float_checks)(x)[0].get() is None


def test_debugging_tools_report_a_true_positive():
    with jax.debug_infs(True), pytest.raises(FloatingPointError):
        ej.selu(np.float32(3.4e38))
    error, _ = checkify.checkify(ej.silu, checkify.float_checks)(np.float32([np.nan]))
    assert "nan" in error.get()


# Sizes


@pytest.mark.parametrize(
    ("name", "shape"),
    [("elu", (1025,)), ("mish", (37, 111)), ("celu at 0.1", (255, 257)), ("elu", (256, 256))],
)
@pytest.mark.optimized_xla
def test_each_size_gives_the_same_results(name, shape):
    """Before jax 0.12.2, some sizes run in a loop, which `vmap` enters or leaves."""
    function = FUNCTIONS[name]
    large = np.resize(X, 2**17)
    x, rows = large[: np.prod(shape)].reshape(shape), partial(jax.vmap, in_axes=-1, out_axes=-1)
    for transformed in (function, differentiate(function)):
        expected = transformed(large)[: x.size].reshape(shape)
        for actual in (
            transformed(x),
            rows(transformed)(x),
            jax.vmap(transformed)(np.stack([x] * 3))[2],
        ):
            np.testing.assert_allclose(actual, expected, 3e-7, 1e-7 * (name == "mish"))


@pytest.mark.parametrize("function", [ej.elu, jax.vmap(ej.elu), differentiate(ej.silu)])
@pytest.mark.optimized_xla
def test_a_small_array_wakes_no_threads(function):
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(function).lower(X).compile().as_text()
    assert jax.default_backend() != "cpu" or 'outer_dimension_partitions":["' not in compiled


@pytest.mark.parametrize("name", ["elu", "tanh", "softplus", "gelu"])
def test_a_gradient_penalty_through_a_scan(name):
    """JAX drops the `custom_jvp` rule here, and differentiates the derivative's operations."""

    def compute_penalty(network):
        return jax.jit(differentiate(lambda x: differentiate(network)(x) ** 2))(
            np.append(X, np.float32(0))
        )

    candidate, baseline = getattr(ej, name), getattr(jax.nn, name)
    actual = compute_penalty(
        lambda x: jax.lax.fori_loop(0, 2, lambda _, carry: candidate(carry), x)
    )
    np.testing.assert_allclose(actual, compute_penalty(lambda x: baseline(baseline(x))), 1e-4, 1e-5)


def test_a_scalar_parameter_batched_by_vmap():
    def has_only_scalars(_, *types, **__):
        return all(aval.size == 1 for aval in types)

    function = jax.checkpoint(partial(ej.elu, alpha=0.3), policy=has_only_scalars)
    conditional = differentiate(lambda z: jax.lax.cond(z[0] > 0, function, lambda z: z, z))
    expected = np.where(X[:, :1] > 0, differentiate(function)(X), 1)
    np.testing.assert_allclose(jax.vmap(conditional)(X), expected, 1e-6)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_export_for_an_accelerator_has_no_loop(platform):
    assert "while" not in jax.export.export(jax.jit(ej.elu), platforms=[platform])(X).mlir_module()


# The native back end


def has_polynomials(jitted):
    return "approximate_elukit" in jitted.lower(X).as_text()


@each_function
def test_the_native_back_end_agrees(function):
    jitted = jax.jit(lambda x: (function(x), differentiate(function)(x)))
    expected = jitted(X)
    with ej.backend("stock"):
        np.testing.assert_allclose(jitted(X), expected, 1e-5, 3e-6)
        assert not has_polynomials(jitted)


@pytest.mark.parametrize("name", ["elu", "pelu"])
def test_the_back_ends_share_no_cache(name):
    jitted = jax.jit(FUNCTIONS[name])
    assert has_polynomials(jitted)
    with ej.backend("stock"):
        assert not has_polynomials(jitted)
        with ej.backend("elukit"):
            assert has_polynomials(jitted)
    assert has_polynomials(jitted)


@each_shared_name
def test_the_native_back_end_is_jax_nn(name):
    x, bias = jnp.asarray(X, jnp.bfloat16), jnp.asarray(X[0], jnp.bfloat16)
    expected = jax.jit(lambda x, bias: getattr(jax.nn, name)(x + bias))(x, bias)
    with ej.backend("stock"):
        np.testing.assert_array_equal(getattr(ej, name)(x, bias=bias), expected, strict=True)


def test_the_back_end_is_thread_local_and_its_name_is_validated():
    actual = []
    with ej.backend("stock"):
        thread = threading.Thread(target=lambda: actual.append(has_polynomials(jax.jit(ej.elu))))
        thread.start()
        thread.join()
    assert actual == [True]
    with (
        pytest.raises(ValueError, match=r"one of \('elukit', 'stock'\), got 'xla'"),
        ej.backend("xla"),
    ):
        pass


def test_jax_nn_may_be_patched_with_elukit(monkeypatch):
    monkeypatch.setattr(jax.nn, "elu", ej.elu)
    exact = reference.evaluate("elu", -0.25, alpha=0.7).value
    for name in ("elukit", "stock"):
        with ej.backend(name):
            assert jax.nn.elu(-0.25, 0.7) == pytest.approx(exact, 1e-6)
