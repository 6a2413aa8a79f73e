"""Expands exp, log and the normal tail into arithmetic, so that all kernels round identically.

With t = j·ln 2 + r and q = expm1(r), exp(t) = 2^j·q + 2^j and expm1(t) = 2^j·q + (2^j - 1). Near
zero j is 0, so expm1(t) is q, without cancellation. Both share one polynomial evaluation.
"""

import math
import struct
from collections.abc import Callable
from functools import partial

from .expression import Expression, apply, constant, create_node, rewrite, where
from .precision import Precision

_LOG2_E = 1.4426950408889634
_expm1 = partial(apply, "expm1")


def expand_to_arithmetic(
    root: Expression,
    precision: Precision,
    may_reassociate: bool,
    keeps_approximations: bool = False,
) -> Expression:
    """Return `root` in arithmetic and bit operations.

    Set `may_reassociate` for a compiler that simplifies (v + c) - c to v, as XLA does. With
    `keeps_approximations`, each of `APPROXIMATIONS` stays one operation.
    """

    def approximate(op: str, t: Expression) -> Expression:
        if keeps_approximations:
            return create_node("approximation", t, data=(op, precision))
        return APPROXIMATIONS[op](t, precision)

    def expand_exp(t: Expression, minus_one: bool) -> Expression:
        power, r = _reduce_range(t, precision, may_reassociate)
        q = approximate("small_expm1", r)
        if minus_one:
            return power * q + (power - 1.0)
        # Without a fused multiply-add, a subnormal `power * q` may flush to zero.
        return power * (q + 1.0) if may_reassociate else power * q + power

    def expand_clamped_exp(t: Expression, minus_one: bool) -> Expression:
        return expand_exp(apply("at_most", t, precision.max_exponent), minus_one)

    def expand_node(node: Expression, *operands: Expression) -> Expression | None:
        match node.op:
            case "decay" | "decay_minus_one":
                return expand_exp(operands[0], node.op != "decay")
            case "exp" | "expm1":
                t, factor = _shift_exponent(operands[0], precision)
                return expand_clamped_exp(t, node.op == "expm1") * factor
            case "times_expm1":
                return _multiply_by_expm1(
                    operands[0], lambda t: expand_clamped_exp(t, True), operands[1], precision
                )
            case "small_log1p" | "log" | "tail_ratio":
                return approximate(node.op, operands[0])
            case "log1p":
                u = 1.0 + operands[0]
                # The `where` keeps XLA from simplifying (1 + t) - 1 to t.
                correction = (operands[0] - (where(u > 0, u, 1.0) - 1.0)) / u
                return approximate("log", u) + where((u > 0) & (u < math.inf), correction, 0.0)
            case "minus_absolute":
                return -abs(operands[0])
            case "with_derivatives":
                return operands[0]
        return None

    return rewrite(root, expand_node)


def expand_to_library_functions(root: Expression, precision: Precision) -> Expression:
    """Return `root` using only functions that both torch and `math` provide."""

    def expand_node(node: Expression, *operands: Expression) -> Expression | None:
        match node.op:
            case "times_expm1":
                return _multiply_by_expm1(operands[0], _expm1, operands[1], precision)
            case "small_log1p":
                return apply("log1p", *operands)
            case "minus_absolute":
                return where(operands[0] > 0, -operands[0], operands[0])
            case "tail_ratio":
                return _tail_ratio(operands[0], precision)
            case "with_derivatives":
                return operands[0]
        return None

    return rewrite(root, expand_node)


def _evaluate_polynomial(t: Expression, coefficients: tuple[float, ...]) -> Expression:
    """Return the polynomial in `t` with `coefficients`, lowest order first.

    Pairing the terms adds instruction-level parallelism, which makes ELU 10% faster on a CPU.
    """
    pairs = [coefficients[i : i + 2] for i in range(0, len(coefficients), 2)]
    *terms, result = (pair[1] * t + pair[0] if pair[1:] else constant(pair[0]) for pair in pairs)
    for term in reversed(terms):
        result = result * (t * t) + term
    return result


