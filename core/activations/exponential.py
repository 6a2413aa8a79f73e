"""The ELU family: activations that are exponential below zero.

`derivative_from_output` requires non-negative parameters. It has only absolute accuracy, because y
+ α cancels in the tail.
"""

import math

from .._checks import check_number
from .._compiler.expression import Expression
from .._definition import define_built_in
from ..elementary import (
    at_least,
    at_most,
    decay,
    decay_minus_one,
    exp,
    expm1,
    known_positive,
    times_expm1,
    where,
)

#: For |t| below this, expm1(t) rounds to t. The linear branch there avoids underflow in z/α.
_LINEAR_THRESHOLD = 2.0**-100


def _divide_by_reciprocal(z: Expression, divisor: Expression) -> Expression:
    """Return z / divisor as a multiplication by the reciprocal, which is faster.

    Above 2^120 the reciprocal may be subnormal and flush to zero, so both operands are scaled.
    `at_most` prevents XLA from folding the two constants together.
    """
    needs_scaling = abs(divisor) > 2.0**120
    scaled = where(needs_scaling, at_most(z * 0.125, math.inf), z)
    return scaled * (1.0 / where(needs_scaling, divisor * 0.125, divisor))


def _clamp_exponent(t: Expression) -> Expression:
    """Clamp t where exp(t) is already 0, so that t·exp(t) is 0 rather than NaN at -∞."""
    return at_least(t, -800.0)


@define_built_in(
    derivative_from_output=lambda y, alpha: where(y > 0, 1.0, y + alpha), is_flat_at_zero=True
)
def elu(z: Expression, alpha: Expression) -> Expression:
    return where(z > 0, z, alpha * decay_minus_one(z))


@define_built_in(
    derivative_from_output=lambda y, alpha, scale: where(y > 0, scale, y + scale * alpha),
    is_flat_at_zero=True,
)
def selu(z: Expression, alpha: Expression, scale: Expression) -> Expression:
    return where(z > 0, scale * z, scale * alpha * decay_minus_one(z))


@define_built_in(derivative_from_output=lambda y: where(y > 1, 1.0, y), is_flat_at_zero=True)
def elu_plus_one(z: Expression) -> Expression:
    return where(z > 0, z + 1.0, decay(z))


def _celu_derivative(z: Expression, alpha: Expression) -> Expression:
    t = _divide_by_reciprocal(z, alpha)
    return where(z > 0, 1.0, where(known_positive(alpha), decay(t), exp(t)))


def _celu_alpha_derivative(z: Expression, alpha: Expression) -> Expression:
    t = _divide_by_reciprocal(z, alpha)
    positive_alpha = decay_minus_one(t) - _clamp_exponent(t) * decay(t)
    # The first branch avoids inf - inf, and the second avoids cancellation near zero.
    any_alpha = where(t > 1, exp(t) * (1.0 - t) - 1.0, expm1(t) - _clamp_exponent(t) * exp(t))
    return where(z > 0, 0.0, where(known_positive(alpha), positive_alpha, any_alpha))


@define_built_in(
    derivatives={"z": _celu_derivative, "alpha": _celu_alpha_derivative},
    derivative_from_output=lambda y, alpha: where(y > 0, 1.0, (1.0 / alpha) * (y + alpha)),
    requires={"alpha": (lambda alpha: alpha != 0, "not be 0")},
    is_flat_at_zero=True,
)
def celu(z: Expression, alpha: Expression) -> Expression:
    t = _divide_by_reciprocal(z, alpha)
    negative_branch = where(
        known_positive(alpha), alpha * decay_minus_one(t), times_expm1(alpha, t)
    )
    return where(z > -_LINEAR_THRESHOLD * abs(alpha), z, negative_branch)


def _pelu_a_derivative(z: Expression, a: Expression, b: Expression) -> Expression:
    t = _divide_by_reciprocal(z, b)
    return where(z > 0, t, decay_minus_one(t))


def _pelu_b_derivative(z: Expression, a: Expression, b: Expression) -> Expression:
    t = _divide_by_reciprocal(z, b)
    return -(a / b) * where(z > 0, t, _clamp_exponent(t) * decay(t))


@define_built_in(
    derivatives={
        "z": lambda z, a, b: where(z > 0, a / b, a / b * decay(_divide_by_reciprocal(z, b))),
        "a": _pelu_a_derivative,
        "b": _pelu_b_derivative,
    },
    derivative_from_output=lambda y, a, b: where(y > 0, a / b, (1.0 / b) * (y + a)),
    requires={"b": (lambda b: b > 0, "be positive")},
    is_flat_at_zero=True,
)
def pelu(z: Expression, a: Expression, b: Expression) -> Expression:
    return where(
        z > -_LINEAR_THRESHOLD * b, a / b * z, a * decay_minus_one(_divide_by_reciprocal(z, b))
    )


def _xielu_derivative(
    z: Expression, alpha_p: Expression, alpha_n: Expression, beta: Expression, eps: Expression
) -> Expression:
    negative_branch = alpha_n * where(z > eps, -1.0, decay_minus_one(at_most(z, eps)))
    return where(z > 0, 2.0 * alpha_p * z, negative_branch) + beta


@define_built_in(derivatives={"z": _xielu_derivative})
def xielu(
    z: Expression, alpha_p: Expression, alpha_n: Expression, beta: Expression, eps: Expression
) -> Expression:
    negative_branch = alpha_n * decay_minus_one(at_most(z, eps)) + (beta - alpha_n) * z
    return where(z > 0, (alpha_p * z + beta) * z, negative_branch)


def compute_stored_alphas(
    alpha_p: float, alpha_n: float, beta: float, eps: float
) -> tuple[float, float]:
    """Validate an XIELU layer's arguments, and return its stored parameters for αp and αn.

    The layer computes αp = softplus(stored_p) and αn = β + softplus(stored_n).
    """
    arguments = {"alpha_p_init": alpha_p, "alpha_n_init": alpha_n, "beta": beta, "eps": eps}
    alpha_p, alpha_n, beta, _ = (check_number("XIELU", *item) for item in arguments.items())
    if alpha_p <= 0:
        raise ValueError(f"XIELU: alpha_p_init must be positive, got {alpha_p}")
    if alpha_n <= beta:
        raise ValueError(f"XIELU: alpha_n_init must be above beta={beta}, got {alpha_n}")
    stored_p, stored_n = (a + math.log(-math.expm1(-a)) for a in (alpha_p, alpha_n - beta))
    return stored_p, stored_n
