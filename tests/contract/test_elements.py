"""The numerical contract, element by element, on every back end."""

import json
from functools import cache, partial
from itertools import groupby
from pathlib import Path

import mpmath
import numpy as np
import pytest
from arrays import DTYPES, make_array, to_float64
from backends import ALL
from checks import (
    ELU_FAMILY,
    OTHER_ACTIVATIONS,
    check_value_and_derivative,
    parametrize_activations,
)

from elukit import SELU_ALPHA, SELU_SCALE, contract, reference

each_backend = pytest.mark.parametrize("backend", ALL)


#: The first case of each function, where GELU's two approximations count as two functions.
PRIMARY_CASES = [
    next(cases)
    for _, cases in groupby(
        ELU_FAMILY + OTHER_ACTIVATIONS, lambda c: (c[0], c[1].get("approximate"))
    )
]


@each_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@parametrize_activations(PRIMARY_CASES)
def test_value_and_derivative(backend, name, parameters, dtype):
    check_value_and_derivative(backend, name, parameters, dtype)


@each_backend
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        pytest.param(*case, id=case[0], marks=[pytest.mark.slow] * (case[0] not in ("elu", "gelu")))
        for case in PRIMARY_CASES
    ],
)
def test_value_and_derivative_in_float16(backend, name, parameters):
    check_value_and_derivative(backend, name, parameters, "float16")


@each_backend
@parametrize_activations(
    [case for case in ELU_FAMILY + OTHER_ACTIVATIONS if case not in PRIMARY_CASES]
)
def test_value_and_derivative_with_other_parameter_values(backend, name, parameters):
    # Torch kernels are slow to compile and interpret. The primary case covers half precision.
    is_torch_kernel = backend.has_kernels and backend.name != "jax"
    for dtype in ["float32"] if is_torch_kernel else DTYPES[:3]:
        check_value_and_derivative(backend, name, parameters, dtype)


@each_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@parametrize_activations([ELU_FAMILY[5], *ELU_FAMILY[7:9], OTHER_ACTIVATIONS[0]])
def test_value_and_derivative_with_array_parameters(backend, name, parameters, dtype):
    arrays = {key: make_array(value, "float32") for key, value in parameters.items()}
    check_value_and_derivative(backend, name, arrays, dtype)


@each_backend
@pytest.mark.parametrize("as_arrays", [False, True])
@parametrize_activations(
    [
        *(("celu", {"alpha": alpha}) for alpha in (2.0**127, -(2.0**127), -(2.0**-110))),
        ("pelu", {"a": 2.0**127, "b": 2.0**127}),
    ]
)
def test_extreme_parameters(backend, name, parameters, as_arrays):
    x = make_array([-1e38, -1e30, -1e10, -100, -1.2e-31, 0, 1, 1e30], "float32")
    arguments = {key: make_array(v, "float32") if as_arrays else v for key, v in parameters.items()}
    result, exact = backend.run(name, x=x, **arguments), reference.evaluate(name, x, **parameters)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(result.value, np.float32(exact.value), 1e-4)
        np.testing.assert_allclose(result.gradients["x"], np.float32(exact.derivative), 1e-4)


def evaluate_elu_family_in_mpmath(name, z, alpha=None, scale=SELU_SCALE, a=0, b=1, weight=0.01):
    """Return the value, the derivative and the exponent t, in mpmath's working precision."""
    z, one = mpmath.mpf(z), mpmath.mpf(1)
    alpha = one * ((SELU_ALPHA if name == "selu" else 1) if alpha is None else alpha)
    if name in ("prelu", "leaky_relu"):
        return (z, 1, 0) if z > 0 else (weight * z, weight, 0)
    if name == "elu_plus_one":
        return (z + 1, 1, 0) if z > 0 else (mpmath.exp(z), mpmath.exp(z), z)
    above, below, divisor = {
        "elu": lambda: (1, alpha, 1),
        "selu": lambda: (scale, scale * alpha, 1),
        "celu": lambda: (1, alpha, alpha),
        "pelu": lambda: (one * a / b, one * a, b),
    }[name]()
    t = z / divisor
    return (
        (above * z, above, 0)
        if z > 0
        else (below * mpmath.expm1(t), below / divisor * mpmath.exp(t), t)
    )


