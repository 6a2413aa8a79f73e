"""`@elukit.activation`: valid and invalid definitions, pickling, and calls on lists."""

import copy
import inspect
import math
import pickle
import subprocess
import sys
from functools import partial, reduce, wraps

import numpy as np
import pytest
from defined import all_operations, all_operations_in_numpy, lrelu

import elukit
from elukit import elementary as e
from elukit import lists
from elukit._definition import ACTIVATIONS, Activation, get_defined_activation
from elukit.activations import exponential


def test_lists_take_parameters_by_position_or_by_name():
    assert lrelu([-10, 1, 1e3], 0.5, gain=2) == [-10.0, 2.0, 256.0]
    z = np.r_[np.linspace(-6, 6, 101), 3, 4]
    np.testing.assert_allclose(all_operations(z.tolist()), all_operations_in_numpy(z), 1e-14)


def test_lists_give_infinity_and_nan_where_python_would_raise():
    for function, z, expected in [
        (e.exp, 1e3, math.inf),
        (e.log, 0.0, -math.inf),
        (e.log1p, -2.0, math.nan),
        (e.sqrt, -1.0, math.nan),
        (lambda z: -1 / z, 0.0, -math.inf),
        (lambda z: e.maximum(0, z), math.nan, math.nan),
        (lambda z: e.minimum(z - z * 0.5, z / z), 0.0, math.nan),
    ]:
        np.testing.assert_equal(elukit.activation(function)([z]), [expected])


def test_an_activation_has_the_metadata_of_its_definition_and_pickles():
    assert (all_operations.__name__, all_operations.__module__) == ("all_operations", "defined")
    assert all_operations.__doc__.startswith("Every operation")
    assert pickle.loads(pickle.dumps(lrelu)) is copy.deepcopy(lrelu) is lrelu


def test_the_signature_has_the_call_options():
    assert str(inspect.signature(all_operations)).startswith(
        "(z, /, a=0.7, *, bias=None, residual="
    )


def test_cloudpickle_stores_the_traced_value_derivative_and_defaults():
    cloudpickle, functions = pytest.importorskip("cloudpickle"), []
    for gain in (1.0, 2.0, 3.0):
        decorate = elukit.activation(derivatives={"z": lambda z, a: gain * a})  # noqa: B023
        functions.append(decorate(lambda z, a=2.0: gain * a * z))  # noqa: B023
        functions[-1].__wrapped__.__defaults__ = (5.0,)
    stored = cloudpickle.dumps(functions)
    for restored, original in zip(pickle.loads(stored), functions, strict=True):
        assert vars(get_defined_activation(restored)) == vars(get_defined_activation(original))
    code = "import pickle, sys; print([f([1]) for f in pickle.load(sys.stdin.buffer)])"
    output = subprocess.check_output([sys.executable, "-P", "-c", code], input=stored)
    assert output.strip() == b"[[2.0], [4.0], [6.0]]"


def test_a_pickle_that_stores_the_definition_is_traced_on_load():
    class StoredDefinition:
        def __reduce__(self):
            return Activation, (lambda z: 3 * z, {"z": lambda z: 3})

    restored = pickle.loads(pytest.importorskip("cloudpickle").dumps(StoredDefinition()))
    assert lists.activate(restored.key, [2.0], ()) == [6.0]


def test_a_definition_with_the_names_of_a_built_in_is_not_built_in():
    def elu(z, alpha=1.0):
        return 2 * alpha * z

    elu.__module__, elu.__qualname__ = exponential.__name__, "elu"
    function = elukit.activation(elu)
    assert not get_defined_activation(function).is_built_in
    assert (function([1.0]), elukit.elu([1.0])) == ([2.0], [1.0])


def test_a_wrapper_as_a_definition_has_its_own_defaults_unless_it_is_variadic():
    def scale(z, gain=2.0):
        return gain * z

    assert elukit.activation(wraps(scale)(lambda z, gain=3.0: scale(z, gain)))([1.0]) == [3.0]
    assert elukit.activation(wraps(scale)(lambda *values: -scale(*values)))([1.0]) == [-2.0]


def test_the_key_of_a_wrapper_never_resolves_to_the_wrapped_activation(monkeypatch):
    definition = lrelu.__wrapped__
    doubled = elukit.activation(wraps(definition)(lambda *values: 2 * definition(*values)))
    key = get_defined_activation(doubled).key
    monkeypatch.delitem(ACTIVATIONS, key)
    with pytest.raises(KeyError, match="a wrapper of defined:lrelu"):
        ACTIVATIONS[key]


def test_a_key_resolves_through_a_decorator_above_the_activation(monkeypatch):
    monkeypatch.setattr("defined.lrelu", wraps(lrelu)(lambda z: z))
    assert ACTIVATIONS["defined:lrelu@0"] is get_defined_activation(lrelu)


