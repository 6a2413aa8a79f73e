"""The JAX functions under transformations, and their handling of arguments."""

import pickle
from functools import partial
from itertools import accumulate

import numpy as np
import pytest
from defined import lrelu, lrelu_in_numpy

from elukit import reference
from elukit.contract import error_and_bound

pytestmark = pytest.mark.optimized_xla

jax = pytest.importorskip("jax")
jnp = jax.numpy

import elukit.jax as ej  # noqa: E402

PARAMETERS = {
    "elu": {"alpha": 0.75},
    "selu": {"alpha": 1.5, "scale": 1.25},
    "celu": {"alpha": 0.5},
    "pelu": {"a": 1.5, "b": 2.0},
    "prelu": {"weight": 0.25},
    "leaky_relu": {"negative_slope": 0.125},
    "elu_plus_one": {},
    "xielu": {"alpha_p": 0.75, "alpha_n": 1.25, "beta": 0.5, "eps": -0.27},
    "silu": {},
}
each_name = pytest.mark.parametrize("name", PARAMETERS)
each_parametric_name = pytest.mark.parametrize(
    "name", [name for name in PARAMETERS if PARAMETERS[name]]
)
#: For logic that depends only on the parameter count: 1, 2 and 0.
each_parameter_count = pytest.mark.parametrize("name", ["elu", "pelu", "silu"])

# Multiples of 1/16, so that every sum is exact. z is odd in that unit, and so never 0.
X = (np.random.default_rng(0).integers(-24, 24, (4, 3)) / 8).astype(np.float32)
RESIDUAL = X[::-1]
BIAS = np.float32([1, -5, 9]) / 16


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def bind_parameters(name):
    return partial(getattr(ej, name), **PARAMETERS[name])


def create_tensor_params(name, shape, dtype=np.float32):
    """Return the parameters as arrays of `shape` whose elements all differ."""
    ramp = 1 + np.arange(np.prod(shape)).reshape(shape) / 16
    return {key: np.asarray(value * ramp, dtype) for key, value in PARAMETERS[name].items()}


def assert_exact(name, quantity, z, result, **parameters):
    parameters = parameters or PARAMETERS[name]
    assert result.shape == np.broadcast_shapes(np.shape(z), *map(np.shape, parameters.values()))
    error, allowed = error_and_bound(name, quantity, z, result, result.dtype.name, **parameters)
    assert (error <= allowed).all(), error.max()


def sum_output(f):
    return lambda *args: f(*args).sum()


def map_with_scan(f):
    return lambda x: jax.lax.scan(lambda _, row: (None, f(row)), None, x)[1]


