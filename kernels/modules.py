"""The layers. Each subclasses the torch.nn layer of its name, if any, and loads its checkpoints."""

from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from elukit import SELU_ALPHA, SELU_SCALE, _checks, selu_parameters
from elukit.activations.exponential import compute_stored_alphas

from .compat.torchscript_math import add_operands, compute_exponential
from .functional import celu, elu, leaky_relu, pelu, prelu, selu, xielu
from .ops.dropout import (
    apply_alpha_dropout,
    can_use_native_dropout,
    get_dropout_constants,
    promote_to_float32,
)

torch.fx.wrap("apply_alpha_dropout")
torch.fx.wrap("reflect_at_floor")


class ELU(nn.ELU):
    """x if x > 0, else α·(exp(x) - 1).

    Args:
        alpha: α.
        inplace: Write the output into the input.

    >>> ek.ELU(alpha=0.5)(torch.tensor([-1.0, 2.0]))
    tensor([-0.3161,  2.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return elu(input, self.alpha, self.inplace)


class SELU(nn.SELU):
    """λ·x if x > 0, else λ·α·(exp(x) - 1), with λ = `scale`.

    Args:
        inplace: Write the output into the input.
        alpha: α.
        scale: λ. The defaults preserve mean 0 and variance 1; see `elukit.selu_parameters`.

    >>> ek.SELU()(torch.tensor([-1.0, 2.0]))
    tensor([-1.1113,  2.1014])
    """

    __constants__ = ["inplace", "alpha", "scale"]  # noqa: RUF012
    __jit_unused_properties__ = ["is_standard"]  # noqa: RUF012
    # A SELU in a version 1 pickle of a fused model has neither instance attribute.
    alpha = SELU_ALPHA
    scale = SELU_SCALE

    def __init__(
        self, inplace: bool = False, *, alpha: float = SELU_ALPHA, scale: float = SELU_SCALE
    ) -> None:
        super().__init__(inplace)
        self.alpha = _checks.check_number("SELU", "alpha", alpha)
        self.scale = _checks.check_number("SELU", "scale", scale)

    @property
    def is_standard(self) -> bool:
        """Whether this is the function that `torch.nn.SELU` computes."""
        return self.alpha == SELU_ALPHA and self.scale == SELU_SCALE

    def forward(self, input: Tensor) -> Tensor:
        return selu(input, self.inplace, alpha=self.alpha, scale=self.scale)

    def extra_repr(self) -> str:
        constants = "" if self.is_standard else f"alpha={self.alpha}, scale={self.scale}"
        return ", ".join(filter(None, (super().extra_repr(), constants)))


class CELU(nn.CELU):
    """x if x > 0, else α·(exp(x/α) - 1).

    Args:
        alpha: α, which must not be 0.
        inplace: Write the output into the input.

    >>> ek.CELU(alpha=0.5)(torch.tensor([-1.0, 2.0]))
    tensor([-0.4323,  2.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return celu(input, self.alpha, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    """x if x > 0, else negative_slope·x.

    Args:
        negative_slope: The derivative for x <= 0.
        inplace: Write the output into the input.

    >>> ek.LeakyReLU(0.1)(torch.tensor([-1.0, 2.0]))
    tensor([-0.1000,  2.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.negative_slope, self.inplace)


class PReLU(nn.PReLU):
    """x if x > 0, else weight·x, with a learnable `weight`.

    Args:
        num_parameters: 1, or the number of channels in dimension 1 for one weight per channel.
        init: The initial weight.
        device, dtype: Those of the parameters.

    >>> ek.PReLU(init=0.25)(torch.tensor([-1.0, 2.0])).detach()
    tensor([-0.2500,  2.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)


class PELU(nn.Module):
    """(a/b)·x if x > 0, else a·(exp(x/b) - 1), with learnable `a` and `b`.

    a and b start at 1. A stored value v below 0.1 is reflected to 0.2 - v, so both are at least 0.1
    and always have a gradient.

    Args:
        num_parameters: 1, or the number of channels for one pair per channel.
        dim: The channel dimension.
        device, dtype: Those of the parameters.

    >>> ek.PELU()(torch.tensor([-1.0, 2.0])).detach()
    tensor([-0.6321,  2.0000])
    """

    __constants__ = ["num_parameters", "dim"]  # noqa: RUF012

    def __init__(
        self, num_parameters: int = 1, *, dim: int = -1, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.dim = num_parameters, dim
        self.a = nn.Parameter(torch.empty(num_parameters, device=device, dtype=dtype))
        self.b = nn.Parameter(torch.empty(num_parameters, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.a)
        nn.init.ones_(self.b)

    def forward(self, input: Tensor) -> Tensor:
        return pelu(input, reflect_at_floor(self.a), reflect_at_floor(self.b), dim=self.dim)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}, dim={self.dim}"


def reflect_at_floor(parameter: Tensor, floor: float = 0.1) -> Tensor:
    """Return `parameter` in float32 or float64, with each value below `floor` reflected above it.

    With a clamp, such a value would get a zero gradient forever or, with a straight-through
    gradient, decrease without bound. float16 would round `floor` down.
    """
    value = promote_to_float32(parameter)
    return torch.where(value >= floor, value, 2 * floor - value)


class XIELU(nn.Module):
    """αp·x² + β·x if x > 0, else αn·(expm1(min(x, eps)) - x) + β·x, with learnable αp and αn.

    αp is softplus(`alpha_p`) and αn is β + softplus(`alpha_n`), as in transformers'
    `XIELUActivation`, so the two load each other's checkpoints.

    Args:
        alpha_p_init: The initial αp, which must be positive.
        alpha_n_init: The initial αn, which must exceed β.
        beta: β, stored as a buffer.
        eps: The upper bound of expm1's argument, stored as a buffer.
        device, dtype: Those of the parameters and buffers.

    >>> ek.XIELU()(torch.tensor([-1.0, 2.0])).detach()
    tensor([-0.2057,  4.2000])
    """

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.initial_values = [
            *compute_stored_alphas(alpha_p_init, alpha_n_init, beta, eps),
            float(beta),
            float(eps),
        ]
        self.alpha_p = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.alpha_n = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.beta = nn.Buffer(torch.empty((), device=device, dtype=dtype))
        self.eps = nn.Buffer(torch.empty((), device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        tensors = self.alpha_p, self.alpha_n, self.beta, self.eps
        for tensor, value in zip(tensors, self.initial_values, strict=True):
            nn.init.constant_(tensor, value)

    def forward(self, input: Tensor) -> Tensor:
        alpha_p, alpha_n = F.softplus(self.alpha_p), self.beta + F.softplus(self.alpha_n)
        return xielu(input, alpha_p, alpha_n, self.beta, self.eps)


class BiasELU(nn.Module):
    """z if z > 0, else α·(exp(z) - 1), with z = x + bias, to follow a layer with `bias=False`.

    Args:
        features: The number of channels. The learnable bias has this length, and starts at 0.
        alpha: α, or its initial value with `learn_alpha`.
        learn_alpha: Learn one α per channel.
        dim: The channel dimension.
        device, dtype: Those of the parameters.

    >>> ek.BiasELU(2)(torch.tensor([[-1.0, 2.0]])).detach()
    tensor([[-0.6321,  2.0000]])
    """

    __constants__ = ["features", "dim"]  # noqa: RUF012

    def __init__(
        self,
        features: int,
        alpha: float = 1.0,
        *,
        learn_alpha: bool = False,
        dim: int = -1,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.features, self.learn_alpha, self.dim = features, learn_alpha, dim
        self.initial_alpha = _checks.check_number("BiasELU", "alpha", alpha)
        self.bias = nn.Parameter(torch.empty(features, device=device, dtype=dtype))
        self.alpha = (
            nn.Parameter(torch.empty_like(self.bias)) if learn_alpha else self.initial_alpha
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)
        if isinstance(self.alpha, Tensor):
            nn.init.constant_(self.alpha, self.initial_alpha)

    def forward(self, input: Tensor) -> Tensor:
        # The scriptable `elu` accepts only a float for `alpha`.
        if torch.jit.is_scripting() and isinstance(self.alpha, Tensor):
            z = add_operands(input, self.bias, None, self.dim, False)
            return compute_exponential(z, None, self.alpha, None, self.dim, False)
        return elu(input, self.alpha, bias=self.bias, dim=self.dim)

    def extra_repr(self) -> str:
        alpha = f"{self.initial_alpha}, learn_alpha=True" if self.learn_alpha else self.alpha
        return f"{self.features}, alpha={alpha}, dim={self.dim}"


class _AlphaDropout(nn.Module):
    """The base of both dropout layers. As in torch.nn, they accept `inplace` and ignore it."""

    # TorchScript evaluates a property in `__constants__` once, at compile time.
    __constants__ = ["p", "_is_featurewise", "_constants"]  # noqa: RUF012
    __jit_unused_properties__ = ["_constants"]  # noqa: RUF012
    _is_featurewise: bool

    def __init__(
        self,
        p: float = 0.5,
        inplace: bool = False,
        *,
        mean: float = 0.0,
        var: float = 1.0,
        alpha: float | None = None,
        scale: float | None = None,
    ) -> None:
        get_dropout_constants(p, mean, var, alpha, scale)  # Validates the arguments.
        super().__init__(p, inplace)
        if alpha is None:
            alpha, scale = selu_parameters(mean, var)
        self.p, self.mean, self.var, self.alpha, self.scale = p, mean, var, alpha, scale

    @property
    def _constants(self) -> tuple[float, float, float]:
        return get_dropout_constants(self.p, self.mean, self.var, self.alpha, self.scale)

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        if not torch.jit.is_scripting():
            fixed_point = self.mean, self.var, self.alpha, self.scale
            if can_use_native_dropout(input, self.p, *fixed_point) and input.ndim > 1:
                native_function = (
                    F.feature_alpha_dropout if self._is_featurewise else F.alpha_dropout
                )
                return native_function(input, self.p, True)
        p = float(self.p)
        return apply_alpha_dropout(input, p, self._constants, self._is_featurewise, False)

    def extra_repr(self) -> str:
        if (self.mean, self.var, self.alpha, self.scale) == (0, 1, SELU_ALPHA, SELU_SCALE):
            return super().extra_repr()
        fixed_point = f"mean={self.mean}, var={self.var}, alpha={self.alpha}, scale={self.scale}"
        return f"{super().extra_repr()}, {fixed_point}"


class AlphaDropout(_AlphaDropout, nn.AlphaDropout):
    """A·x + B in training, with each element of x first set to -λ·α with probability p.

    A and B restore `mean` and `var`. In evaluation mode the layer is the identity.

    Args:
        p: The probability of dropping an element.
        inplace: Ignored, as in torch.nn.
        mean, var: The mean and variance of the input, which the output preserves.
        alpha, scale: α and λ of the preceding SELU, by default `selu_parameters(mean, var)`.

    >>> round(ek.AlphaDropout(0.2)(torch.randn(100_000)).var().item(), 1)
    1.0
    """

    _is_featurewise = False


class FeatureAlphaDropout(_AlphaDropout, nn.FeatureAlphaDropout):
    """`AlphaDropout`'s A·x + B, dropping entire feature maps of an input (batch, channels, ...).

    Args:
        p: The probability of dropping a feature map.
        inplace, mean, var, alpha, scale: As for `AlphaDropout`.

    >>> y = ek.FeatureAlphaDropout(0.5)(torch.ones(2, 8, 5))
    >>> bool((y == y[..., :1]).all())
    True
    """

    _is_featurewise = True