def test_get_defined_activation_accepts_the_function_and_its_unpickled_copy():
    cloudpickle, local = pytest.importorskip("cloudpickle"), elukit.activation(lambda z: z * z)
    for function in (lrelu, local):
        restored = pickle.loads(cloudpickle.dumps(function))
        assert get_defined_activation(restored).key == get_defined_activation(function).key


def test_get_defined_activation_rejects_wrappers_and_other_callables():
    local = elukit.activation(lambda z: z * z)
    wrappers = [wraps(local)(f) for f in (lambda z: z, lambda z: local(z), partial(local))]
    for function in (*wrappers, local.__wrapped__, elukit.elu, abs, None):
        assert get_defined_activation(function) is None


def test_a_spline_on_a_list_emits_each_shared_step_once():
    """With a copy of `y` in both branches, the source would have 2**200 terms."""

    def spline(z):
        y = 0.5 * z
        for knot in range(200):
            y = e.where(z > knot, y + 0.1 * (z - knot), y)
        return y

    z = np.array([-2, 0.5, 7.25, 300])
    expected = 0.5 * z + 0.1 * np.maximum(z[:, None] - np.arange(200), 0).sum(1)
    np.testing.assert_allclose(elukit.activation(spline)(z.tolist()), expected, 1e-13)


def test_a_step_shared_within_an_untaken_branch_is_not_evaluated():
    """`decay` raises OverflowError for a large positive argument."""
    function = elukit.activation(lambda z: e.where(z > 0, z, e.decay(z) * e.decay(z)))
    assert function([1e3, 0.0]) == [1e3, 1.0]


def test_a_definition_too_deep_for_lists_raises():
    deep = elukit.activation(lambda z: reduce(lambda total, _: total * z + 2, range(120), z))
    with pytest.raises(ValueError, match="nests more operations"):
        deep([0.5])


def test_a_new_definition_under_an_old_name_is_a_new_activation():
    def define_scaled(factor):
        return elukit.activation(lambda z: factor * z)

    double, triple = define_scaled(2), define_scaled(3)
    assert (double([1]), triple([1])) == ([2.0], [3.0])


@pytest.mark.parametrize(
    "function",
    [
        lambda z: math.exp(z),
        lambda z: np.sin(z),
        lambda z: z.sin(),
        lambda z: z if z > 0 else 0.0,
        lambda z: max(z, 0),
        lambda z: 0 < z < 1,
        lambda z: z % 2,
        lambda z: z**1.5,
        lambda z: 2**z,
        lambda z: z * np.ones(2),
        lambda z: e.where(z, 1, 2),
        lambda z: e.sin(z),
        lambda z: None,
    ],
)
def test_an_unsupported_operation_is_refused_at_definition(function):
    with pytest.raises(TypeError, match=r"cannot compile .* elukit\.elementary: clip, exp"):
        elukit.activation(function)


@pytest.mark.parametrize(
    ("function", "derivatives", "error", "message"),
    [
        (lambda: 1, {}, TypeError, "takes z and up to 16 parameters"),
        (lambda z, *rest: z, {}, TypeError, "rest must be a positional, non-variadic"),
        (lambda z, bias: z, {}, TypeError, "the parameter name bias is reserved"),
        (lambda z, a=None: z, {}, TypeError, "the default of a must be a number"),
        (lambda z, a: a, {}, ValueError, "does not depend on z"),
        (lambda x: x * x, {"z": lambda x: x}, ValueError, r"has 'z', not one of \['x'\]"),
        (lambda z: z * z, {"z": lambda z: z}, ValueError, "given for z is -0.023 at z = -0.023"),
        (
            lambda z: e.clip(z, 0, 256),
            {"z": lambda z: z > 0},
            ValueError,
            "automatic derivative is 0",
        ),
        (lambda z, a=1: a * z, {"z": lambda z, a: 1}, ValueError, "a = 1.37"),
        (lambda z, a=0: a * z + z, {"z": lambda z, a: 1}, ValueError, "a = 0.29"),
        (lambda z, a: a * z, {"z": lambda z: 1}, TypeError, r"given for z must take \(z, a\)"),
        (lambda z: z, {"z": lambda z: z.cos()}, TypeError, "given for z uses something"),
        (lambda z, a=math.nan: z, {}, ValueError, "must not be NaN"),
        (lambda z, a: a * z, {"a": lambda z, a: a}, ValueError, "given for a"),
    ],
)
def test_an_invalid_definition_raises_a_specific_error(function, derivatives, error, message):
    with pytest.raises(error, match=message):
        elukit.activation(derivatives=derivatives)(function)


@pytest.mark.parametrize(
    ("values", "keywords", "message"),
    [
        ((), {}, "the parameter a is missing"),
        ((1, 2), {}, "takes 1 parameters"),
        ((1,), {"a": 2}, "a is given twice"),
        ((1,), {"bias": [1]}, "bias is not an argument for a list"),
        (("1",), {}, "a must be a number"),
    ],
)
def test_an_invalid_call_raises_a_specific_error(values, keywords, message):
    with pytest.raises(TypeError, match=message):
        elukit.activation(lambda z, a: a * z)([1.0], *values, **keywords)
