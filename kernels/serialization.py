"""The stable path of each object that a pickle may name, unless its defining module is stable."""

import torch
from torch import nn

from . import dropout  # noqa: F401  (Imported so that a legacy name binds to the real module.)
from ._base.forced_backend import backend
from .compat.migration import register_legacy_names
from .fusion import FuseReport, ReportEntry, fuse, unfuse
from .fusion.install import FusedMarker, install_marker
from .modules import reflect_at_floor  # noqa: F401
from .ops.activation.entry import activate
from .ops.dropout import apply_alpha_dropout

#: The modules of `elukit.torch` that a new pickle (version 5) may name. All others may move.
STABLE_MODULES = ("dropout", "functional", "mlp", "modules", "serialization")


def create_empty_module(module_class: type[nn.Module]) -> nn.Module:
    """Return a module for a version 1 pickle to fill. Its activations are elukit's layers."""
    return module_class.__new__(module_class)


def create_empty_fused_module(module_class: type[nn.Module]) -> nn.Module:
    """Return a fused module for a pickle of version 2 or 3 to fill."""
    module = create_empty_module(module_class)
    install_marker(module)
    return module


for _object in (
    activate,
    apply_alpha_dropout,
    backend,
    fuse,
    unfuse,
    FusedMarker,
    FuseReport,
    ReportEntry,
):
    _object.__module__ = __name__

# `torch.load(weights_only=True)` may call these, under their current or their legacy paths.
_SAFE_OBJECTS = FusedMarker, create_empty_fused_module
_legacy_paths = register_legacy_names("elukit.torch", globals())
torch.serialization.add_safe_globals(
    [*_SAFE_OBJECTS, *[pair for pair in _legacy_paths if pair[0] in _SAFE_OBJECTS]]
)
