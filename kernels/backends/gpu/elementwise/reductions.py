"""The Triton kernel that reduces the partial sums, in float64 and in a deterministic order."""

import triton
import triton.language as tl

from .kernel import compute_gather_offsets, store_sums

NUM_WARPS = 8


def get_block_shape(partials_per_channel: int) -> tuple[int, int]:
    """Return a tile's rows, which are partial sums, and its columns, which are channels."""
    return (512, 8) if partials_per_channel > 64 else (32, 128)


@triton.jit(do_not_specialize=["partials_per_channel", "partials_per_scalar"])
def elukit_reduce_partial_sums(
    tensors: tl.tuple,
    channel_count: tl.tensor,
    inner_size: tl.tensor,
    partials_per_channel: tl.int64,
    partials_per_scalar: tl.int64,
    IS_PER_CHANNEL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Store the gradients. `tensors` holds each gradient followed by its partial sums.

    Per-channel partial sums have the shape (outer, channel_count, inner_size). The last program
    reduces the gradients of the scalar operands.
    """
    pid = tl.program_id(0).to(tl.int64)
    for i in tl.static_range(len(IS_PER_CHANNEL)):
        gradient, partials = tensors[2 * i], tensors[2 * i + 1]
        if IS_PER_CHANNEL[i]:
            if pid * BLOCK_COLUMNS < channel_count:
                channel = pid * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
                sums = _sum_channels(
                    partials, channel, channel_count, inner_size, partials_per_channel, BLOCK_ROWS
                )
                store_sums(gradient + channel, sums, channel < channel_count)
        elif pid == tl.num_programs(0) - 1:
            zero = tl.arange(0, 1)
            store_sums(
                gradient + zero,
                _sum_channels(
                    partials, zero, 1, 1, partials_per_scalar, BLOCK_ROWS * BLOCK_COLUMNS
                ),
                None,
            )


@triton.jit
def _sum_channels(
    partial_sums: tl.tensor,
    channel: tl.tensor,
    channel_count: tl.tensor,
    inner_size: tl.tensor,
    partial_count: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> tl.tensor:
    accumulator = tl.zeros((BLOCK_ROWS, channel.shape[0]), tl.float64)
    for start in range(0, partial_count, BLOCK_ROWS):
        index = start + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets = compute_gather_offsets(index, channel[None, :], channel_count, inner_size)
        mask = (index < partial_count) & (channel[None, :] < channel_count)
        accumulator += tl.load(partial_sums + offsets, mask, 0.0).to(tl.float64)
    return tl.sum(accumulator, 0)
