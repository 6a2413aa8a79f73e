"""The public MLPs: the function `mlp` and the module `SelfNormalizingMLP`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from elukit import selu_parameters
from elukit._definition import ACTIVATIONS, get_defined_activation

from . import functional
from .fusion import recompute, sequential
from .modules import SELU, AlphaDropout
from .ops.mlp import fused, row_blocks
from .ops.mlp.arguments import has_many_rows

#: The key of each built-in function. `functools.wraps` copies names, so only identity counts.
_BUILT_IN_KEYS = {getattr(functional, key): key for key in ACTIVATIONS if hasattr(functional, key)}


def mlp(
    input: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    activation: Callable[..., Tensor] = functional.elu,
    *,
    activate_final: bool = False,
    **parameters: Any,
) -> Tensor:
    """Return the output of Linear layers, with `activation` after each but the last.

    Each layer computes x ← activation(x·Wᵀ + b). On many rows the layers run as one operation, and
    autograd saves only the pre-activations.

    Args:
        input: A tensor of shape (..., in_features).
        weights: One matrix of shape (out_features, in_features) for each layer.
        biases: One vector or None for each layer. By default no layer has a bias.
        activation: One of elukit's functions, or an `@elukit.activation`.
        activate_final: Apply `activation` after the last layer too.
        **parameters: The keyword arguments of `activation`.

    >>> weights = [torch.randn(16, 8), torch.randn(2, 16)]
    >>> ek.mlp(torch.randn(5, 8), weights, activation=ek.celu, alpha=0.1).shape
    torch.Size([5, 2])
    """
    if isinstance(weights, Tensor) and weights.ndim < 3:
        raise TypeError("mlp: weights must be a sequence with one matrix a layer, got one tensor")
    weights = [*weights]
    biases = [None] * len(weights) if biases is None else [*biases]
    if not weights or len(biases) != len(weights):
        counts = f"{len(weights)} weights and {len(biases)} biases"
        raise ValueError(f"mlp: needs a layer or more, each with a bias or None, got {counts}")
    if (original := _find_wrapped_activation(activation)) is None:
        raise TypeError(f"mlp: activation must be a function such as ek.elu, got {activation!r}")
    key, y = _get_key(original, parameters), None

    def activate(z: Tensor) -> Tensor:
        if original is not activation:  # A wrapper may compute anything, and have side effects.
            return activation(z, **parameters)
        return recompute.call_with_recomputation(lambda z: activation(z, **parameters), z, key)

    can_fuse = fused.can_be_selected(input)
    can_use_row_blocks = len(weights) > 1 and has_many_rows(input)
    is_candidate = original is activation and (can_fuse or can_use_row_blocks)
    if (
        is_candidate
        and (scalar_params := _bind_scalar_params(activation, key, parameters)) is not None
    ):
        hidden = ((key, scalar_params),) * (len(weights) - 1)
        if can_fuse:
            activations = (*hidden, (key, scalar_params) if activate_final else None)
            if (y := fused.call_if_selected(input, weights, biases, activations)) is not None:
                return y
        if can_use_row_blocks:
            y = row_blocks.call_if_selected(
                input, weights, biases, hidden, recompute.release_outputs
            )
    if y is None:
        y = F.linear(input, weights[0], biases[0])
        for weight, bias in zip(weights[1:], biases[1:], strict=True):
            y = activate(y)  # Two statements, so that in inference z is freed before the matmul.
            y = F.linear(y, weight, bias)
    return activate(y) if activate_final else y


def _find_wrapped_activation(function: Any) -> Any:
    """Return the elukit function that `function` is or wraps, or None."""
    while isinstance(function, FunctionType):
        if function in _BUILT_IN_KEYS or get_defined_activation(function) is not None:
            return function
        function = getattr(function, "__wrapped__", None)
    return None


def _get_key(activation: Any, keywords: Mapping[str, Any]) -> str:
    if (defined := get_defined_activation(activation)) is not None:
        return defined.key
    key = _BUILT_IN_KEYS[activation]
    return "gelu_tanh" if key == "gelu" and keywords.get("approximate") == "tanh" else key


def _bind_scalar_params(
    activation: Any, key: str, keywords: Mapping[str, Any]
) -> tuple[Any, ...] | None:
    """Return the activation's parameters, or None if `keywords` has a tensor or an option."""
    arguments = inspect.signature(activation).bind(None, **keywords)
    arguments.apply_defaults()
    names = ACTIVATIONS[key].parameters
    values = tuple([arguments.arguments[name] for name in names])
    other_values = [keywords[name] for name in keywords.keys() - {*names}]
    are_others_supported = all(
        isinstance(value, str) and value in ("none", "tanh") for value in other_values
    )
    return (
        values
        if are_others_supported and all(type(value) in (float, int) for value in values)
        else None
    )


class SelfNormalizingMLP(nn.Module):
    """Linear, SELU and alpha dropout for each of `hidden_features`, then a Linear.

    Activations keep `mean` and `var` at any depth if the input has them (Klambauer et al. 2017).
    Weights are normal with variance 1/fan_in, and biases start at 0. The modules are in `layers`, a
    Sequential, which runs as one operation on many rows.

    Args:
        in_features: The size of the input's last dimension.
        hidden_features: The width of each hidden layer.
        out_features: The size of the output's last dimension.
        dropout: The probability that alpha dropout drops a hidden unit in training.
        mean: The mean of the activations at the fixed point.
        var: The variance of the activations at the fixed point.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    >>> model = ek.SelfNormalizingMLP(8, [16, 16], 2, dropout=0.05)
    >>> model(torch.randn(5, 8)).shape
    torch.Size([5, 2])
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: Sequence[int],
        out_features: int,
        *,
        dropout: float = 0.0,
        mean: float = 0.0,
        var: float = 1.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.mean = in_features, out_features, mean
        alpha, scale = selu_parameters(mean, var)
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise([in_features, *hidden_features, out_features]):
            # Add dropout even at rate 0, so that `state_dict` keys do not depend on the rate.
            layers += [
                nn.Linear(fan_in, fan_out, device=device, dtype=dtype),
                SELU(alpha=alpha, scale=scale),
                AlphaDropout(dropout, mean=mean, var=var),
            ]
        self.layers = nn.Sequential(*layers[:-2])
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialise the weights and biases so that the network is at its fixed point."""
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                # A gain of 1: the 3/4 of calculate_gain("selu") does not preserve the fixed point.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
                nn.init.zeros_(layer.bias)
                if self.mean and (fan_in := layer.in_features) > 1:
                    # A mean other than 0 needs each unit's weights to sum to 0.
                    weight = layer.weight.detach()
                    weight.sub_(weight.mean(1, keepdim=True)).mul_((fan_in / (fan_in - 1)) ** 0.5)

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return self.layers(input)
        return sequential.call_as_fused(self.layers, input)
