"""`ExecutionMode`: the context in which a call runs, as `internals.get_execution_mode` finds it.

The modes are strings, because reading an Enum member is too slow for the hot path. Each completes
the sentence "the call is ..." in the reason of a `Selection`.
"""

from typing import Final, Literal

ExecutionMode = Literal[
    "eager",
    "under a dispatch mode",
    "transformed",
    "compiled",
    "exported",
    "traced, or on a tensor subclass",
]

#: No compiler, tracer, transform or dispatch mode is active.
EAGER: Final = "eager"
#: Under dispatch modes that run each operator, such as a FLOP counter or selective checkpointing.
INTERCEPTED: Final = "under a dispatch mode"
#: Under `torch.func` or forward-mode AD, in a combination that an autograd Function supports.
TRANSFORMED: Final = "transformed"
#: Under `torch.compile`.
COMPILED: Final = "compiled"
#: Under `torch.export` or `torch.jit.trace`, whose graphs must run without elukit.
EXPORTED: Final = "exported"
#: Anything else: other tracers, tensor subclasses, and any dispatch key that torch adds later.
UNSUPPORTED: Final = "traced, or on a tensor subclass"
