"""Marks a module as fused. The marker does not refer to the module, so copies can share it."""

from typing import Any

from torch import nn

from .._base import internals
from ..compat import class_forward
from ..compat.class_forward import MARKER, Handlers, TracerQueries
from . import activations, flags, padding, patch_detection, sequential

_ACTIVATION_HANDLERS = Handlers(activations.call_module, activations.call_compiled)
_SEQUENTIAL_HANDLERS = Handlers(sequential.call_module, sequential.call_compiled)
_PADDING_HANDLERS = Handlers(padding.call_module, optional_keyword="padding_cache")
_TRACERS = TracerQueries(
    internals.is_jit_tracing, internals.get_dynamo_callback, internals.is_compilation_running
)


class FusedMarker:
    """Keeps the `forward` of a module class wrapped. Pickled models name this class."""

    def __init__(self, module_class: type[nn.Module]) -> None:
        owner = patch_detection.find_forward_owner(module_class)
        self.module_class, self.lease = module_class, class_forward.acquire_lease(owner, _TRACERS)
        if issubclass(module_class, nn.Sequential):
            handlers = _SEQUENTIAL_HANDLERS
        elif padding.is_padding_class(module_class):
            handlers = _PADDING_HANDLERS
        else:
            handlers = _ACTIVATION_HANDLERS
        if patch_detection.has_original_forward(module_class):
            class_forward.wrap_forward(owner, handlers, _TRACERS)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedMarker, (self.module_class,)


def install_marker(module: nn.Module) -> None:
    """Mark an activation, a padding module or a Sequential as fused."""
    vars(module)[MARKER] = FusedMarker(type(module))


def remove_marker(module: nn.Module) -> None:
    """Remove the marker and the recomputation flags from `module`, if it has them."""
    vars(module).pop(MARKER, None)
    flags.set_recomputation(module, eager=True, compiled=True)
