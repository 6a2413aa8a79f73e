"""The kernels as registered operators, which is how a compiler or a dispatch mode sees them.

No operator writes into an argument: a compiler may pass a slice of another buffer, and selective
checkpointing may have cached it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base import internals
from ..._base.call import SCHEMA, ActivationCall
from ...backends import plan
from ..library import library

for _schema in (
    f"activate({SCHEMA}) -> Tensor",  # `autograd` implements this one, by way of the other two.
    f"forward({SCHEMA}) -> Tensor",
    f"backward(Tensor grad, bool[] reductions, {SCHEMA}) -> Tensor[]",
    "snapshot(Tensor x) -> Tensor",
):
    library.define(_schema, tags=torch.Tag.pt2_compliant_tag)


def call_forward(call: ActivationCall) -> Tensor:
    """Run the forward kernel, through the dispatcher only if a mode or a tracer is active."""
    if internals.can_bypass_dispatcher(call.tensors):
        return plan.run_forward(call)
    result: Tensor = torch.ops.elukit.forward.default(*call.flatten())
    return result


def call_backward(
    call: ActivationCall, grad: Tensor, reductions: tuple[bool, ...]
) -> list[Tensor | None]:
    """Return the gradient of z, then each broadcast operand's, or None if not in `reductions`."""
    if internals.can_bypass_dispatcher([grad, *call.tensors]):
        return plan.run_backward(call, grad, reductions)
    results = iter(torch.ops.elukit.backward.default(grad, reductions, *call.flatten()))
    return [next(results) if is_needed else None for is_needed in (True, *reductions)]


def copy_opaquely(tensor: Tensor) -> Tensor:
    """Return a copy that a compiler cannot eliminate.

    torch.compile replaces a clone by its source, even if that is a view of an overwritten input.
    """
    result: Tensor = torch.ops.elukit.snapshot.default(tensor)
    return result


def _run_forward(*arguments: Any) -> Tensor:
    return plan.run_forward(ActivationCall.unflatten(*arguments))


def _run_backward(grad: Tensor, reductions: Sequence[bool], *arguments: Any) -> list[Tensor]:
    gradients = plan.run_backward(ActivationCall.unflatten(*arguments), grad, tuple(reductions))
    return [gradient for gradient in gradients if gradient is not None]


def _fake_forward(*arguments: Any) -> Tensor:
    call = ActivationCall.unflatten(*arguments)
    return torch.empty_like(call.x, dtype=call.dtype)


def _fake_backward(grad: Tensor, reductions: Sequence[bool], *arguments: Any) -> list[Tensor]:
    call = ActivationCall.unflatten(*arguments)
    reduced_grads = [
        operand.new_empty(operand.shape)
        for operand, is_needed in zip(call.broadcast_operands, reductions, strict=True)
        if is_needed
    ]
    return [torch.empty_like(call.x, dtype=grad.dtype), *reduced_grads]


for _name, _real, _fake in (
    ("forward", _run_forward, _fake_forward),
    ("backward", _run_backward, _fake_backward),
):
    library.impl(_name, _real, "CPU")
    library.impl(_name, _real, "CUDA")
    torch.library.register_fake(f"elukit::{_name}", _fake, lib=library)
library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("elukit::snapshot", lambda ctx, grad: grad, lib=library)
