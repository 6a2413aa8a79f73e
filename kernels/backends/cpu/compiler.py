"""Compiles kernels with Numba, and caches them on disk."""

import hashlib
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from .. import loading
from ..availability import KernelUnavailableError
from . import arguments, half_precision, intrinsics, vector_ops

# Numba invalidates its cache only if the file that defines the function changes.
_DEPENDENCIES = arguments, half_precision, intrinsics, vector_ops
_SOURCES = b"".join(Path(str(module.__file__)).read_bytes() for module in _DEPENDENCIES)


def compile_cfunc(function: Any, signature: Any, variant: str) -> Any:
    """Return a closure as a Numba cfunc. `variant` must identify all its free variables."""
    try:
        return loading.run_uninterrupted(partial(_compile_function, function, signature, variant))
    except Exception as error:
        raise KernelUnavailableError("numba", error, affects_backend=False) from error


def _compile_function(function: Any, signature: Any, variant: str) -> Any:
    with global_compiler_lock:
        # Numba does not lock a function's cache index, so concurrent writers can swap entries.
        # With a name for each variant, processor and version, each index has only one entry.
        processor = cpu_target.target_context.codegen().magic_tuple()
        identity = repr((variant, processor, numba.__version__, sys.version)).encode() + _SOURCES
        function.__qualname__ = f"{function.__name__}_{hashlib.sha256(identity).hexdigest()[:20]}"
        # NUMBA_DISABLE_JIT is for debugging other code: these kernels cannot run as Python.
        was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
        try:
            return _load_or_compile(function, signature)
        except (RuntimeError, OSError):  # No cache directory is writable, or the disk is full.
            return numba.cfunc(signature, error_model="numpy")(function)
        finally:
            numba.config.DISABLE_JIT = was_disabled


def _load_or_compile(function: Any, signature: Any) -> Any:
    """Load the function from files that match their checksum, or else compile and store it.

    Numba does not validate its cache: it raises on a truncated file, and runs corrupted code.
    """
    directory, name = Path(FunctionCache(function).cache_path), function.__qualname__
    checksum_path = directory / f"{name}.sha256"

    def list_cache_files() -> list[Path]:
        return sorted(directory.glob(f"*{name}*.nb[ic]"))

    def compute_checksum() -> bytes:
        return (
            hashlib.sha256(b"".join(map(Path.read_bytes, list_cache_files()))).hexdigest().encode()
        )

    if not checksum_path.exists() or checksum_path.read_bytes() != compute_checksum():
        for path in list_cache_files():
            path.unlink(missing_ok=True)
    compiled = numba.cfunc(signature, cache=True, error_model="numpy")(function)
    if not compiled.cache_hits:
        with suppress(OSError):
            checksum_path.write_bytes(compute_checksum())
    return compiled
