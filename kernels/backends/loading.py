"""Keeps imports and Numba compilations atomic under Ctrl-C and `fork`.

This module is imported with elukit.torch, so it also sees a fork that precedes the first call.
"""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from .availability import KernelUnavailableError

_Result = TypeVar("_Result")

#: Whether this process is a forked child. OpenMP's threads do not survive a fork, and a child that
#: waits for them hangs.
is_forked = False

#: Held while a back end is imported or a kernel is compiled.
lock = threading.RLock()
#: The locks that the forking thread holds, in the order of acquisition.
_fork_locks: list[Any] = []


def run_uninterrupted(function: Callable[[], _Result]) -> _Result:
    """Return `function()`, which holds `lock` and is never interrupted by a signal handler.

    A KeyboardInterrupt could leave Numba half imported or holding a lock. Python runs signal
    handlers on the main thread only, so that thread waits while a worker runs `function`.
    """
    future: Future[_Result] = Future()

    def run_locked() -> None:
        with lock:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    if threading.current_thread() is not threading.main_thread():
        run_locked()
        return future.result()
    worker = threading.Thread(target=run_locked, name="elukit-compiler")
    try:
        worker.start()
    except RuntimeError:  # The process is at its thread limit, or is shutting down.
        run_locked()
    else:
        worker.join()
    return future.result()


def import_kernels(backend: str, module_name: str) -> Any:
    """Import a module of `backend`, named relative to this package, or raise if that fails."""
    try:
        return run_uninterrupted(partial(import_module, module_name, __package__))
    except Exception as error:
        raise KernelUnavailableError(backend, error, affects_backend=True) from error


def _acquire_fork_locks() -> None:
    """Wait for compilations on other threads: the child could never acquire their locks."""
    lock.acquire()
    _fork_locks.append(lock)
    numba_module = sys.modules.get("numba.core.compiler_lock")
    if (numba_lock := getattr(numba_module, "global_compiler_lock", None)) is not None:
        numba_lock.acquire()
        _fork_locks.append(numba_lock)


def _release_fork_locks() -> None:
    held_locks = _fork_locks[::-1]
    _fork_locks.clear()
    for held_lock in held_locks:
        held_lock.release()


def _enter_child() -> None:
    global is_forked
    is_forked = True
    _release_fork_locks()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_fork_locks, after_in_parent=_release_fork_locks, after_in_child=_enter_child
    )
