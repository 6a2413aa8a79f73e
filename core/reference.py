"""The activations in NumPy float64, written from their definitions. No kernel shares this code."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import erfcx, expit, ndtr

Floats = NDArray[np.float64]


class Exact(NamedTuple):
    """An activation and its derivatives, element by element."""

    value: Floats
    derivative: Floats
    second_derivative: Floats
    #: The derivative for each parameter, by name.
    gradients: dict[str, Floats]

    @property
    def slope(self) -> Floats:
        """An alias of `derivative`, under its name in result files."""
        return self.derivative


class Details(NamedTuple):
    """The exact results, and the quantities that their error bounds depend on."""

    exact: Exact
    #: For "value", "derivative" and each parameter: the sum of the magnitudes of that result's
    #: terms. It exceeds the result's magnitude only where terms of opposite signs cancel.
    magnitudes: dict[str, Floats]
    #: The exponent t of the factor exp(t) in the tail, and 0 outside the tail.
    exponent: Floats


def evaluate(name: str, z: ArrayLike, **parameters: Any) -> Exact:
    """Return the activation `name` and its derivatives at `z`.

    `parameters` broadcast against `z`, and have the defaults of the PyTorch functions.

    >>> float(reference.evaluate("elu", 0.0, alpha=0.5).derivative)
    0.5
    """
    return compute_details(name, z, **parameters).exact


def adjust_input_for_jax(name: str, z: ArrayLike) -> Floats:
    """Return the `z` at which the reference of `name` matches JAX.

    JAX's leaky ReLUs take the positive branch at zero, so zero becomes the smallest subnormal.

    >>> reference.adjust_input_for_jax("leaky_relu", [0.0, 1.0]).tolist()
    [5e-324, 1.0]
    """
    z = np.asarray(z, np.float64)
    return np.where(z == 0, 5e-324, z) if name in ("leaky_relu", "prelu") else z


def compute_details(name: str, z: ArrayLike, **parameters: Any) -> Details:
    """Return `evaluate(name, z, **parameters)`, the terms' magnitudes and the tail's exponent.

    >>> float(reference.compute_details("celu", -3.0, alpha=2.0).exponent)
    -1.5
    """
    z = np.asarray(z, np.float64)
    converted = {
        key: value if isinstance(value, (str, bool)) else np.asarray(value, np.float64)
        for key, value in parameters.items()
    }
    shape = np.broadcast_shapes(z.shape, *map(np.shape, converted.values()))
    with np.errstate(all="ignore"):
        results = _DEFINITIONS[name](z, **converted)
        exponent = np.broadcast_to(results.pop("exponent", 0.0), shape)
        terms = {key: t if isinstance(t, list) else [t] for key, t in results.items()}
        sums = {key: sum(t, np.zeros(shape)) for key, t in terms.items()}
        magnitudes = {key: sum(map(np.abs, t), np.zeros(shape)) for key, t in terms.items()}
    value, derivative, second = (
        np.asarray(sums.pop(key)) for key in ("value", "derivative", "second")
    )
    return Details(Exact(value, derivative, second, sums), magnitudes, exponent)


# Each definition returns its "value", its "derivative", its "second" derivative and a derivative
# for each parameter. A result that crosses zero is a list of its terms.


def _select_by_sign(z: Floats, **results: tuple[Any, Any]) -> dict[str, Any]:
    """Select each result from its pair: the first item where z > 0, and otherwise the second."""
    return {
        key: [np.where(z > 0, *pair) for pair in zip(positive, negative, strict=True)]
        if isinstance(positive, list)
        else np.where(z > 0, positive, negative)
        for key, (positive, negative) in results.items()
    }


def _multiply_tail(factor: Any, tail: Any) -> Floats:
    """Return factor·tail, or its limit 0 where `factor` is infinite and `tail` is 0."""
    return np.where((tail == 0) & ~np.isnan(factor), 0.0, factor * tail)


def _selu(z: Floats, alpha: Any = 1.6732632423543772, scale: Any = 1.0507009873554805) -> Any:
    derivative = scale * alpha * np.exp(z)
    return _select_by_sign(
        z,
        value=(scale * z, scale * alpha * np.expm1(z)),
        derivative=(scale, derivative),
        second=(0, derivative),
        alpha=(0, scale * np.expm1(z)),
        scale=(z, alpha * np.expm1(z)),
        exponent=(0, z),
    )


def _elu(z: Floats, alpha: Any = 1.0) -> Any:
    return {key: result for key, result in _selu(z, alpha, 1.0).items() if key != "scale"}


def _celu(z: Floats, alpha: Any = 1.0) -> Any:
    t = z / alpha
    return _select_by_sign(
        z,
        value=(z, alpha * np.expm1(t)),
        derivative=(1, np.exp(t)),
        second=(0, np.exp(t) / alpha),
        alpha=([0, 0], [np.expm1(t), -_multiply_tail(t, np.exp(t))]),
        exponent=(0, t),
    )


def _pelu(z: Floats, a: Any, b: Any) -> Any:
    t = z / b
    return _select_by_sign(
        z,
        value=(a * t, a * np.expm1(t)),
        derivative=(a / b, a / b * np.exp(t)),
        second=(0, a / b**2 * np.exp(t)),
        a=(t, np.expm1(t)),
        b=(-a * t / b, -a / b * _multiply_tail(t, np.exp(t))),
        exponent=(0, t),
    )


def _elu_plus_one(z: Floats) -> Any:
    e = np.exp(z)
    return _select_by_sign(z, value=(z + 1, e), derivative=(1, e), second=(0, e), exponent=(0, z))


def _xielu(z: Floats, alpha_p: Any, alpha_n: Any, beta: Any = 0.5, eps: Any = -1e-6) -> Any:
    t, is_unclamped = np.minimum(z, eps), ~(z > eps)
    expm1_t = np.expm1(t)
    return _select_by_sign(
        z,
        value=([alpha_p * z * z, beta * z], [alpha_n * expm1_t, (beta - alpha_n) * z]),
        derivative=(
            [2 * alpha_p * z, beta],
            [alpha_n * np.where(is_unclamped, expm1_t, -1.0), beta],
        ),
        second=(2 * alpha_p, np.where(is_unclamped, alpha_n * np.exp(t), 0.0)),
        alpha_p=(z * z, 0),
        alpha_n=([0, 0], [expm1_t, -z]),
        beta=(z, z),
        eps=(0, np.where(is_unclamped, 0.0, alpha_n * np.exp(t))),
    )


def _prelu(z: Floats, weight: Any) -> Any:
    return _select_by_sign(
        z, value=(z, weight * z), derivative=(1, weight), second=(0, 0), weight=(0, z)
    )


def _leaky_relu(z: Floats, negative_slope: Any = 0.01) -> Any:
    results = _prelu(z, negative_slope)
    results["negative_slope"] = results.pop("weight")
    return results


def _relu(z: Floats) -> Any:
    return {"value": np.maximum(z, 0), "derivative": np.where(z <= 0, 0.0, 1.0), "second": 0.0}


def _sigmoid(z: Floats) -> Any:
    derivative = expit(z) * expit(-z)
    second = -derivative * np.tanh(z / 2)
    return {"value": expit(z), "derivative": derivative, "second": second, "exponent": -np.abs(z)}


def _tanh(z: Floats) -> Any:
    derivative = (1 / np.cosh(z)) ** 2
    second = -2 * derivative * np.tanh(z)
    return {
        "value": np.tanh(z),
        "derivative": derivative,
        "second": second,
        "exponent": -2 * np.abs(z),
    }


def _softplus(z: Floats, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    t = beta * z
    value = np.logaddexp(0, t) / beta
    results = _select_by_sign(
        t - threshold,
        value=(z, value),
        derivative=(1, expit(t)),
        second=(0, beta * expit(t) * expit(-t)),
        beta=([0, 0], [_multiply_tail(z, expit(t)) / beta, -value / beta]),
    )
    return results | {"threshold": 0.0, "exponent": np.minimum(t, 0)}


def _apply_gate(
    z: Floats, gate: Floats, gate_derivative: Floats, gate_second: Floats, exponent: Floats
) -> Any:
    """Return z·gate, given the gate's first two derivatives."""
    return {
        "value": _multiply_tail(z, gate),
        "derivative": [gate, _multiply_tail(z, gate_derivative)],
        "second": [2 * gate_derivative, _multiply_tail(z, gate_second)],
        "exponent": np.where(z > 0, 0.0, exponent),
    }


