"""The registry of the activation modules that `fuse` supports.

To add a module class, add one entry here. The rest of `fusion` reads these tables.

- A class of torch.nn gets a `ModuleSpec` in `TORCH_SPECS`, such as
  `ModuleSpec("CELU", "celu", ("alpha",), has_inplace=True)`.
- A layer of `elukit.torch.modules` gets a `LayerSpec` in `LAYER_SPECS`.

The activation itself must exist. An entry in `thresholds.MODULE_ROWS` is optional, and sets the
sizes from which the kernels run. docs/development.md has all the steps.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from elukit import SELU_ALPHA, SELU_SCALE

from .. import modules
from .._base import internals
from . import patch_detection


class ModuleSpec(NamedTuple):
    """Describes another library's activation module, whose `forward` a kernel can replace."""

    class_name: str
    #: The activation's key in elukit, and the name of the native function that `forward` calls.
    function_name: str
    #: The attributes that hold the activation's parameters, in the order of its signature.
    scalar_params: tuple[str, ...] = ()
    tensor_params: tuple[str, ...] = ()
    #: The native operator saves its output for the backward pass, so the kernel must do the same.
    saves_output: bool = False
    #: The module has the attribute `inplace`.
    has_inplace: bool = False
    #: The Python module in which `forward` looks up `function_name`.
    namespace: ModuleType = F


class LayerSpec(NamedTuple):
    """Describes one of elukit's layers, whose `forward` selects the kernels by itself."""

    key: str
    #: The attributes that hold the activation's parameters. Empty if the layer holds any tensor.
    scalar_params: tuple[str, ...] = ()
    #: The class that `unfuse` converts the layer to.
    native_class: type[nn.Module] | None = None


RELU = ModuleSpec("ReLU", "relu", has_inplace=True)
PRELU = ModuleSpec("PReLU", "prelu", tensor_params=("weight",))
XIELU = ModuleSpec("XIELUActivation", "xielu", tensor_params=("alpha_p", "alpha_n", "beta", "eps"))

TORCH_SPECS: dict[type, ModuleSpec] = {
    getattr(nn, spec.class_name): spec
    for spec in (
        ModuleSpec("ELU", "elu", ("alpha",), has_inplace=True),
        ModuleSpec("SELU", "selu", has_inplace=True),
        ModuleSpec("CELU", "celu", ("alpha",), has_inplace=True),
        ModuleSpec("LeakyReLU", "leaky_relu", ("negative_slope",), has_inplace=True),
        ModuleSpec("Sigmoid", "sigmoid", saves_output=True, namespace=torch),
        ModuleSpec("Tanh", "tanh", saves_output=True, namespace=torch),
        ModuleSpec("SiLU", "silu", has_inplace=True),
        ModuleSpec("Mish", "mish", has_inplace=True),
        ModuleSpec("GELU", "gelu"),
        ModuleSpec("Softplus", "softplus", ("beta", "threshold")),
        RELU,
        PRELU,
    )
}

LAYER_SPECS: dict[type, LayerSpec] = {
    modules.ELU: LayerSpec("elu", ("alpha",), nn.ELU),
    modules.SELU: LayerSpec("selu", ("alpha", "scale"), nn.SELU),
    modules.CELU: LayerSpec("celu", ("alpha",), nn.CELU),
    modules.LeakyReLU: LayerSpec("leaky_relu", ("negative_slope",), nn.LeakyReLU),
    modules.PReLU: LayerSpec("prelu", native_class=nn.PReLU),
    modules.PELU: LayerSpec("pelu"),
    modules.XIELU: LayerSpec("xielu"),
    modules.BiasELU: LayerSpec("elu"),
}


def get_spec(cls: type) -> ModuleSpec | None:
    """Return the spec of exactly `cls`. A subclass has none, since it may override `forward`."""
    return TORCH_SPECS.get(cls) or (XIELU if _is_xielu_class(cls) else None)


@internals.assume_constant_result
def _is_xielu_class(cls: type) -> bool:
    return cls is patch_detection.find_class("transformers.activations", XIELU.class_name)