def differentiate_with_jvp(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def differentiate_with_grad(f):
    return jax.grad(sum_output(f))


NESTINGS = {
    "vmap(jit)": ("value", lambda f: jax.vmap(jax.jit(f))),
    "scan(checkpoint)": ("value", lambda f: map_with_scan(jax.checkpoint(f))),
    "vmap(grad)": ("derivative", lambda f: jax.vmap(differentiate_with_grad(f))),
    "grad(jit(vmap))": ("derivative", lambda f: differentiate_with_grad(jax.jit(jax.vmap(f)))),
    "grad(scan(checkpoint))": (
        "derivative",
        lambda f: differentiate_with_grad(map_with_scan(jax.checkpoint(f))),
    ),
    "jvp(scan(jit))": ("derivative", lambda f: differentiate_with_jvp(map_with_scan(jax.jit(f)))),
    "jvp(grad(scan))": (
        "second",
        lambda f: differentiate_with_jvp(differentiate_with_grad(map_with_scan(f))),
    ),
    "grad(grad(scan))": (
        "second",
        lambda f: differentiate_with_grad(differentiate_with_grad(map_with_scan(f))),
    ),
    "grad(scan(jvp))": (
        "second",
        lambda f: differentiate_with_grad(map_with_scan(differentiate_with_jvp(f))),
    ),
    "grad(checkpoint(grad))": (
        "second",
        lambda f: differentiate_with_grad(jax.checkpoint(differentiate_with_grad(f))),
    ),
}


@pytest.mark.parametrize("name", ["elu", "celu", "prelu", "xielu", "silu"])
def test_nested_transformations(name):
    f = partial(bind_parameters(name), bias=BIAS)
    results = jax.jit(lambda x: {key: nest(f)(x) for key, (_, nest) in NESTINGS.items()})(X)
    second = reference.evaluate(name, X + BIAS, **PARAMETERS[name]).second_derivative
    for key, (quantity, _) in NESTINGS.items():
        if quantity == "second":
            np.testing.assert_allclose(
                results[key], second, rtol=1e-6, atol=(name == "silu") * 1e-7, err_msg=key
            )
        else:
            assert_exact(name, quantity, X + BIAS, results[key])


def test_transformations_work_without_jit():
    with jax.disable_jit():
        assert_exact("celu", "value", X, bind_parameters("celu")(X))
        assert_exact(
            "celu", "derivative", X, jax.vmap(differentiate_with_grad(bind_parameters("celu")))(X)
        )


@each_name
def test_derivatives_to_third_order_for_every_argument(name):
    """Each order, in reverse and in forward mode, is the finite difference of the one below."""
    rng = np.random.default_rng(1)
    point = {"x": X, "bias": BIAS, "residual": RESIDUAL, **create_tensor_params(name, (3,))}
    point = {key: value.astype(np.float64) for key, value in point.items()}
    weights = rng.normal(size=X.shape)
    directions = [{k: rng.normal(size=v.shape) for k, v in point.items()} for _ in range(3)]

    def compute_loss(arguments):
        return jnp.sum(getattr(ej, name)(**arguments) * weights)

    def differentiate_reverse(f, v):
        return lambda p: sum(jnp.vdot(g, v[key]) for key, g in jax.grad(f)(p).items())

    def differentiate_forward(f, v):
        return lambda p: jax.jvp(f, (p,), (v,))[1]

    @jax.jit
    def compute_orders(p):
        by_reverse, by_forward = [compute_loss], [compute_loss]
        for v in directions:
            by_reverse.append(differentiate_reverse(by_reverse[-1], v))
            by_forward.append(differentiate_forward(by_forward[-1], v))
        return [f(p) for f in by_reverse], [f(p) for f in by_forward]

    with jax.enable_x64():
        by_reverse, by_forward = np.array(compute_orders(point))
        np.testing.assert_allclose(by_forward, by_reverse, rtol=1e-11, atol=1e-13)
        for order, v in enumerate(directions):
            above, below = (
                float(compute_orders({k: point[k] + h * v[k] for k in point})[0][order])
                for h in (1e-6, -1e-6)
            )
            assert by_reverse[order + 1] == pytest.approx(
                (above - below) / 2e-6, rel=1e-6, abs=1e-7
            )


@each_name
def test_gradients_for_every_argument_match_the_reference(name):
    parameters = create_tensor_params(name, (3,))
    arguments = {"x": X, "bias": BIAS, "residual": RESIDUAL, **parameters}
    gradients = jax.jit(jax.grad(lambda kw: getattr(ej, name)(**kw).sum()))(arguments)
    exact = reference.evaluate(name, X + BIAS + RESIDUAL, **parameters)
    expected = {key: g.sum(0) for key, g in {"bias": exact.derivative, **exact.gradients}.items()}
    for key, value in {"x": exact.derivative, "residual": exact.derivative, **expected}.items():
        np.testing.assert_allclose(gradients[key], value, rtol=2e-6, err_msg=key)


@pytest.mark.parametrize(
    ("name", "values"),
    [*((name, list(p.values())) for name, p in PARAMETERS.items()), ("celu", [-0.5])],
)
def test_the_untaken_branch_puts_no_nan_into_any_derivative(name, values):
    def f(v):
        return getattr(ej, name)(v[0], **dict(zip(PARAMETERS[name], v[1:], strict=True)))

    z = [0.0, 100.0, 1e4, 1e18 if name == "xielu" else 1e30, -10.0] + (
        [] if values == [-0.5] else [-200.0, -1e4]
    )
    points = np.float32([[x, *values] for x in z])
    orders = [jax.grad(f), jax.jacrev(jax.grad(f)), jax.jacfwd(jax.jacrev(jax.grad(f)))]
    for derivative in jax.jit(jax.vmap(lambda v: [d(v) for d in orders]))(points):
        assert np.isfinite(derivative).all()


def test_zero_takes_the_negative_branch_at_every_order():
    f = bind_parameters("elu")
    for _ in range(4):
        f = jax.grad(f)
        assert jax.jit(f)(0.0) == 0.75


@pytest.mark.parametrize("name", ["elu", "pelu"])
def test_batched_and_traced_parameters(name):
    parameters = create_tensor_params(name, (4,))
    biases = np.stack([BIAS * i for i in range(4)])

    def f(p, bias):
        return getattr(ej, name)(X, bias=bias, **p)

    z, aligned = X + biases[:, None], {key: v[:, None, None] for key, v in parameters.items()}
    assert_exact(name, "value", z, jax.vmap(f)(parameters, biases), **aligned)
    gradients = jax.jit(lambda *xs: jax.lax.map(lambda x: jax.grad(sum_output(f))(*x), xs))(
        parameters, biases
    )
    for key, exact in reference.evaluate(name, z, **aligned).gradients.items():
        np.testing.assert_allclose(gradients[key], exact.sum((1, 2)), rtol=1e-5)


@pytest.mark.parametrize("name", ["elu", "pelu"])
@pytest.mark.parametrize("shape", [(1,), (4, 1), (2, 1, 3)])
def test_parameters_broadcast(name, shape):
    parameters = create_tensor_params(name, shape)
    y, pullback = jax.vjp(lambda p: getattr(ej, name)(X, **p), parameters)
    assert_exact(name, "value", X, y, **parameters)
    (gradients,) = pullback(np.ones(y.shape, np.float32))
    z = np.broadcast_to(X, y.shape)
    for key, exact in reference.evaluate(name, z, **parameters).gradients.items():
        assert gradients[key].shape == shape
        assert float(gradients[key].sum()) == pytest.approx(exact.sum(), rel=1e-5)


def test_parameters_of_different_ranks_broadcast_together():
    a, b = create_tensor_params("pelu", (2, 1, 1))["a"], create_tensor_params("pelu", (4,))["b"]
    assert_exact("pelu", "value", X, ej.pelu(X, a, b, axis=0), a=a, b=b[:, None])
    assert_exact("pelu", "value", -1.0, ej.pelu(-1.0, a, b), a=a, b=b)


@each_parameter_count
def test_1d_operands_broadcast_along_axis(name):
    parameters = create_tensor_params(name, (3,))
    y = getattr(ej, name)(X.T, bias=BIAS, axis=0, **parameters)
    assert_exact(name, "value", X + BIAS, y.T, **parameters)


@each_parameter_count
def test_numpy_inputs_scalars_and_integers(name):
    for x in (-2.0, -2, True, np.float64(-2), np.array(-2.0), np.int8([-2, 3]), np.uint32([0, 3])):
        y = bind_parameters(name)(x)
        assert isinstance(y, jax.Array)
        assert y.dtype == np.float32
        assert_exact(name, "value", x, y)


def test_relu_keeps_integers_as_jax_nns_does():
    y = ej.relu(np.int32([-1, 2**24 + 1]))
    assert (y.dtype, y.tolist()) == (np.int32, [0, 2**24 + 1])


def test_a_users_activation_takes_a_static_axis():
    y = jax.jit(lrelu, static_argnames="axis")(X.T, bias=BIAS, axis=0)
    np.testing.assert_allclose(y.T, lrelu_in_numpy(X + BIAS), 1e-6)


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float16", "float32", "float64"])
def test_dtypes_follow_jax_nn_with_x64(dtype):
    x = np.ones(2, dtype)
    with jax.enable_x64():
        y = ej.elu(x, 0.5)
        with jax.numpy_dtype_promotion("standard"):
            assert y.dtype == jax.nn.elu(x, 0.5).dtype


@each_name
def test_float32_parameters_do_not_promote_half_precision(name):
    arguments = {
        "x": jnp.asarray(X, jnp.bfloat16),
        "bias": BIAS,
        **create_tensor_params(name, (3,)),
    }

    def f(kw):
        return getattr(ej, name)(**kw)

    assert jax.eval_shape(f, arguments).dtype == jnp.bfloat16
    assert jax.eval_shape(f, {**arguments, "residual": RESIDUAL}).dtype == np.float32
    for key, gradient in jax.eval_shape(jax.grad(sum_output(f)), arguments).items():
        assert gradient.dtype == arguments[key].dtype


def test_an_integer_input_still_gives_parameter_gradients():
    gradient = jax.grad(lambda weight: ej.prelu(np.int32([-2, -3, 4]), weight).sum())(0.25)
    assert gradient == -5


@each_parameter_count
def test_0d_and_empty_inputs(name):
    assert_exact(
        name, "value", -0.5, bind_parameters(name)(-1.0, bias=np.float32([0.25]), residual=0.25)
    )
    for shape in [(0, 3), (2, 0)]:
        arguments = {"x": np.ones(shape, np.float32), **create_tensor_params(name, shape[1:])}
        arguments["bias"] = np.ones(shape[1], np.float32)
        assert getattr(ej, name)(**arguments).shape == shape
        gradients = jax.jit(jax.grad(lambda kw: getattr(ej, name)(**kw).sum()))(arguments)
        for key, gradient in gradients.items():
            assert gradient.shape == arguments[key].shape
            assert not np.any(gradient)


@pytest.mark.parametrize("name", ej.__all__)
def test_functions_pickle_and_keep_their_names(name):
    function = getattr(ej, name)
    assert function.__name__ == name
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("name", [*(n for n in PARAMETERS if PARAMETERS[n]), "alpha_dropout"])
def test_a_changing_python_parameter_does_not_recompile(name, caplog):
    x, key = np.ones((5, 7, 1), np.float32), jax.random.key(0)

    def is_compiled_for(factor):
        caplog.clear()
        with jax.log_compiles():
            if name == "alpha_dropout":
                ej.alpha_dropout(key, x, factor / 2)
            else:
                getattr(ej, name)(x, **{k: v * factor for k, v in PARAMETERS[name].items()})
        return "Compiling" in caplog.text

    assert [is_compiled_for(factor) for factor in (1.01, 1.02, 1.1)] == [True, False, False]


@each_parameter_count
def test_export_with_symbolic_shapes(name):
    pytest.importorskip("flatbuffers")
    arguments = {"x": X, "bias": BIAS, "residual": RESIDUAL, **create_tensor_params(name, (3,))}
    shapes = {key: "rows, width" if v.ndim == 2 else "width" for key, v in arguments.items()}
    f = jax.jit(lambda kw: getattr(ej, name)(**kw))
    exported = jax.export.export(f)(*jax.export.symbolic_args_specs((arguments,), (shapes,)))
    assert "custom_call" not in exported.mlir_module().replace("custom_call @shape_assertion", "")
    restored = jax.export.deserialize(exported.serialize(vjp_order=1))
    z = X + BIAS + RESIDUAL
    assert_exact(name, "value", z, restored.call(arguments), **create_tensor_params(name, (3,)))
    derivative = jax.jit(jax.grad(sum_output(restored.call)))(arguments)["x"]
    assert_exact(name, "derivative", z, derivative, **create_tensor_params(name, (3,)))


def test_export_with_dropout_for_other_platforms():
    f = jax.jit(lambda key, x: ej.alpha_dropout(key, ej.selu(x, bias=BIAS), 0.5))
    key = jax.random.key(0)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), X.dtype)
    exported = jax.export.export(f, platforms=["cpu", "cuda", "rocm", "tpu"])(key, rows)
    np.testing.assert_array_equal(exported.call(key, X), f(key, X))