def _silu(z: Floats) -> Any:
    gate = _sigmoid(z)
    return _apply_gate(z, gate["value"], gate["derivative"], gate["second"], z)


def _mish(z: Floats) -> Any:
    inner, outer = _sigmoid(z), _tanh(np.logaddexp(0, z))
    gate_second = outer["second"] * inner["value"] ** 2 + outer["derivative"] * inner["derivative"]
    return _apply_gate(z, outer["value"], outer["derivative"] * inner["value"], gate_second, z)


def _gelu(z: Floats, approximate: str | bool = "none") -> Any:
    if approximate in ("none", False):
        density = np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
        # ndtr loses digits in the lower tail, and erfcx near zero.
        gate = np.where(z > -0.7, ndtr(z), erfcx(-z / np.sqrt(2)) * np.exp(-z * z / 2) / 2)
        return _apply_gate(z, gate, density, -_multiply_tail(z, density), -z * z / 2)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
    c = 2 * np.sqrt(2 / np.pi)
    dt, ddt = c * (1 + 3 * 0.044715 * z**2), c * 6 * 0.044715 * z
    # The exponential amplifies the rounding error of t, so t is computed in long double.
    z_extended, one = z.astype(np.longdouble), np.longdouble(1)
    t = (np.sqrt(2 / np.arctan(one)) * (z_extended + one * 44715 / 10**6 * z_extended**3)).astype(
        np.float64
    )
    inner = _sigmoid(t)
    gate_second = _multiply_tail(dt**2, inner["second"]) + _multiply_tail(ddt, inner["derivative"])
    return _apply_gate(z, inner["value"], _multiply_tail(dt, inner["derivative"]), gate_second, t)


_DEFINITIONS: dict[str, Any] = {
    "elu": _elu,
    "selu": _selu,
    "celu": _celu,
    "pelu": _pelu,
    "elu_plus_one": _elu_plus_one,
    "xielu": _xielu,
    "prelu": _prelu,
    "leaky_relu": _leaky_relu,
    "relu": _relu,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "softplus": _softplus,
    "silu": _silu,
    "mish": _mish,
    "gelu": _gelu,
}
