"""The outer loops of the kernels, compiled for one `KernelSpec` at a time.

A kernel is a C function `(first_chunk, end_chunk, packed_args)`. A chunk is one thread's range of
elements, which the kernel views as rows of `row_width`. A reduction has three stages:
`accumulators` in the compute dtype, `tile_sums` in float64, and `partial_sums`, a zero-initialised
float64 array of shape (chunk_count, reduction_count, channel_count).
"""

import hashlib
from functools import cache
from typing import Any

from numba import types
from numba.extending import register_jitable

from ..protocol import KernelPrograms, KernelSpec
from .arguments import unpack_arguments
from .compiler import compile_cfunc
from .intrinsics import (
    KERNELS,
    ROW_STRIDE,
    TILE_WIDTH,
    allocate_stack_array,
    fill_table,
    process_range,
    store_scalar,
    to_float64_pointer,
)
from .vector_ops import VECTOR_WIDTH

#: The most terms that an accumulator sums in the compute dtype, before it is flushed to float64.
_FLUSH_INTERVAL = 8


@cache
def compile_elementwise_kernel(
    spec: KernelSpec, programs: KernelPrograms, scalar_count: int, is_row_mode: bool
) -> Any:
    """Return the kernel in which each row (`is_row_mode`), or else each column, has one channel."""
    key = hashlib.sha256(repr((spec, programs, scalar_count)).encode()).hexdigest()
    KERNELS[key] = spec, programs
    bit_width, broadcast_count = spec.bit_width, len(spec.broadcast_dtypes)
    reduction_count, table_row_count = len(spec.reductions), 1 + len(programs.coefficients[1])

    def process_rows(first_chunk: int, end_chunk: int, packed_args: Any) -> None:
        args = unpack_arguments(packed_args, broadcast_count, scalar_count)
        table = allocate_stack_array(bit_width, table_row_count)
        accumulators = allocate_stack_array(bit_width, reduction_count)
        tile_sums = allocate_stack_array(64, reduction_count)
        partial_sums = to_float64_pointer(args.partial_sums_address)
        step = _FLUSH_INTERVAL * VECTOR_WIDTH if reduction_count else args.row_width
        for chunk in range(first_chunk, end_chunk):
            bounds = _compute_chunk_bounds(args.numel, args.row_width, args.chunk_count, chunk)
            start, stop, first_row, end_row = bounds
            channel = first_row % args.channel_count
            for row in range(first_row, end_row):
                fill_table(key, args, table, 0, channel, VECTOR_WIDTH)
                for r in range(reduction_count):
                    _clear_sums(accumulators, tile_sums, r * ROW_STRIDE, VECTOR_WIDTH)
                end = min((row + 1) * args.row_width, stop)
                x = args.addresses[1] + row * args.gap_bytes
                for i in range(max(row * args.row_width, start), end, step):
                    process_range(key, args, x, table, accumulators, i, min(i + step, end), None)
                    for r in range(reduction_count):
                        _flush_sums(accumulators, tile_sums, r * ROW_STRIDE, VECTOR_WIDTH)
                for r in range(reduction_count):
                    offset = (chunk * reduction_count + r) * args.channel_count
                    partial_sums[offset + channel] += _sum_lanes(tile_sums, r * ROW_STRIDE)
                channel = channel + 1 if channel + 1 < args.channel_count else 0

    def process_columns(first_chunk: int, end_chunk: int, packed_args: Any) -> None:
        args = unpack_arguments(packed_args, broadcast_count, scalar_count)
        table = allocate_stack_array(bit_width, table_row_count)
        accumulators = allocate_stack_array(bit_width, reduction_count)
        tile_sums = allocate_stack_array(64, reduction_count)
        partial_sums = to_float64_pointer(args.partial_sums_address)
        for chunk in range(first_chunk, end_chunk):
            bounds = _compute_chunk_bounds(args.numel, args.row_width, args.chunk_count, chunk)
            start, stop, first_row, end_row = bounds
            for first_column in range(0, args.row_width, TILE_WIDTH):
                column_count = min(TILE_WIDTH, args.row_width - first_column)
                first_channel = first_column // args.inner_size % args.channel_count
                index = first_index = (first_channel, first_column % args.inner_size)
                for column in range(column_count):
                    fill_table(key, args, table, column, index[0], 1)
                    index = _increment_index(index, args.channel_count, args.inner_size)
                for r in range(reduction_count):
                    _clear_sums(accumulators, tile_sums, r * ROW_STRIDE, column_count)
                for row in range(first_row, end_row):
                    origin = row * args.row_width + first_column
                    i, end = max(origin, start), min(origin + column_count, stop)
                    x = args.addresses[1]
                    process_range(key, args, x, table, accumulators, i, max(i, end), origin)
                    for r in range(
                        reduction_count if (end_row - row) % _FLUSH_INTERVAL == 1 else 0
                    ):
                        _flush_sums(accumulators, tile_sums, r * ROW_STRIDE, column_count)
                for r in range(reduction_count):
                    offset, index = (chunk * reduction_count + r) * args.channel_count, first_index
                    for column in range(column_count):
                        partial_sums[offset + index[0]] += tile_sums[r * ROW_STRIDE + column]
                        index = _increment_index(index, args.channel_count, args.inner_size)

    signature = types.void(types.int64, types.int64, types.voidptr)
    return compile_cfunc(process_rows if is_row_mode else process_columns, signature, key)


