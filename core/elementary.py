"""The functions that a definition under `@elukit.activation` may call.

A definition may also use numbers, `+ - * /`, `**` with an integer or ±0.5, `abs`, comparisons,
and `& | ~` on comparisons. Each function and its derivative keep their relative accuracy in the
tails.
"""

from ._compiler.expression import Expression, apply, constant

__all__ = [
    "clip",
    "exp",
    "expm1",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "normal_cdf",
    "sigmoid",
    "softplus",
    "sqrt",
    "tanh",
    "where",
]

Term = Expression | float


def where(condition: Expression, a: Term, b: Term) -> Expression:
    """Return `a` where `condition` holds, else `b`. A NaN in the untaken branch has no effect.

    In a definition: `return where(z > 0, z, 0.1 * z)`.
    """
    return apply("where", condition, a, b)


def maximum(a: Term, b: Term) -> Expression:
    """Return the larger of a and b. Where a = b, the derivative is the mean of their derivatives.

    In a definition: `return maximum(z, 0.1 * z)`.
    """
    return _select_extremum("at_least", constant(a), constant(b))


def minimum(a: Term, b: Term) -> Expression:
    """Return the smaller of a and b. Where a = b, the derivative is the mean of their derivatives.

    In a definition: `return minimum(z, 6.0)`.
    """
    return _select_extremum("at_most", constant(a), constant(b))


def clip(t: Term, low: Term, high: Term) -> Expression:
    """Return t, clamped to [`low`, `high`]. At either bound, the derivative is that of t.

    In a definition: `return clip(z, -1.0, 1.0)`.
    """
    return _apply_bound(
        "at_most", _apply_bound("at_least", constant(t), constant(low)), constant(high)
    )


def exp(t: Term) -> Expression:
    """Return eᵗ.

    In a definition: `return exp(-z * z)`.
    """
    return apply("exp", t)


def expm1(t: Term) -> Expression:
    """Return eᵗ - 1.

    In a definition: `return expm1(minimum(z, 0.0))`.
    """
    return apply("expm1", t)


def log(t: Term) -> Expression:
    """Return the natural logarithm of t.

    In a definition: `return log(1.0 + z * z)`.
    """
    return apply("log", t)


def log1p(t: Term) -> Expression:
    """Return log(1 + t).

    In a definition: `return log1p(z * z)`.
    """
    return apply("log1p", t)


def sqrt(t: Term) -> Expression:
    """Return √t.

    In a definition: `return sqrt(z * z + 4.0)`.
    """
    return apply("sqrt", t)


def sigmoid(t: Term) -> Expression:
    """Return 1 / (1 + exp(-t)).

    In a definition: `return z * sigmoid(1.702 * z)`.
    """
    t = constant(t)
    e = decay(minus_absolute(t))
    return with_derivatives(where(t > 0, 1.0, e) / (1.0 + e), (t, e / one_plus_squared(e)))


def tanh(t: Term) -> Expression:
    """Return the hyperbolic tangent of t.

    In a definition: `return z - tanh(z)`.
    """
    t = constant(t)
    u = 2.0 * minus_absolute(t)
    e, m = decay(u), decay_minus_one(u)
    value = where(t > 0, -m, m) / (2.0 + m)
    return with_derivatives(value, (t, 4.0 * e / one_plus_squared(e)))


def softplus(t: Term) -> Expression:
    """Return log(1 + exp(t)).

    In a definition: `return -softplus(-z)`.
    """
    t = constant(t)
    correction = apply("small_log1p", decay(minus_absolute(t)))
    return with_derivatives(where(t > 0, t, 0.0) + correction, (t, sigmoid(t)))


def normal_cdf(t: Term) -> Expression:
    """Return Φ(t) = (1 + erf(t/√2)) / 2.

    In a definition: `return z * normal_cdf(z)`.
    """
    t = constant(t)
    gaussian, ratio = normal_tail(t)
    tail = gaussian * ratio
    return with_derivatives(where(t > 0, 1.0 - tail, tail), (t, gaussian * INVERSE_SQRT_2PI))


# The remaining functions are internal, for the built-in definitions.

#: 1/√(2π).
INVERSE_SQRT_2PI = 0.3989422804014327


def at_least(t: Expression, low: Term) -> Expression:
    """Return `maximum(t, low)` as one operation, which selects t if `low` equals t or is NaN."""
    return apply("at_least", t, low)


def at_most(t: Expression, high: Term) -> Expression:
    """Return `minimum(t, high)` as one operation, which selects t if `high` equals t or is NaN."""
    return apply("at_most", t, high)


def decay(t: Expression) -> Expression:
    """Return exp(t) for t ≤ 0, without an overflow guard. The result for t > 0 is undefined."""
    return apply("decay", t)


def decay_minus_one(t: Expression) -> Expression:
    """Return expm1(t) for t ≤ 0. The result for t > 0 is undefined."""
    return apply("decay_minus_one", t)


def times_expm1(factor: Expression, t: Expression) -> Expression:
    """Return factor·expm1(t), which overflows only where the product does."""
    return apply("times_expm1", factor, t)


def minus_absolute(t: Expression) -> Expression:
    """Return -|t|, with derivative 1 at zero, consistent with a branch on t > 0."""
    return apply("minus_absolute", t)


def one_plus_squared(e: Expression) -> Expression:
    """Return (1 + e)², without squaring the rounding error of 1 + e."""
    return e * (2.0 + e) + 1.0


def normal_tail(t: Expression) -> tuple[Expression, Expression]:
    """Return exp(-t²/2), and the factor that turns it into Φ(-|t|)."""
    low = at_least(minus_absolute(t), -40.0)  # exp(-40²/2) is 0 even in float64.
    return decay(-0.5 * low * low), apply("tail_ratio", -low)


def known_positive(parameter: Expression) -> Expression:
    """Return a condition that holds if `parameter` is known at compile time to be positive.

    A `where` on it therefore selects between two kernels.
    """
    return apply("known_positive", parameter)


def with_derivatives(value: Expression, *pairs: tuple[Expression, Term]) -> Expression:
    """Return `value` with custom partial derivatives, given as (operand, derivative) `pairs`."""
    return apply("with_derivatives", value, *(item for pair in pairs for item in pair))


def _apply_bound(op: str, t: Expression, bound: Expression) -> Expression:
    """Apply `op`, which is "at_least" or "at_most", and propagate a NaN in `bound`."""
    return where(bound == bound, apply(op, t, bound), bound)


def _select_extremum(op: str, a: Expression, b: Expression) -> Expression:
    a, b = (b, a) if a.op == "constant" else (a, b)
    return where(a == b, 0.5 * a + 0.5 * b, _apply_bound(op, a, b))
