"""The offsets of each layer's operands, as the compile-time arguments of the kernels.

Consecutive layers that differ only in their offsets form a group, which a kernel runs as a loop.
The compile time therefore grows with the number of groups, and not with the depth.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from .config import Config, MatmulConfig, fit_tile
from .spec import GradientMask, MLPSpec, pad_width

#: The index of each buffer in the `tensors` of the forward kernel. Each backward kernel defines
#: its own order.
PACKED, INPUT, PREACTS, OUTPUT, STAGED_INPUT, WORKSPACE = range(6)
#: The edge of the square tile of a weight that one program packs.
PACK_TILE = 32
#: One program sums this many columns of the bias gradients.
BIAS_TILE = 16


@dataclass(frozen=True)
class DeviceFunction:
    """An activation or its derivative, as a Triton function."""

    function: Any
    #: The index of its tuple in the kernel's `scalar_params`.
    param_index: int


@dataclass(frozen=True)
class Matrix:
    """A range of columns of a row-major buffer, for each layer of a group."""

    buffer: int
    row_stride: int
    width: int
    #: `width` and any padding. Columns from here on belong to another matrix or row.
    padded_width: int
    #: The group's layer `i` starts at `column + i % period * column_step`.
    column: int = 0
    column_step: int = 0
    period: int = 1


@dataclass(frozen=True)
class Weights:
    """The packed parameters of a group: for each layer, the bias, W and the transpose of W."""

    count: int
    input_width: int
    output_width: int
    padded_input_width: int
    padded_output_width: int
    offset: int
    #: The number of elements from one layer's parameters to the next one's.
    step: int


@dataclass(frozen=True)
class PackGroup:
    weights: Weights
    #: The indices in `tensors` of the first layer's weight and bias. No bias is None.
    weight_index: int
    bias_index: int | None
    writes_transpose: bool
    first_program: int
    #: The number of programs for each layer.
    program_count: int


@dataclass(frozen=True)
class ForwardGroup:
    weights: Weights
    source: Matrix
    #: Applied to `source` as it is loaded, if that holds pre-activations.
    source_activation: DeviceFunction | None
    #: Where the pre-activation is saved, and where the activation's output goes.
    preact: Matrix | None
    output: Matrix | None
    activation: DeviceFunction | None
    tile_n: int
    tile_k: int


@dataclass(frozen=True)
class BackwardGroup:
    """Computes the gradient for the pre-activations of some layers, or for the input.

    Without `weights` it starts from the output's gradient. Otherwise it starts from the gradient
    for the pre-activation of the layer above, which has those weights.
    """

    count: int
    weights: Weights | None
    preact: Matrix | None
    derivative: DeviceFunction | None
    #: The result's first column in the gradient buffer. -`padded_width` for the input's gradient.
    column: int
    width: int
    padded_width: int
    sums_bias: bool
    tile_n: int
    tile_k: int


@dataclass(frozen=True)
class WeightGradientGroup:
    weights: Weights
    source: Matrix
    source_activation: DeviceFunction | None
    #: The first column of the first layer in the gradient buffer.
    column: int
    #: The index of the first layer's result among the kernel's results.
    result_index: int
    first_tile: int
    #: The number of tiles for each layer.
    tile_count: int
    #: The number of elements in the tiles before `first_tile`.
    partial_offset: int
    tile_m: int
    tile_n: int


@dataclass(frozen=True)
class BiasGradientGroup:
    count: int
    width: int
    padded_width: int
    column: int
    result_index: int


@dataclass(frozen=True)
class ForwardLayout:
    pack_groups: tuple[PackGroup, ...]
    pack_program_count: int
    #: x, and its padded copy if the kernel makes one.
    input: Matrix
    input_copy: Matrix | None
    groups: tuple[ForwardGroup, ...]
    workspace_width: int


@dataclass(frozen=True)
class BackwardLayout:
    #: From the last layer down.
    groups: tuple[BackwardGroup, ...]
    #: The number of columns in the gradient buffer, which has one range for each layer reached.
    grad_width: int
    weight_groups: tuple[WeightGradientGroup, ...]
    bias_groups: tuple[BiasGradientGroup, ...]
    #: The number of tiles of all weight gradients, and of elements in those tiles.
    tile_count: int
    partial_numel: int
    #: The rows of one block of the gradient buffer.
    block_rows: int


def create_forward_layout(
    spec: MLPSpec, activations: Sequence[DeviceFunction | None], config: MatmulConfig
) -> ForwardLayout:
    """Return the layout of the pack and forward kernels."""
    buffers, first_saved = _Buffers(spec), spec.first_saved_layer

    def describe_layer(layer: int) -> Hashable:
        is_boundary = layer in (0, first_saved - 1, first_saved, spec.depth - 1)
        functions = activations[layer - 1], activations[layer]
        return layer if is_boundary else (*functions, spec.has_bias[layer])

    pack_groups, groups, program_count = [], [], 0
    for layer, count in _group_layers(spec, range(spec.depth), describe_layer):
        weights = buffers.get_weights(layer, count)
        widths = weights.padded_input_width, weights.padded_output_width
        tile_count = -(-widths[0] // PACK_TILE) * -(-widths[1] // PACK_TILE)
        bias_index = 1 + spec.depth + sum(spec.has_bias[:layer]) if spec.has_bias[layer] else None
        pack_groups.append(
            PackGroup(weights, 1 + layer, bias_index, spec.is_training, program_count, tile_count)
        )
        program_count += count * tile_count

        is_saved = layer >= first_saved
        output = None if is_saved else buffers.get_source(layer + 1, count)
        group = ForwardGroup(
            weights,
            buffers.get_source(layer, count),
            activations[layer - 1] if layer > first_saved else None,
            buffers.get_preact(layer, count) if is_saved and activations[layer] else None,
            buffers.output if layer == spec.depth - 1 else output,
            activations[layer],
            fit_tile(weights.output_width, config.block_n),
            fit_tile(weights.input_width, config.block_k),
        )
        groups.append(group)
    input_copy = buffers.get_source(0, 1) if spec.stages_input and not first_saved else None
    return ForwardLayout(
        tuple(pack_groups),
        program_count,
        buffers.input,
        input_copy,
        tuple(groups),
        sum(buffers.workspace_widths),
    )


def create_backward_layout(
    spec: MLPSpec,
    mask: GradientMask,
    activations: Sequence[DeviceFunction | None],
    derivatives: Sequence[DeviceFunction | None],
    config: Config,
) -> BackwardLayout:
    """Return the layout of the two backward kernels, for the gradients in `mask`."""
    buffers, first_layer, last_layer = _Buffers(spec), mask.first_layer, spec.depth - 1
    layers = range(first_layer, spec.depth)
    offsets = [0, *accumulate(pad_width(spec.widths[layer + 1]) for layer in layers)]
    columns = dict(zip(layers, offsets, strict=False)) | {-1: -pad_width(spec.widths[0])}

    def create_backward_group(layer: int, count: int) -> BackwardGroup:
        """Layer -1 stands for the input."""
        derivative = derivatives[layer] if layer >= 0 else None
        weights = None if layer == last_layer else buffers.get_weights(layer + 1, count)
        width = spec.widths[layer + 1]
        return BackwardGroup(
            count,
            weights,
            buffers.get_preact(layer, count) if derivative else None,
            derivative,
            columns[layer],
            width,
            pad_width(width),
            layer >= 0 and mask.biases[layer],
            fit_tile(width, config.backward.block_n),
            fit_tile(weights.output_width if weights else 1, config.backward.block_k),
        )

    def describe_backward_layer(layer: int) -> Hashable:
        if layer == last_layer:
            return layer
        return derivatives[layer], mask.biases[layer], spec.widths[layer + 2]

    spans = [(-1, 1)] * mask.input + [*_group_layers(spec, layers, describe_backward_layer)]

    def describe_weight_layer(layer: int) -> Hashable:
        is_boundary = layer == spec.first_saved_layer
        return layer if is_boundary else (activations[layer - 1], mask.weights[layer])

    weight_groups, tile_count, partial_numel = [], 0, 0
    for layer, count in _group_layers(spec, layers, describe_weight_layer):
        if not mask.weights[layer]:
            continue
        weights = buffers.get_weights(layer, count)
        tile_m = fit_tile(weights.input_width, config.weight_gradient.block_m)
        tile_n = fit_tile(weights.output_width, config.weight_gradient.block_n)
        layer_tile_count = -(-weights.input_width // tile_m) * -(-weights.output_width // tile_n)
        group = WeightGradientGroup(
            weights,
            buffers.get_source(layer, count),
            activations[layer - 1] if layer > spec.first_saved_layer else None,
            columns[layer],
            sum(mask.weights[:layer]),
            tile_count,
            layer_tile_count,
            partial_numel,
            tile_m,
            tile_n,
        )
        weight_groups.append(group)
        tile_count += count * layer_tile_count
        partial_numel += count * layer_tile_count * tile_m * tile_n

    bias_groups = [
        BiasGradientGroup(
            count,
            spec.widths[layer + 1],
            pad_width(spec.widths[layer + 1]),
            columns[layer],
            sum(mask.weights) + sum(mask.biases[:layer]),
        )
        for layer, count in _group_layers(spec, layers, mask.biases.__getitem__)
        if mask.biases[layer]
    ]
    return BackwardLayout(
        tuple([create_backward_group(*span) for span in reversed(spans)]),
        offsets[-1],
        tuple(weight_groups),
        tuple(bias_groups),
        tile_count,
        partial_numel,
        config.backward.block_m,
    )


def _group_layers(
    spec: MLPSpec, layers: range, describe_layer: Callable[[int], Hashable]
) -> Iterator[tuple[int, int]]:
    """Yield the first index and the length of each group of layers of one shape and description."""
    for _, group in groupby(layers, lambda i: (spec.widths[i : i + 2], describe_layer(i))):
        indices = [*group]
        yield indices[0], len(indices)


class _Buffers:
    """Locates the operands of `count` layers from the index `layer`."""

    def __init__(self, spec: MLPSpec) -> None:
        self.spec, widths = spec, spec.widths
        self.padded_widths = [*map(pad_width, widths)]
        self.input = Matrix(INPUT, widths[0], widths[0], widths[0])
        self.output = Matrix(OUTPUT, widths[-1], widths[-1], widths[-1])
        # The inputs of the layers that save nothing alternate between two ranges of the workspace.
        unsaved_widths = self.padded_widths[1 : spec.first_saved_layer]
        self.workspace_widths = [max(unsaved_widths[parity::2], default=0) for parity in (0, 1)]

    def get_weights(self, layer: int, count: int) -> Weights:
        spec, widths = self.spec, self.spec.widths[layer : layer + 2]
        padded_widths = self.padded_widths[layer : layer + 2]
        offset = sum(map(spec.get_packed_numel, range(layer)))
        return Weights(count, *widths, *padded_widths, offset, spec.get_packed_numel(layer))  # type: ignore[call-arg]

    def get_preact(self, layer: int, count: int) -> Matrix:
        width, padded_width = self.spec.widths[layer + 1], self.padded_widths[layer + 1]
        column = sum(self.padded_widths[self.spec.first_saved_layer + 1 : layer + 1])
        row_stride = self.spec.preact_width
        return Matrix(PREACTS, row_stride, width, padded_width, column, padded_width, count)

    def get_source(self, layer: int, count: int) -> Matrix:
        """Return the layer's input or, above `first_saved_layer`, the pre-activation of that."""
        spec = self.spec
        width, padded_width = spec.widths[layer], self.padded_widths[layer]
        if layer > spec.first_saved_layer:
            return self.get_preact(layer - 1, count)
        if layer == spec.first_saved_layer and spec.stages_input:
            return Matrix(STAGED_INPUT, padded_width, width, padded_width)
        if layer == 0:
            return self.input
        first_width, row_stride = self.workspace_widths[0], sum(self.workspace_widths)
        column, step = (0, first_width) if layer % 2 else (first_width, -first_width)
        return Matrix(WORKSPACE, row_stride, width, padded_width, column, step, 2)
