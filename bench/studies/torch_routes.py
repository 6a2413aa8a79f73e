"""The PyTorch providers of `routes`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import elukit.torch as ek

from ..harness.timing import Call
from ..harness.torch_framework import report_compile_errors

#: Takes x and a 1-D operand that broadcasts along its last dimension. It may ignore the operand.
Function = Callable[[Tensor, Tensor], Tensor]


@contextmanager
def open_calls(
    name: str, route: str, x: Tensor, operand: Tensor, force_kernels: bool
) -> Iterator[dict[str, Call]]:
    """Yield the calls, with their back end, process group or dispatch mode active."""
    with ExitStack() as stack:
        if force_kernels:
            stack.enter_context(ek.backend("numba" if x.is_cpu else "triton"))
        if name == "pelu":
            operand = operand.abs() + 0.5
        if route == "dtensor":
            x, operand = stack.enter_context(_open_dtensors(x, operand))
        if route == "subclass":
            x = x.as_subclass(_IdentitySubclass)
        if route == "dispatch-mode":
            stack.enter_context(_PassThroughMode())
        torch.compiler.reset()
        functions = _create_functions(name, route, x)
        baseline, elukit = (_create_call(function, route, x, operand) for function in functions)
        with report_compile_errors("--route"):
            yield {"stock": baseline, "elukit": elukit}


def compute_output(call: Call) -> Tensor:
    """Return the value, or else the gradient of x, with a fixed random seed."""
    torch.manual_seed(0)
    result = call()
    tensor: Any = result[0] if isinstance(result, tuple) else result
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _create_functions(name: str, route: str, x: Tensor) -> tuple[Function, Function]:
    """Return the native function and elukit's."""
    prefix, _, activation = name.rpartition("-")
    if not prefix:
        return _FUNCTION_PAIRS[name]
    requires_grad = route not in ("eager", "compiled")
    modules = [_MODULES[activation](x.shape[1]).to(x) for _ in range(2)]
    baseline, elukit = (module.requires_grad_(requires_grad) for module in modules)
    if prefix == "layer":
        elukit = ek.ELU()
    else:
        ek.fuse(elukit)
    return lambda x, _: baseline(x), lambda x, _: elukit(x)


_MODULES: dict[str, Callable[[int], nn.Module]] = {
    "elu": lambda channel_count: nn.ELU(),
    "prelu": nn.PReLU,
    "leaky_relu": lambda channel_count: nn.LeakyReLU(),
}
_FUNCTION_PAIRS: dict[str, tuple[Function, Function]] = {
    "elu": (lambda x, _: F.elu(x), lambda x, _: ek.elu(x)),
    "elu+bias": (lambda x, b: F.elu(x + b), lambda x, b: ek.elu(x, bias=b)),
    "leaky_relu+bias": (lambda x, b: F.leaky_relu(x + b), lambda x, b: ek.leaky_relu(x, bias=b)),
    "prelu": (lambda x, w: F.prelu(x, w), lambda x, w: ek.prelu(x, w)),
    "pelu": (lambda x, w: w * F.elu(x / w), lambda x, w: ek.pelu(x, w, w)),
    "elu_plus_one": (lambda x, _: F.elu(x) + 1, lambda x, _: ek.elu_plus_one(x)),
    "alpha_dropout": (
        lambda x, _: F.alpha_dropout(x, 0.1, True),
        lambda x, _: ek.alpha_dropout(x, 0.1, True),
    ),
}


def _create_call(f: Function, route: str, x: Tensor, operand: Tensor) -> Call:
    grad = x.cos()  # The output's gradient, or the input's tangent.

    def compute_loss(x: Tensor, operand: Tensor, grad: Tensor) -> Tensor:
        return (f(x, operand) * grad).sum()

    def run_backward(x: Tensor, operand: Tensor) -> Any:
        return torch.autograd.grad(f(x, operand), (x, operand), grad, allow_unused=True)

    def run_double_backward(x: Tensor, operand: Tensor) -> Any:
        (grad_x,) = torch.autograd.grad(f(x, operand), x, grad, create_graph=True)
        return torch.autograd.grad(grad_x, (x, operand), grad, materialize_grads=True)

    match route:
        case "compiled" | "compiled-autograd":
            f = torch.compile(f, fullgraph=True, dynamic=False)
        case "checkpoint":
            f = partial(checkpoint, f, use_reentrant=False)
    match route:
        case "eager" | "compiled":
            return Call(f, (x, operand))
        case "vmap":
            return Call(torch.vmap(f, (0, None), randomness="same"), (x, operand))
        case "grad":
            return Call(torch.func.grad(compute_loss), (x, operand, grad))
        case "vmap-grad":
            per_row_grad = torch.func.grad(compute_loss)
            return Call(
                torch.vmap(per_row_grad, (0, None, 0), randomness="same"), (x, operand, grad)
            )
        case "jvp":
            return Call(lambda: torch.func.jvp(lambda x: f(x, operand), (x,), (grad,))[1])
    leaves = x.detach().requires_grad_(), operand.detach().requires_grad_()
    return Call(run_double_backward if route == "double-backward" else run_backward, leaves)


class _IdentitySubclass(Tensor):
    """A tensor subclass with no overrides."""


class _PassThroughMode(TorchDispatchMode):
    """A dispatch mode that calls each operator unchanged."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


@contextmanager
def _open_dtensors(x: Tensor, operand: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield DTensors on a single-process mesh. The "fake" back end opens no connection."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh(x.device.type, (1,))
        yield (
            DTensor.from_local(x, mesh, [Shard(0)]),
            DTensor.from_local(operand, mesh, [Replicate()]),
        )
    finally:
        dist.destroy_process_group()
