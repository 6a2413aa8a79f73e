"""Launches the elementwise kernels, with a cached `LaunchPlan` for each layout of the operands."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elukit._definition import ACTIVATIONS
from elukit._formula import get_formula

from .._base.call import DTYPE_NAMES, ActivationCall, OpSpec
from .._base.forced_backend import forced
from . import availability, decomposition, loading, memory, programs
from .availability import KernelId, KernelUnavailableError
from .protocol import ABSENT, Backend, Geometry, KernelSpec, Launcher

_MODULES = {"numba": ".cpu.launch", "triton": ".gpu.elementwise.launch"}
_MAX_PLAN_COUNT = 1024


class LaunchPlan(NamedTuple):
    """The launch for operands of given shapes, strides, dtypes and device."""

    launcher: Launcher
    #: The index of each operand that is present, and the number of storage elements that it spans.
    spans: tuple[tuple[int, int], ...]
    #: The indices of the operands that must first be copied into the output's layout.
    copied_indices: tuple[int, ...]


_backends: dict[str, Backend] = {}
_plans: dict[tuple[Any, ...], LaunchPlan] = {}


def run_forward(call: ActivationCall, out: Tensor | None = None) -> Tensor:
    """Return the activation, in new memory or in a dense `out`, which may be x."""
    op_spec, x, residual, _, _ = call
    try:
        backend = _backends.get(op_spec.backend) or _load_backend(op_spec.backend)
        if out is None:
            out = backend.allocate_output(x, x.dtype if residual is None else call.dtype)
        _launch(backend, call, out, None, None)
    except KernelUnavailableError as error:
        _disable_kernel(call, False, error)
        out = torch.empty_like(x, dtype=call.dtype) if out is None else out
        with torch.no_grad():
            out.detach().copy_(decomposition.compute_value(call, decomposition.FOR_EAGER))
    return out


def run_backward(
    call: ActivationCall, grad: Tensor, needs_grad: tuple[bool, ...], out: Tensor | None = None
) -> list[Tensor | None]:
    """Return the gradient for the pre-activation, then for each broadcast operand.

    `needs_grad` has a flag for each broadcast operand, whose gradient is None if that is False.
    The first gradient may be written to `out`, which is dense, has x's layout, and may be `grad`.
    """
    try:
        backend = _backends.get(call.op_spec.backend) or _load_backend(call.op_spec.backend)
        # A saved-tensor hook may return x in another dtype, so `grad` determines the dtype.
        dz = backend.allocate_output(call.x, grad.dtype) if out is None else out
        return [dz, *_launch(backend, call, dz, grad, needs_grad)]
    except KernelUnavailableError as error:
        _disable_kernel(call, True, error)
        with torch.no_grad():
            preact_grad, *gradients = decomposition.compute_gradients(call, grad, needs_grad)
            assert preact_grad is not None
            return [torch.empty_like(call.x, dtype=grad.dtype).copy_(preact_grad), *gradients]


def _disable_kernel(call: ActivationCall, is_backward: bool, error: KernelUnavailableError) -> None:
    """Make later calls fall back, or raise `error` if the back end is forced."""
    op_spec = call.op_spec
    if forced.name == op_spec.backend:
        raise error
    kernel = KernelId(op_spec.backend, op_spec.key, call.dtype, call.has_no_addends, is_backward)
    availability.record_failure(kernel, error)


def _launch(
    backend: Backend, call: ActivationCall, out: Tensor, grad: Any, needs_grad: Any
) -> list[Any]:
    op_spec, x, residual, bias, tensor_params = call
    operands: list[Any] = [x, residual, grad, bias, *tensor_params]
    are_positive = _are_known_positive(call) if tensor_params else False
    # The key omits the output, whose layout is determined by x's.
    key: tuple[Any, ...] = op_spec, needs_grad, are_positive, x.shape, x.stride(), x.dtype, x.device
    if grad is not None:
        key += grad.shape, grad.stride(), grad.dtype, grad.device
    if residual is not None or bias is not None or tensor_params:
        for t in (residual, bias, *tensor_params):
            key += (None,) if t is None else (t.shape, t.stride(), t.dtype, t.device)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MAX_PLAN_COUNT:
            _plans.clear()
        plan = _plans[key] = _create_plan(backend, call, out, grad, needs_grad, are_positive)
    launcher, spans, copied_indices = plan
    for index, span in spans:
        memory.check_storage(operands[index], span)
    if copied_indices:
        # `out` can hold one copy, since the kernels read each element before they write it.
        is_out_free = out is not x and out is not grad
        for index in copied_indices:
            buffer = out if is_out_free else backend.allocate_output(out, out.dtype)
            operands[index], is_out_free = buffer.copy_(operands[index].detach()), False
    return launcher(out, operands)


def _are_known_positive(call: ActivationCall) -> bool:
    """Return whether the kernel for positive parameters applies. A GPU would synchronise."""
    if (
        call.op_spec.backend != "numba"
        or not ACTIVATIONS[call.op_spec.key].is_faster_with_positive_params
    ):
        return False
    for param in call.tensor_params:
        memory.check_storage(param, memory.compute_span(param))
    return all(param.numel() and param.min().item() > 0 for param in call.tensor_params)


def _create_plan(
    backend: Backend,
    call: ActivationCall,
    out: Tensor,
    grad: Any,
    needs_grad: Any,
    are_positive: bool,
) -> LaunchPlan:
    op_spec, x, residual, _, _ = call
    # A saved tensor may have changed in any way since the arguments were checked.
    memory.check_operands(call, grad)
    backend.check_device(x)
    numel, out_strides, broadcast_operands = out.numel(), out.stride(), call.broadcast_operands
    if not numel:
        return LaunchPlan(partial(_create_zero_gradients, needs_grad or ()), (), ())

    channel_count, inner_size, strides = 1, numel, []
    for operand in broadcast_operands:
        stride = None
        if operand is not None and (length := operand.numel()) != 1:
            channel_count, inner_size, stride = length, out_strides[op_spec.dim], operand.stride(0)
        strides.append(stride)
    operands = x, residual, grad, *broadcast_operands
    present = [(index, operand) for index, operand in enumerate(operands) if operand is not None]
    copied_indices = [i for i, t in present if i < 3 and not memory.has_same_layout(t, out)]
    gap_bytes = 0
    if 0 in copied_indices:
        row_length = x.shape[-1]
        can_skip_gaps = out.is_contiguous() and (channel_count == 1 or inner_size == row_length)
        if can_skip_gaps and backend.supports_row_gaps(row_length):
            gap_bytes = memory.get_row_gap(x)
        if gap_bytes:
            inner_size, copied_indices = row_length, copied_indices[1:]

    dtypes = [x.dtype, None if residual is None else residual.dtype]
    dtypes = [out.dtype if i in copied_indices else dtype for i, dtype in enumerate(dtypes)]
    dtypes += [None if operand is None else operand.dtype for operand in broadcast_operands]
    largest_stride = max(out_strides or (1,))
    geometry = Geometry(numel, channel_count, inner_size, gap_bytes, tuple(strides), largest_stride)
    launcher = _prepare_kernel(op_spec, are_positive, needs_grad, out.dtype, *dtypes)(geometry)
    spans = tuple([(index, memory.compute_span(tensor)) for index, tensor in present])
    return LaunchPlan(launcher, spans, tuple(copied_indices))


def _create_zero_gradients(needs_grad: tuple[bool, ...], out: Tensor, operands: Any) -> list[Any]:
    pairs = zip(operands[3:], needs_grad, strict=False)
    return [torch.zeros_like(operand) if is_needed else None for operand, is_needed in pairs]


@lru_cache(maxsize=1024)
def _prepare_kernel(
    op_spec: OpSpec,
    are_positive: bool,
    needs_grad: tuple[bool, ...] | None,
    *dtypes: torch.dtype | None,
) -> Callable[[Geometry], Launcher]:
    """Prepare the kernel for the forward pass or, given `needs_grad`, for the backward pass."""
    dtype_names = [ABSENT if dtype is None else DTYPE_NAMES[dtype] for dtype in dtypes]
    dtype, x_dtype, residual_dtype, *broadcast_dtypes = dtype_names
    formula, scalar_params = get_formula(op_spec.key, op_spec.scalar_params, dtype, are_positive)
    scalar_params = scalar_params or (0.0,)  # Numba and Triton both mishandle an empty tuple.
    is_from_output = needs_grad is not None and op_spec.saves_output
    backward = None if needs_grad is None else (is_from_output, op_spec.order, needs_grad)
    # The bias uses result 0, the derivative for z. Each reduced parameter uses the next result.
    result_indices = count(1)
    reduced_indices = [index for index, is_needed in enumerate(needs_grad or ()) if is_needed]
    reductions = tuple((index, next(result_indices) if index else 0) for index in reduced_indices)
    spec = KernelSpec(
        dtype,
        x_dtype,
        residual_dtype,
        grad_dtype=ABSENT if needs_grad is None else dtype,
        broadcast_dtypes=tuple(broadcast_dtypes),
        adds_bias=broadcast_dtypes[0] != ABSENT and not is_from_output,
        reductions=reductions,
        bit_width=64 if dtype == "float64" else 32,
    )
    kernel_programs = programs.build_kernel_programs(formula, backward, dtype)
    return _backends[op_spec.backend].prepare_kernel(spec, kernel_programs, scalar_params)


def _load_backend(name: str) -> Backend:
    """Import a back end on first use: Numba and Triton each take a third of a second."""
    backend: Backend = _backends.setdefault(name, loading.import_kernels(name, _MODULES[name]))
    return backend