@each_name
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be an array, got list"),
        ({"x": None}, TypeError, "x must be an array, got NoneType"),
        ({"x": 1j, "residual": 1.0}, TypeError, "x must be real"),
        ({"x": np.array(["1"])}, TypeError, "x must be real"),
        ({"bias": np.ones(3, np.complex64)}, TypeError, "bias must be real"),
        ({"bias": np.ones(4)}, ValueError, r"bias has shape \(4,\).*\(4, 3\) needs \(3,\)"),
        ({"bias": np.ones((1, 3))}, ValueError, r"bias has shape \(1, 3\)"),
        ({"residual": BIAS}, ValueError, r"residual has shape \(3,\).*\(4, 3\)"),
        ({"axis": 2}, IndexError, r"axis=2 is out of range.*\(4, 3\)"),
        ({"axis": 1.0}, TypeError, "axis must be an integer"),
    ],
)
def test_bad_inputs(name, arguments, error, message):
    with pytest.raises(error, match=f"{name}: {message}"):
        bind_parameters(name)(**{"x": X, **arguments})


@each_parametric_name
@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.inf, ValueError, "must be finite"),
        (np.float32("nan"), ValueError, "must be finite"),
        ("1", TypeError, "must be a number"),
        ([1.0], TypeError, "must be a number"),
        (np.ones(3, np.complex64), TypeError, "must be real"),
        (np.ones(4), ValueError, r"has shape \(4,\).*\(4, 3\) along axis=-1"),
        (np.ones((3, 1)), ValueError, r"has shape \(3, 1\).*\(4, 3\)"),
    ],
)
def test_bad_parameters(name, value, error, message):
    for argument in PARAMETERS[name]:
        with pytest.raises(error, match=f"{name}: {argument} {message}"):
            bind_parameters(name)(X, **{argument: value})


