"""Establishes that a tensor is an activation's output, padded and otherwise unmodified.

`F.pad` has no hook, so in general a write could precede the mark on its result. The result is
therefore marked only inside the modules listed here, which run no other code between the pad and
its consumer. On a CPU, `recompute` compares the values of any other padded tensor.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .._base import internals
from ..backends import memory
from . import flags, marks, patch_detection

_CONVOLUTION_CLASSES = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_PAD_CLASSES = [
    getattr(nn, f"{mode}Pad{rank}d")
    for mode in ("Constant", "Zero", "Reflection", "Replication")
    for rank in (1, 2, 3)
]
#: The modules that pad and then call their Conv1d `conv`, by module and name.
_CONVOLUTION_WRAPPERS = (
    ("transformers.models.encodec.modeling_encodec", "EncodecConv1d"),
    ("transformers.models.mimi.modeling_mimi", "MimiConv1d"),
)


def is_padding_class(cls: type) -> bool:
    return cls in _PAD_CLASSES or cls in _CONVOLUTION_CLASSES or _is_convolution_wrapper(cls)


def _is_convolution_wrapper(cls: type) -> bool:
    return any(cls is patch_detection.find_class(*name) for name in _CONVOLUTION_WRAPPERS)


def is_padding_module(module: Any) -> bool:
    """Return whether `module` makes a padded copy of its input."""
    if type(module) in _CONVOLUTION_CLASSES:
        return module.padding_mode in ("reflect", "replicate")
    return is_padding_class(type(module))


def call_module(forward: Callable[..., Any], module: Any, x: Tensor) -> Any:
    """Return the module's output, and mark the padded copy that it made of x."""
    output = forward(module, x)
    if x.requires_grad and internals.is_untraced():
        mark_padded_input(module, x, output)
    return output


def mark_padded_input(module: Any, x: Tensor, output: Any) -> None:
    """Mark the padded copy of x, if x is an activation's output and `module` has just run."""
    mark = marks.get_mark(x)
    if mark is None or mark.origin is None or mark.origin.padding or not mark.is_unmodified(x):
        return
    if not _has_only_original_code(module) or (padded := _find_padded_input(output, x)) is None:
        return
    amounts = internals.get_padding(padded.grad_fn) or ()
    if has_padded_layout(padded, x, amounts):
        marks.add_mark(padded, mark.origin._replace(padding=amounts))


def _has_only_original_code(module: Any) -> bool:
    if not patch_detection.is_original_function(F, "pad") or internals.has_function_modes():
        return False
    if type(module) in _PAD_CLASSES:
        return True
    if type(module) in _CONVOLUTION_CLASSES:
        return patch_detection.is_original_convolution(module, type(module))
    if not _is_convolution_wrapper(type(module)):
        return False
    layer = module.conv
    is_called_directly = not (internals.has_hooks(layer) or flags.has_instance_forward(layer))
    return is_called_directly and patch_detection.is_original_convolution(layer, nn.Conv1d)


def _find_padded_input(output: Any, x: Tensor) -> Tensor | None:
    """Return the padded x: `output` itself, or a saved tensor of its last two autograd nodes."""
    if type(output) is not Tensor or (node := output.grad_fn) is None:
        return None
    nodes = node, node.next_functions[0][0]  # A normalisation may follow the convolution.
    saved = (slot.data for candidate in nodes for slot in internals.list_saved_slots(candidate))
    for tensor in map(internals.get_base, [output] if internals.get_padding(node) else saved):
        pad: Any = tensor.grad_fn
        if internals.get_padding(pad) is not None and pad.next_functions[0][0] is x.grad_fn:
            return tensor
    return None


def has_padded_layout(padded: Tensor, x: Tensor, amounts: tuple[int, ...]) -> bool:
    """Return whether `padded` is dense, and has the shape of x with `amounts` added."""
    shape = [*x.shape]
    for index, amount in enumerate(amounts):
        shape[-1 - index // 2] += abs(amount)  # A negative amount crops, and so does not match.
    if (padded.shape, padded.dtype, padded.device) != (tuple(shape), x.dtype, x.device):
        return False
    return not padded.storage_offset() and memory.is_dense(padded)


def split_padded(padded: Tensor, amounts: tuple[int, ...]) -> list[Tensor]:
    """Return views of `padded`: first the input of `F.pad`, then each border that it added."""
    borders = []
    amount_pairs = zip(amounts[::2], amounts[1::2], strict=True)
    for dim_from_end, (before, after) in enumerate(amount_pairs, 1):
        interior_length = padded.shape[-dim_from_end] - before - after
        for start, length in (0, before), (before + interior_length, after):
            if length:
                borders.append(padded.narrow(-dim_from_end, start, length))
        if before or after:
            padded = padded.narrow(-dim_from_end, before, interior_length)
    return [padded, *borders]
