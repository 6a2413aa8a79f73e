"""The device functions that the fused MLP's kernels share."""

import triton
import triton.language as tl

from .. import launcher

INTERPRETED = tl.constexpr(launcher.INTERPRETED)


@triton.jit
def select_pointer(
    tensors: tl.tuple, index: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Return `tensors[FIRST + index]`, for an `index` below COUNT that is known at run time."""
    pointer = tensors[FIRST]
    for i in tl.static_range(1, COUNT):
        pointer = tl.where(index == i, tensors[FIRST + i], pointer)
    return pointer


@triton.jit
def locate_rows(
    buffer: tl.tensor, first_row: tl.tensor, layer: tl.tensor, MATRIX: tl.constexpr
) -> tl.tensor:
    """Return the address of `first_row` in the matrix of the group's `layer`."""
    column = MATRIX.column + layer % MATRIX.period * MATRIX.column_step
    return buffer + (first_row * MATRIX.row_stride + column)


@triton.jit
def mask_columns(
    mask: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Return `mask & (columns < WIDTH)`, with no comparison if tiles of TILE columns fill WIDTH."""
    if WIDTH // TILE * TILE != WIDTH:
        mask = mask & (columns < WIDTH)
    return mask


@triton.jit
def round_operand(value: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Return `value` rounded to the nearest operand of `tl.dot`, which itself truncates to TF32."""
    if CONFIG.precision == "tf32":
        # Add half a unit in TF32's last place. An integer addition would turn a NaN into zero.
        power = (value.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        value += power * 0.00048828125
        value = (value.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    elif value.dtype != DTYPE:
        value = value.to(tl.float32).to(DTYPE)
    return value


@triton.jit
def create_accumulator(M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Return a float32 tile of zeros. The call converts M and N, dataclass fields, to constexpr."""
    return tl.zeros((M, N), tl.float32)


@triton.jit
def accumulate_matmul(
    a: tl.tensor, b: tl.tensor, accumulator: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return `accumulator + a @ b`."""
    if INTERPRETED:  # The interpreter has no "bf16x6", and multiplies bfloat16's bits as integers.
        accumulator = tl.dot(a.to(tl.float32), b.to(tl.float32), accumulator, "ieee")
    else:
        accumulator = tl.dot(a, b, accumulator, CONFIG.precision)
    return accumulator


@triton.jit
def evaluate_function(
    preact: tl.tensor, scalar_params: tl.tuple, FUNCTION: tl.constexpr
) -> tl.tensor:
    """Return an activation or its derivative at `preact`, in float32."""
    preact = preact.to(tl.float32)
    passed = scalar_params[FUNCTION.param_index]
    params: tl.tuple = ()
    for i in tl.static_range(len(passed)):
        params += (tl.full((), passed[i], tl.float32),)
    return tl.broadcast_to(FUNCTION.function(preact, (preact,), params)[0], preact.shape)


@triton.jit
def load_layer_input(
    pointer: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
    scalar_params: tl.tuple,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return a tile of a layer's input as an operand of `tl.dot`, with zeros beyond its edges."""
    SOURCE: tl.constexpr = GROUP.source
    ACTIVATION: tl.constexpr = GROUP.source_activation
    mask = mask_columns(row_mask, columns, SOURCE.padded_width, columns.numel)
    value = tl.load(pointer + (rows * SOURCE.row_stride + columns), mask, 0.0)
    if ACTIVATION is not None:
        # An activation need not be finite at zero, which the padding holds.
        mask = mask_columns(row_mask, columns, SOURCE.width, columns.numel)
        value = tl.where(mask, evaluate_function(value, scalar_params, ACTIVATION), 0.0)
    return round_operand(value, DTYPE, CONFIG)


@triton.jit
def load_weight(
    pointer: tl.tensor, k: tl.tensor, n: tl.tensor, K: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Return the tile (k, n) of a packed matrix of N rows with K contiguous elements each."""
    mask = mask_columns(tl.full((1, 1), 1, tl.int1), k, K, k.numel)
    return tl.load(pointer + (n * K + k), mask_columns(mask, n, N, n.numel), 0.0)


@triton.jit
def store_tile(
    pointer: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_mask: tl.tensor,
    value: tl.tensor,
    MATRIX: tl.constexpr,
) -> None:
    """Store `value` into a matrix and its padding."""
    mask = mask_columns(row_mask, columns, MATRIX.padded_width, columns.numel)
    tl.store(pointer + (rows * MATRIX.row_stride + columns), value, mask)
