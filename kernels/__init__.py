"""ELU-family activations for PyTorch, with the bias add fused in."""

# ruff: noqa: E402
from elukit._extras import require_modules

require_modules("torch", "torch", "numba")

from ._base.version_check import check_private_names

check_private_names()

from . import functional, serialization  # noqa: F401
from ._base.forced_backend import backend
from .compat.torchscript import register_scriptable
from .dropout import alpha_dropout, feature_alpha_dropout
from .functional import (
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
from .fusion import FuseReport, fuse, unfuse
from .mlp import SelfNormalizingMLP, mlp
from .modules import (
    CELU,
    ELU,
    PELU,
    SELU,
    XIELU,
    AlphaDropout,
    BiasELU,
    FeatureAlphaDropout,
    LeakyReLU,
    PReLU,
)

__all__ = [
    "CELU",
    "ELU",
    "PELU",
    "SELU",
    "XIELU",
    "AlphaDropout",
    "BiasELU",
    "FeatureAlphaDropout",
    "FuseReport",
    "LeakyReLU",
    "PReLU",
    "SelfNormalizingMLP",
    "alpha_dropout",
    "backend",
    "celu",
    "elu",
    "elu_plus_one",
    "feature_alpha_dropout",
    "fuse",
    "gelu",
    "leaky_relu",
    "mish",
    "mlp",
    "pelu",
    "prelu",
    "relu",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
    "unfuse",
    "xielu",
]

for _name in ("alpha_dropout", "feature_alpha_dropout", *vars(functional).keys() & __all__):
    register_scriptable(globals()[_name])
