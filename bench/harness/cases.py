"""Benchmark cases, each a call's shape and operands, and the suites that group them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elukit import SELU_ALPHA, SELU_SCALE

Arrays = dict[str, NDArray[Any]]
#: Providers or activations by name: a user's function, or None for a built-in one.
Functions = dict[str, Callable[..., Any] | None]

ITEMSIZE = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8}
DEFAULT_DTYPES = ("float32", "bfloat16")
FORWARD, BACKWARD = PASSES = ("forward", "forward+backward")
BASELINES = ("eager", "in-place", "compile", "jax.nn")
#: The provider that forces elukit's kernels at every size, to find their break-even size.
FORCED_KERNELS = "kernels"

#: Each activation's parameters, by the names that elukit and its reference use.
ACTIVATION_PARAMS: dict[str, dict[str, Any]] = {
    "elu": {"alpha": 1.0},
    "selu": {"alpha": SELU_ALPHA, "scale": SELU_SCALE},
    "celu": {"alpha": 0.1},
    "pelu": {"a": 1.5, "b": 0.75},
    "prelu": {"weight": 0.25},
    "leaky_relu": {"negative_slope": 0.01},
    "elu_plus_one": {},
    "xielu": {"alpha_p": 0.8, "alpha_n": 0.8},
    "relu": {},
    "sigmoid": {},
    "tanh": {},
    "softplus": {},
    "silu": {},
    "mish": {},
    "gelu": {"approximate": "none"},
    "gelu_tanh": {"approximate": "tanh"},
}
_VIEW_LAYOUTS = ("trimmed", "strided", "transposed")


@dataclass(frozen=True)
class Case:
    """One activation call, independent of framework, dtype and pass."""

    workload: str
    shape: tuple[int, ...]
    activation: str = "elu"
    dim: int = -1
    has_bias: bool = True
    has_residual: bool = False
    #: "scalar" or "per-channel" passes the parameters as tensors that require gradients.
    learnable: str = ""
    #: "channels-last", or one of `_VIEW_LAYOUTS`.
    layout: str = ""
    #: If set, the case runs only in this dtype.
    dtype: str = ""
    #: A user's `@elukit.activation`, or None for a built-in activation.
    definition: Callable[..., Any] | None = None

    @property
    def function_name(self) -> str:
        """The name of the activation's function, and of its reference."""
        return "gelu" if self.activation == "gelu_tanh" else self.activation

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def axis(self) -> int:
        return self.dim % len(self.shape)

    @property
    def channel_count(self) -> int:
        return self.shape[self.dim]

    @property
    def broadcast_shape(self) -> tuple[int, ...]:
        """The shape that broadcasts a 1-D operand along `dim`."""
        return (-1, *[1] * (len(self.shape) - 1 - self.axis))

    @property
    def is_view(self) -> bool:
        return self.layout in _VIEW_LAYOUTS

    @property
    def param_mode(self) -> str:
        """`learnable`, except that PReLU's weight is always a tensor."""
        return self.learnable or ("per-channel" if self.activation == "prelu" else "")

    @property
    def scalar_params(self) -> dict[str, Any]:
        return {} if self.param_mode or self.definition else ACTIVATION_PARAMS[self.activation]

    @property
    def operand_names(self) -> list[str]:
        """The names of the tensor arguments, in the order in which the providers take them."""
        names = ["x"] + ["bias"] * self.has_bias + ["residual"] * self.has_residual
        return [*names, *ACTIVATION_PARAMS[self.activation]] if self.param_mode else names

    @property
    def label(self) -> str:
        parts = (
            "×".join(map(str, self.shape)),
            self.activation * (self.activation != "elu" or self.workload == "family"),
            self.learnable and f"{self.learnable} parameters",
            "no bias" * (not self.has_bias),
            "residual" * self.has_residual,
            self.layout,
        )
        return ", ".join(filter(None, parts))

    def create_inputs(self) -> Arrays:
        """Return the call's operands by name, x first."""
        operands = {"x": generate_normal(self.shape, 0)}
        if self.has_bias:
            operands["bias"] = generate_normal((self.channel_count,), 1)
        if self.has_residual:
            operands["residual"] = generate_normal(self.shape, 2)
        if self.param_mode:
            is_per_channel = self.param_mode == "per-channel"
            scale = np.linspace(1, 1.5, self.channel_count) if is_per_channel else 1.0
            for name, value in ACTIVATION_PARAMS[self.activation].items():
                operands[name] = np.asarray(value * scale)
        return operands


