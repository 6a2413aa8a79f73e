"""Launches a compiled kernel directly. `kernel[grid](...)` takes five times as much host time.

That call specialises the arguments and looks up the compiled variant on every launch. Here the
variant is cached for each specialisation, and its C launcher is called with raw pointers.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from ..._base import internals
from .. import loading
from ..availability import KernelUnavailableError

INTERPRETED = triton.knobs.runtime.interpret
_knobs = triton.knobs.runtime
#: The key in `variants` of a compile error, so that the compilation is not repeated.
_FAILURE_KEY = "failure"


def check_device(x: Tensor) -> None:
    if not (x.is_cuda or INTERPRETED):
        raise RuntimeError(
            f"the triton back end needs CUDA tensors or TRITON_INTERPRET=1, but x is on {x.device}"
        )


class CompiledLauncher:
    """A kernel with its grid and all arguments bound, except the first: a tuple of tensors.

    `variants` holds the compiled kernels. Launchers may share it if they differ only in arguments
    that Triton does not specialise on.
    """

    def __init__(
        self,
        kernel: Any,
        program_count: int,
        options: dict[str, int],
        arguments: tuple[Any, ...],
        variants: dict[Hashable, Any],
    ) -> None:
        self.kernel, self.program_count, self.options = kernel, program_count, options
        self.arguments, self.variants = arguments, variants

    def launch(self, device: int, tensors: Sequence[Any]) -> None:
        """Launch on the current stream of `device`, which must be the current device.

        The kernel does not read a pointer whose item in `tensors` is None.
        """
        if INTERPRETED:
            self.kernel[(self.program_count,)](_fill_absent(tensors), *self.arguments)
            return
        pointers, low_bits = [], 0
        for tensor in tensors:
            if tensor is None:
                pointers.append(0)
            else:
                pointers.append(address := tensor.data_ptr())
                low_bits |= address
        addresses = tuple(pointers)
        key = (device, *[a % 16 == 0 for a in addresses]) if low_bits % 16 else device
        if (compiled := self.variants.get(key)) is None:
            compiled = self._add_variant(key, tensors)
        stream = internals.get_current_stream(device)
        # A hook is a `HookChain` by default, but a profiler may assign a function or None.
        enter_hook, exit_hook = _knobs.launch_enter_hook, _knobs.launch_exit_hook
        if getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook):
            compiled[self.program_count, 1, 1](addresses, *self.arguments, stream=stream)
            return
        compiled.run(
            self.program_count, 1, 1, stream, compiled.function, compiled.packed_metadata,
            None, None, None, addresses, *self.arguments,
        )  # fmt: skip

    def preload(self, device: int, tensors: Sequence[Tensor]) -> None:
        """Compile the variant for `tensors`, which are new and therefore aligned allocations."""
        if not INTERPRETED and device not in self.variants:
            self._add_variant(device, tensors)

    def _add_variant(self, key: Hashable, tensors: Sequence[Any]) -> Any:
        if (cause := self.variants.get(_FAILURE_KEY)) is not None:
            raise KernelUnavailableError("triton", cause, affects_backend=False)
        compiled = self._compile_variant(_fill_absent(tensors))
        if not torch.version.hip:  # For ROCm, Triton also specialises on each storage's size.
            self.variants[key] = compiled
        return compiled

    def _compile_variant(self, pointers: tuple[Tensor, ...]) -> Any:
        """Return the variant for these arguments, loaded on the device, or raise on failure."""
        with loading.lock:
            try:
                triton.runtime.driver.active.get_current_target()  # This needs the C compiler.
            except Exception as error:
                raise KernelUnavailableError("triton", error, affects_backend=True) from error
            try:
                return self._compile_and_load(pointers)
            except Exception:
                # A corrupted file in Triton's cache raises any of several errors. Compiling again
                # replaces the file, and raises again if the error has another cause.
                self.kernel.device_caches.clear()
            try:
                with triton.knobs.compilation.scope():
                    triton.knobs.compilation.always_compile = True
                    return self._compile_and_load(pointers)
            except Exception as error:
                # A traceback would keep the operands alive.
                self.variants[_FAILURE_KEY] = RuntimeError(
                    f"an earlier compilation raised {error!r}"
                )
                raise KernelUnavailableError("triton", error, affects_backend=False) from error

    def _compile_and_load(self, pointers: tuple[Tensor, ...]) -> Any:
        options = {"enable_fp_fusion": True, **self.options}
        compiled = self.kernel.warmup(pointers, *self.arguments, grid=(1,), **options)
        if isinstance(compiled, triton.FutureKernel):  # Under `triton.AsyncCompileMode`.
            compiled = compiled.result()
        compiled[1, 1, 1]  # Creating a launcher builds Triton's C code and loads the kernel.
        return compiled


def _fill_absent(tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """Return `tensors` with each None replaced by the first, since Triton needs a pointer type."""
    return tuple([tensors[0] if tensor is None else tensor for tensor in tensors])


@cache
def get_variants(*key: Hashable) -> dict[Hashable, Any]:
    """Return the `variants` that launchers with this key share, so new sizes compile nothing."""
    return {}


def get_specialization_key(*arguments: float) -> tuple[Hashable, ...]:
    """Return the properties of these scalar arguments that Triton specialises on."""
    integers = [i for i in arguments if isinstance(i, int)]
    return tuple([i if i == 1 else (i % 16 == 0, -(2**31) <= i < 2**31) for i in integers])
