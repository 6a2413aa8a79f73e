"""The kernel for the gradients of all weights and biases, for one chunk of rows.

The weight gradients are one grouped split-K matmul. Each program accumulates into a separate
partial sum. In the last chunk, the last program to finish a tile reduces its partial sums in a
fixed order, so the result does not depend on the schedule. No program waits for another.
"""

import triton
import triton.language as tl

from . import layout
from .primitives import (
    accumulate_matmul,
    create_accumulator,
    load_layer_input,
    locate_rows,
    select_pointer,
)

#: The order of `tensors`. INPUT is the saved input, whether that is x or its copy.
GRADS, INPUT, PREACTS, REDUCTIONS, RESULTS = (tl.constexpr(index) for index in range(5))
BIAS_TILE = tl.constexpr(layout.BIAS_TILE)


@triton.jit(do_not_specialize=["first_row", "end_row", "row_count", "split_count"])
def elukit_mlp_parameter_gradients(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    first_row: tl.int64,
    end_row: tl.int64,
    row_count: tl.int64,
    split_count: tl.int32,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Run one split of one weight's tile or, in the programs after those, one tile of the biases.

    REDUCTIONS holds each block's bias sums, then the weights' partial sums, then the counters.
    """
    program = tl.program_id(0)
    block_count = tl.cdiv(row_count, LAYOUT.block_rows)
    if program >= LAYOUT.tile_count * split_count:
        column = (program - LAYOUT.tile_count * split_count) * BIAS_TILE
        for i in tl.static_range(len(LAYOUT.bias_groups)):
            _sum_bias(tensors, column, block_count, LAYOUT, i)
    elif LAYOUT.tile_count > 0:
        # Programs that run at the same time read the same rows, and so share them in L2.
        tile, split = program % LAYOUT.tile_count, program // LAYOUT.tile_count
        partials = tensors[REDUCTIONS] + block_count * LAYOUT.grad_width
        counter = partials + split_count.to(tl.int64) * LAYOUT.partial_numel + tile
        task = (tile, split, split_count, partials, counter)
        chunk = (first_row, end_row, row_count)
        for i in tl.static_range(len(LAYOUT.weight_groups)):
            _run_tile(tensors, scalar_params, task, chunk, LAYOUT, i, CONFIG)


@triton.jit
def _run_tile(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    task: tl.tuple,
    chunk: tl.tuple,
    LAYOUT: tl.constexpr,
    INDEX: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = LAYOUT.weight_groups[INDEX]
    WEIGHTS: tl.constexpr = GROUP.weights
    N_TILE_COUNT: tl.constexpr = (WEIGHTS.output_width + GROUP.tile_n - 1) // GROUP.tile_n
    tile, split, split_count, partials, counter = task
    first_row, end_row, row_count = chunk
    tile -= GROUP.first_tile
    if tile >= 0 and tile < WEIGHTS.count * GROUP.tile_count:
        layer, layer_tile = tile // GROUP.tile_count, tile % GROUP.tile_count
        m_range, n_range = tl.arange(0, GROUP.tile_m)[:, None], tl.arange(0, GROUP.tile_n)[None, :]
        m = layer_tile // N_TILE_COUNT * GROUP.tile_m + m_range
        n = layer_tile % N_TILE_COUNT * GROUP.tile_n + n_range
        total = _multiply_split(
            tensors, scalar_params, task, chunk, layer, m, n, GROUP, LAYOUT, CONFIG
        )

        partials += GROUP.partial_offset + tile * (GROUP.tile_m * GROUP.tile_n)
        offsets = n_range * GROUP.tile_m + m_range
        split_partial = partials + split.to(tl.int64) * LAYOUT.partial_numel + offsets
        if first_row > 0:
            total += tl.load(split_partial)
        tl.store(split_partial, total)
        if end_row == row_count:
            # The barrier orders every thread's store before the one thread's atomic release.
            tl.debug_barrier()
            if tl.atomic_add(counter, 1.0, sem="acq_rel", scope="gpu") == split_count - 1:
                total = tl.zeros_like(total)
                for _ in range(split_count):
                    total += tl.load(partials + offsets, cache_modifier=".cg")
                    partials += LAYOUT.partial_numel
                result = select_pointer(tensors, layer, RESULTS + GROUP.result_index, WEIGHTS.count)
                mask = (m < WEIGHTS.input_width) & (n < WEIGHTS.output_width)
                tl.store(result + (n * WEIGHTS.input_width + m), total, mask)


@triton.jit
def _multiply_split(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    task: tl.tuple,
    chunk: tl.tuple,
    layer: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    GROUP: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return the tile (m, n) of the transposed weight gradient, over this split's rows."""
    SOURCE: tl.constexpr = GROUP.source
    N: tl.constexpr = GROUP.weights.padded_output_width
    STEPS_PER_BLOCK: tl.constexpr = LAYOUT.block_rows // CONFIG.block_k
    DTYPE: tl.constexpr = tensors[GRADS].dtype.element_ty
    split, split_count, first_row, end_row = task[1], task[2], chunk[0], chunk[1]
    buffer = tensors[INPUT] if GROUP.source_activation is None else tensors[PREACTS]
    source = locate_rows(buffer, first_row, layer, SOURCE)
    grads = tensors[GRADS] + (GROUP.column + layer * N) * LAYOUT.block_rows
    rows, step_count = tl.arange(0, CONFIG.block_k), tl.cdiv(end_row - first_row, CONFIG.block_k)
    accumulator = create_accumulator(GROUP.tile_m, GROUP.tile_n)
    for step in range(split * step_count // split_count, (split + 1) * step_count // split_count):
        row = step * CONFIG.block_k
        row_mask = rows < tl.minimum(end_row - first_row - row, CONFIG.block_k).to(tl.int32)
        operand = load_layer_input(
            source + row * SOURCE.row_stride,
            rows[None, :],
            m,
            row_mask[None, :],
            scalar_params,
            GROUP,
            DTYPE,
            CONFIG,
        )
        block = grads + step // STEPS_PER_BLOCK * (LAYOUT.grad_width * LAYOUT.block_rows)
        block += step % STEPS_PER_BLOCK * CONFIG.block_k
        grad = tl.load(block + (n * LAYOUT.block_rows + rows[:, None]), n < N, 0.0)
        accumulator = accumulate_matmul(operand, grad, accumulator, CONFIG)
    return accumulator


@triton.jit
def _sum_bias(
    tensors: tl.tuple,
    column: tl.tensor,
    block_count: tl.tensor,
    LAYOUT: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Add up every block's sums for BIAS_TILE columns from `column`, if they are this group's."""
    GROUP: tl.constexpr = LAYOUT.bias_groups[INDEX]
    offset = column - GROUP.column
    if offset >= 0 and offset < GROUP.count * GROUP.padded_width:
        columns = tl.arange(0, BIAS_TILE)
        total = tl.zeros((256, BIAS_TILE), tl.float32)
        for start in range(0, block_count, 256):
            blocks = start + tl.arange(0, 256)[:, None]
            pointers = tensors[REDUCTIONS] + (
                blocks * LAYOUT.grad_width + column + columns[None, :]
            )
            total += tl.load(pointers, blocks < block_count, 0.0)
        layer, n = offset // GROUP.padded_width, offset % GROUP.padded_width + columns
        result = select_pointer(tensors, layer, RESULTS + GROUP.result_index, GROUP.count)
        tl.store(result + n, tl.sum(total, 0), n < GROUP.width)