def _tail_ratio(a: Expression, precision: Precision) -> Expression:
    """Return Φ(-a)·exp(a²/2) for a ≥ 0."""
    # The factor 2^-16 cancels. It prevents underflow in autograd's products within the fraction.
    p, q = (
        _evaluate_polynomial(a, tuple(c * 2.0**-16 for c in cs))
        for cs in precision.tail_coefficients
    )
    return q / (a * p + (q + q))


def _shift_exponent(t: Expression, precision: Precision) -> tuple[Expression, Expression]:
    """Return (s, factor) with exp(t) = exp(s)·factor, where exp(s) overflows at a larger t."""
    is_large = t > precision.shift_threshold
    return t - where(is_large, precision.shift, 0.0), where(is_large, math.exp(precision.shift), 1)


def _multiply_by_expm1(
    a: Expression, expm1: Callable[[Expression], Expression], t: Expression, precision: Precision
) -> Expression:
    """Return a·expm1(t). With two shifts, it overflows only where the product does, for any `a`."""
    t, first_factor = _shift_exponent(t, precision)
    t, second_factor = _shift_exponent(t, precision)
    return a * expm1(t) * first_factor * second_factor


def _reduce_range(
    t: Expression, precision: Precision, may_reassociate: bool
) -> tuple[Expression, Expression]:
    """Return 2^j and r such that t = j·ln 2 + r. A NaN propagates through r."""
    t = apply("at_least", t, -precision.max_exponent)
    rounded = t * _LOG2_E + precision.rounding_constant
    bits = create_node("to_bits", rounded)
    power = create_node("from_bits", create_node("shift_left", bits, data=precision.mantissa_bits))
    if may_reassociate:
        offset = -_bitcast_to_integer(precision.rounding_constant, precision)
        j = create_node("to_real", create_node("add_integer", bits, data=offset))
    else:
        j = rounded - precision.rounding_constant
    r = t - j * precision.ln2_high
    if precision.ln2_low:
        r = r - j * precision.ln2_low
    return power, r


def _expm1_near_zero(r: Expression, precision: Precision) -> Expression:
    """Return expm1(r) for |r| ≤ ln 2 / 2."""
    return r * r * _evaluate_polynomial(r, precision.expm1_coefficients) + r


def _log1p_near_zero(f: Expression, precision: Precision) -> Expression:
    """Return log(1 + f) for f from -1/2 to 1. It is 2·atanh(s), and 2s = f - s·f."""
    s = f / (2.0 + f)
    square = s * s
    return f - s * (f - square * _evaluate_polynomial(square, precision.atanh_coefficients))


def _log(u: Expression, precision: Precision) -> Expression:
    """Return log(u), as j·ln 2 + log(m) with m between 1/√2 and √2."""
    is_subnormal, width = u < precision.smallest_normal, precision.mantissa_bits
    bits = create_node("to_bits", u * where(is_subnormal, 2.0**width, 1.0))
    sqrt_half_bits = _bitcast_to_integer(math.sqrt(0.5), precision)
    offset_bits = create_node("add_integer", bits, data=-sqrt_half_bits)
    exponent = create_node("shift_right", offset_bits, data=width)
    fraction = create_node("keep_bits", offset_bits, data=2**width - 1)
    m = create_node("from_bits", create_node("add_integer", fraction, data=sqrt_half_bits))
    j = create_node("to_real", exponent) - where(is_subnormal, width, 0.0)
    result = j * precision.ln2_high + (_log1p_near_zero(m - 1, precision) + j * precision.ln2_low)
    special = where(u == 0, -math.inf, where(u < 0, math.nan, u))
    return where((u > 0) & (u < math.inf), result, special)


def _bitcast_to_integer(value: float, precision: Precision) -> int:
    float_format, integer_format = ("d", "q") if precision.bits == 64 else ("f", "i")
    return int(struct.unpack(integer_format, struct.pack(float_format, value))[0])


#: The unary operations that have an approximation error in addition to rounding.
APPROXIMATIONS: dict[str, Callable[[Expression, Precision], Expression]] = {
    "small_expm1": _expm1_near_zero,
    "small_log1p": _log1p_near_zero,
    "log": _log,
    "tail_ratio": _tail_ratio,
}
