"""The list API."""

import math
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import mpmath
import numpy as np
import pytest

import elukit
from elukit import SELU_ALPHA, SELU_SCALE
from elukit.contract import error_and_bound

FUNCTIONS = [elukit.elu, elukit.selu, elukit.celu]


def test_import_loads_no_numerical_library():
    code = "import sys, elukit; elukit.selu([-1]); elukit.selu_parameters(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "scipy", "jax", "torch"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        *(("elu", {"alpha": alpha}) for alpha in (1.0, 0.3, 0.0, -2.0)),
        ("selu", {}),
        ("selu", {"alpha": 2.0, "scale": 1.5}),
        *(("celu", {"alpha": alpha}) for alpha in (1.0, 0.1, 30.0, -2.0)),
    ],
)
def test_lists_meet_the_float64_contract(name, parameters):
    magnitudes = np.geomspace(1e-300, 1e3, 2000)
    z = np.concatenate([-magnitudes, magnitudes, np.linspace(-40, 0, 2000)])
    result = getattr(elukit, name)(z.tolist(), **parameters)
    error, bound = error_and_bound(name, "value", z, result, "float64", **parameters)
    assert (error <= bound).all()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_any_real_numbers_give_a_list_of_floats(function):
    values = [2, True, -1.0, Fraction(-1, 2), Decimal("-0.25"), np.float32(-2), np.float64(3)]
    expected = function([2.0, 1.0, -1.0, -0.5, -0.25, -2.0, 3.0])
    for iterable in (values, tuple(values), iter(values), np.array(values, float)):
        result = function(iterable)
        assert result == expected
        assert type(result) is list
        assert {type(y) for y in result} == {float}
    assert function([]) == []


def test_the_input_is_not_modified():
    values = [-1.0, 1.0]
    assert elukit.elu(values) == [math.expm1(-1), 1.0]
    assert values == [-1.0, 1.0]


@pytest.mark.parametrize(
    ("function", "limit"),
    [(elukit.elu, -1.0), (elukit.selu, -SELU_ALPHA * SELU_SCALE), (elukit.celu, -1.0)],
)
def test_extreme_values_do_not_overflow(function, limit):
    assert function([-1e308, -math.inf, -(10**400)]) == [limit] * 3
    assert function([math.inf, 10**400]) == [math.inf] * 2
    assert 1e300 <= function([1e300])[0] < 2e300
    assert math.isnan(function([math.nan])[0])


def test_celu_with_a_negative_alpha_overflows_only_where_the_result_does():
    finite, *infinite = elukit.celu([-712 / 1024, -1e3, -math.inf], alpha=-1 / 1024)
    assert finite == pytest.approx(float(-mpmath.expm1(712) / 1024), rel=1e-15)
    assert infinite == [-math.inf] * 2


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("values", [1.0, None, "12", b"12", {1: 2}])
def test_a_non_list_is_refused(function, values):
    with pytest.raises(TypeError, match=f"{function.__name__}: values must be a list"):
        function(values)


@pytest.mark.parametrize(
    "item", ["1", None, [1.0], 1j, np.complex64(1j), np.complex128(1j), np.str_("1"), np.ones(1)]
)
def test_a_bad_item_is_named(item):
    with pytest.raises(TypeError, match=r"elu: values\[1\] must be a real number"):
        elukit.elu([1.0, item])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_bad_parameters_are_refused_even_for_an_empty_list(function):
    for alpha in (math.nan, math.inf, -math.inf):
        with pytest.raises(ValueError, match="alpha must be finite"):
            function([], alpha=alpha)
    with pytest.raises(TypeError, match="alpha must be a number"):
        function([], alpha="1")


def test_celu_refuses_a_zero_alpha():
    with pytest.raises(ValueError, match="alpha must not be 0"):
        elukit.celu([1.0], alpha=0)
