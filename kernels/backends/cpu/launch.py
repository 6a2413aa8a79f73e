"""The CPU `Backend`, which runs the Numba kernels on torch's intra-op thread pool.

A second pool would contend with torch's, whose threads spin after each operation. Numba's parallel
runtime also resets torch's thread count and aborts a forked child.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import allocation, loading
from ..protocol import Geometry, KernelPrograms, KernelSpec, Launcher
from .arguments import create_packer
from .intrinsics import TILE_WIDTH
from .kernel import compile_elementwise_kernel, compile_reduction_kernel
from .vector_ops import VECTOR_WIDTH

#: The minimum number of elements per thread.
_GRAIN_SIZE = 32768
#: From this `inner_size` up, the kernel always runs in row mode, which alone supports row gaps.
_ROW_MODE_INNER_SIZE = 256

_LIBTORCH_PATH = next(
    path
    for path in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*")
    if path.suffix in (".so", ".dylib", ".dll")
)
# From libtorch's stable C ABI (torch/csrc/stable/c/shim.h). ctypes releases the GIL for the call.
# Its arguments are passed as ctypes values, which is faster than having `argtypes` convert them.
_parallel_for = ctypes.CDLL(str(_LIBTORCH_PATH)).torch_parallel_for
_ZERO, _ONE = ctypes.c_int64(0), ctypes.c_int64(1)


def check_device(x: Tensor) -> None:
    if not x.is_cpu:
        raise RuntimeError(f"the numba back end needs CPU tensors, but x is on {x.device}")


def supports_row_gaps(row_length: int) -> bool:
    return row_length >= _ROW_MODE_INNER_SIZE


allocate_output = allocation.allocate_like


def prepare_kernel(
    spec: KernelSpec, programs: KernelPrograms, scalar_params: tuple[float, ...]
) -> Callable[[Geometry], Launcher]:
    pack_arguments = create_packer(len(spec.broadcast_dtypes), len(scalar_params))
    reductions = [
        (index, compile_reduction_kernel(spec.broadcast_dtypes[index]).ctypes)
        for index, _ in spec.reductions
    ]

    @cache
    def get_kernel(is_row_mode: bool) -> ctypes.c_void_p:
        """Compile the kernel for this tiling mode, or load it from disk."""
        kernel = compile_elementwise_kernel(spec, programs, len(scalar_params), is_row_mode)
        return ctypes.c_void_p(kernel.address)

    def launch(geometry: Geometry, out: Tensor, operands: Sequence[Any]) -> list[Any]:
        numel, channel_count, inner_size, gap_bytes, strides, _ = geometry
        broadcast_operands = operands[3:]
        is_row_mode, row_width = _compute_tiling(numel, channel_count, inner_size)
        is_serial = numel < 2 * _GRAIN_SIZE or loading.is_forked
        chunk_count = 1 if is_serial else min(torch.get_num_threads(), numel // _GRAIN_SIZE)
        chunk_stride = len(reductions) * channel_count
        partial_sums = (ctypes.c_double * (chunk_count * chunk_stride))() if reductions else None
        address = 0 if partial_sums is None else ctypes.addressof(partial_sums)
        packed_args = pack_arguments(
            *(numel, channel_count, inner_size, gap_bytes, row_width, chunk_count, address),
            *[0 if t is None else t.data_ptr() for t in (out, *operands)],
            *[stride or 0 for stride in strides],
            *scalar_params,
        )
        end_chunk = _ONE if chunk_count == 1 else ctypes.c_int64(chunk_count)
        if _parallel_for(_ZERO, end_chunk, _ONE, get_kernel(is_row_mode), packed_args):
            raise RuntimeError("torch_parallel_for failed")
        gradients: list[Any] = [None] * len(broadcast_operands)
        for index, reduce in reductions:
            gradients[index] = grad = torch.empty_like(broadcast_operands[index])
            reduce(grad.data_ptr(), grad.numel(), address, channel_count, chunk_count, chunk_stride)
            address += 8 * channel_count
        return gradients

    return lambda geometry: partial(launch, geometry)


def _compute_tiling(numel: int, channel_count: int, inner_size: int) -> tuple[bool, int]:
    """Return `is_row_mode`, in which each row has one channel, and `row_width`."""
    period = channel_count * inner_size
    # Row mode fills the table and runs a masked iteration for every row. Column mode fills it once
    # per tile, but one column at a time, which is amortised only over many rows.
    if channel_count == 1 or inner_size >= (_ROW_MODE_INNER_SIZE if numel >= 64 * period else 32):
        return True, inner_size
    if period > TILE_WIDTH:
        return False, period
    # Merge short periods into one row: a multiple of VECTOR_WIDTH, if that fits in a tile.
    unit = math.lcm(period, VECTOR_WIDTH)
    row_width = unit * -(-128 // unit) if unit <= TILE_WIDTH else TILE_WIDTH // period * period
    return False, min(row_width, numel)
