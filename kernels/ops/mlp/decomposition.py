"""The fused MLP in native operators, for a backward pass that is differentiated or batched.

It is also the fallback for a kernel that fails to compile.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._base.call import ActivationCall, OpSpec, cast
from ...backends.gpu.mlp.spec import ForwardResult, GradientMask, MLPSpec, pad_width
from ..activation import autograd, general


def unpack_parameters(spec: MLPSpec, packed: Tensor) -> tuple[list[Tensor], list[Any]]:
    """Return each layer's weight and bias as views of `packed`. An absent bias is zeros."""
    weights, biases = [], []
    layers = packed.split([*map(spec.get_packed_numel, range(spec.depth))])
    for layer, input_width, output_width in zip(layers, spec.widths, spec.widths[1:], strict=False):
        row_count, column_count = pad_width(output_width), pad_width(input_width)
        weight = layer[row_count : row_count * (1 + column_count)].view(row_count, column_count)
        weights.append(weight[:output_width, :input_width])
        biases.append(layer[:output_width])
    return weights, biases


def fill_results(
    spec: MLPSpec, x: Tensor, parameters: Sequence[Tensor], results: ForwardResult
) -> None:
    """Write the output, and all that `compute_gradients` reads, into `results`."""
    weights, biases = unpack_parameters(spec, results.packed.zero_())
    present_biases = [
        bias for bias, has_bias in zip(biases, spec.has_bias, strict=True) if has_bias
    ]
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        for view, parameter in zip([*weights, *present_biases], parameters, strict=True):
            view.copy_(parameter)
        y = cast(x, spec.dtype)
        for layer in range(spec.depth):
            if layer == spec.first_saved_layer and spec.stages_input:
                results.staged_input[..., : spec.widths[layer]] = y
            y = F.linear(y, weights[layer], biases[layer])
            if spec.activations[layer]:
                y = general.run_call(_create_call(spec, layer, y, ""))
        results.output.copy_(y)


def compute_gradients(
    spec: MLPSpec,
    mask: GradientMask,
    output_grad: Tensor,
    layer_input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
) -> list[Tensor]:
    """Return the gradients in `mask`, after repeating the forward pass from `layer_input`."""
    first_layer = spec.first_saved_layer
    inputs = {
        first_layer: layer_input.reshape(-1, layer_input.shape[-1])[:, : spec.widths[first_layer]]
    }
    preacts, weight_grads, bias_grads = {}, [], []
    with torch.autocast(output_grad.device.type, enabled=False):
        for layer in range(first_layer, spec.depth):
            if spec.activations[layer]:
                preacts[layer] = F.linear(inputs[layer], weights[layer], biases[layer])
            if layer + 1 < spec.depth:
                inputs[layer + 1] = general.run_call(_create_call(spec, layer, preacts[layer], ""))

        grad: Any = output_grad.reshape(-1, spec.widths[-1])
        for layer in reversed(range(mask.first_layer, spec.depth)):
            if spec.activations[layer]:
                call = _create_call(spec, layer, preacts.pop(layer), "torch")
                grad = cast(autograd.compute_gradients(call, grad, (False,))[0], spec.dtype)  # type: ignore[arg-type]
            if mask.weights[layer]:
                weight_grads.append(grad.t().mm(inputs.pop(layer)))
            if mask.biases[layer]:
                bias_grads.append(grad.sum(0))
            if layer > mask.first_layer or mask.input:
                grad = grad.mm(weights[layer])
    input_grad = [grad.reshape(*output_grad.shape[:-1], spec.widths[0])] if mask.input else []
    return [*input_grad, *reversed(weight_grads), *reversed(bias_grads)]


def _create_call(spec: MLPSpec, layer: int, preact: Tensor, backend: str) -> ActivationCall:
    key, scalar_params = spec.activations[layer]  # type: ignore[misc]
    op_spec = OpSpec(key, scalar_params, -1, False, False, backend)
    return ActivationCall(op_spec, preact, None, None, ())
