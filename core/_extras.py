"""The error for an optional dependency that is not installed."""

from importlib.util import find_spec


def require_modules(extra: str, *modules: str) -> None:
    """Raise an ImportError that names `extra` unless all of `modules` are installed."""
    for module in modules:
        if find_spec(module) is None:
            raise ImportError(
                f"{module} is not installed. It comes with elukit's '{extra}' extra: "
                f"run pip install '.[{extra}]' in a clone of elukit.",
                name=module,
            )
