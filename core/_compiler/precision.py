"""The constants of the approximations in `polynomials`, for each dtype of the result."""

from typing import NamedTuple


class Precision(NamedTuple):
    """The constants for one compute dtype and one target accuracy."""

    bits: int
    mantissa_bits: int
    max_finite: float
    smallest_normal: float
    #: Adding this rounds to an integer j and leaves the exponent field of 2^j in the low bits.
    rounding_constant: float
    #: ln 2 = `ln2_high` + `ln2_low`. Unless `ln2_low` is 0, `ln2_high` has few enough significant
    #: bits that its product with j is exact.
    ln2_high: float
    ln2_low: float
    #: At t = -`max_exponent` 2^j has the bits of 0.0, and at +`max_exponent` it is the largest
    #: power of two.
    max_exponent: float
    #: Above `shift_threshold`, exp(t) is computed as exp(t - shift)·exp(shift), so that a small
    #: coefficient is applied before the product overflows.
    shift_threshold: float
    shift: float
    #: P in expm1(r) ≈ r + r²·P(r), lowest order first: minimax in relative error on |r| ≤ ln 2 / 2.
    expm1_coefficients: tuple[float, ...]
    #: P in 2·atanh(s) ≈ 2s + s³·P(s²), minimax in relative error on |s| ≤ 1/3.
    atanh_coefficients: tuple[float, ...]
    #: P and Q in Φ(-a) ≈ exp(-a²/2) / (2 + a·P(a)/Q(a)), minimax in relative error from a = 0 to
    #: where the exponential underflows.
    tail_coefficients: tuple[tuple[float, ...], tuple[float, ...]]


_FLOAT32 = Precision(
    bits=32,
    mantissa_bits=23,
    max_finite=3.4028234663852886e38,
    smallest_normal=2.0**-126,
    rounding_constant=1.5 * 2**23 + 127,
    ln2_high=0.693145751953125,
    ln2_low=1.4286068203094173e-06,
    max_exponent=88.0,
    shift_threshold=80.0,
    shift=60.0,
    # Relative error 1.3e-8.
    expm1_coefficients=(0.4999999815, 0.1666654349, 0.04166720046, 0.008366538291, 0.001388251562),
    # Relative error 4.6e-9.
    atanh_coefficients=(0.6666641311, 0.4002170001, 0.2799912890, 0.2802450818),
    # Relative error 5.8e-9.
    tail_coefficients=(
        (1.595769655, 1.666527584, 0.7712720975, 0.1852781041, 0.02029106372),
        (1.0, 0.8731181714, 0.3638494234, 0.08036865694, 0.008095068305),
    ),
)
_HALF = _FLOAT32._replace(
    # Relative error 1.9e-7.
    atanh_coefficients=(0.6667355954, 0.3963376946, 0.3399772481),
    # Relative error 4.0e-7.
    tail_coefficients=(
        (1.595743321, 1.425466963, 0.5281609393, 0.08464705742),
        (1.0, 0.7219095313, 0.2378121724, 0.03376518269),
    ),
)

#: By output dtype. A half-precision value may have an error of 0.01 ulp before it is rounded.
PRECISIONS = {
    # Relative error 2.1e-5.
    "bfloat16": _HALF._replace(
        ln2_high=0.6931471805599453,
        ln2_low=0.0,
        expm1_coefficients=(0.5000165527, 0.1674968912, 0.04160995866),
    ),
    # Relative error 4.5e-7.
    "float16": _HALF._replace(
        expm1_coefficients=(0.4999940175, 0.1666683124, 0.04187271793, 0.008338073916)
    ),
    "float32": _FLOAT32,
    "float64": Precision(
        bits=64,
        mantissa_bits=52,
        max_finite=1.7976931348623157e308,
        smallest_normal=2.0**-1022,
        rounding_constant=1.5 * 2**52 + 1023,
        ln2_high=0.6931471803691238,
        ln2_low=1.9082149292705877e-10,
        max_exponent=709.0,
        shift_threshold=700.0,
        shift=600.0,
        # Relative error 1.8e-17.
        expm1_coefficients=(
            0.5000000000000006,
            0.16666666666666588,
            0.04166666666657656,
            0.008333333333389674,
            0.0013888888931633363,
            0.00019841269718811087,
            2.480150518617537e-05,
            2.755740763634633e-06,
            2.762607455353888e-07,
            2.5053776112010282e-08,
        ),
        # Relative error 1.3e-18.
        atanh_coefficients=(
            0.6666666666666631,
            0.40000000000157454,
            0.2857142854783735,
            0.22222223970354485,
            0.18181743912575815,
            0.15386560041093897,
            0.13300973432759497,
            0.12106079162869461,
            0.08340160307484101,
            0.17018426204701148,
        ),
        # Relative error 5.2e-17.
        tail_coefficients=(
            (
                1.5957691216057175,
                2.7456083827642894,
                2.270318330155527,
                1.1724069134701174,
                0.4150049795194823,
                0.10437356421672107,
                0.01869431767785581,
                0.0023116512064312706,
                0.00018074870693329437,
                6.92402479260491e-06,
            ),
            (
                1.0,
                1.5493274086797848,
                1.1874704772984541,
                0.5782124107328719,
                0.19519144340211173,
                0.04718018861464618,
                0.00816456756497835,
                0.0009787457437563892,
                7.431228686895901e-05,
                2.7622862403095536e-06,
            ),
        ),
    ),
}


def get_working_precision(dtype: str) -> Precision:
    """Return the full precision of the compute dtype for `dtype`, which reductions require."""
    return PRECISIONS["float64" if dtype == "float64" else "float32"]
