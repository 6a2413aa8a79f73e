"""Wraps the `forward` of a module class for as long as a fused instance of that class exists.

A fused module must get `self` from the call, and keep its exact type. Nothing else does both:

- A method in the instance's `__dict__` is bound to one module. That is a reference cycle, and a
  copy of the `__dict__` would run the original module's weights.
- A subclass fails `type(module) is nn.ELU`.
- A hook cannot replace `forward`, and moves every call to `Module.__call__`'s slow path.

The wrapper calls the original `forward` for every instance that does not hold a `FusedMarker`.
"""

import threading
import weakref
from collections.abc import Callable
from functools import cache, wraps
from inspect import signature, unwrap
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

Method = Callable[..., Any]
#: The attribute of a fused module that holds its `FusedMarker`.
MARKER = "_elukit_fused"
#: The default of the wrapper's `x`, for a call that passes its input by keyword.
_ABSENT = object()


class Handlers(NamedTuple):
    """The functions that a fused module calls, as `handler(original_forward, module, x)`."""

    eager: Method
    #: Runs while torch.compile traces. With None, the original `forward` is traced.
    compiled: Method | None = None
    #: A keyword whose default is None, and which may then be dropped from a call.
    optional_keyword: str = ""


class TracerQueries(NamedTuple):
    """The private functions of torch that tell whether a tracer is active on this thread."""

    is_jit_tracing: Callable[[], bool]
    get_dynamo_callback: Callable[[], Any]
    is_compilation_running: Callable[[], bool]


class WrapperLease:
    """Keeps the `forward` of one class wrapped until the lease is garbage collected."""


_leases: weakref.WeakValueDictionary[type, WrapperLease] = weakref.WeakValueDictionary()
#: The original `forward` of each wrapper.
_originals: dict[Method, Method] = {}
_lock = threading.RLock()


def acquire_lease(owner: type[nn.Module], tracers: TracerQueries) -> WrapperLease:
    """Return the lease on the wrapper of the `forward` that `owner` defines."""
    with _lock:
        if (lease := _leases.get(owner)) is None:
            lease = _leases[owner] = WrapperLease()
            weakref.finalize(lease, _restore_forward, owner, tracers).atexit = False
        return lease


def wrap_forward(owner: type[nn.Module], handlers: Handlers, tracers: TracerQueries) -> None:
    """Wrap the `forward` of a class whose lease the caller holds. This is idempotent."""
    with _lock:
        owner.forward = _create_wrapper(get_original_forward(owner), handlers, tracers)


def get_original_forward(cls: type[nn.Module]) -> Method:
    """Return `cls.forward`, unwrapped if it is elukit's wrapper."""
    return _originals.get(cls.forward, cls.forward)


def _restore_forward(owner: type[nn.Module], tracers: TracerQueries) -> None:
    # The garbage collector may call this after Dynamo has traced the wrapper, and before it builds
    # the guards on it, which would then raise. The wrapper stays until a later lease ends.
    if tracers.is_compilation_running():
        return
    with _lock:
        if owner not in _leases:  # Another thread may have taken a new lease.
            owner.forward = get_original_forward(owner)


@cache
def _create_wrapper(original: Method, handlers: Handlers, tracers: TracerQueries) -> Method:
    eager, compiled, optional_keyword = handlers
    is_jit_tracing, get_dynamo_callback, _ = tracers

    def forward(self: nn.Module, x: Any = _ABSENT, /, *args: Any, **kwargs: Any) -> Any:
        has_keywords = kwargs and (len(kwargs) > 1 or kwargs.get(optional_keyword, 0) is not None)
        if args or has_keywords or x is _ABSENT:
            return original(self, *(args if x is _ABSENT else (x, *args)), **kwargs)
        if is_dynamo_compiling():
            # Dynamo guards `hasattr`, but not the absence of a key in `__dict__`.
            if compiled is not None and hasattr(self, MARKER) and type(x) is Tensor:
                return compiled(original, self, x)
        elif MARKER in self.__dict__ and type(x) is Tensor:  # noqa: SIM102
            # A tracer would record the size comparisons, and Dynamo would compile the handler.
            if not is_jit_tracing() and get_dynamo_callback() is None:
                return eager(original, self, x)
        return original(self, x)

    # Dynamo decides by the directory of a function's file whether a graph may start at it. The
    # wrapper must be treated as the original is.
    filename = Path(original.__code__.co_filename).with_name(f"<{__name__}>")
    code = forward.__code__.replace(co_filename=str(filename))
    # With `wraps`, TorchScript and torch.export find the source and signature that they expect.
    # TorchScript looks up that source's names among the wrapper's globals.
    global_namespace = getattr(unwrap(original), "__globals__", {}) | globals()
    wrapper = wraps(original)(
        FunctionType(code, global_namespace, None, (_ABSENT,), forward.__closure__)
    )
    vars(wrapper)["__signature__"] = signature(original)  # `getfullargspec` does not unwrap.
    _originals[wrapper] = original
    return wrapper
