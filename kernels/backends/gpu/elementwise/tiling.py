"""The heuristic that tiles the data. Autotuning would stall, and would repeat in-place writes.

The kernel views the data as a matrix with rows of `row_width`, in one of three tiling modes. In
the first two, every row starts at a multiple of VECTOR_WIDTH elements, so loads and stores are
128 bits wide for any shape.

- "column": each column has one channel. `row_width` is a common multiple of VECTOR_WIDTH and
  `channel_count * inner_size`.
- "row": each row is the `inner_size` contiguous elements of one channel, with both ends rounded up
  to a multiple of VECTOR_WIDTH. The last elements of a row may then belong to the next channel.
- "gather": column c gathers all elements of channel c. Its accesses are not vectorised, so it is
  used only if the other modes would need too much memory for their partial sums.
"""

import math
from typing import Literal, NamedTuple

from ...protocol import ABSENT, Geometry, KernelSpec

TilingMode = Literal["column", "row", "gather"]

#: The alignment of each row in elements. It is the divisibility that Triton specialises on.
VECTOR_WIDTH = 16
NUM_WARPS = 4
#: The 128-bit loads per thread of each full-size operand, in the forward and the backward pass.
_LOADS_PER_THREAD = (4, 2)
_COLUMN_MODE_BLOCK_COLUMNS = 128
#: A program sums at most this many tiles in the compute dtype. The final reduction is in float64.
_MAX_TILES_PER_PROGRAM = 8
#: A program takes several tiles only if this many programs remain, a few for each multiprocessor.
_MIN_PROGRAM_COUNT = 1024
#: Partial sums take less than a quarter of x's memory, or less than this many bytes.
SMALL_WORKSPACE_BYTES = 2**16


class TileConfig(NamedTuple):
    """The compile-time part of a tiling."""

    mode: TilingMode
    block_rows: int
    block_columns: int
    #: True if `numel` or, in row mode, `inner_size` may not be divisible by VECTOR_WIDTH. The last
    #: load is then masked per element.
    is_unaligned: bool
    #: A row or column index may not fit in int32. Memory offsets are always int64.
    needs_int64: bool
    #: For each broadcast operand, whether it has one value per channel rather than being a scalar.
    is_per_channel: tuple[bool, ...]


class Tiling(NamedTuple):
    """A tile and the launch grid."""

    tile: TileConfig
    row_width: int
    row_count: int
    #: The tiles of one program are consecutive along a row in row mode, and otherwise a column.
    tiles_per_program: int
    grid_rows: int
    grid_columns: int
    #: A per-channel gradient's partial sums have the shape (outer size, channel_count, inner size).
    partial_outer_size: int
    partial_inner_size: int

    @property
    def program_count(self) -> int:
        return self.grid_rows * self.grid_columns

    @property
    def partials_per_channel(self) -> int:
        return self.partial_outer_size * self.partial_inner_size


def compute_tiling(spec: KernelSpec, geometry: Geometry) -> Tiling:
    """Return the tiling in the first mode whose partial sums fit the workspace limit."""
    numel, channel_count, inner_size = geometry[:3]
    allows_row_mode = channel_count > 1 and inner_size >= VECTOR_WIDTH
    modes: tuple[TilingMode, ...] = ("row", "column") if allows_row_mode else ("column",)
    per_channel_count = sum(geometry.broadcast_strides[i] is not None for i, _ in spec.reductions)
    max_bytes = max(numel * _get_itemsize(spec.x_dtype) // 4, SMALL_WORKSPACE_BYTES)
    for mode in modes:
        tiling = _compute_tiling_for_mode(mode, spec, geometry)
        partial_count = per_channel_count * channel_count * tiling.partials_per_channel
        partial_count += len(spec.reductions) * tiling.program_count
        if partial_count * spec.bit_width // 8 < max_bytes:
            return tiling
    return _compute_tiling_for_mode("gather", spec, geometry)


def _compute_tiling_for_mode(mode: TilingMode, spec: KernelSpec, geometry: Geometry) -> Tiling:
    numel, channel_count, inner_size = geometry[:3]
    tile_bytes = _LOADS_PER_THREAD[spec.grad_dtype != ABSENT] * 16 * 32 * NUM_WARPS
    tile_numel = tile_bytes // _get_itemsize(spec.out_dtype)
    if len(spec.reductions) > 1:  # Each accumulator takes as many registers as an operand.
        tile_numel //= 2

    if mode == "row":
        row_width, is_unaligned = inner_size, inner_size % VECTOR_WIDTH != 0
        padded_width = ceil_div(inner_size, VECTOR_WIDTH) * VECTOR_WIDTH
        block_columns = tile_numel
        while -padded_width % block_columns > padded_width // 8:  # Mask at most an eighth more.
            block_columns //= 2
    elif mode == "column":
        # The largest stride makes the flag, and so the kernel, independent of the batch size.
        is_unaligned = math.gcd(numel, geometry.largest_stride) % VECTOR_WIDTH != 0
        block_columns = _COLUMN_MODE_BLOCK_COLUMNS
        row_width = math.lcm(channel_count * inner_size if channel_count > 1 else 1, VECTOR_WIDTH)
        while row_width % block_columns and row_width < 16 * block_columns:
            row_width *= 2
        padded_width = row_width
    else:
        block_columns, is_unaligned = tile_numel // 16, False
        row_width = padded_width = channel_count
    row_count, block_rows = ceil_div(numel, row_width), tile_numel // block_columns
    needs_int64 = max(row_count, row_width) >= 2**30
    is_per_channel = tuple([stride is not None for stride in geometry.broadcast_strides])
    tile = TileConfig(mode, block_rows, block_columns, is_unaligned, needs_int64, is_per_channel)

    grid_rows, grid_columns = ceil_div(row_count, block_rows), ceil_div(padded_width, block_columns)
    tile_count = 1
    if spec.reductions:
        tile_count = min(_MAX_TILES_PER_PROGRAM, grid_columns if mode == "row" else grid_rows)
        if mode != "gather":
            tile_count = max(1, min(tile_count, grid_rows * grid_columns // _MIN_PROGRAM_COUNT))
    if mode == "row":
        grid_columns = ceil_div(grid_columns, tile_count)
        # An unaligned row has a second partial sum, for its elements of the next channel.
        partial_shape = grid_columns * (row_count // channel_count) * (2 if is_unaligned else 1), 1
    else:
        grid_rows = ceil_div(grid_rows, tile_count)
        inner_size = inner_size if mode == "column" and channel_count > 1 else 1
        partial_shape = grid_rows * row_width // (channel_count * inner_size), inner_size
    return Tiling(tile, row_width, row_count, tile_count, grid_rows, grid_columns, *partial_shape)


def _get_itemsize(dtype: str) -> int:
    return {"float64": 8, "float32": 4}.get(dtype, 2)


def ceil_div(a: int, b: int) -> int:
    """Return `triton.cdiv(a, b)`, without its microsecond of host time."""
    return -(-a // b)
