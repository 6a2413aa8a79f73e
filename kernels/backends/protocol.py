"""The interface of an elementwise kernel back end, and the description of a launch.

The full-size operands are x, the residual and `grad`, the gradient for the output. The broadcast
operands are the bias and the tensor parameters, each a scalar or one value per channel. The
gradient for a broadcast operand is a reduction over the elements that it is broadcast to.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from elukit._compiler.program import Program

#: The dtype name of an operand that the call does not have.
ABSENT = "absent"


class KernelSpec(NamedTuple):
    """The dtypes and options that a kernel is specialised on. It holds no sizes."""

    out_dtype: str
    x_dtype: str
    residual_dtype: str
    #: ABSENT in the forward pass.
    grad_dtype: str
    #: The dtype of the bias, then of each tensor parameter.
    broadcast_dtypes: tuple[str, ...]
    #: False with a bias if x is the saved output: the kernel then only reduces the bias gradient.
    adds_bias: bool
    #: For each broadcast operand that needs a gradient: its index, and the index of its derivative
    #: among the results of `KernelPrograms.body`.
    reductions: tuple[tuple[int, int], ...]
    #: The bit width of the compute dtype: 32 or 64.
    bit_width: int


class KernelPrograms(NamedTuple):
    """What a kernel computes. Both programs read the scalar parameters as "number" leaves."""

    #: From the tensor parameters ("array" leaves) to the subexpressions that do not depend on the
    #: pre-activation. A kernel evaluates these coefficients per channel, and not per element.
    coefficients: Program
    #: From the pre-activation and the "coefficient" leaves to the output or, in the backward pass,
    #: to the derivatives for the pre-activation and for each reduced tensor parameter.
    body: Program


class Geometry(NamedTuple):
    """The output's memory, viewed as a contiguous (outer_size, channel_count, inner_size) array."""

    numel: int
    channel_count: int
    inner_size: int
    #: The bytes in x after each `inner_size` elements. It is 0 unless `supports_row_gaps`.
    gap_bytes: int
    #: The stride of each per-channel broadcast operand, and None for a scalar or absent one.
    broadcast_strides: tuple[int | None, ...]
    #: The output's largest stride, which does not depend on the batch size.
    largest_stride: int


#: Takes the output and the operands: x, the residual, `grad` and the broadcast operands, each None
#: if absent. The output may alias one of them. Returns each broadcast operand's gradient, or None.
Launcher = Callable[[Tensor, Sequence[Any]], list[Any]]


class Backend(Hashable, Protocol):
    """The functions of the modules `cpu.launch` and `gpu.elementwise.launch`."""

    def check_device(self, x: Tensor) -> None:
        """Raise unless the kernels can run on x's device."""

    def supports_row_gaps(self, row_length: int) -> bool:
        """Return whether the kernels read an x with gaps between its rows, without a copy."""

    def allocate_output(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Return an uninitialised tensor with the layout of `torch.empty_like(x)`."""

    def prepare_kernel(
        self, spec: KernelSpec, programs: KernelPrograms, scalar_params: tuple[float, ...]
    ) -> Callable[[Geometry], Launcher]:
        """Return a function that binds the kernel to a geometry."""
