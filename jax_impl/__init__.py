"""ELU-family activations for JAX. Layers are in `elukit.jax.linen`, `.nnx` and `.haiku`."""

from elukit._extras import require_modules

require_modules("jax", "jax")

from ._native import backend  # noqa: E402
from .dropout import alpha_dropout  # noqa: E402
from .functional import (  # noqa: E402
    celu,
    elu,
    elu_plus_one,
    gelu,
    leaky_relu,
    mish,
    pelu,
    prelu,
    relu,
    selu,
    sigmoid,
    silu,
    softplus,
    tanh,
    xielu,
)

__all__ = [
    "alpha_dropout",
    "backend",
    "celu",
    "elu",
    "elu_plus_one",
    "gelu",
    "leaky_relu",
    "mish",
    "pelu",
    "prelu",
    "relu",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
    "xielu",
]