@each_backend
@parametrize_activations(ELU_FAMILY)
def test_float64_against_mpmath(backend, name, parameters):
    rng = np.random.default_rng(0)
    samples = -(10 ** rng.uniform(-300, 0, 100)), rng.uniform(-3, 1, 500), rng.uniform(-720, 9, 300)
    x = np.concatenate([*samples, [0.0, 1e300, -213.0, -213.2]])
    if backend.name == "jax" and name in ("leaky_relu", "prelu"):
        x = x[x != 0]  # The derivative at 0 follows `jax.nn`.
    with mpmath.workdps(40):
        value, derivative, t = np.array(
            [evaluate_elu_family_in_mpmath(name, z, **parameters) for z in x], np.float64
        ).T
    result, exact = backend.run(name, x=x, **parameters), reference.evaluate(name, x, **parameters)

    extra = 2 * np.abs(t) * (name in ("celu", "pelu"))
    normal = t > np.log(2.0**-1022) + 2
    for values, derivatives, checked in (
        (result.value, result.gradients["x"], np.full(x.shape, True)),
        (exact.value, exact.derivative, t < 709),
    ):
        within = contract.ulp_error(values, value, "float64") <= 8 + extra * (t > 0)
        assert np.all(within[checked & (normal | (name != "elu_plus_one"))])
        within = contract.ulp_error(derivatives, derivative, "float64") <= 8 + extra
        assert np.all(within[checked & normal])


def evaluate_other_in_mpmath(
    name, z, beta=None, threshold=800, approximate="none", alpha_p=0, alpha_n=0
):
    """Return the value, at a precision that allows numerical derivatives."""
    if name == "xielu":
        nonlinear_term = alpha_p * z * z if z > 0 else alpha_n * (mpmath.expm1(min(z, -1e-6)) - z)
        return nonlinear_term + z / 2
    if name == "softplus":
        t = z * (beta or 1)
        return z if t > threshold else mpmath.log1p(mpmath.exp(t)) / (beta or 1)
    if approximate == "tanh":
        inner = mpmath.sqrt(2 / mpmath.pi) * (z + mpmath.mpf("0.044715") * z**3)
        return z / (1 + mpmath.exp(-2 * inner))
    return {
        "relu": lambda: max(z, 0),
        "sigmoid": lambda: mpmath.sigmoid(z),
        "tanh": lambda: mpmath.tanh(z),
        "silu": lambda: z * mpmath.sigmoid(z),
        "mish": lambda: z * mpmath.tanh(mpmath.log1p(mpmath.exp(z))),
        "gelu": lambda: z * mpmath.ncdf(z),
    }[name]()


@cache
def sample_other_in_mpmath(name, **parameters):
    """Return sample points, and the value and the first two derivatives at each."""
    rng = np.random.default_rng(0)
    small = 10 ** rng.uniform(-12, 0, 20) * rng.choice([-1, 1], 20)
    x = np.concatenate([small, rng.uniform(-4, 4, 100), rng.uniform(-20, 20, 60), [-36.5, -300.0]])
    with mpmath.workdps(330):
        function = partial(evaluate_other_in_mpmath, name, **parameters)
        h, rows = mpmath.mpf(2) ** -80, []
        for z in map(mpmath.mpf, x):
            low, middle, high = function(z - h), function(z), function(z + h)
            rows.append([middle, (high - low) / (2 * h), (high - 2 * middle + low) / h**2])
    return x, *np.array(rows, np.float64).T


@each_backend
@parametrize_activations(OTHER_ACTIVATIONS)
def test_other_activations_in_float64_against_mpmath(backend, name, parameters):
    x, value, derivative, _ = sample_other_in_mpmath(name, **parameters)
    result, details = (
        backend.run(name, x=x, **parameters),
        reference.compute_details(name, x, **parameters),
    )
    for quantity, exact, results in (
        ("value", value, (result.value, details.exact.value)),
        ("derivative", derivative, (result.gradients["x"], details.exact.derivative)),
    ):
        _, bound = contract.error_and_bound(name, quantity, x, x, "float64", **parameters)
        for actual in results:
            assert np.all(
                contract.ulp_error(actual, exact, "float64", details.magnitudes[quantity]) <= bound
            )


