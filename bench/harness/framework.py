"""The interface between the studies and PyTorch or JAX, which are imported only on request."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import psutil
from numpy.typing import NDArray

from .cases import Arrays, Case, Functions, generate_normal
from .errors import CaseSkipped, UserError
from .timing import Call, Timer, Timings, create_wall_timer, run_interleaved

FRAMEWORKS = ("torch", "jax")


class Framework(Protocol):
    name: str
    #: "" on a CPU.
    gpu_name: str
    thread_count: int
    baseline_names: tuple[str, ...]
    #: The modules that hold elukit's activations and the framework's native ones.
    elukit: Any
    native: Any

    def enable_precision(self, dtype: str) -> AbstractContextManager[Any]:
        """Return a context in which `dtype` is available. PyTorch also accepts "tf32"."""

    def get_free_gpu_bytes(self) -> int: ...

    def from_numpy(self, values: NDArray[Any], dtype: str = "float32") -> Any:
        """Copy `values` to the device."""

    def to_numpy(self, array: Any, axis: int = 0, indices: Any = None) -> NDArray[Any]:
        """Return `array` in float64, or only its `indices` along `axis`."""

    def create_call(self, function: Callable[..., Any], operands: Sequence[Any], grad: Any) -> Call:
        """Return a call that gives (value,), or (value, *gradients) if `grad` is not None."""

    def create_calls(
        self, case: Case, dtype: str, inputs: Arrays, grad: Any, providers: Functions
    ) -> dict[str, Call]:
        """Return such a call for each of `providers` that supports `case`."""

    def create_sgd_step(self, loss: Callable[..., Any], learning_rate: float) -> Callable[..., Any]:
        """Return a function from (weights, *batch) to the updated weights."""

    def synchronize(self, result: Any) -> None:
        """Block until the device has computed `result`."""

    def create_device_timers(self, calls: Mapping[str, Call]) -> dict[str, Timer]:
        """Return timers that measure GPU time with a cold cache."""

    def measure_peak_bytes(self, call: Call) -> int:
        """Return the peak memory of `call`, excluding its arguments."""

    def create_random(self, shape: Sequence[int], seed: int, dtype: str = "float32") -> Any:
        """Return a standard normal array on the device."""
        return self.from_numpy(generate_normal(shape, seed), dtype)

    def require_memory(self, device_bytes: int, host_bytes: int = 0) -> None:
        """Raise `CaseSkipped` unless both amounts are free. On a CPU the host provides both."""
        host_total = host_bytes + (0 if self.gpu_name else device_bytes)
        budgets = [("host", host_total, psutil.virtual_memory().available)]
        if self.gpu_name:
            budgets.append(("GPU", device_bytes, self.get_free_gpu_bytes()))
        for location, required, free in budgets:
            if required > free:
                requirement = f"{required / 1e9:.3g} GB of {location} memory"
                raise CaseSkipped(f"needs about {requirement}; {free / 1e9:.3g} GB is free")

    def warm_up(self, calls: Mapping[str, Call], repeat_count: int = 1) -> None:
        for call in calls.values():
            for _ in range(repeat_count):
                self.synchronize(call())

    def measure_wall_times(self, calls: Mapping[str, Call], seconds: float) -> Timings:
        timers = {name: create_wall_timer(call, self.synchronize) for name, call in calls.items()}
        return run_interleaved(timers, seconds)


def load_frameworks(names: Sequence[str], device: str) -> list[Framework]:
    """Return the named frameworks, or all installed ones. `device` is "cpu", "gpu" or "auto"."""
    selected = names or [name for name in FRAMEWORKS if find_spec(name)]
    if not selected:
        raise UserError("No framework is installed: install elukit's 'torch' or 'jax' extra.")
    frameworks: list[Framework] = []
    for name in selected:
        try:
            import_module(f"elukit.{name}")
        except ImportError as error:
            raise UserError(str(error)) from error
        module = import_module(f".{name}_framework", __package__)
        frameworks.append(getattr(module, f"{name.capitalize()}Framework")(device != "cpu"))
    if device != "gpu":
        return frameworks
    without_gpu = [framework.name for framework in frameworks if not framework.gpu_name]
    if without_gpu and (names or len(without_gpu) == len(frameworks)):
        raise UserError(f"No GPU is visible to {' or '.join(without_gpu)}.")
    return [framework for framework in frameworks if framework.gpu_name]