def get_activation_name(cls: type) -> str:
    """Return the name for the report, or "" unless `cls` is registered or inherits a spec."""
    if spec := next(filter(None, map(get_spec, cls.__mro__)), None):
        return spec.class_name
    return cls.__name__ if cls in LAYER_SPECS else ""


def get_native_class(module: nn.Module) -> type[nn.Module] | None:
    """Return the torch.nn class that is equivalent to one of elukit's layers, or None."""
    if isinstance(module, modules.SELU) and not module.is_standard:
        return None
    return LAYER_SPECS[type(module)].native_class if type(module) in LAYER_SPECS else None


def get_key(module: Any) -> str:
    """Return the key of the activation that a registered module computes."""
    if (spec := get_spec(type(module))) is None:
        return LAYER_SPECS[type(module)].key
    is_tanh_gelu = spec.function_name == "gelu" and module.approximate != "none"
    return "gelu_tanh" if is_tanh_gelu else spec.function_name


def get_arguments(spec: ModuleSpec, module: Any) -> tuple[str, tuple[Any, ...]]:
    """Return the key of the activation that `module` computes, and its parameters."""
    if spec is XIELU:
        alphas = F.softplus(module.alpha_p), module.beta + F.softplus(module.alpha_n)
        return "xielu", (*alphas, module.beta, module.eps)
    if spec.function_name == "selu":
        return "selu", (SELU_ALPHA, SELU_SCALE)
    names = spec.scalar_params + spec.tensor_params
    return get_key(module), tuple([getattr(module, name) for name in names])


def has_only_scalar_params(module: Any) -> bool:
    """Return whether `get_scalar_arguments` fully describes what `module` computes."""
    cls = type(module)
    if (spec := get_spec(cls)) is not None:
        return not spec.tensor_params and not find_unsupported_reason(spec, module)
    has_scalar_params = cls in LAYER_SPECS and len(LAYER_SPECS[cls].scalar_params) > 0
    return has_scalar_params and patch_detection.has_original_forward(cls)


def get_scalar_arguments(module: Any) -> tuple[str, tuple[Any, ...]]:
    """Return the key and the parameters of a module that `has_only_scalar_params`."""
    if (spec := get_spec(type(module))) is not None:
        return get_arguments(spec, module)
    key, names, _ = LAYER_SPECS[type(module)]
    return key, tuple([getattr(module, name) for name in names])


def is_recomputable(module: Any) -> bool:
    """Return whether `module` has no side effect and saves its input. Dynamo can trace this."""
    if getattr(module, "inplace", False) or _has_cuda_kernel(module):
        return False
    return _is_recomputable_class(type(module))


def _has_cuda_kernel(module: Any) -> bool:
    return getattr(module, "_xielu_cuda_obj", None) is not None


@internals.assume_constant_result
def _is_recomputable_class(cls: type[nn.Module]) -> bool:
    if not patch_detection.has_original_forward(cls):
        return False
    if (spec := get_spec(cls)) is None:
        return cls in LAYER_SPECS
    return not (spec.saves_output or spec is RELU) and _has_original_function(spec, cls)


def find_unsupported_reason(spec: ModuleSpec, module: Any) -> str:
    """Return why `module` might not compute what `spec` describes, or ""."""
    cls = type(module)
    if not (patch_detection.has_original_forward(cls) and _has_original_function(spec, module)):
        return "its code has been patched"
    if spec is XIELU and _has_cuda_kernel(module):
        return "it has a CUDA kernel of its own"
    if spec.function_name == "gelu" and module.approximate not in ("none", "tanh"):
        return f"its approximate is {module.approximate!r}"
    for names, types in ((spec.scalar_params, (float, int)), (spec.tensor_params, Tensor)):
        for name in names:
            if not isinstance(value := getattr(module, name, None), types):
                return f"its {name} is a {type(value).__name__}"
    return ""


def _has_original_function(spec: ModuleSpec, module_or_class: Any) -> bool:
    """Return whether the function that `forward` calls is unpatched."""
    if spec is XIELU:
        cls = module_or_class if isinstance(module_or_class, type) else type(module_or_class)
        method: Callable[..., Any] | None = getattr(module_or_class, "_xielu_python", None)
        return patch_detection.is_original_method(method, cls, "_xielu_python")
    return patch_detection.is_original_function(spec.namespace, spec.function_name)
