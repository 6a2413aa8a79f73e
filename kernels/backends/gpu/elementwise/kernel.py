"""The elementwise Triton kernel, for the forward or the backward pass.

`tiling` describes the tiling modes. A channel's "values" are its bias and its coefficients.
"""

import triton
import triton.language as tl

from ... import protocol
from . import tiling

ABSENT, VECTOR_WIDTH = tl.constexpr(protocol.ABSENT), tl.constexpr(tiling.VECTOR_WIDTH)
#: The indices in `tensors` of the full-size operands, and of the first broadcast operand.
OUT, X, RESIDUAL, GRAD, BROADCAST = (tl.constexpr(index) for index in range(5))


@triton.jit(do_not_specialize=["numel", "row_count", "tiles_per_program", "grid_columns"])
def elukit_activation(
    tensors: tl.tuple,
    broadcast_strides: tl.tuple,
    row_width: tl.tensor,
    channel_count: tl.tensor,
    inner_size: tl.tensor,
    encoded_params: tl.tuple,
    numel: tl.int64,
    row_count: tl.int64,
    tiles_per_program: tl.int32,
    grid_columns: tl.int32,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
    BODY: tl.constexpr,
) -> None:
    """Store the output, and this program's partial sums of each reduction. It uses no atomics.

    `tensors` is the output, x, the residual, `grad`, the broadcast operands, and then a buffer of
    partial sums for each of `SPEC.reductions`.
    """
    IS_BACKWARD: tl.constexpr = SPEC.grad_dtype != ABSENT
    pid = tl.program_id(0).to(tl.int64 if TILE.needs_int64 else tl.int32)
    pid_row, pid_column = pid // grid_columns, pid % grid_columns
    row_span = TILE.block_rows * (tiles_per_program if TILE.mode != "row" and IS_BACKWARD else 1)
    column_span = TILE.block_columns * (
        tiles_per_program if TILE.mode == "row" and IS_BACKWARD else 1
    )
    row = pid_row * row_span + tl.arange(0, TILE.block_rows)[:, None]
    column = pid_column * column_span + tl.arange(0, TILE.block_columns)[None, :]

    scalar_params = _decode_scalar_params(encoded_params, SPEC)
    params = (tensors, broadcast_strides, scalar_params)
    if TILE.mode == "row":
        values = _load_channel_values(params, row % channel_count, SPEC, TILE, COEFFICIENTS)
        next_channel = (row + 1) % channel_count
        next_values = _load_channel_values(params, next_channel, SPEC, TILE, COEFFICIENTS)
        # The partial sums have the shape (2, grid_columns, row_count). The second half holds each
        # row's sum for the next channel, at the index of the next row.
        base = pid_column.to(tl.int64) * row_count
        next_base = (pid_column + grid_columns).to(tl.int64) * row_count
        sum_offsets = base + row
        next_sum_offsets = next_base + tl.where(row + 1 < row_count, row + 1, 0)
        sum_indexing = (sum_offsets, next_sum_offsets, row < row_count)
    else:
        channel = column if TILE.mode == "gather" else column // inner_size
        values = _load_channel_values(params, channel % channel_count, SPEC, TILE, COEFFICIENTS)
        next_values, sum_offsets = values, pid_row.to(tl.int64) * row_width + column
        sum_indexing = (sum_offsets, sum_offsets, column < row_width)

    # Triton vectorises an access only if it can prove that the mask's bound is a multiple of
    # VECTOR_WIDTH. If `numel` may not be, the few programs that reach it use scalar accesses, and
    # all others omit the bound.
    inputs = (tensors, values, next_values, row_width, inner_size)
    task = (inputs, scalar_params, row, column, tiles_per_program, sum_indexing)
    if TILE.mode == "gather":
        _process_tiles(task, numel, SPEC, TILE, BODY)
    elif TILE.is_unaligned:
        last_row = ((pid_row + 1) * row_span - 1).to(tl.int64)
        if last_row * row_width + (pid_column + 1) * column_span + VECTOR_WIDTH > numel:
            _process_tiles(task, numel, SPEC, TILE, BODY)
        else:
            _process_tiles(task, None, SPEC, TILE, BODY)
    else:
        _process_tiles(task, numel // VECTOR_WIDTH * VECTOR_WIDTH, SPEC, TILE, BODY)


@triton.jit
def compute_gather_offsets(
    index: tl.tensor, channel: tl.tensor, channel_count: tl.tensor, inner_size: tl.tensor
) -> tl.tensor:
    """Return the offset of a channel's element `index` in (outer, channel_count, inner_size)."""
    outer_index = (index // inner_size).to(tl.int64)
    return (outer_index * channel_count + channel) * inner_size + index % inner_size


@triton.jit
def store_sums(pointers: tl.tensor, sums: tl.tensor, mask: tl.tensor) -> None:
    """Store `sums`, rounding to half precision via float32, as torch does and every GPU can."""
    if pointers.dtype.element_ty != tl.float64:
        sums = sums.to(tl.float32)
    tl.store(pointers, sums, mask)


@triton.jit
def _decode_scalar_params(encoded_params: tl.tuple, SPEC: tl.constexpr) -> tl.tuple:
    """Return the scalar parameters in the compute dtype. A float64 is passed as its int64 bits."""
    params: tl.tuple = ()
    for i in tl.static_range(len(encoded_params)):
        if SPEC.bit_width == 64:
            params += (tl.full((), encoded_params[i], tl.int64).to(tl.float64, bitcast=True),)
        else:
            params += (tl.full((), encoded_params[i], tl.float32),)
    return params


@triton.jit
def _load_channel_values(
    params: tl.tuple,
    channel: tl.tensor,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    COEFFICIENTS: tl.constexpr,
) -> tl.tuple:
    """Return the bias and the coefficients for each index in `channel`."""
    tensors, strides, scalar_params = params
    DTYPE: tl.constexpr = tl.float64 if SPEC.bit_width == 64 else tl.float32
    operands: tl.tuple = ()
    for i in tl.static_range(len(SPEC.broadcast_dtypes)):
        if i == 0 and not SPEC.adds_bias:
            operand = tl.full((), 0.0, DTYPE)
        elif TILE.is_per_channel[i]:
            operand = tl.load(tensors[BROADCAST + i] + channel.to(tl.int64) * strides[i]).to(DTYPE)
        else:
            operand = tl.load(tensors[BROADCAST + i]).to(DTYPE)
        operands += (operand,)
    values = (operands[0],)
    if len(SPEC.broadcast_dtypes) > 1:
        values += COEFFICIENTS(operands[0], operands, scalar_params)
    return values


@triton.jit
def _process_tiles(
    task: tl.tuple, end: tl.tensor, SPEC: tl.constexpr, TILE: tl.constexpr, BODY: tl.constexpr
) -> None:
    """Process this program's tiles. Offsets from `end` on are masked, unless `end` is None."""
    inputs, scalar_params, row, column, tiles_per_program, sum_indexing = task
    tensors = inputs[0]
    if SPEC.grad_dtype == ABSENT:
        offsets, mask, _, preact, values = _load_tile(inputs, row, column, end, SPEC, TILE)
        tl.store(tensors[OUT] + offsets, BODY(preact, values, scalar_params)[0], mask)
    else:
        zero = tl.zeros_like(row + column).to(inputs[1][0].dtype)
        sums: tl.tuple = (zero,)
        for _reduction in tl.static_range(1, len(SPEC.reductions)):
            sums += (zero,)
        next_sums = sums
        for _tile in range(tiles_per_program):
            offsets, mask, is_next, preact, values = _load_tile(
                inputs, row, column, end, SPEC, TILE
            )
            grad = tl.load(tensors[GRAD] + offsets, mask).to(preact.dtype)
            derivatives = BODY(preact, values, scalar_params)
            tl.store(tensors[OUT] + offsets, grad * derivatives[0], mask)
            if len(SPEC.reductions) > 0:
                sums = _accumulate_terms(sums, grad, derivatives, mask & ~is_next, SPEC)
                next_sums = _accumulate_terms(next_sums, grad, derivatives, mask & is_next, SPEC)
            if TILE.mode == "row":
                column += TILE.block_columns
            else:
                row += TILE.block_rows
        _store_partial_sums(tensors, sum_indexing, sums, next_sums, SPEC, TILE)


@triton.jit
def _load_tile(
    inputs: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Return a tile's offsets, mask, `is_next`, pre-activation and channel values.

    `is_next` marks the elements at the end of an unaligned row that belong to the next channel.
    """
    tensors, row_values, next_values, row_width, inner_size = inputs
    start = row.to(tl.int64) * row_width
    if TILE.mode == "row" and TILE.is_unaligned:
        stop = start + row_width
        start = (start + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        is_next = column >= (stop - start).to(column.dtype)
        length = ((stop - start).to(column.dtype) + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        values: tl.tuple = ()
        for i in tl.static_range(len(row_values)):
            values += (tl.where(is_next, next_values[i], row_values[i]),)
    else:
        is_next, length, values = tl.full((), 0, tl.int1), row_width, row_values
    if TILE.mode == "gather":
        offsets = compute_gather_offsets(row, column, row_width, inner_size)
    else:
        offsets = start + column
    mask = column < length
    if end is not None:
        mask &= offsets < end

    preact = tl.load(tensors[X] + offsets, mask).to(values[0].dtype)
    if SPEC.adds_bias:
        preact += values[0]
    if SPEC.residual_dtype != ABSENT:
        preact += tl.load(tensors[RESIDUAL] + offsets, mask).to(preact.dtype)
    return offsets, mask, is_next, preact, values


@triton.jit
def _accumulate_terms(
    sums: tl.tuple, grad: tl.tensor, derivatives: tl.tuple, mask: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """Return each reduction's accumulator plus `grad` times its derivative, under `mask`."""
    result: tl.tuple = ()
    for i in tl.static_range(len(SPEC.reductions)):
        result += (sums[i] + tl.where(mask, grad * derivatives[SPEC.reductions[i][1]], 0.0),)
    return result


@triton.jit
def _store_partial_sums(
    tensors: tl.tuple,
    sum_indexing: tl.tuple,
    sums: tl.tuple,
    next_sums: tl.tuple,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Store a partial sum per row or column of the tile or, for a scalar operand, per program."""
    offsets, next_offsets, mask = sum_indexing
    AXIS: tl.constexpr = 1 if TILE.mode == "row" else 0
    HAS_NEXT_SUMS: tl.constexpr = TILE.mode == "row" and TILE.is_unaligned
    for i in tl.static_range(len(SPEC.reductions)):
        partial_sums = tensors[BROADCAST + len(SPEC.broadcast_dtypes) + i]
        if TILE.is_per_channel[SPEC.reductions[i][0]]:
            store_sums(partial_sums + offsets, tl.sum(sums[i], AXIS, keep_dims=True), mask)
            if HAS_NEXT_SUMS:
                tl.store(partial_sums + next_offsets, tl.sum(next_sums[i], 1, keep_dims=True), mask)
        else:
            total = sums[i] + next_sums[i] if HAS_NEXT_SUMS else sums[i]
            tl.store(partial_sums + tl.program_id(0), tl.sum(tl.sum(total, 0), 0))
