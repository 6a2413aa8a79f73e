"""The instance attributes in which `fuse` records its options. Copies and pickles keep them."""

from torch import nn

from ..compat.class_forward import MARKER

#: Set on an activation to disable recomputation: in every mode, and under torch.compile only.
KEEPS_OUTPUT, KEEPS_COMPILED_OUTPUT = "_elukit_keeps_output", "_elukit_keeps_compiled_output"


def is_fused(module: nn.Module) -> bool:
    """Return whether `module` is fused, even if other code has wrapped its `forward` since."""
    return MARKER in vars(module)


def is_recomputation_enabled(module: nn.Module) -> bool:
    """Return False if `module` was fused with `recompute=False`."""
    return KEEPS_OUTPUT not in vars(module)


def has_instance_forward(module: nn.Module) -> bool:
    """Return whether other code has overridden `forward` in the `__dict__` of `module`."""
    return "forward" in vars(module)


def set_recomputation(module: nn.Module, eager: bool, compiled: bool) -> None:
    """Enable or disable recomputation for a fused activation, in eager and in compiled mode."""
    for name, is_recomputed in (KEEPS_OUTPUT, eager), (KEEPS_COMPILED_OUTPUT, compiled):
        if is_recomputed:
            vars(module).pop(name, None)
        else:
            vars(module)[name] = True
