"""`backend`, and the thread-local name of the back end that it forces."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

BACKENDS = ("triton", "numba", "torch")


class _ForcedBackend(threading.local):
    # torch.compile can trace and guard a thread-local attribute, but not a ContextVar.
    def __init__(self) -> None:
        self.name = ""


forced = _ForcedBackend()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and later their backward passes, on "triton", "numba" or "torch".

    The back end of that `name` then runs at every size. A call that it does not support raises
    RuntimeError rather than falling back.

    >>> with ek.backend("torch"):
    ...     ek.elu(torch.tensor([-1.0, 2.0]))
    tensor([-0.6321,  2.0000])
    """
    if name not in BACKENDS:
        raise ValueError(f"backend: name must be one of {BACKENDS}, got {name!r}")
    previous_name, forced.name = forced.name, name
    try:
        yield
    finally:
        forced.name = previous_name
