"""LLVM instructions that convert between float32 vectors and 16-bit floats held as integers."""

from functools import cache
from typing import Any

from llvmlite import ir
from numba.core.registry import cpu_target


def upcast_to_float32(builder: ir.IRBuilder, value: ir.Value, dtype: str) -> ir.Value:
    """Return float16 or bfloat16 bits as float32."""
    i32, f32, f16, _ = _get_vector_types(value)
    if dtype == "float16" and _has_float16_conversion():
        return builder.fpext(builder.bitcast(value, f16), f32)
    bits = builder.shl(builder.zext(value, i32), i32(16))
    if dtype == "float16":
        magnitude = builder.lshr(builder.and_(bits, i32(0x7FFFFFFF)), i32(3))
        scaled = builder.fmul(builder.bitcast(magnitude, f32), f32(2.0**112))
        is_finite = builder.icmp_signed("<", magnitude, i32(0x0F800000))
        inf_or_nan = builder.or_(magnitude, i32(0x7F800000))
        magnitude = builder.select(is_finite, builder.bitcast(scaled, i32), inf_or_nan)
        bits = builder.or_(magnitude, builder.and_(bits, i32(-(2**31))))
    return builder.bitcast(bits, f32)


def downcast_to_half(
    builder: ir.IRBuilder, value: ir.Value, dtype: str, has_bfloat16_nans: bool
) -> ir.Value:
    """Return float32 as float16 or bfloat16 bits, rounded to nearest even.

    Set `has_bfloat16_nans` only if every NaN's low 16 bits are 0, as with all-bfloat16 inputs.
    """
    i32, f32, f16, i16 = _get_vector_types(value)
    if dtype == "float16" and _has_float16_conversion():
        return builder.bitcast(builder.fptrunc(value, f16), i16)

    def round_off_bits(bit_count: int, bits: ir.Value) -> ir.Value:
        is_odd = builder.and_(builder.lshr(bits, i32(bit_count)), i32(1))
        rounded = builder.add(builder.add(bits, i32(2 ** (bit_count - 1) - 1)), is_odd)
        return builder.lshr(rounded, i32(bit_count))

    bits = builder.bitcast(value, i32)
    if dtype == "bfloat16":
        result = round_off_bits(16, bits)
    else:
        magnitude = builder.and_(bits, i32(0x7FFFFFFF))
        # Adding 0.5 rounds to multiples of 2^-24, which are float16's subnormal numbers.
        shifted = builder.bitcast(builder.fadd(builder.bitcast(magnitude, f32), f32(0.5)), i32)
        result = round_off_bits(13, builder.sub(magnitude, i32(0x38000000)))
        is_subnormal = builder.icmp_signed("<", magnitude, i32(0x38800000))
        result = builder.select(is_subnormal, builder.sub(shifted, i32(0x3F000000)), result)
        overflows = builder.icmp_signed(">=", magnitude, i32(0x47800000))
        result = builder.select(overflows, i32(0x7C00), result)
        result = builder.or_(result, builder.and_(builder.lshr(bits, i32(16)), i32(0x8000)))
    if not has_bfloat16_nans:  # Rounding could carry a NaN's payload into its sign.
        result = builder.select(builder.fcmp_unordered("uno", value, value), i32(0x7FFF), result)
    return builder.trunc(result, i16)


def _get_vector_types(value: ir.Value) -> list[Any]:
    elements = ir.IntType(32), ir.FloatType(), ir.HalfType(), ir.IntType(16)
    return [ir.VectorType(element, value.type.count) for element in elements]


@cache
def _has_float16_conversion() -> bool:
    """Without the instructions, LLVM calls a routine that Numba does not link, which crashes."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features
