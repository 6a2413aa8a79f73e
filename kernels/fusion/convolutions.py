"""Fuses a convolution's bias add into the kernel of the activation that follows it.

With cuDNN, torch adds the bias in a separate pass, after the output has been rounded. Fusing saves
that pass and one rounding. Every other layer adds its bias before rounding, and is not changed.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._base import internals
from .._base.call import cast
from .._base.forced_backend import forced
from ..dispatch import selection
from ..dispatch.selection import Request, cache
from ..dispatch.thresholds import NEVER
from ..ops.activation import autograd
from . import activations, flags, module_specs, padding, patch_detection

LAYER_CLASSES = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)
#: The device type, and torch's convolution back ends on it that add the bias in a separate pass.
DEVICE_TYPE, CUDNN_BACKENDS = "cuda", ("Cudnn", "CudnnTranspose")


def is_fusable_pair(layer: Any, activation: Any) -> bool:
    """Return whether `activation(layer(x))` only convolves, adds a bias and activates."""
    return (
        type(layer) in LAYER_CLASSES
        and module_specs.get_spec(type(activation)) not in (None, module_specs.XIELU)
        and layer.bias is not None
        and flags.is_fused(activation)
        and not (flags.has_instance_forward(layer) or flags.has_instance_forward(activation))
        and patch_detection.is_original_convolution(layer, type(layer))
        and not (internals.has_hooks(layer) or internals.has_hooks(activation))
    )


def create_request(activation: Any, dtype: torch.dtype, requires_grad: bool) -> Request:
    """Return the request for `activation` to add the bias to a convolution output of `dtype`."""
    spec = module_specs.get_spec(type(activation))
    assert spec is not None
    return activations.create_request(
        spec, activation, dtype, DEVICE_TYPE, requires_grad, adds_bias=True
    )


def can_fuse_bias(children: Sequence[Any], index: int, x: Any) -> bool:
    """Return whether `children[index + 1]` is selected to add the bias of `children[index]`."""
    if type(x) is not Tensor or internals.get_device_type(x) != DEVICE_TYPE:
        return False
    if index + 1 == len(children) or not internals.is_untraced():
        return False
    layer, activation = children[index], children[index + 1]
    stride, autocast_dtype = math.prod(layer.stride), internals.get_autocast_dtype(DEVICE_TYPE)
    output_numel = x.numel() * layer.out_channels / layer.in_channels
    output_numel *= stride if layer.transposed else 1 / stride
    dtype = x.dtype if autocast_dtype is None or x.dtype == torch.float64 else autocast_dtype
    if output_numel < _get_min_numel(type(activation), dtype) and not forced.name:
        return False

    if not is_fusable_pair(layer, activation):
        return False
    weight, bias = layer.weight, layer.bias
    if internals.get_execution_mode([x, weight, bias]) != internals.EAGER or x.ndim != weight.ndim:
        return False
    if bias.shape != (layer.out_channels,) or bias.dtype != weight.dtype:
        return False
    request = create_request(activation, dtype, autograd.is_grad_required([x, weight, bias]))
    if output_numel < selection.get_selection(request).min_size:
        return False
    if dtype != weight.dtype and autocast_dtype is not None and weight.dtype != torch.float64:
        # The back end depends on the dtype but not on the values, so no data is cast.
        x, weight = (torch.empty_like(t, dtype=dtype) for t in (x, weight))
    return internals.get_convolution_backend(layer, x, weight) in CUDNN_BACKENDS


def _get_min_numel(activation_class: type, dtype: torch.dtype) -> int:
    """Return the output size below which no instance of `activation_class` adds a bias."""
    if (spec := module_specs.TORCH_SPECS.get(activation_class)) is None:
        return NEVER
    cache_key = activation_class, dtype, torch.is_grad_enabled()
    if (min_numel := cache.get(cache_key)) is None:
        fields = selection.CONVOLUTION_BIAS, (spec.function_name,), dtype, DEVICE_TYPE
        requests = [
            Request(*fields, requires_grad, has_no_addends=False)
            for requires_grad in {False, cache_key[2]}
        ]
        min_numel = min(selection.get_selection(request).min_size for request in requests)
        selection.add_to_cache(cache_key, min_numel)
    return int(min_numel)


def convolve_without_bias(layer: Any, x: Tensor) -> Tensor:
    """Return the output of `layer` before its bias add."""
    if not layer.transposed:
        output = internals.get_conv_forward(layer)(x, layer.weight, None)
        if flags.is_fused(layer):
            padding.mark_padded_input(layer, x, output)
        return output
    geometry = layer.stride, layer.padding, layer.output_padding, layer.groups, layer.dilation
    result: Tensor = getattr(F, patch_detection.get_convolution_name(layer))(
        x, layer.weight, None, *geometry
    )
    return result


def add_bias_and_activate(activation: Any, x: Tensor, bias: Tensor) -> Any:
    """Return the activation of x + bias. x is the result of `convolve_without_bias`."""
    y = activations.call_activation(
        activation, x, lambda x: activations.run_if_selected(activation, x, bias)
    )
    if y is not None:
        return y
    # Fall back to the in-place bias add that torch runs after cuDNN.
    return activation(x.add_(cast(bias, x.dtype).view(-1, *[1] * (x.ndim - 2))))
