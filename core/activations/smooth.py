"""The smooth activations. Values and derivatives keep their relative accuracy in the tails."""

from .. import elementary
from .._compiler.expression import Expression
from .._definition import define_built_in
from ..elementary import (
    INVERSE_SQRT_2PI,
    at_least,
    at_most,
    clip,
    decay,
    minus_absolute,
    normal_tail,
    one_plus_squared,
    where,
)

#: For |z| above this, exp(-|z|) is 0 even in float64. Clamping a factor z to it avoids inf·0.
_SATURATION = 800.0
#: The corresponding bound for GELU, whose exponent is at least quadratic in z.
_GELU_SATURATION = 40.0
#: The tanh approximation of GELU is z·sigmoid(z·(_LINEAR + _CUBIC·z²)), with _LINEAR = 2·√(2/π) and
#: _CUBIC = 0.044715·_LINEAR.
_LINEAR, _CUBIC = 1.5957691216057308, 0.07135481627260025


@define_built_in(derivative_from_output=lambda y: y * (1.0 - y))
def sigmoid(z: Expression) -> Expression:
    return elementary.sigmoid(z)


@define_built_in(derivative_from_output=lambda y: 1.0 - y * y)
def tanh(z: Expression) -> Expression:
    return elementary.tanh(z)


def _softplus_derivative(z: Expression, beta: Expression, threshold: Expression) -> Expression:
    return where(beta * z > threshold, 1.0, elementary.sigmoid(beta * z))


@define_built_in(
    derivatives={"z": _softplus_derivative},
    requires={"beta": (lambda beta: beta != 0, "not be 0")},
    limits=["threshold"],
)
def softplus(z: Expression, beta: Expression, threshold: Expression) -> Expression:
    return where(beta * z > threshold, z, elementary.softplus(beta * z) * (1.0 / beta))


def _sigmoid_gate(z: Expression, t: Expression) -> Expression:
    """Return z·sigmoid(t)."""
    e = decay(minus_absolute(t))
    return z * where(t > 0, 1.0, e) / (1.0 + e)


def _sigmoid_gate_derivative(t: Expression, z_dt_dz: Expression) -> Expression:
    """Return the derivative of z·sigmoid(t), given z·dt/dz."""
    e = decay(minus_absolute(t))
    positive_branch, negative_branch = e * (1.0 + z_dt_dz) + 1.0, e * (e + (1.0 + z_dt_dz))
    return where(t > 0, positive_branch, negative_branch) / one_plus_squared(e)


@define_built_in(
    derivatives={"z": lambda z: _sigmoid_gate_derivative(z, clip(z, -_SATURATION, _SATURATION))}
)
def silu(z: Expression) -> Expression:
    return _sigmoid_gate(at_least(z, -_SATURATION), z)


def _gelu_tanh_derivative(z: Expression) -> Expression:
    z = clip(z, -_GELU_SATURATION, _GELU_SATURATION)
    return _sigmoid_gate_derivative(
        z * (_CUBIC * (z * z) + _LINEAR), z * (3 * _CUBIC * (z * z) + _LINEAR)
    )


@define_built_in(derivatives={"z": _gelu_tanh_derivative}, name="gelu")
def gelu_tanh(z: Expression) -> Expression:
    clamped = clip(z, -_GELU_SATURATION, _GELU_SATURATION)
    return _sigmoid_gate(
        at_least(z, -_GELU_SATURATION), clamped * (_CUBIC * (clamped * clamped) + _LINEAR)
    )


def _clamp_minus_absolute(z: Expression) -> Expression:
    return at_least(minus_absolute(z), -_GELU_SATURATION)


def _gelu_derivative(z: Expression) -> Expression:
    gaussian, ratio = normal_tail(z)
    negative_branch = gaussian * (INVERSE_SQRT_2PI * _clamp_minus_absolute(z) + ratio)
    return where(z > 0, 1.0 - negative_branch, negative_branch)


@define_built_in(derivatives={"z": _gelu_derivative})
def gelu(z: Expression) -> Expression:
    gaussian, ratio = normal_tail(z)
    # For z < 0, Φ(z) underflows before z·Φ(z) does, so `gaussian` is the last factor.
    return where(z > 0, z * (1.0 - gaussian * ratio), gaussian * (_clamp_minus_absolute(z) * ratio))


def _compute_mish_terms(z: Expression) -> tuple[Expression, Expression, Expression, Expression]:
    """Return e = exp(-|z|), and a, c and h such that tanh(softplus(z)) = a·(1 - c / (1 + h)).

    The fraction is at most 0.4, which attenuates its rounding error.
    """
    e = decay(minus_absolute(z))
    c = where(z > 0, 2.0 * e, 0.5 * e + 0.5) * e
    return e, where(z > 0, 1.0, e), c, where(z > 0, 2.0, 0.5) * e + c


def _mish_derivative(z: Expression) -> Expression:
    e, a, c, h = _compute_mish_terms(z)
    z_term = clip(z, -_SATURATION, _SATURATION) * (e * e + e) * where(z > 0, 4.0 * e, 1.0)
    return a + (z_term - a * (c * h + c)) / one_plus_squared(h)


@define_built_in(derivatives={"z": _mish_derivative})
def mish(z: Expression) -> Expression:
    _, a, c, h = _compute_mish_terms(z)
    product = at_least(z, -_SATURATION) * a
    return product - at_most(product, _SATURATION) * (c / (1.0 + h))
