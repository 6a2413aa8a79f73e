"""Activations that users define, and the elementary functions, on every back end."""

import math

import numpy as np
import pytest
from arrays import make_array
from backends import ALL
from defined import all_operations, all_operations_in_numpy, isru, lrelu, lrelu_in_numpy

import elukit
from elukit import contract, elementary

each_backend = pytest.mark.parametrize("backend", ALL)


def compute_finite_difference(function, z, **parameters):
    """Return the central difference in the one parameter given, or else in z."""
    h = 1e-6
    above, below = (
        function(z + step * (not parameters), **{k: v + step for k, v in parameters.items()})
        for step in (h, -h)
    )
    return (above - below) / (2 * h)


@each_backend
def test_a_leaky_relu_with_a_learnable_gain_and_a_clamp(backend):
    rng = np.random.default_rng(0)
    x, bias = make_array(200 * rng.standard_normal((30, 20)), "float32"), np.arange(20, dtype="f")
    gain = np.linspace(1, 2, 20, dtype="f")
    result, z = backend.run(lrelu, x=x, bias=bias, gain=gain), (x + bias).astype("d")
    exact = lrelu_in_numpy(z, gain=gain.astype("d"))
    assert contract.ulp_error(result.value, exact, "float32").max() <= 2
    is_unclamped = np.abs(exact) < 256
    derivative = is_unclamped * gain * np.where(z > 0, 1, 0.2)
    np.testing.assert_allclose(result.gradients["x"], derivative, 1e-6)
    np.testing.assert_allclose(result.gradients["bias"], derivative.sum(0), 1e-6)
    np.testing.assert_allclose(result.gradients["gain"], (is_unclamped * exact / gain).sum(0), 1e-4)


@each_backend
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_and_its_derivative(backend, dtype):
    x, a = make_array(np.linspace(-6.01, 6.02, 300), dtype), make_array(0.7, dtype)
    result, z = (
        backend.run(all_operations, x=np.append(x, x.dtype.type([3, 4])), a=a),
        x.astype("d"),
    )
    exact = all_operations_in_numpy(np.append(z, [3, 4]), float(a))
    assert contract.ulp_error(result.value, exact, dtype).max() <= 6
    derivative = compute_finite_difference(all_operations_in_numpy, z)
    np.testing.assert_allclose(result.gradients["x"][:-2], derivative, 1e-5, 1e-5)
    a_gradient = compute_finite_difference(
        all_operations_in_numpy, np.append(z, [3, 4]), a=float(a)
    ).sum()
    assert result.gradients["a"] == pytest.approx(a_gradient, rel=1e-5)


@each_backend
def test_a_custom_derivative_replaces_the_automatic_one(backend):
    x = np.float32([-1e4, -100, 0.5, 3e3])
    exact, derivative = (1 + x.astype("d") ** 2) ** -1.5, backend.run(isru, x=x).gradients["x"]
    if backend.is_traced:  # Autograd differentiates the value.
        np.testing.assert_allclose(derivative, exact, atol=1e-7)
    else:
        assert contract.ulp_error(derivative, exact, "float32").max() <= 4


@elukit.activation
def signed_root(z):
    """Each term multiplies zero by infinity somewhere in its chain rule."""
    roots = elementary.sqrt(elementary.maximum(z, 0)) - elementary.sqrt(elementary.maximum(-z, 0))
    return roots + 1 / (1 + elementary.exp(-z))


@each_backend
def test_zero_times_infinity_is_zero_in_a_derivative(backend):
    z = np.float32([-4, 4] if backend.is_traced else [-4, 4, -400, 400])
    derivative = 0.5 / np.sqrt(abs(z)) + 0.25 / np.cosh(z.astype("d") / 2) ** 2
    np.testing.assert_allclose(backend.run(signed_root, x=z).gradients["x"], derivative, 1e-6)