@each_backend
@parametrize_activations(OTHER_ACTIVATIONS)
def test_second_derivative_of_other_activations(backend, name, parameters):
    x, *_, second = sample_other_in_mpmath(name, **parameters)
    exact = reference.evaluate(name, x, **parameters).second_derivative
    np.testing.assert_allclose(exact, second, rtol=1e-9, atol=1e-15)
    extremes = np.array([-3e38, -1e20, -1e4, -100, 0, 100, 1e4, 1e15], "f")
    x = np.concatenate(
        [x.astype("f"), extremes, [] if name == "xielu" else [1e20, 3e38]], dtype="f"
    )
    exact = reference.evaluate(name, x, **parameters).second_derivative
    np.testing.assert_allclose(
        backend.compute_second_derivative(name, x, **parameters), exact, 1e-5, 1e-6
    )


@each_backend
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_special_values_in_every_position(backend, dtype):
    """With 37 elements, each value occurs in full SIMD vectors and in the masked remainder."""
    for special, value, derivative in (
        (np.nan,) * 3,
        (np.inf, np.inf, 1),
        (-np.inf, -0.5, 0),
        (0, 0, 0.5),
    ):
        result = backend.run("elu", x=make_array([special] * 37, dtype), alpha=0.5)
        np.testing.assert_array_equal(result.value, value)
        if backend.has_kernels or not np.isnan(special):
            np.testing.assert_array_equal(result.gradients["x"], derivative)


@each_backend
def test_any_nan_in_a_wide_bias_stays_nan_in_bfloat16(backend):
    bias = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000], np.uint32).view(np.float32)
    assert np.isnan(backend.run("elu", x=make_array([1, 1, 1], "bfloat16"), bias=bias).value).all()


@each_backend
def test_parameter_gradients_take_their_limits(backend):
    x, one = make_array([-np.inf, -1e30, 200.0], "float32"), make_array(1, "float32")
    gradients = backend.run("pelu", x=x, a=one, b=one).gradients
    assert (gradients["a"], gradients["b"]) == (198, -200)


@each_backend
@parametrize_activations(ELU_FAMILY)
def test_second_derivative(backend, name, parameters):
    x = make_array([-20, -3, -0.7, -1e-4, 0, 1e-4, 2, 100, 1e30, np.inf], "float32")
    if name == "celu":
        x = x[1:]
    exact = reference.evaluate(name, x, **parameters).second_derivative
    if backend.name != "jax":
        exact[x == 0] = 0  # As in torch.
    _, bound = contract.error_and_bound(name, "derivative", x, x, "float32", **parameters)
    result = backend.compute_second_derivative(name, x, **parameters)
    assert np.all(contract.ulp_error(result, exact, "float32") <= bound + 1)


CASES = json.loads((Path(__file__).parents[1] / "data" / "cases.json").read_text())


@each_backend
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['fault']}: {case['function']}")
def test_known_faults(backend, case):
    name, parameters, dtype = case["function"], case["params"], case["dtype"]
    x, quantity = make_array([case["x"]], dtype), case["quantity"]
    if quantity == "second derivative":
        result = backend.compute_second_derivative(name, x, **parameters)
    elif quantity == "alpha gradient":
        result = backend.run(name, x=x, alpha=make_array(parameters["alpha"], dtype)).gradients[
            "alpha"
        ]
    else:
        run = backend.run(name, x=x, **parameters)
        result = run.value if quantity == "value" else run.gradients["x"]
    bound_quantity = "value" if quantity == "value" else "derivative"
    _, bound = contract.error_and_bound(
        name, bound_quantity, to_float64(x), to_float64(x), dtype, **parameters
    )
    exact = case["exact"] if backend.name == "jax" else case.get("exact in torch", case["exact"])
    assert contract.ulp_error(result, exact, dtype) <= bound
