"""The matmuls of a Linear layer, from the fastest library that torch ships for the device.

That is torch's default, except on AMD processors with AVX-512: MKL does not use those instructions
there, and oneDNN does. The choice is not autotuned, so that results are deterministic.
"""

from functools import cache

import torch
from torch import Tensor

from .._base import internals
from .._base.call import cast, get_compute_dtype

#: oneDNN is slower than the default on a weight with fewer rows or columns than this.
_MIN_ONEDNN_WIDTH = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Return x·weightᵀ + bias, in `out` if that is given."""
    if _can_use_onednn(x, weight.shape[0]):
        z = internals.call_onednn_linear(x, weight, bias)
        return z if out is None else out.copy_(z)
    if bias is None:
        return torch.mm(x, weight.t(), out=out)
    return torch.addmm(bias, x, weight.t(), out=out)


def multiply_transposed(dz: Tensor, x: Tensor) -> Tensor:
    """Return dzᵀ·x, rounded once to their dtype."""
    if _can_use_onednn(x, dz.shape[1]):
        return internals.compute_onednn_weight_gradient(dz, x)
    return dz.t().mm(x)


def accumulate_weight_gradient(dz: Tensor, x: Tensor, accumulator: Tensor | None) -> Tensor:
    """Return dzᵀ·x added into `accumulator`, the sum over earlier rows, in at least float32."""
    dtype = get_compute_dtype(x.dtype)
    if x.dtype != dtype and not x.is_cpu:
        partial_sum = torch.mm(dz.t(), x, out_dtype=dtype)
    else:
        dz, x = cast(dz, dtype), cast(x, dtype)
        if accumulator is not None and not _can_use_onednn(x, dz.shape[1]):
            return accumulator.addmm_(dz.t(), x)
        partial_sum = multiply_transposed(dz, x)
    return partial_sum if accumulator is None else accumulator.add_(partial_sum)


def can_accumulate(x: Tensor, dtype: torch.dtype) -> bool:
    """Return whether `accumulate_weight_gradient` is as fast as a matmul in `dtype`.

    Only cuBLAS, from Ampere on, gives a float32 result for both half-precision dtypes. Elsewhere
    the operands are converted, so no half-precision matrix instruction is used.
    """
    if dtype == get_compute_dtype(dtype):
        return True
    if x.is_cpu:
        return not _has_half_matmul()
    return not torch.version.hip and torch.cuda.get_device_properties(x.device).major >= 8


@cache
def _has_half_matmul() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "avx512_fp16", "bf16"))


def _can_use_onednn(x: Tensor, output_width: int) -> bool:
    return (
        x.is_cpu
        and is_onednn_faster()
        and x.dtype == torch.float32
        and min(x.shape[1], output_width) >= _MIN_ONEDNN_WIDTH
        and bool(torch.backends.mkldnn.enabled)
    )


@cache
def is_onednn_faster() -> bool:
    """Return whether oneDNN's float32 matmul is faster than the default on this processor."""
    is_amd = torch.cpu.get_capabilities().get("sse4a", False)  # No other vendor has SSE4a.
    return bool(is_amd and torch.backends.mkl.is_available() and internals.has_onednn_avx512())
