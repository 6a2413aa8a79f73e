"""The GPU `Backend`: one launch for the activation, and one more to reduce any partial sums."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like

from ...._base import internals
from ...protocol import Geometry, KernelPrograms, KernelSpec, Launcher
from ..codegen import generate_triton_function
from ..launcher import INTERPRETED, CompiledLauncher, get_specialization_key, get_variants
from ..launcher import check_device as check_device
from . import reductions
from .kernel import elukit_activation
from .tiling import NUM_WARPS, ceil_div, compute_tiling


def supports_row_gaps(row_length: int) -> bool:
    return False  # Gaps would break the alignment of the accesses.


def allocate_output(x: Tensor, dtype: torch.dtype) -> Tensor:
    return empty_like(x) if dtype is x.dtype else empty_like(x, dtype=dtype)


class _BoundKernels(NamedTuple):
    activation: CompiledLauncher
    #: None if there are no partial sums.
    reduction: CompiledLauncher | None
    #: For each reduction, the index of its broadcast operand and its number of partial sums. That
    #: is 0 if one program covers an entire channel, and so stores the gradient directly.
    partial_counts: list[tuple[int, int]]


def prepare_kernel(
    spec: KernelSpec, programs: KernelPrograms, scalar_params: tuple[float, ...]
) -> Callable[[Geometry], Launcher]:
    is_exact = bool(spec.reductions) or spec.out_dtype == "float32"
    functions = (
        generate_triton_function(programs.coefficients, spec.bit_width, True),
        generate_triton_function(programs.body, spec.bit_width, is_exact),
    )
    params = tuple(map(_encode_float64, scalar_params)) if spec.bit_width == 64 else scalar_params
    return lambda geometry: _create_launcher(_bind_kernels(spec, functions, params, geometry), spec)


def _create_launcher(kernels: _BoundKernels, spec: KernelSpec) -> Launcher:
    activation, reduction, partial_counts = kernels
    partial_sum_dtype = torch.float64 if spec.bit_width == 64 else torch.float32
    no_gradients = [None] * len(spec.broadcast_dtypes)

    def launch(out: Tensor, operands: Sequence[Any]) -> list[Any]:
        device = out.get_device()
        if not INTERPRETED and device != internals.get_current_device():
            with torch.cuda.device(device):
                return launch(out, operands)
        tensors = [out, *operands]
        if not partial_counts:
            activation.launch(device, tensors)
            return no_gradients
        gradients: list[Any] = [*no_gradients]
        reduction_tensors: list[Tensor] = []
        for index, partial_count in partial_counts:
            gradients[index] = partial_sums = empty_like(operands[3 + index])
            if partial_count:
                partial_sums = out.new_empty(partial_count, dtype=partial_sum_dtype)
                reduction_tensors += gradients[index], partial_sums
            tensors.append(partial_sums)
        if reduction is None:
            activation.launch(device, tensors)
        else:
            # `out` may be an operand, so a compile error must be raised before the first launch.
            reduction.preload(device, reduction_tensors)
            activation.launch(device, tensors)
            reduction.launch(device, reduction_tensors)
        return gradients

    return launch


def _encode_float64(value: float) -> int:
    """Return the bits of `value` as an int64. Triton would round a float in a tuple to float32."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _bind_kernels(
    spec: KernelSpec, functions: tuple[Any, Any], encoded_params: Any, geometry: Geometry
) -> _BoundKernels:
    tiling, channel_count = compute_tiling(spec, geometry), geometry.channel_count
    tile, program_count = tiling.tile, tiling.program_count
    is_single_pass = tile.mode == "gather" and tiling.partial_outer_size == 1
    partials_per_channel = 0 if is_single_pass else tiling.partials_per_channel
    partial_counts = [
        (i, partials_per_channel * channel_count if tile.is_per_channel[i] else program_count)
        for i, _ in spec.reductions
    ]

    strides = tuple([stride or 0 for stride in geometry.broadcast_strides])
    inner_size = geometry.inner_size if tile.mode == "gather" else tiling.partial_inner_size
    shape = tiling.row_width, channel_count, inner_size
    sizes = geometry.numel, tiling.row_count, tiling.tiles_per_program, tiling.grid_columns
    arguments = strides, *shape, encoded_params, *sizes, spec, tile, *functions
    key = spec, tile, *map(id, functions), is_single_pass, len(encoded_params)
    variants = get_variants(*key, get_specialization_key(*strides, *shape, *encoded_params))
    options = {"num_warps": NUM_WARPS}
    activation = CompiledLauncher(elukit_activation, program_count, options, arguments, variants)

    indices = [index for index, partial_count in partial_counts if partial_count]
    if not indices:
        return _BoundKernels(activation, None, partial_counts)
    is_per_channel = tuple(tile.is_per_channel[index] for index in indices)
    block_shape = reductions.get_block_shape(partials_per_channel)
    partial_shape = channel_count, tiling.partial_inner_size
    reduction = CompiledLauncher(
        reductions.elukit_reduce_partial_sums,
        any(is_per_channel) * ceil_div(channel_count, block_shape[1]) + (not all(is_per_channel)),
        {"num_warps": reductions.NUM_WARPS},
        (*partial_shape, partials_per_channel, program_count, is_per_channel, *block_shape),
        get_variants(
            spec, *indices, is_per_channel, block_shape, get_specialization_key(*partial_shape)
        ),
    )
    return _BoundKernels(activation, reduction, partial_counts)
