"""Records the back ends and kernels that failed to load or compile in this process."""

import warnings
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch


class KernelId(NamedTuple):
    """The kernels that one compile error disables."""

    backend: str
    key: str
    dtype: torch.dtype
    #: The call has no bias and no residual.
    has_no_addends: bool
    is_backward: bool


class KernelUnavailableError(RuntimeError):
    """A kernel could not be built or loaded. None of the call's operands has been modified."""

    def __init__(self, backend: str, cause: Exception, affects_backend: bool) -> None:
        reason = "cannot run here" if affects_backend else "cannot compile a kernel"
        super().__init__(f"{backend.capitalize()} {reason} ({type(cause).__name__}: {cause})")
        self.affects_backend = affects_backend


#: The error message for each disabled back end, by name, and for each disabled `KernelId`.
failures: dict[str | KernelId, str] = {}
if find_spec("triton") is None:
    failures["triton"] = "Triton is not installed"

#: Every cached result of `select_implementation`. A new failure invalidates them all.
selection_cache: dict[Any, Any] = {}


def record_failure(kernel: KernelId, error: KernelUnavailableError) -> None:
    """Disable `kernel`, or its whole back end, and warn the first time."""
    disabled = kernel.backend if error.affects_backend else kernel
    if disabled not in failures:
        failures[disabled] = str(error)
        selection_cache.clear()
        scope = "" if error.affects_backend else f" for {kernel.key} in {kernel.dtype}"
        message = f"elukit uses torch's slower operators{scope} from now on. {error}"
        warnings.warn(message, stacklevel=2)
