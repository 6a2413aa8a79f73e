"""`fuse` and `unfuse`, which traverse a model and mark or unmark its modules."""

from typing import Any

import torch
from torch import nn

from ..dispatch.arguments import validate_scalar_params
from ..ops.mlp import fused
from . import convolutions, flags, install, module_specs, padding
from .module_tree import ModuleLocation, iterate_locations
from .report import FuseReport, ReportEntry, describe_selection


def fuse(model: nn.Module, *, recompute: bool = True) -> FuseReport:
    """Make `model` run elukit's kernels wherever those are faster, and train in less memory.

    `model` is modified in place. Its classes and parameters are unchanged, and its results differ
    only by rounding. The supported modules are torch.nn's ELU, SELU, CELU, LeakyReLU, PReLU, ReLU,
    Sigmoid, Tanh, Softplus, SiLU, Mish and GELU, transformers' XIELUActivation and elukit's layers.

    Args:
        model: Any module. It may be fused already, and may move to another device afterwards.
        recompute: Save only the input of a large activation, and recompute its output in the
            backward pass.

    Returns:
        A `FuseReport` of what will run on the model's current device.

    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ELU())
    >>> [entry.activation for entry in ek.fuse(model)]
    ['ELU']
    """
    _check_model("fuse", model)
    if not isinstance(recompute, bool):
        raise TypeError(f"fuse: recompute must be True or False, got {recompute!r}")
    locations = [
        location
        for location in iterate_locations(model)
        if module_specs.get_activation_name(type(location.module))
    ]
    reasons = [_find_unsupported_reason(location) for location in locations]
    is_shallow = _is_shallow_mlp(locations)
    for location, reason in zip(locations, reasons, strict=True):
        if reason:
            continue
        install.install_marker(location.module)
        # Hooks can be removed and lazy layers initialised later, so each call checks the layers.
        if location.can_fuse_with_layer:
            install.install_marker(location.parent)
        flags.set_recomputation(location.module, eager=recompute, compiled=not is_shallow)
    for module in filter(padding.is_padding_module, model.modules()):
        if recompute and not all(reasons):
            install.install_marker(module)
        else:
            install.remove_marker(module)
    entries = [
        ReportEntry(
            location.module_path,
            module_specs.get_activation_name(type(location.module)),
            *(("left alone", reason) if reason else describe_selection(location, model)),
        )
        for location, reason in zip(locations, reasons, strict=True)
    ]
    return FuseReport(tuple(entries))


def unfuse(model: nn.Module) -> None:
    """Undo `fuse` on `model`, in place, and convert elukit's activation layers to torch.nn's.

    A layer with no equivalent in torch.nn, such as a SELU with a custom `alpha`, keeps its class.

    Args:
        model: Any module, fused or not.

    >>> model = torch.nn.Sequential(ek.ELU())
    >>> ek.unfuse(model)
    >>> type(model[0]) is torch.nn.ELU
    True
    """
    _check_model("unfuse", model)
    for module in model.modules():
        install.remove_marker(module)
        if (native_class := module_specs.get_native_class(module)) is not None:
            module.__class__ = native_class


def _check_model(function_name: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        type_name = type(model).__name__
        raise TypeError(f"{function_name}: model must be a torch.nn.Module, got {type_name}")


def _is_shallow_mlp(locations: list[ModuleLocation]) -> bool:
    """Return whether every activation follows a Linear, and one has over 1/4 of the total width.

    Under torch.compile, the peak memory of such an MLP is in the backward pass of its widest layer,
    and recomputation hardly lowers it.
    """
    if not all(
        location.can_fuse_with_layer and isinstance(location.previous, nn.Linear)
        for location in locations
    ):
        return False
    widths = [location.previous.out_features for location in locations]
    return bool(sum(widths) < 4 * max(widths, default=0))


def _can_fuse_relu(location: ModuleLocation) -> bool:
    """Return whether a ReLU can be fused with the layer before it. Alone, it is no faster."""
    is_after_linear = isinstance(location.previous, nn.Linear) and fused.is_enabled()
    return location.can_fuse_with_layer and (
        is_after_linear or isinstance(location.previous, convolutions.LAYER_CLASSES)
    )


def _find_unsupported_reason(location: ModuleLocation) -> str:
    """Return why `fuse` must not mark the activation at `location`, or ""."""
    module, spec = location.module, module_specs.get_spec(type(location.module))
    if spec is None and type(module) not in module_specs.LAYER_SPECS:
        return f"{type(module).__name__} is a subclass, which may compute something else"
    if flags.has_instance_forward(module):
        return "its forward has been replaced"
    if spec is None:
        return ""
    if spec is module_specs.RELU and not (_can_fuse_relu(location) or flags.is_fused(module)):
        return "the native operator is as fast, with no convolution's bias to add"
    if (reason := module_specs.find_unsupported_reason(spec, module)) or spec.tensor_params:
        return reason
    try:
        validate_scalar_params(*module_specs.get_arguments(spec, module), torch.float32)
    except ValueError as error:
        return str(error)
    return ""
