"""Allocates large CPU tensors so that they cause few page faults."""

import ctypes
import mmap
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

#: An output of at least this size requests huge pages, as NumPy's arrays do. Page faults on newly
#: mapped memory otherwise take several times as long as the kernel.
_MIN_HUGE_PAGE_BYTES = 4 << 20
#: The extra elements of an output that recomputation frees early, in each pass. glibc 2.36 cannot
#: put an aligned block into a free chunk of exactly its size, so without them the heap grows by one
#: output for each layer, and a fused model's resident size can exceed the baseline's. With them, a
#: recomputed output fits the chunk of a forward one, and torch's own tensors fit both.
FORWARD_PADDING, BACKWARD_PADDING = 2048, 1024

if hasattr(mmap, "MADV_HUGEPAGE"):
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


class _Padding(threading.local):
    numel = 0


_padding = _Padding()


@contextmanager
def pad_outputs(numel: int) -> Iterator[None]:
    """Add `numel` elements to the storage of each output that this thread allocates."""
    previous, _padding.numel = _padding.numel, numel
    try:
        yield
    finally:
        _padding.numel = previous


def allocate_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `torch.empty_like(x, dtype=dtype)` for a CPU tensor."""
    if not (padding := _padding.numel):
        out = torch.empty_like(x) if dtype is x.dtype else torch.empty_like(x, dtype=dtype)
        return request_huge_pages(out)
    flat = request_huge_pages(x.new_empty(x.numel() + padding, dtype=dtype))
    flat[-padding:].zero_()  # `torch.save` writes the whole storage.
    # Unlike a view, `.data` has a version counter of its own, which starts at zero.
    return flat.as_strided(x.shape, torch.empty_like(x, device="meta").stride()).data


def request_huge_pages(out: Tensor) -> Tensor:
    """Return `out`, a new dense tensor, and request huge pages if it is large and on a CPU."""
    if out.nbytes >= _MIN_HUGE_PAGE_BYTES and out.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        page_offset = -out.data_ptr() % mmap.PAGESIZE
        _madvise(out.data_ptr() + page_offset, out.nbytes - page_offset, mmap.MADV_HUGEPAGE)
    return out
