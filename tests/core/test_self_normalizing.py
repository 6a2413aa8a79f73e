"""The constants of self-normalising networks."""

import math

import mpmath
import pytest

from elukit import SELU_ALPHA, SELU_SCALE, selu_parameters
from elukit.self_normalizing import compute_alpha_dropout_constants


def test_the_default_fixed_point_gives_the_selu_constants():
    assert selu_parameters() == (SELU_ALPHA, SELU_SCALE)
    # One ulp away, the solver runs.
    solved = selu_parameters(var=math.nextafter(1, 2), weight_square_sum=1 + 1e-15)
    assert solved == pytest.approx((SELU_ALPHA, SELU_SCALE), rel=1e-13)


def test_known_fixed_points():
    assert selu_parameters(0, 2) == pytest.approx((1.9712557503, 1.0607090761), abs=1e-10)
    shifted = selu_parameters(-0.1, 2, weight_sum=1)
    assert shifted == pytest.approx((1.9769021954, 1.0738512396), abs=1e-10)


@pytest.mark.parametrize(
    ("mean", "var", "weight_sum", "weight_square_sum"),
    [(0, 1e-12, 0, 1), (0, 1e6, 0, 1), (0.3, 1, -2, 1), (-0.5, 3, 1, 0.5), (0, 1, 5, 4)],
)
def test_the_solution_is_a_fixed_point(mean, var, weight_sum, weight_square_sum):
    alpha, scale = selu_parameters(
        mean, var, weight_sum=weight_sum, weight_square_sum=weight_square_sum
    )
    with mpmath.workdps(50):
        m, v = mpmath.mpf(mean * weight_sum), mpmath.mpf(var * weight_square_sum)
        s = mpmath.sqrt(v)
        # E[exp(j·z); z ≤ 0] in closed form, at a precision where its cancellation does no harm.
        e0, e1, e2 = (
            mpmath.exp(j * m + j * j * v / 2) * mpmath.ncdf(-m / s - j * s) for j in range(3)
        )
        density = s * mpmath.npdf(m / s)
        first = scale * (m * (1 - e0) + density + alpha * (e1 - e0))
        second = scale**2 * ((m * m + v) * (1 - e0) + m * density + alpha**2 * (e2 - 2 * e1 + e0))
    assert float(first) == pytest.approx(mean, abs=1e-11 * math.sqrt(var))
    assert float(second - first**2) == pytest.approx(var, rel=1e-11, abs=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"mean": 5.0},
        {"mean": -5.0},
        {"mean": 0.5, "weight_sum": 1e3},
        {"mean": 1e200},
        {"var": 1e308},
        {"var": 1e-300, "weight_square_sum": 1e-300},
    ],
)
def test_no_solution_is_a_clear_error(arguments):
    with pytest.raises(ValueError, match="no positive alpha and scale give mean="):
        selu_parameters(**arguments)


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("var", 0, "positive"),
        ("var", -1, "positive"),
        ("weight_square_sum", 0, "positive"),
        ("mean", math.nan, "finite"),
        ("weight_sum", math.inf, "finite"),
    ],
)
def test_selu_parameters_names_a_bad_argument(argument, value, message):
    with pytest.raises(ValueError, match=f"{argument} must be {message}"):
        selu_parameters(**{argument: value})


@pytest.mark.parametrize("rate", [1e-6, 0.05, 0.5, 0.999])
@pytest.mark.parametrize(("mean", "var"), [(0.0, 1.0), (0.0, 2.0), (-0.1, 0.5)])
def test_dropout_constants_keep_the_mean_and_variance(rate, mean, var):
    gain, offset, dropped = compute_alpha_dropout_constants(rate, mean, var)
    kept = gain * mean + offset
    assert (1 - rate) * kept + rate * dropped == pytest.approx(mean, abs=1e-13)
    variance = (1 - rate) * (gain**2 * var + (kept - mean) ** 2) + rate * (dropped - mean) ** 2
    assert variance == pytest.approx(var, rel=1e-13)
    assert (dropped - offset) / gain == pytest.approx(-math.prod(selu_parameters(mean, var)))


def test_dropout_constants_use_the_given_selu():
    gain, offset, dropped = compute_alpha_dropout_constants(0.2, alpha=2.0, scale=1.5)
    assert (dropped - offset) / gain == pytest.approx(-3.0)


def test_dropout_constants_at_rates_0_and_1():
    assert compute_alpha_dropout_constants(0, -0.1, 2)[:2] == (1.0, 0.0)
    assert compute_alpha_dropout_constants(1, -0.1, 2) == (0.0, -0.1, -0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rate": -0.1}, "between 0 and 1"),
        ({"rate": 1.1}, "between 0 and 1"),
        ({"rate": math.nan}, "finite"),
        ({"rate": 0.1, "var": 0}, "var must be positive"),
        ({"rate": 0.1, "alpha": 1.0}, "both alpha and scale"),
        ({"rate": 0.1, "mean": 5.0}, "no positive alpha"),
    ],
)
def test_dropout_constants_refuse_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_alpha_dropout_constants(**arguments)