@cache
def compile_reduction_kernel(dtype: str) -> Any:
    """Return a C function that reduces the chunks' partial sums into a gradient of `dtype`.

    The gradient at `out` has `numel` elements: `channel_count`, or 1 for a scalar operand.
    """

    def reduce_partial_sums(
        out: int, numel: int, address: int, channel_count: int, chunk_count: int, chunk_stride: int
    ) -> None:
        partial_sums, channels_per_element = to_float64_pointer(address), channel_count // numel
        for index in range(numel):
            total = 0.0
            for chunk in range(chunk_count):
                for channel in range(index, index + channels_per_element):
                    total += partial_sums[chunk * chunk_stride + channel]
            store_scalar(dtype, out, index, total)

    return compile_cfunc(reduce_partial_sums, types.void(*[types.int64] * 6), dtype)


@register_jitable(error_model="numpy")
def _compute_chunk_bounds(numel: int, row_width: int, chunk_count: int, chunk: int) -> Any:
    """Return a chunk's half-open range of elements, then the half-open range of their rows."""
    chunk_numel = -(-numel // (chunk_count * VECTOR_WIDTH)) * VECTOR_WIDTH
    start, stop = chunk * chunk_numel, min((chunk + 1) * chunk_numel, numel)
    return start, stop, start // row_width, -(-stop // row_width)


@register_jitable
def _increment_index(index: Any, channel_count: int, inner_size: int) -> tuple[int, int]:
    """Return the (channel, inner index) of the element after the one at `index`."""
    channel, inner_index = index
    if inner_index + 1 < inner_size:
        return channel, inner_index + 1
    return channel + 1 if channel + 1 < channel_count else 0, 0


@register_jitable
def _clear_sums(accumulators: Any, tile_sums: Any, start: int, count: int) -> None:
    for i in range(start, start + count):
        accumulators[i] = tile_sums[i] = 0.0


@register_jitable
def _flush_sums(accumulators: Any, tile_sums: Any, start: int, count: int) -> None:
    for i in range(start, start + count):
        tile_sums[i] += accumulators[i]
        accumulators[i] = 0.0


@register_jitable
def _sum_lanes(sums: Any, start: int) -> float:
    """Return the sum of VECTOR_WIDTH elements, in four independent dependency chains."""
    a = b = c = d = 0.0
    for i in range(start, start + VECTOR_WIDTH, 4):
        a, b, c, d = a + sums[i], b + sums[i + 1], c + sums[i + 2], d + sums[i + 3]
    return (a + b) + (c + d)
