"""The Numba intrinsics that emit the kernels' vectorised inner loops.

The kernels keep two arrays on the stack, each with rows of TILE_WIDTH columns. `table` has a row
for the bias and for each coefficient, and `accumulators` has a row for each reduction. An
intrinsic's `key` is a key of `KERNELS`, and its `args` are the `KernelArguments`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from elukit._compiler.program import run_program

from ..protocol import ABSENT, KernelPrograms, KernelSpec
from .vector_ops import TAIL_WIDTH, VECTOR_WIDTH, VectorOps

TILE_WIDTH = 1024
#: The row stride of the stack arrays. A masked iteration may access one vector past the tile.
ROW_STRIDE = TILE_WIDTH + VECTOR_WIDTH

#: What each kernel is compiled from. An intrinsic accepts a string literal, but no tuple constant.
KERNELS: dict[str, tuple[KernelSpec, KernelPrograms]] = {}


@intrinsic(prefer_literal=True)
def allocate_stack_array(_: Any, bit_width: Any, row_count: Any) -> Any:
    """Return uninitialised stack memory for `row_count` rows of floats."""
    float_type = getattr(types, f"float{bit_width.literal_value}")

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        size = max(row_count.literal_value, 1) * ROW_STRIDE
        memory = cgutils.alloca_once(builder, context.get_value_type(float_type), size=size)
        memory.align = 64
        return memory

    return types.CPointer(float_type)(bit_width, row_count), emit_ir


@intrinsic
def to_float64_pointer(_: Any, address: Any) -> Any:
    """Cast an integer address to a pointer to float64."""

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.inttoptr(values[0], ir.DoubleType().as_pointer())

    return types.CPointer(types.float64)(address), emit_ir


@intrinsic(prefer_literal=True)
def store_scalar(_: Any, dtype: Any, address: Any, index: Any, scalar: Any) -> Any:
    """Store a float64 as one element of an array of `dtype`."""

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        ops = VectorOps(builder, 1, 64 if dtype.literal_value == "float64" else 32)
        ops.store(ops.broadcast_scalar(values[3]), values[1], values[2], dtype.literal_value)

    return types.void(dtype, types.int64, types.int64, types.float64), emit_ir


@intrinsic(prefer_literal=True)
def fill_table(
    _: Any, key: Any, args: Any, table: Any, column: Any, channel: Any, count: Any
) -> Any:
    """Write one channel's bias and coefficients into `count` columns of `table`, from `column`."""

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        spec, programs = KERNELS[key.literal_value]
        ops = VectorOps(builder, count.literal_value, spec.bit_width)
        _, args_value, table, column, channel, _ = values
        names = "broadcast_addresses", "broadcast_strides", "scalar_params"
        addresses, strides, scalars = _extract_fields(builder, args, args_value, *names)
        operands = zip(spec.broadcast_dtypes, addresses, strides, strict=True)
        bias, *tensor_params = (
            None
            if dtype == ABSENT
            else ops.broadcast_element(address, builder.mul(channel, stride), dtype)
            for dtype, address, stride in operands
        )
        inputs = {"array": tensor_params, "number": [*map(ops.broadcast_scalar, scalars)]}
        for row, value in enumerate([bias, *run_program(programs.coefficients, ops, inputs)]):
            if value is not None:
                ops.store(value, table, _compute_offset(builder, row, column), ops.dtype)

    return types.void(key, args, table, types.int64, types.int64, count), emit_ir


@intrinsic(prefer_literal=True)
def process_range(
    _: Any,
    key: Any,
    args: Any,
    x: Any,
    table: Any,
    accumulators: Any,
    start: Any,
    stop: Any,
    origin: Any,
) -> Any:
    """Process the elements from `start` to `stop`: a main loop, a tail loop, and one masked vector.

    `x` is the address of x's element 0. Element i uses column `i - origin` of the stack arrays. If
    `origin` is None, the range lies in one channel, and every vector starts at column 0.
    """

    def emit_ir(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        spec, programs = KERNELS[key.literal_value]
        _, args_value, x, table, accumulators, start, stop, origin_value = values
        addresses, scalars = _extract_fields(
            builder, args, args_value, "addresses", "scalar_params"
        )
        out, _, residual, grad = addresses
        index_type = start.type
        _align_stack(builder)
        input_dtypes = {spec.x_dtype, spec.residual_dtype, *spec.broadcast_dtypes}
        is_bfloat16 = input_dtypes <= {"bfloat16", ABSENT}

        def emit_iteration(ops: VectorOps, index: ir.Value, mask: ir.Value | None = None) -> None:
            column = index_type(0) if origin is types.none else builder.sub(index, origin_value)
            bias, *coefficients = (
                ops.load(table, _compute_offset(builder, row, column), ops.dtype)
                for row in range(1 + len(programs.coefficients[1]))
            )
            z = ops.load(x, index, spec.x_dtype, mask)
            if spec.adds_bias:
                z = ops.add(z, bias)
            if spec.residual_dtype != ABSENT:
                z = ops.add(z, ops.load(residual, index, spec.residual_dtype, mask))
            scalar_params = [*map(ops.broadcast_scalar, scalars)]
            inputs = {"z": z, "coefficient": coefficients, "number": scalar_params}
            results = run_program(programs.body, ops, inputs)
            if spec.grad_dtype != ABSENT:
                output_grad = ops.load(grad, index, spec.grad_dtype, mask)
                results = [ops.multiply(output_grad, derivative) for derivative in results]
            ops.store(results[0], out, index, spec.out_dtype, mask, has_bfloat16_nans=is_bfloat16)
            for row, (_, result_index) in enumerate(spec.reductions):
                term, offset = results[result_index], _compute_offset(builder, row, column)
                term = term if mask is None else ops.where(mask, term, ops.constant(0.0))
                total = ops.add(ops.load(accumulators, offset, ops.dtype), term)
                ops.store(total, accumulators, offset, ops.dtype)

        for width in (VECTOR_WIDTH, TAIL_WIDTH):
            ops = VectorOps(builder, width, spec.bit_width)
            end = builder.add(start, builder.and_(builder.sub(stop, start), index_type(-width)))
            with cgutils.for_range_slice(builder, start, end, index_type(width)) as (index, _):
                emit_iteration(ops, index)
            start = end
        with builder.if_then(builder.icmp_signed("<", start, stop)):
            emit_iteration(ops, start, ops.create_mask(builder.sub(stop, start)))

    int64 = types.int64
    return types.void(key, args, int64, table, accumulators, int64, int64, origin), emit_ir


def _extract_fields(
    builder: ir.IRBuilder, tuple_type: Any, args: ir.Value, *names: str
) -> list[Any]:
    """Return the items of each named tuple field of the `KernelArguments` value `args`."""
    fields = (builder.extract_value(args, tuple_type.fields.index(name)) for name in names)
    return [cgutils.unpack_tuple(builder, field) for field in fields]


def _align_stack(builder: ir.IRBuilder) -> None:
    """Make the function align its stack frame, by keeping a 64-byte aligned slot alive.

    Otherwise a spilled register may straddle a page boundary, which halves the speed.
    """
    slot = cgutils.alloca_once(builder, ir.IntType(8))
    slot.align = 64
    builder.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)


def _compute_offset(builder: ir.IRBuilder, row: int, column: ir.Value) -> ir.Value:
    return builder.add(column, column.type(row * ROW_STRIDE))
