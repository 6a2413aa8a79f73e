"""What a fused MLP computes, and the sizes of its buffers. This module does not import Triton."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: An activation's key and its scalar parameters.
Activation = tuple[str, tuple[float, ...]]

#: Internal buffers pad each width to a multiple of this, so that every access is 16 bytes wide.
WIDTH_ALIGNMENT = 16


class ForwardResult(NamedTuple):
    """The output, and the buffers that the backward pass reads. An absent buffer is None."""

    output: Tensor
    packed: Tensor
    preacts: Any
    staged_input: Any


class GradientMask(NamedTuple):
    """The gradients that one backward pass computes."""

    input: bool
    #: One flag for each layer.
    weights: tuple[bool, ...]
    biases: tuple[bool, ...]

    @property
    def first_layer(self) -> int:
        """The lowest layer that the pass reaches, or the depth if it computes nothing."""
        if self.input:
            return 0
        return min([*self.weights, True].index(True), [*self.biases, True].index(True))


class MLPSpec(NamedTuple):
    """All of a call but its tensors and its row count."""

    #: The width of the input, then of each layer's output.
    widths: tuple[int, ...]
    #: The activation after each layer. Only the last may be None.
    activations: tuple[Activation | None, ...]
    has_bias: tuple[bool, ...]
    #: The dtype of the matmul operands and of the output.
    dtype: torch.dtype
    input_dtype: torch.dtype
    parameter_dtype: torch.dtype
    allows_tf32: bool
    #: The first layer that a backward pass may reach. It equals `depth` in inference.
    first_saved_layer: int
    #: The input of `first_saved_layer` is saved as a padded copy in `dtype`, in place of x.
    stages_input: bool
    #: Triton was forced in the forward pass, so a compile error in either pass is raised.
    is_forced: bool

    @property
    def depth(self) -> int:
        """The number of Linear layers."""
        return len(self.activations)

    @property
    def is_training(self) -> bool:
        """Whether the forward pass saves anything."""
        return self.first_saved_layer < self.depth

    @property
    def staged_width(self) -> int:
        """The padded width of the saved input, or 0 without `stages_input`."""
        return pad_width(self.widths[self.first_saved_layer]) if self.stages_input else 0

    @property
    def preact_width(self) -> int:
        """The total padded width of the saved pre-activations."""
        layers = range(self.first_saved_layer, self.depth)
        return sum([pad_width(self.widths[i + 1]) for i in layers if self.activations[i]])

    def get_packed_numel(self, layer: int) -> int:
        """Return the size of a layer's packed bias, weight and, in training, transposed weight."""
        input_width, output_width = map(pad_width, self.widths[layer : layer + 2])
        return output_width * (1 + input_width * (2 if self.is_training else 1))

    def allocate_results(self, x: Tensor) -> ForwardResult:
        """Return uninitialised results for the input x. All but `packed` have x's batch shape."""
        packed_numel, *widths = _compute_result_sizes(self)
        packed, batch_shape = x.new_empty(packed_numel, dtype=self.dtype), x.shape[:-1]
        output, preacts, staged_input = [
            packed.new_empty((*batch_shape, width)) if width else None for width in widths
        ]
        return ForwardResult(output, packed, preacts, staged_input)  # type: ignore[arg-type]

    def allocate_gradients(self, mask: GradientMask, output_grad: Tensor) -> list[Tensor]:
        """Return uninitialised gradients: the input's, each weight's, then each bias's."""
        shapes, dtype = _list_parameter_shapes(self.widths, mask), self.parameter_dtype
        # `new_empty` takes less time without a dtype.
        template = output_grad if dtype == self.dtype else output_grad.new_empty(0, dtype=dtype)
        gradients = [*map(template.new_empty, shapes)]
        if mask.input:
            input_shape = (*output_grad.shape[:-1], self.widths[0])
            gradients.insert(0, output_grad.new_empty(input_shape, dtype=self.input_dtype))
        return gradients


@lru_cache(maxsize=256)
def _compute_result_sizes(spec: MLPSpec) -> tuple[int, int, int, int]:
    packed_numel = sum(map(spec.get_packed_numel, range(spec.depth)))
    return packed_numel, spec.widths[-1], spec.preact_width, spec.staged_width


@lru_cache(maxsize=256)
def _list_parameter_shapes(widths: tuple[int, ...], mask: GradientMask) -> list[tuple[int, ...]]:
    layers = range(len(mask.weights))
    weight_shapes = [(widths[i + 1], widths[i]) for i in layers if mask.weights[i]]
    return [*weight_shapes, *[(widths[i + 1],) for i in layers if mask.biases[i]]]


def pad_width(width: int) -> int:
    """Round `width` up to a multiple of `WIDTH_ALIGNMENT`."""
    return -(-width // WIDTH_ALIGNMENT) * WIDTH_ALIGNMENT
