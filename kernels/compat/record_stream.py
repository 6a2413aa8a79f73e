"""Makes `Tensor.record_stream` work on a tensor that has a copy-on-write mark.

CUDA's caching allocator recognises its blocks by their deleter, which the mark replaces. It then
ignores `record_stream`, and could reuse the block while another stream still reads it. torch has no
hook for the call, so the method is wrapped once the first CUDA tensor is marked.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor


@cache
def wrap_record_stream(is_marked: Callable[[Tensor], bool]) -> None:
    """Make `record_stream` clear the mark first, which also keeps the tensor from being freed."""
    original = Tensor.record_stream

    @wraps(original)
    def record_stream(self: Tensor, *args: Any, **kwargs: Any) -> None:
        if is_marked(self):
            self.data_ptr()
        original(self, *args, **kwargs)

    Tensor.record_stream = record_stream  # type: ignore[method-assign,assignment]
