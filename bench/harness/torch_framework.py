"""The PyTorch implementation of `Framework`, and its providers."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

import elukit.torch as ek

from .adapters import wrap_elukit_function, wrap_user_function
from .cases import FORCED_KERNELS, Arrays, Case, Functions
from .errors import UserError
from .framework import Framework
from .timing import Call, Timer

# The profiler otherwise logs each start and stop.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")


class TorchFramework(Framework):
    name = "torch"
    baseline_names = ("eager", "in-place", "compile")
    elukit, native = ek, F

    def __init__(self, allow_gpu: bool) -> None:
        self.device = "cuda" if allow_gpu and torch.cuda.is_available() else "cpu"
        self.gpu_name = torch.cuda.get_device_name() if self.device == "cuda" else ""
        self.thread_count = torch.get_num_threads()

    def enable_precision(self, dtype: str) -> AbstractContextManager[Any]:
        return _allow_tf32() if dtype == "tf32" else nullcontext()

    def get_free_gpu_bytes(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def from_numpy(self, values: NDArray[Any], dtype: str = "float32") -> Tensor:
        return torch.from_numpy(values).to(self.device).to(getattr(torch, dtype), copy=True)

    def to_numpy(self, array: Tensor, axis: int = 0, indices: Any = None) -> NDArray[Any]:
        if indices is not None:
            array = array.detach().index_select(axis, torch.as_tensor(indices, device=array.device))
        return array.detach().to("cpu", torch.float64, copy=True).numpy()

    def create_call(self, function: Callable[..., Any], operands: Sequence[Any], grad: Any) -> Call:
        if grad is None:
            return Call(lambda *tensors: (function(*tensors),), tuple(operands))

        def run_forward_backward(grad: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            y = function(*tensors)
            return y, *torch.autograd.grad(y, tensors, grad)

        return Call(run_forward_backward, (grad, *(t.detach().requires_grad_() for t in operands)))

    def create_calls(
        self, case: Case, dtype: str, inputs: Arrays, grad: Any, providers: Functions
    ) -> dict[str, Call]:
        x, *operands = (self.from_numpy(values, dtype) for values in inputs.values())
        x, calls = _apply_layout(x, case.layout), {}
        if grad is not None:
            grad = torch.empty_like(x).copy_(self.from_numpy(grad, dtype))
        for name, user_function in providers.items():
            if name == "copy":
                calls[name] = Call(Tensor.copy_, (x.clone(), x.clone()))
            elif user_function:  # Pass copies, since it may modify its operands.
                function = wrap_user_function(user_function, case, **case.scalar_params)
                copies = [_apply_layout(x.clone(), case.layout), *map(Tensor.clone, operands)]
                calls[name] = self.create_call(function, copies, grad)
            elif name != "in-place" or _has_inplace_variant(case):
                function = self._create_function(case, name)
                calls[name] = self.create_call(function, [x, *operands], grad)
            if name == "compile":
                with report_compile_errors("--peer eager,in-place,jax.nn"):
                    calls[name]()
        return calls

    def _create_function(self, case: Case, provider: str) -> Callable[..., Tensor]:
        if provider == "elukit":
            return _create_elukit_function(case)
        if provider == FORCED_KERNELS:
            backend = "triton" if self.gpu_name else "numba"
            return _force_backend(backend, _create_elukit_function(case))
        function = _create_baseline_function(case, inplace=provider == "in-place")
        if provider == "compile":
            torch.compiler.reset()
            # With fullgraph, a graph break or the recompile limit raises.
            function = torch.compile(function, fullgraph=True, dynamic=False)
        return _force_backend("torch", function) if case.definition else function

    def create_sgd_step(self, loss: Callable[..., Any], learning_rate: float) -> Callable[..., Any]:
        def update_weights(weights: list[Tensor], *batch: Tensor) -> list[Tensor]:
            weights = [w.requires_grad_() for w in weights]
            grads = torch.autograd.grad(loss(weights, *batch), weights)
            with torch.no_grad():
                return [w.sub_(g, alpha=learning_rate) for w, g in zip(weights, grads, strict=True)]

        return update_weights

    def synchronize(self, result: Any) -> None:
        if self.gpu_name:
            torch.cuda.synchronize()

    def create_device_timers(self, calls: Mapping[str, Call]) -> dict[str, Timer]:
        cache_bytes = torch.cuda.get_device_properties().L2_cache_size
        flush_buffer = torch.empty(4 * cache_bytes, dtype=torch.uint8, device="cuda")
        return {name: _create_graph_timer(call, flush_buffer) for name, call in calls.items()}

    def measure_peak_bytes(self, call: Call) -> int:
        if self.gpu_name:
            torch.cuda.reset_peak_memory_stats()
            initial_bytes = torch.cuda.memory_allocated()
            call()
            return torch.cuda.max_memory_allocated() - initial_bytes
        profile: Any = torch.autograd.profiler.profile(profile_memory=True)
        with profile:
            call()
        events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        return max(accumulate((event.nbytes() for event in events), initial=0))


@contextmanager
def _allow_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    previous, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = previous


@contextmanager
def report_compile_errors(option: str) -> Iterator[None]:
    """Turn a torch.compile failure, such as a missing C++ compiler, into a `UserError`."""
    from torch._dynamo.exc import TorchDynamoException

    # Dynamo logs a long warning for each of EnCodec's graph breaks.
    logging.getLogger("torch._dynamo.exc").setLevel(logging.ERROR)
    try:
        yield
    except TorchDynamoException as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"torch.compile failed: {reason}\nExclude it with {option}.") from error


def _apply_layout(x: Tensor, layout: str) -> Tensor:
    """Return a tensor with the values of `x` and the strides of `layout`."""
    match layout:
        case "channels-last":
            return x.contiguous(memory_format=torch.channels_last)
        case "trimmed":
            return F.pad(x, (1, 1))[..., 1:-1]
        case "strided":
            return x.repeat_interleave(2, -1)[..., ::2]
        case "transposed":
            return x.mT.contiguous().mT
    return x


def _create_elukit_function(case: Case) -> Callable[..., Tensor]:
    dim = case.dim
    if case.activation == "elu" and not case.param_mode and not case.has_residual:
        # Host time dominates on small shapes, so the common call avoids building a dict.
        return lambda x, bias=None: ek.elu(x, bias=bias, dim=dim)
    return wrap_elukit_function(ek, case, **case.scalar_params, dim=dim)


def _force_backend(backend: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call_with_backend(*tensors: Tensor) -> Tensor:
        with ek.backend(backend):
            return function(*tensors)

    return call_with_backend


def _has_inplace_variant(case: Case) -> bool:
    """The in-place baseline must not modify x, so it requires an intermediate tensor."""
    if case.param_mode or case.definition or case.function_name in ("xielu", "softplus", "gelu"):
        return False
    return case.has_bias or case.has_residual or case.activation in ("pelu", "elu_plus_one")


def _create_baseline_function(case: Case, inplace: bool) -> Callable[..., Tensor]:
    """Return the native function, or the equivalent expression of native operators."""
    has_bias, has_residual, broadcast_shape = case.has_bias, case.has_residual, case.broadcast_shape
    activate, is_last_axis = _create_native_activation(case, inplace), len(broadcast_shape) == 1

    def run_baseline(z: Tensor, *operands: Tensor) -> Tensor:
        if has_bias:
            z = z + (operands[0] if is_last_axis else operands[0].view(broadcast_shape))
        if has_residual:
            z = z.add_(operands[1]) if inplace and has_bias else z + operands[has_bias]
        return activate(z, *operands[has_bias + has_residual :])

    return run_baseline


def _create_native_activation(case: Case, inplace: bool) -> Callable[..., Tensor]:
    name, shape, scalars = case.activation, case.broadcast_shape, tuple(case.scalar_params.values())
    if case.definition:
        return case.definition
    if name == "prelu" and case.axis == 1:
        return F.prelu
    if case.param_mode:
        return lambda z, *params: _DECOMPOSITIONS[name](z, *(p.view(shape) for p in params))
    if name == "xielu":
        return lambda z: _DECOMPOSITIONS[name](z, *scalars)
    if name in ("sigmoid", "tanh"):
        return getattr(torch, name + "_" * inplace)
    if name in ("silu", "mish"):
        return partial(getattr(F, name), inplace=inplace)
    if case.function_name == "gelu":
        return partial(F.gelu, **case.scalar_params)
    if name not in ("pelu", "elu_plus_one"):
        function = getattr(F, name + "_" * inplace)
        return function if name in ("elu", "selu") else lambda z: function(z, *scalars)

    has_addend = case.has_bias or case.has_residual

    def apply_decomposition(z: Tensor) -> Tensor:
        if name == "pelu":
            z = z.div_(scalars[1]) if inplace and has_addend else z / scalars[1]
        # In-place ELU saves its output for the backward pass, and the next step would overwrite it.
        y = F.elu(z, inplace=inplace and (name == "pelu" or has_addend) and not z.requires_grad)
        if name == "pelu":
            return y.mul_(scalars[0]) if inplace else y * scalars[0]
        return y.add_(1) if inplace else y + 1

    return apply_decomposition


_DECOMPOSITIONS: dict[str, Callable[..., Tensor]] = {
    "elu": lambda z, alpha: torch.where(z > 0, z, alpha * z.expm1()),
    "selu": lambda z, alpha, scale: scale * torch.where(z > 0, z, alpha * z.expm1()),
    "celu": lambda z, alpha: alpha * F.elu(z / alpha),
    "pelu": lambda z, a, b: a * F.elu(z / b),
    # The expression in transformers.
    "xielu": lambda z, alpha_p, alpha_n: torch.where(
        z > 0, alpha_p * z * z + 0.5 * z, (z.clamp(max=-1e-6).expm1() - z) * alpha_n + 0.5 * z
    ),
    "prelu": lambda z, weight: torch.where(z > 0, z, weight * z),
    "leaky_relu": lambda z, negative_slope: torch.where(z > 0, z, negative_slope * z),
}


def _copy_with_strides(tensor: Tensor) -> Tensor:
    copy = tensor.detach().new_empty_strided(tensor.shape, tensor.stride())
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _create_graph_timer(call: Call, flush_buffer: Tensor) -> Timer:
    """Capture `call` on rotating buffers in a CUDA graph, and time its replays with events."""
    copy_count = min(1 + flush_buffer.nbytes // max(t.nbytes for t in call.arguments), 64)
    copies = [[*map(_copy_with_strides, call.arguments)] for _ in range(copy_count)]
    graph_call_count, outputs = max(copy_count, 16), {}
    # Autograd ties a leaf to the stream of its first use: warm up on the stream that captures.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            call.function(*copies[0])
    with torch.cuda.graph(graph, stream=stream):
        for i in range(graph_call_count):
            # Holding the outputs makes their buffers rotate too.
            outputs[i % copy_count] = call.function(*copies[i % copy_count])
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    # `buffers` keeps the tensors alive, since the graph holds only their addresses.
    def time_replays(replay_count: int, buffers: Any = (copies, outputs)) -> float:
        milliseconds = 0.0
        for _ in range(replay_count):
            flush_buffer.zero_()  # Evicts the L2 cache, and hides the launch latency.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            milliseconds += start.elapsed_time(end)
        return milliseconds / (1000 * replay_count * graph_call_count)

    return time_replays
