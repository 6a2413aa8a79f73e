"""Exact, fused activations. `elukit.torch` and `elukit.jax` hold the framework functions."""

from importlib import import_module

__version__ = "0.1.0"

__all__ = [
    "SELU_ALPHA",
    "SELU_SCALE",
    "activation",
    "celu",
    "elementary",
    "elu",
    "selu",
    "selu_parameters",
]

# The public names are imported lazily: importing even `typing` takes ten times as long as this
# file. A type checker sees only the first branch, so it rejects every other name.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import elementary
    from ._decorator import activation
    from .lists import celu, elu, selu
    from .self_normalizing import SELU_ALPHA, SELU_SCALE, selu_parameters
else:
    _MODULE_BY_NAME = {
        "activation": "._decorator",
        **dict.fromkeys(("celu", "elu", "selu"), ".lists"),
        **dict.fromkeys(("SELU_ALPHA", "SELU_SCALE", "selu_parameters"), ".self_normalizing"),
    }

    def __getattr__(name: str) -> object:
        if name == "elementary":
            return import_module(".elementary", __name__)
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'elukit' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(_MODULE_BY_NAME[name], __name__), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*__all__, "__version__"})
