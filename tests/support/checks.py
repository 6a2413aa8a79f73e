"""The assertions of the numerical contract. Errors are in ulp, with no absolute tolerance."""

import numpy as np
import pytest
from arrays import make_array, to_float64

from elukit import contract, reference

ELU_FAMILY = [
    ("elu", {}),
    ("elu", {"alpha": 0.3}),
    ("elu", {"alpha": -2.0}),
    ("elu", {"alpha": 0.0}),
    ("selu", {}),
    ("celu", {"alpha": 0.1}),
    ("celu", {"alpha": 300.0}),
    ("celu", {"alpha": -0.3}),
    ("pelu", {"a": 1.7, "b": 0.6}),
    ("prelu", {"weight": 0.25}),
    ("leaky_relu", {}),
    ("elu_plus_one", {}),
]
OTHER_ACTIVATIONS = [
    ("xielu", {"alpha_p": 0.8, "alpha_n": 1.1}),
    ("relu", {}),
    ("sigmoid", {}),
    ("tanh", {}),
    ("softplus", {"threshold": 800.0}),
    ("softplus", {"beta": 1.7, "threshold": 3.0}),
    ("silu", {}),
    ("mish", {}),
    ("gelu", {}),
    ("gelu", {"approximate": "tanh"}),
]


def parametrize_activations(cases):
    ids = [f"{name}{list(parameters.values())}" for name, parameters in cases]
    return pytest.mark.parametrize(("name", "parameters"), cases, ids=ids)


def sample_inputs(dtype):
    """Return every half-precision value or, for wider dtypes, samples that are dense near zero."""
    if dtype in ("float16", "bfloat16"):
        return np.arange(2**16, dtype=np.uint16).view(make_array(0, dtype).dtype)
    rng = np.random.default_rng(0)
    samples = [
        rng.integers(2**32, size=16000, dtype=np.uint32).view(np.float32),
        -(10 ** rng.uniform(-9, 0, 10000)),
        rng.uniform(-2.5, 0.5, 15000),
        rng.uniform(-15, 15, 12000),
        rng.uniform(-110, 110, 12000),
        [0.0, -0.0, np.inf, -np.inf, np.nan],
    ]
    return make_array(np.concatenate(samples), dtype)


def assert_within_contract(name, quantity, z, result, dtype, extra_ulp=0, **parameters):
    error, bound = contract.error_and_bound(
        name, quantity, to_float64(z), result, dtype, **parameters
    )
    if error.size:
        worst_index = np.argmax(error - bound)
        assert error.flat[worst_index] <= bound.flat[worst_index] + extra_ulp, (
            f"{name} {quantity} in {dtype} at z = {to_float64(z).flat[worst_index]!r} is "
            f"{result.flat[worst_index]!r}: {error.flat[worst_index]:.3f} ulp off"
        )


def assert_sum(result, terms, magnitudes, axes, dtype, bound):
    exact = terms.sum(axes).reshape(result.shape)
    allowed = bound * magnitudes.sum(axes).reshape(result.shape)
    excess = np.abs(result - exact) - allowed - contract.ulp(exact, dtype) / 2
    assert np.all(excess <= 0), f"{result} is not {exact}"


def check_call(backend, name, grad, dim, set_strides=lambda name, t: t, **arguments):
    """Run one call, and check its value, every gradient and every dtype."""
    result = backend.run(name, grad, dim, set_strides, **arguments)
    x, residual = arguments["x"], arguments.get("residual")
    dtype = grad.dtype.name
    compute_dtype = np.float64 if dtype == "float64" else np.float32
    shape = [-1 if d == dim % x.ndim else 1 for d in range(x.ndim)]
    broadcast_operands = {
        key: value.astype(compute_dtype).reshape(shape) if isinstance(value, np.ndarray) else value
        for key, value in arguments.items()
        if key not in ("x", "residual")
    }
    parameters = {
        key: v if isinstance(v, str) else to_float64(v)
        for key, v in broadcast_operands.items()
        if key != "bias"
    }
    z = x.astype(compute_dtype) + broadcast_operands.get("bias", compute_dtype(0))
    z = to_float64(z if residual is None else z + residual.astype(compute_dtype))

    arrays = {key: a.dtype.name for key, a in arguments.items() if isinstance(a, np.ndarray)}
    assert result.dtypes == {"value": dtype, **arrays}
    assert result.value.shape == x.shape
    assert_within_contract(
        name, "value", z, result.value, dtype, backend.get_extra_ulp(name, dtype), **parameters
    )

    z = reference.adjust_input_for_jax(name, z) if backend.name == "jax" else z
    (exact, term_magnitudes, _), g = (
        reference.compute_details(name, z, **parameters),
        to_float64(grad),
    )
    for key, gradient in result.gradients.items():
        assert gradient.shape == arguments[key].shape
        if key in ("x", "residual"):
            # The derivative's bound, plus one rounding for the product unless its dtype is wider.
            _, bound = contract.error_and_bound(name, "derivative", z, z, arrays[key], **parameters)
            bound = bound if arrays[key] in ("float16", "bfloat16") else 2 * bound + 0.5
            error = contract.ulp_error(
                gradient, g * exact.derivative, arrays[key], g * term_magnitudes["derivative"]
            )
            assert np.all(error <= bound)
            continue
        terms = g * (exact.derivative if key == "bias" else exact.gradients[key])
        magnitudes = np.abs(g) * term_magnitudes["derivative" if key == "bias" else key]
        axes = tuple(d for d in range(x.ndim) if d != dim % x.ndim or gradient.size == 1)
        assert_sum(gradient, terms, magnitudes, axes, arrays[key], backend.sum_bound)


def check_value_and_derivative(backend, name, parameters, dtype):
    x = sample_inputs(dtype)
    if name == "celu" and parameters["alpha"] < 0:
        x = x[x != -np.inf]  # The contract covers -inf only for a positive alpha.
    if name == "xielu" or (name in ("silu", "mish", "gelu") and not backend.has_kernels):
        x = x[
            ~np.isinf(to_float64(x))
        ]  # The terms of xIELU, and torch's own operators, give NaN there.
    result = backend.run(name, x=x, **parameters)
    assert result.dtypes["value"] == dtype
    value, z, extra_ulp = result.value, to_float64(x), backend.get_extra_ulp(name, dtype)
    # The derivative that torch's native operators give at NaN depends on the element's index.
    is_checked = np.full(z.shape, True) if backend.has_kernels else ~np.isnan(z)
    z_checked = (reference.adjust_input_for_jax(name, z) if backend.name == "jax" else z)[
        is_checked
    ]
    assert_within_contract(
        name,
        "derivative",
        z_checked,
        result.gradients["x"][is_checked],
        dtype,
        extra_ulp,
        **parameters,
    )
    if backend.name == "jax":
        # XLA reads a subnormal operand as zero.
        flushed = (np.abs(z) < 2.0**-126) & (value == value[z == 0][0])
        z = np.where(flushed, 0.0, z)
    assert_within_contract(name, "value", z, value, dtype, extra_ulp, **parameters)