def generate_normal(shape: Sequence[int], seed: int) -> NDArray[Any]:
    """Return standard normal samples, tiled with a prime period to keep large shapes fast."""
    size = min(math.prod(shape), 1_000_003)
    return np.resize(np.random.default_rng(seed).standard_normal(size, np.float32), shape)


def _create_cases(workload: str, *shapes: tuple[int, ...], **options: Any) -> list[Case]:
    return [Case(workload, shape, **options) for shape in shapes]


def _create_family_cases(*activations: str, **options: Any) -> list[Case]:
    return [Case("family", (4096, 512), activation, **options) for activation in activations]


_ELU_FAMILY = ("elu", "selu", "celu", "pelu", "prelu", "leaky_relu", "elu_plus_one", "relu")
_XIELU_OPTIONS: dict[str, Any] = {"activation": "xielu", "has_bias": False, "learnable": "scalar"}
_CHANNELS_LAST: dict[str, Any] = {"dim": 1, "layout": "channels-last"}

SUITES = {
    "workloads": [
        *_create_cases("rsl_rl update", (24576, 512), (24576, 256), (24576, 128)),
        *_create_cases("rsl_rl rollout", (4096, 512), (4096, 256), (4096, 128), (1, 512)),
        *_create_cases("rl_games", (32768, 400), (32768, 200), (32768, 100)),
        Case("EnCodec", (8, 32, 240000), dim=1, has_bias=False, has_residual=True),
        Case("EnCodec", (8, 16, 240000), dim=1),
        Case("EnCodec", (8, 16, 240000), dim=1, layout="trimmed"),
        *_create_cases("Mimi", (1, 64, 1920), (1, 1024, 2), dim=1),
        *_create_cases("monodepth2", (12, 16, 192, 640), (12, 256, 6, 20), dim=1),
        Case("monodepth2", (12, 16, 192, 640), **_CHANNELS_LAST),
        Case("EEGNet", (64, 16, 1, 1001), dim=1, has_bias=False),
        Case("GAT", (2245, 1024), has_residual=True),
        Case("LoFTR", (1, 4800, 8, 32), "elu_plus_one", has_bias=False),
        *_create_cases("TorchANI", (20000, 256), (20000, 192), (20000, 160), activation="celu"),
        *_create_cases("Acme", (5120, 512), (5120, 256)),
    ],
    "sweep": [
        *_create_cases("rows", (70, 384), (700, 384), (7000, 384), (70000, 384)),
        *_create_cases("odd rows", (450, 777), (4500, 777)),
        *_create_cases("images", (3, 48, 57, 57), (30, 48, 57, 57), dim=1),
    ],
    "layouts": [
        Case("float16", (4096, 512), dtype="float16"),
        Case("float64", (4096, 512), dtype="float64"),
        *_create_cases("odd width", (8191, 101), (8191, 257)),
        *_create_cases("narrow rows", (200000, 2), (200000, 3), (200000, 8)),
        *_create_cases("short inner", (512, 512, 2), (256, 256, 7), (64, 256, 7, 7), dim=1),
        *_create_cases("channels-last", (16, 64, 28, 28), (8, 3, 224, 224), **_CHANNELS_LAST),
        *(Case("view", (2048, 512), layout=layout) for layout in _VIEW_LAYOUTS),
    ],
    "small": [
        Case("small", shape, has_bias=has_bias)
        for shape, has_bias in product([(32, 256), (1, 512)], [True, False])
    ],
    "family": [
        *_create_family_cases(*_ELU_FAMILY),
        *_create_family_cases(*_ELU_FAMILY, has_bias=False),
        *_create_family_cases("elu", "celu", "pelu", "prelu", learnable="scalar"),
        *_create_family_cases("elu", "selu", "celu", "pelu", learnable="per-channel"),
    ],
    "smooth": [
        Case("smooth", shape, name)
        for name in ("sigmoid", "tanh", "softplus", "silu", "mish", "gelu", "gelu_tanh")
        for shape in ((1024, 256), (4096, 512), (8192, 1024))
    ],
    "xielu": _create_cases("Apertus", (256, 1024), (1024, 2048), (2048, 4096), **_XIELU_OPTIONS),
    # The large shapes hold 64 MB or more in bfloat16. They are last, in case of a timeout.
    "gpu": [
        *_create_cases("small", (32, 256), (4096, 256)),
        *_create_cases("last axis", (65536, 512), (16384, 4096)),
        *_create_cases("channels-first", (32, 64, 128, 128), (8, 32, 240000), dim=1),
        Case("Apertus", (4096, 8192), **_XIELU_OPTIONS),
    ],
}

#: These run torch.compile only if --peer names it, because each case takes seconds to compile.
SUITES_WITHOUT_COMPILE = ("layouts", "small", "family")