@elukit.activation
def textbook_elu(z, limit=math.inf):
    below = elementary.minimum(elementary.expm1(z), 0)
    return lrelu(elementary.maximum(z, 0) + below, 1, 1, limit)


@each_backend
def test_ties_nested_activations_and_limits_that_are_not_finite(backend):
    result = backend.run(textbook_elu, x=np.float32([0, 1e30, -1]))
    np.testing.assert_allclose(result.value, [0, 1e30, np.expm1(-1)], 1e-6)
    np.testing.assert_allclose(result.gradients["x"], [1, 1, np.exp(-1)], 1e-6)
    limited = backend.run(textbook_elu, x=np.float32([3, 3]), limit=np.float32([2, np.nan]))
    np.testing.assert_array_equal(limited.value, [2, np.nan])


@elukit.activation
def select_function(z, function_index):
    functions = elementary.exp, elementary.expm1, elementary.log, elementary.log1p
    return sum(elementary.where(function_index == i, f(z), 0.0) for i, f in enumerate(functions))


@each_backend
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exponentials_and_logarithms_over_their_full_range(backend, dtype):
    limits = np.finfo(dtype)
    magnitudes = np.geomspace(float(limits.tiny), float(limits.max) / 2, 1500)
    overflow_threshold = np.log(float(limits.max))
    special = [0, -1, np.inf, -np.inf, np.nan]
    x = make_array(
        np.r_[
            magnitudes,
            -magnitudes,
            np.linspace(-1, 3, 999),
            np.linspace(-80, overflow_threshold + 1, 999),
            special,
        ],
        dtype,
    )
    function_index = np.arange(4, dtype=dtype)
    result = backend.run(
        select_function, x=np.repeat(x[:, None], 4, 1), function_index=function_index
    ).value
    for index, function in enumerate((np.exp, np.expm1, np.log, np.log1p)):
        exact = function(x.astype(np.longdouble)).astype("d")
        error = contract.ulp_error(result[:, index], exact, dtype)
        assert error[~(np.abs(exact) < 4 * limits.tiny)].max() <= 4, function


@elukit.activation
def huber(z, delta=1.0):
    return elementary.where(abs(z) <= delta, 0.5 * z * z, delta * (abs(z) - 0.5 * delta))


@each_backend
@pytest.mark.parametrize("delta", [math.inf, np.float32([np.inf] * 4)], ids=["scalar", "tensor"])
def test_an_infinite_parameter_in_the_untaken_branch_has_no_effect(backend, delta):
    x = np.float32([-1, 0, 1, 2])
    gradients = backend.run(huber, x=x, delta=delta).gradients
    np.testing.assert_array_equal(gradients["x"], x)
    np.testing.assert_array_equal(gradients.get("delta", 0), 0)


@elukit.activation
def guarded_terms(z, a):
    """For z <= 0 or a = 0, each term has an untaken branch with a NaN or infinite derivative."""
    where, root = elementary.where, elementary.sqrt(z)
    in_condition = where(root > 1, root, 0.0)
    in_two_branches = where(z > 8, root, 0.0) + where(z > 1, where(z > 2, root * root, root), 0.0)
    infinite = where(z > 100, math.inf * z, 0.0)
    return in_condition + in_two_branches + infinite + where(a * z > 0, z * (1 / a), z)


@each_backend
def test_untaken_branches_add_nothing_to_first_and_second_derivatives(backend):
    x = np.float32([-4, 0, 4, 16])
    gradients = backend.run(guarded_terms, x=x, a=np.float32([0, 0, 0, 2])).gradients
    np.testing.assert_allclose(gradients["x"], [1, 1, 2.25, 1.75], 1e-6)
    np.testing.assert_allclose(gradients["a"], [0, 0, 0, -4], 1e-6)
    second = backend.compute_second_derivative(guarded_terms, x, a=0.0)
    np.testing.assert_allclose(second, [0, 0, -1 / 32, -1 / 128], 1e-6, 1e-8)
