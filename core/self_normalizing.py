"""The constants of self-normalising networks (Klambauer et al. 2017): SELU's and dropout's."""

import math
from functools import lru_cache
from typing import Any

from ._checks import check_number

#: The SELU parameters whose fixed point is mean 0, variance 1.
SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946


def selu_parameters(
    mean: float = 0.0, var: float = 1.0, *, weight_sum: float = 0.0, weight_square_sum: float = 1.0
) -> tuple[float, float]:
    """Return the positive (alpha, scale) for which a SELU layer keeps `mean` and `var`.

    The layer's input is taken as normal, with mean `mean·weight_sum` and variance
    `var·weight_square_sum`: the sums are over one unit's weights. Raises ValueError if no positive
    solution exists.

    >>> [round(value, 4) for value in elukit.selu_parameters(mean=0.0, var=2.0)]
    [1.9713, 1.0607]
    """
    name = "selu_parameters"
    mean, var = check_number(name, "mean", mean), _check_positive(name, "var", var)
    input_mean = mean * check_number(name, "weight_sum", weight_sum)
    input_std = math.sqrt(var * _check_positive(name, "weight_square_sum", weight_square_sum))
    if (mean, var, input_std) == (0, 1, 1):
        return SELU_ALPHA, SELU_SCALE
    solution = _solve_fixed_point(mean, var, input_mean, input_std)
    if solution is None:
        raise ValueError(
            f"{name}: no positive alpha and scale give mean={mean:g} and var={var:g} for inputs "
            f"of mean {input_mean:g} and variance {input_std * input_std:g}. "
            "Bring the mean closer to 0."
        )
    return solution


def compute_alpha_dropout_constants(
    rate: float,
    mean: float = 0.0,
    var: float = 1.0,
    alpha: float | None = None,
    scale: float | None = None,
) -> tuple[float, float, float]:
    """Return (gain, offset, dropped): a kept x becomes gain·x + offset, and a dropped x `dropped`.

    This preserves `mean` and `var`. `alpha` and `scale` are those of the preceding SELU, by default
    `selu_parameters(mean, var)`. At `rate` 1 every unit becomes `mean`.
    """
    name = "alpha_dropout"
    if not 0 <= check_number(name, "the rate", rate) <= 1:
        raise ValueError(f"{name}: the rate must be between 0 and 1, got {rate}")
    fixed_point = resolve_dropout_fixed_point(mean, var, alpha, scale)
    if rate == 1:
        return 0.0, fixed_point[0], fixed_point[0]
    return compute_dropout_affine_map(float(rate), *fixed_point)


def resolve_dropout_fixed_point(
    mean: float, var: float, alpha: float | None, scale: float | None
) -> tuple[float, float, float]:
    """Validate the arguments, and return `mean`, `var` and SELU's limit -alpha·scale."""
    name = "alpha_dropout"
    mean, var = check_number(name, "mean", mean), _check_positive(name, "var", var)
    if alpha is None and scale is None:
        alpha, scale = selu_parameters(mean, var)
    elif alpha is None or scale is None:
        raise ValueError(f"{name}: give both alpha and scale or neither, got {alpha} and {scale}")
    return mean, var, -check_number(name, "alpha", alpha) * check_number(name, "scale", scale)


def compute_dropout_affine_map(
    rate: Any, mean: float, var: float, limit: float
) -> tuple[Any, Any, Any]:
    """Return `compute_alpha_dropout_constants` for a rate below 1, which may be an array."""
    keep_probability = 1.0 - rate
    gain = (var / (keep_probability * (rate * (limit - mean) ** 2 + var))) ** 0.5
    offset = mean - gain * (keep_probability * mean + rate * limit)
    return gain, offset, gain * limit + offset


def _check_positive(name: str, argument: str, value: float) -> float:
    if check_number(name, argument, value) <= 0:
        raise ValueError(f"{name}: {argument} must be positive, got {value}")
    return float(value)


@lru_cache(maxsize=256)
def _solve_fixed_point(
    mean: float, var: float, input_mean: float, input_std: float
) -> tuple[float, float] | None:
    """Solve p·P1 + n·N1 = mean and p²·P2 + n²·N2 = var + mean² for the branch coefficients.

    P and N are the moments of z above zero and of expm1(z) below it. Scaled by √P2 and √N2, the
    equations are a line and a circle, which meet at most once where p and n are positive.
    """
    # Beyond these limits a moment overflows, or one branch is never taken.
    if not 0 < input_std < 1e150 or abs(input_mean) > 30 * input_std:
        return None
    (p1, n1), (p2, n2) = (
        _compute_moments(input_mean, input_std, 1),
        _compute_moments(input_mean, input_std, 2),
    )
    if p2 == 0 or n2 == 0:
        return None
    a, b = p1 / math.sqrt(p2), n1 / math.sqrt(n2)
    norm = a * a + b * b
    discriminant = norm * (var + mean * mean) - mean * mean
    if not 0 <= discriminant < math.inf:
        return None
    p = (a * mean - b * math.sqrt(discriminant)) / (norm * math.sqrt(p2))
    n = (b * mean + a * math.sqrt(discriminant)) / (norm * math.sqrt(n2))
    return (n / p, p) if p > 0 and n > 0 else None


def _compute_moments(input_mean: float, input_std: float, order: int) -> tuple[float, float]:
    """Return E[z^order; z > 0] and E[expm1(z)^order; z ≤ 0] for z ~ N(`input_mean`, `input_std`²).

    The closed forms cancel for a small variance, so these are integrated over u = z / `input_std`.
    """
    from scipy.integrate import quad  # Importing SciPy takes far longer than importing elukit.

    def density(u: float) -> float:
        return math.exp(-((u - input_mean / input_std) ** 2) / 2) / math.sqrt(2 * math.pi)

    def integrate(sign: int, breakpoints: list[float]) -> float:
        def integrand(u: float) -> float:
            branch = input_std * u if sign > 0 else math.expm1(-input_std * u)
            return branch**order * density(sign * u)

        return quad(integrand, 0, 45, points=breakpoints, epsabs=0, epsrel=1e-13, limit=200)[0]

    breakpoints = [1.0, 8.0, abs(input_mean) / input_std]
    return integrate(1, breakpoints), integrate(-1, [*breakpoints, min(40 / input_std, 40)])
