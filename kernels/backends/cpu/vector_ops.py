"""A program's operations as LLVM vector instructions, for the Numba intrinsics.

Explicit vectors keep the loops vectorised where LLVM's auto-vectoriser fails: in place, with sums
in a fixed order, and in 16-bit types, which Numba lacks. LLVM maps them onto any instruction set.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from . import half_precision

#: The elements per iteration of the main loop: several registers, so that their latencies overlap.
VECTOR_WIDTH = 32
#: The elements per iteration of the loop over a row's remainder.
TAIL_WIDTH = 8

_I16, _I32 = ir.IntType(16), ir.IntType(32)
_STORAGE_TYPES = {
    "float16": _I16,
    "bfloat16": _I16,
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}
_INTRINSIC_SUFFIXES = {"float16": "i16", "bfloat16": "i16", "float32": "f32", "float64": "f64"}


class VectorOps:
    """Arithmetic and memory access on `lane_count` floats of `bit_width` bits at a time.

    A multiplication and an addition may contract into an FMA, but nothing is reassociated.
    """

    def __init__(self, builder: ir.IRBuilder, lane_count: int, bit_width: int) -> None:
        self.builder, self.lane_count, self.bit_width = builder, lane_count, bit_width
        self.dtype = f"float{bit_width}"
        self.float_type = self.get_vector_type(_STORAGE_TYPES[self.dtype])
        self.integer_type = self.get_vector_type(ir.IntType(bit_width))

    def constant(self, value: float | bool) -> ir.Value:
        if type(value) is bool:
            return self.get_vector_type(ir.IntType(1))(int(value))
        return self._to_compute_dtype(self.get_vector_type(ir.DoubleType())(value), "float64")

    def add(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fadd(a, b, flags=("contract",))

    def subtract(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fsub(a, b, flags=("contract",))

    def multiply(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fmul(a, b, flags=("contract",))

    def divide(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fdiv(a, b)

    def negative(self, a: ir.Value) -> ir.Value:
        return self.builder.fneg(a)

    def absolute(self, a: ir.Value) -> ir.Value:
        return self._call_intrinsic(
            f"llvm.fabs.v{self.lane_count}f{self.bit_width}", self.float_type, a
        )

    def sqrt(self, a: ir.Value) -> ir.Value:
        return self._call_intrinsic(
            f"llvm.sqrt.v{self.lane_count}f{self.bit_width}", self.float_type, a
        )

    def less(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fcmp_ordered("<", a, b)

    def less_equal(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fcmp_ordered("<=", a, b)

    def equal(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.fcmp_ordered("==", a, b)

    def both(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.and_(a, b)

    def either(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.or_(a, b)

    def negated(self, a: ir.Value) -> ir.Value:
        return self.builder.xor(a, self.constant(True))

    def where(self, condition: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.builder.select(condition, a, b)

    def at_least(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.where(self.less(a, b), b, a)

    def at_most(self, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.where(self.less(b, a), b, a)

    def to_bits(self, a: ir.Value) -> ir.Value:
        return self.builder.bitcast(a, self.integer_type)

    def from_bits(self, bits: ir.Value) -> ir.Value:
        return self.builder.bitcast(bits, self.float_type)

    def to_real(self, integer: ir.Value) -> ir.Value:
        return self.builder.sitofp(integer, self.float_type)

    def add_integer(self, bits: ir.Value, number: int) -> ir.Value:
        return self.builder.add(bits, self.integer_type(number))

    def shift_left(self, bits: ir.Value, count: int) -> ir.Value:
        return self.builder.shl(bits, self.integer_type(count))

    def shift_right(self, bits: ir.Value, count: int) -> ir.Value:
        return self.builder.ashr(bits, self.integer_type(count))

    def keep_bits(self, bits: ir.Value, mask: int) -> ir.Value:
        return self.builder.and_(bits, self.integer_type(mask))

    def get_vector_type(self, element: ir.Type) -> ir.VectorType:
        """Return the vector type of `element`."""
        return ir.VectorType(element, self.lane_count)

    def _call_intrinsic(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments)

    def broadcast_scalar(self, scalar: ir.Value) -> ir.Value:
        """Return a float64 scalar in every lane."""
        return self._to_compute_dtype(self._splat(scalar), "float64")

    def broadcast_element(self, base: ir.Value, index: ir.Value, dtype: str) -> ir.Value:
        """Load `base[index]`, of `dtype`, into every lane."""
        vector = VectorOps(self.builder, 1, self.bit_width).load(base, index, dtype)
        return self._splat(self.builder.extract_element(vector, _I32(0)))

    def create_mask(self, count: ir.Value) -> ir.Value:
        """Return the mask of the first `count` lanes."""
        indices = ir.Constant(self.get_vector_type(_I32), list(range(self.lane_count)))
        return self.builder.icmp_signed("<", indices, self._splat(self.builder.trunc(count, _I32)))

    def load(self, base: ir.Value, index: ir.Value, dtype: str, mask: Any = None) -> ir.Value:
        """Return elements of `dtype` in the compute dtype. Masked lanes are not read, and are 0."""
        stored, pointer = (
            self.get_vector_type(_STORAGE_TYPES[dtype]),
            self._get_pointer(base, index, dtype),
        )
        if mask is None:
            return self._to_compute_dtype(self.builder.load(pointer, typ=stored, align=1), dtype)
        name, zero = (
            f"llvm.masked.load.v{self.lane_count}{_INTRINSIC_SUFFIXES[dtype]}.p0",
            stored(None),
        )
        return self._to_compute_dtype(
            self._call_intrinsic(name, stored, pointer, _I32(1), mask, zero), dtype
        )

    def store(
        self,
        value: ir.Value,
        base: ir.Value,
        index: ir.Value,
        dtype: str,
        mask: Any = None,
        has_bfloat16_nans: bool = False,
    ) -> None:
        """Round to nearest even and store. `downcast_to_half` describes `has_bfloat16_nans`."""
        stored, pointer = value, self._get_pointer(base, index, dtype)
        if _STORAGE_TYPES[dtype] == _I16:
            stored = half_precision.downcast_to_half(self.builder, stored, dtype, has_bfloat16_nans)
        if mask is None:
            self.builder.store(stored, pointer, align=1)
        else:
            name = f"llvm.masked.store.v{self.lane_count}{_INTRINSIC_SUFFIXES[dtype]}.p0"
            self._call_intrinsic(name, ir.VoidType(), stored, pointer, _I32(1), mask)

    def _get_pointer(self, base: ir.Value, index: ir.Value, dtype: str) -> ir.Value:
        builder, element = self.builder, _STORAGE_TYPES[dtype]
        cast = builder.inttoptr if isinstance(base.type, ir.IntType) else builder.bitcast
        pointer = builder.gep(cast(base, element.as_pointer()), [index], source_etype=element)
        return builder.bitcast(pointer, self.get_vector_type(element).as_pointer())

    def _splat(self, scalar: ir.Value) -> ir.Value:
        undefined = self.get_vector_type(scalar.type)(ir.Undefined)
        vector = self.builder.insert_element(undefined, scalar, _I32(0))
        return self.builder.shuffle_vector(vector, undefined, self.get_vector_type(_I32)(None))

    def _to_compute_dtype(self, value: ir.Value, dtype: str) -> ir.Value:
        builder = self.builder
        if _STORAGE_TYPES[dtype] == _I16:
            value = half_precision.upcast_to_float32(builder, value, dtype)
        if value.type != self.float_type:
            value = (builder.fptrunc if dtype == "float64" else builder.fpext)(
                value, self.float_type
            )
        return value
