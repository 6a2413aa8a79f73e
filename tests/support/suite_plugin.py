"""The suite's fixtures. Triton runs on the GPU if there is one, and in its interpreter if not."""

import dataclasses
import gc
import os
import sys
from importlib import import_module
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# JAX would otherwise take most of the GPU's memory from torch.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# cuBLAS reads this as it starts, and is deterministic only with it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# Inductor would start a pool of processes, and compile a probe for each instruction set.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
# Threads that spin between operations would take the cores of the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# XLA then compiles in half the time. `select_xla_optimizations` turns them on where they matter.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def fix_interpreter_bugs():
    """Patch three bugs of Triton's interpreter.

    It truncates rather than rounds to bfloat16, broadcasts a scalar comparison as floats, and in
    Triton 3.6 cannot loop under NumPy 2.4.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    convert, patch = interpreter._convert_float, interpreter._patch_lang_tensor
    binary = interpreter.InterpreterBuilder.binary_op

    def convert_exactly(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return data.astype(ml_dtypes.bfloat16).view(np.uint16)
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.view(ml_dtypes.bfloat16).astype(np.float32)
        return convert(data, source, target, rounding)

    def patch_with_index(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def apply_binary_op(self, *arguments):
        result = binary(self, *arguments)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    interpreter.InterpreterBuilder.binary_op = apply_binary_op
    interpreter._convert_float, interpreter._patch_lang_tensor = convert_exactly, patch_with_index


def disable_interpreter_overhead():
    """Skip work that changes no result, and that takes half of the interpreter's time.

    It patches `triton.language` again for each call of a device function, and computes overflow
    checks that only its debug mode reads.
    """
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_with_new_patches(self, *arguments, **keywords):
        patched_modules.clear()
        result = launch(self, *arguments, **keywords)
        gc.collect(1)  # Its reference cycles hold the operands, and so keep saved outputs alive.
        return result

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_with_new_patches
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def has_gpu():
    return bool(find_spec("torch")) and import_module("torch").cuda.is_available()


def pytest_configure():
    if find_spec("torch") and find_spec("triton") and not has_gpu():
        os.environ["TRITON_INTERPRET"] = "1"
        fix_interpreter_bugs()
        disable_interpreter_overhead()


def pytest_collection_finish():
    # Otherwise the collector keeps scanning the millions of objects that the imports have made.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    gc.unfreeze()  # At exit, Triton reports frozen objects as leaks.


@pytest.fixture(params=["small", "large"])
def size(request):
    """Run a test once with every threshold at NEVER ("small"), and once at 0 ("large")."""
    with import_module("dispatch_overrides").override_thresholds(request.param):
        yield request.param


@pytest.fixture
def large():
    with import_module("dispatch_overrides").override_thresholds("large"):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def select_xla_optimizations(request):
    """Give the contract, and the tests marked `optimized_xla`, the machine code that users get."""
    if (jax := sys.modules.get("jax")) is None:
        return
    option = "jax_disable_most_optimizations"
    is_marked = request.node.get_closest_marker("optimized_xla") is not None
    is_optimized = is_marked or request.path.parent.name == "contract"
    if is_optimized and jax.config.read(option):
        jax.clear_caches()  # The option is not in the key of jit's cache.
    jax.config.update(option, not is_optimized)


@pytest.fixture(autouse=True)
def seed_and_silence_numpy():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
    # The tests feed in infinities and NaN on purpose, and the interpreter computes in NumPy.
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def bench_directory(tmp_path, monkeypatch):
    """An empty working directory, a 200-column console and an idle CPU, for elukit-bench."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("elukit.bench.report.terminal.stdout_console._width", 200)
    monkeypatch.setattr("psutil.cpu_percent", lambda interval: 0)