def test_other_bad_arguments():
    with pytest.raises(ValueError, match="alpha must not be 0"):
        ej.celu(X, 0)
    with pytest.raises(ValueError, match="b must be positive"):
        ej.pelu(X, 1.0, -1.0)
    with pytest.raises(ValueError, match="overflows float32"):
        ej.elu(X, 1e39)
    with pytest.raises(ValueError, match=r"b has shape \(3,\).*widens to \(2,\)"):
        ej.pelu(np.ones(1), np.ones(2), np.ones(3))
    with pytest.raises(TypeError, match="x must be real, got dtype key"):
        ej.elu(jax.random.key(0))
    with pytest.raises(TypeError, match="axis is traced"):
        jax.jit(ej.elu)(X, axis=0)


def test_a_default_eager_call_transfers_nothing():
    x = jnp.arange(3.0)
    expected = ej.elu(x, bias=x)
    with jax.transfer_guard("disallow"):
        result = ej.elu(x, bias=x)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("name", ["relu", "sigmoid", "tanh", "softplus", "silu", "mish", "gelu"])
def test_the_defaults_and_three_derivatives_are_those_of_jax_nn(name):
    def compute_orders(f):
        return jax.jit(jax.vmap(lambda x: [g(x) for g in accumulate(range(3), grad, initial=f)]))

    def grad(f, _):
        return jax.grad(f)

    x = np.append(X, np.float32(0))
    compute_actual = compute_orders(getattr(ej, name))
    np.testing.assert_allclose(
        compute_actual(x), compute_orders(getattr(jax.nn, name))(x), 1e-4, 2e-5
    )
    assert np.isfinite(compute_actual(np.float32([-3e38, -1e20, -200, 200, 1e20, 3e38]))).all()


def test_gelu_refuses_the_strings_of_pytorch():
    with pytest.raises(TypeError, match="approximate must be True or False, got 'none'"):
        ej.gelu(X, "none")
