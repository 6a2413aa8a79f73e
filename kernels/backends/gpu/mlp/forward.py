"""The two kernels of the forward pass."""

import triton
import triton.language as tl

from . import layout
from .primitives import (
    accumulate_matmul,
    create_accumulator,
    evaluate_function,
    load_layer_input,
    load_weight,
    locate_rows,
    mask_columns,
    round_operand,
    select_pointer,
    store_tile,
)

PACKED, PACK_TILE = tl.constexpr(layout.PACKED), tl.constexpr(layout.PACK_TILE)


@triton.jit
def elukit_mlp_pack(tensors: tl.tuple, LAYOUT: tl.constexpr, CONFIG: tl.constexpr) -> None:
    """Convert and pad every parameter. `tensors` is the result, each weight, then each bias."""
    for i in tl.static_range(len(LAYOUT.pack_groups)):
        _pack_group(tensors, LAYOUT, i, CONFIG)


@triton.jit
def _pack_group(
    tensors: tl.tuple, LAYOUT: tl.constexpr, INDEX: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    GROUP: tl.constexpr = LAYOUT.pack_groups[INDEX]
    WEIGHTS: tl.constexpr = GROUP.weights
    K: tl.constexpr = WEIGHTS.padded_input_width
    N: tl.constexpr = WEIGHTS.padded_output_width
    K_TILE_COUNT: tl.constexpr = (K + PACK_TILE - 1) // PACK_TILE
    DTYPE: tl.constexpr = tensors[PACKED].dtype.element_ty
    program = tl.program_id(0) - GROUP.first_program
    if program >= 0 and program < WEIGHTS.count * GROUP.program_count:
        layer, tile = program // GROUP.program_count, program % GROUP.program_count
        n = tile // K_TILE_COUNT * PACK_TILE + tl.arange(0, PACK_TILE)[:, None]
        k = tile % K_TILE_COUNT * PACK_TILE + tl.arange(0, PACK_TILE)[None, :]
        packed = tensors[PACKED] + (WEIGHTS.offset + layer * WEIGHTS.step)

        source = select_pointer(tensors, layer, GROUP.weight_index, WEIGHTS.count)
        mask = (n < WEIGHTS.output_width) & (k < WEIGHTS.input_width)
        weight = tl.load(source + (n * WEIGHTS.input_width + k), mask, 0.0)
        weight, mask = round_operand(weight, DTYPE, CONFIG), (n < N) & (k < K)
        tl.store(packed + (N + n * K + k), weight, mask)
        if GROUP.writes_transpose:
            tl.store(packed + (N + N * K + k * N + n), weight, mask)

        bias = tl.zeros(n.shape, tl.float32)
        if GROUP.bias_index is not None:
            source = select_pointer(tensors, layer, GROUP.bias_index, WEIGHTS.count)
            bias = tl.load(source + n, n < WEIGHTS.output_width, 0.0).to(tl.float32)
        tl.store(packed + n, bias, (n < N) & (tile % K_TILE_COUNT == 0))


@triton.jit(do_not_specialize=["row_count"])
def elukit_mlp_forward(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    row_count: tl.int64,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Take one block of rows through every layer. layout.py defines the order of `tensors`."""
    first_row = tl.program_id(0).to(tl.int64) * CONFIG.block_m
    rows = tl.arange(0, CONFIG.block_m)[:, None]
    row_mask = rows < tl.minimum(row_count - first_row, CONFIG.block_m).to(tl.int32)
    block = (first_row, rows, row_mask)
    if LAYOUT.input_copy is not None:
        _copy_input(tensors, block, LAYOUT)
    for i in tl.static_range(len(LAYOUT.groups)):
        _run_group(tensors, scalar_params, block, LAYOUT, i, CONFIG)


@triton.jit
def _copy_input(tensors: tl.tuple, block: tl.tuple, LAYOUT: tl.constexpr) -> None:
    SOURCE: tl.constexpr = LAYOUT.input
    TARGET: tl.constexpr = LAYOUT.input_copy
    first_row, rows, row_mask = block
    source = locate_rows(tensors[SOURCE.buffer], first_row, 0, SOURCE)
    target = locate_rows(tensors[TARGET.buffer], first_row, 0, TARGET)
    for start in range(0, TARGET.padded_width, 64):
        columns = start + tl.arange(0, 64)[None, :]
        mask = mask_columns(row_mask, columns, SOURCE.width, 64)
        value = tl.load(source + (rows * SOURCE.row_stride + columns), mask, 0.0)
        store_tile(target, rows, columns, row_mask, value.to(tl.float32), TARGET)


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
    WEIGHTS: tl.constexpr = GROUP.weights
    SOURCE: tl.constexpr = GROUP.source
    K: tl.constexpr = WEIGHTS.padded_input_width
    N: tl.constexpr = WEIGHTS.padded_output_width
    DTYPE: tl.constexpr = tensors[PACKED].dtype.element_ty
    first_row, rows, row_mask = block
    for layer in tl.range(WEIGHTS.count, disable_licm=True):
        tl.debug_barrier()  # Other threads of this program have stored the layer's input.
        source = locate_rows(tensors[SOURCE.buffer], first_row, layer, SOURCE)
        packed = tensors[PACKED] + (WEIGHTS.offset + layer * WEIGHTS.step)
        for n_start in tl.range(0, N, GROUP.tile_n, disable_licm=True):
            n = n_start + tl.arange(0, GROUP.tile_n)[None, :]
            accumulator = create_accumulator(CONFIG.block_m, GROUP.tile_n)
            for k_start in range(0, K, GROUP.tile_k):
                k = k_start + tl.arange(0, GROUP.tile_k)
                operand = load_layer_input(
                    source, rows, k[None, :], row_mask, scalar_params, GROUP, DTYPE, CONFIG
                )
                weight = load_weight(packed + N, k[:, None], n, K, N)
                accumulator = accumulate_matmul(operand, weight, accumulator, CONFIG)
            accumulator += tl.load(packed + n, n < N, 0.0).to(tl.float32)
            # Rounding before the activation gives inference the same bits as training.
            _store_results(tensors, scalar_params, block, layer, n, accumulator.to(DTYPE), GROUP)


@triton.jit
def _store_results(
    tensors: tl.tuple,
    scalar_params: tl.tuple,
    block: tl.tuple,
    layer: tl.tensor,
    columns: tl.tensor,
    preact: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    PREACT: tl.constexpr = GROUP.preact
    OUTPUT: tl.constexpr = GROUP.output
    ACTIVATION: tl.constexpr = GROUP.activation
    first_row, rows, row_mask = block
    if PREACT is not None:
        pointer = locate_rows(tensors[PREACT.buffer], first_row, layer, PREACT)
        store_tile(pointer, rows, columns, row_mask, preact, PREACT)
    if OUTPUT is not None:
        value = preact
        if ACTIVATION is not None:
            value = evaluate_function(preact, scalar_params, ACTIVATION)
            if OUTPUT.width != OUTPUT.padded_width:
                value = tl.where(columns < OUTPUT.width, value, 0.0)
        pointer = locate_rows(tensors[OUTPUT.buffer], first_row, layer, OUTPUT)
        store_tile(pointer, rows, columns, row_mask, value, OUTPUT)
