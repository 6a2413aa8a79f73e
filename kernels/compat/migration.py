"""Makes the names in pickles of earlier formats resolve to the current objects."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

#: Maps each name in `elukit.torch` that pickles of versions 1 to 4 hold to one in `serialization`.
LEGACY_NAMES = {
    "_backend.backend": "backend",
    "_fold._blank": "create_empty_module",
    "_router.activate": "activate",
    "dispatch.forcing.backend": "backend",
    "dispatch.route.activate": "activate",
    "dropout.drop": "apply_alpha_dropout",
    "fusion.install.FusedMarker": "FusedMarker",
    "fusion.install.blank": "create_empty_fused_module",
    "fusion.Entry": "ReportEntry",
    "fusion.model.fuse": "fuse",
    "fusion.model.unfuse": "unfuse",
    "fusion.report.FuseReport": "FuseReport",
    "fusion.report.Entry": "ReportEntry",
    "modules._floored": "reflect_at_floor",
}


def register_legacy_names(package: str, objects: Mapping[str, Any]) -> list[tuple[Any, str]]:
    """Bind each of `LEGACY_NAMES` to its entry in `objects`. Return (object, legacy path) pairs."""
    pairs = [(objects[name], f"{package}.{path}") for path, name in LEGACY_NAMES.items()]
    for value, path in pairs:
        module_name, _, attribute = path.rpartition(".")
        setattr(sys.modules.setdefault(module_name, ModuleType(module_name)), attribute, value)
    return pairs
