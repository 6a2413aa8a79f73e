"""The kernel that backpropagates a gradient through the layers, for one chunk of rows.

It stores the gradient for each pre-activation in a buffer of the shape (blocks, columns, rows of a
block). The rows are contiguous there because they are the weight gradient's inner dimension, and
`wgmma` reads a TF32 operand only in that order.
"""

import triton
import triton.language as tl

from .primitives import (
    accumulate_matmul,
    create_accumulator,
    evaluate_function,
    load_weight,
    locate_rows,
    mask_columns,
    round_operand,
)

#: The order of `tensors`. INPUT is the input's gradient, and OUTPUT is the output's.
PACKED, INPUT, PREACTS, OUTPUT, GRADS, REDUCTIONS = (tl.constexpr(index) for index in range(6))


@triton.jit(do_not_specialize=["first_block", "row_count", "counter_offset"])
def elukit_mlp_backward(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    first_block: tl.int64,
    row_count: tl.int64,
    counter_offset: tl.int64,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Process one block of rows, and store its partial sums of the bias gradients."""
    program = tl.program_id(0).to(tl.int64)
    if program == 0:  # The next kernel counts the programs that have finished each tile.
        for start in range(0, LAYOUT.tile_count, 128):
            tiles = start + tl.arange(0, 128)
            tl.store(tensors[REDUCTIONS] + counter_offset + tiles, 0.0, tiles < LAYOUT.tile_count)

    first_row = (first_block + program) * CONFIG.block_m
    rows = tl.arange(0, CONFIG.block_m)[:, None]
    row_mask = rows < tl.minimum(row_count - first_row, CONFIG.block_m).to(tl.int32)
    grads = tensors[GRADS] + program * (LAYOUT.grad_width * CONFIG.block_m)
    bias_sums = tensors[REDUCTIONS] + (first_block + program) * LAYOUT.grad_width
    block = (first_row, rows, row_mask, grads, bias_sums)
    for i in tl.static_range(len(LAYOUT.groups)):
        _run_group(tensors, scalar_params, block, LAYOUT, i, CONFIG)


@triton.jit
def _run_group(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    block: tl.tuple,
    LAYOUT: tl.constexpr,
    INDEX: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = LAYOUT.groups[INDEX]
    first_row, rows, row_mask, grads, bias_sums = block
    for step in tl.range(GROUP.count, disable_licm=True):
        tl.debug_barrier()  # Other threads of this program have stored the gradient from above.
        layer = GROUP.count - 1 - step
        column = GROUP.column + layer * GROUP.padded_width
        for n_start in tl.range(0, GROUP.padded_width, GROUP.tile_n, disable_licm=True):
            n = n_start + tl.arange(0, GROUP.tile_n)[None, :]
            mask = mask_columns(row_mask, n, GROUP.width, GROUP.tile_n)
            if GROUP.weights is None:
                pointer = tensors[OUTPUT] + first_row * GROUP.width
                grad = tl.load(pointer + (rows * GROUP.width + n), mask, 0.0).to(tl.float32)
            else:
                source = grads + (column + GROUP.padded_width) * CONFIG.block_m
                grad = _multiply_by_weight(source, tensors[PACKED], rows, n, layer, GROUP, CONFIG)
            if GROUP.column < 0:
                pointer = tensors[INPUT] + first_row * GROUP.width
                tl.store(pointer + (rows * GROUP.width + n), grad, mask)
            else:
                if GROUP.derivative is not None:
                    grad *= _compute_derivative(tensors, scalar_params, block, layer, n, GROUP)
                # A derivative need not be finite in the padding.
                grad, is_stored = tl.where(mask, grad, 0.0), n < GROUP.padded_width
                if GROUP.sums_bias:
                    tl.store(bias_sums + (column + n), tl.sum(grad, 0, keep_dims=True), is_stored)
                grad = round_operand(grad, grads.dtype.element_ty, CONFIG)
                tl.store(grads + ((column + n) * CONFIG.block_m + rows), grad, is_stored)


@triton.jit
def _multiply_by_weight(
    source: tl.tensor,
    packed: tl.tensor,
    rows: tl.tensor,
    n: tl.tensor,
    layer: tl.tensor,
    GROUP: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return the columns `n` of the gradient at `source` times the weight of the layer above."""
    WEIGHTS: tl.constexpr = GROUP.weights
    K: tl.constexpr = WEIGHTS.padded_output_width
    N: tl.constexpr = WEIGHTS.padded_input_width
    transpose = packed + (WEIGHTS.offset + layer * WEIGHTS.step + K + K * N)
    accumulator = create_accumulator(CONFIG.block_m, GROUP.tile_n)
    for k_start in range(0, K, GROUP.tile_k):
        k = k_start + tl.arange(0, GROUP.tile_k)
        grad = tl.load(source + (k[None, :] * CONFIG.block_m + rows), k[None, :] < K, 0.0)
        # This changes no value. It moves a TF32 operand to registers, where any order will do.
        grad = round_operand(grad, grad.dtype, CONFIG)
        weight = load_weight(transpose, k[:, None], n, K, N)
        accumulator = accumulate_matmul(grad, weight, accumulator, CONFIG)
    return accumulator


@triton.jit
def _compute_derivative(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    block: tl.tuple,
    layer: tl.tensor,
    columns: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    PREACT: tl.constexpr = GROUP.preact
    DERIVATIVE: tl.constexpr = GROUP.derivative
    first_row, rows, row_mask = block[0], block[1], block[2]
    pointer = locate_rows(tensors[PREACTS], first_row, layer, PREACT)
    mask = mask_columns(row_mask, columns, PREACT.padded_width, GROUP.tile_n)
    preact = tl.load(pointer + (rows * PREACT.row_stride + columns), mask, 0.0)
    return evaluate_function(preact, scalar_params, DERIVATIVE)
