"""`select_implementation`: the one function that decides what runs, and why.

Direct calls, fused modules, convolutions, recomputation, the fused MLP and the report each describe
their call as a `Request`. The size is not part of it: a `Selection` holds for every size.

A wrong selection fails silently, since a tracer cannot see a kernel's writes. So the kernels run
only in the execution modes that `internals.get_execution_mode` recognises.
"""

from typing import Any, NamedTuple

import torch

from elukit._definition import ACTIVATIONS

from .._base.call import DTYPE_NAMES, get_compute_dtype
from .._base.execution_mode import (
    COMPILED,
    EAGER,
    EXPORTED,
    INTERCEPTED,
    TRANSFORMED,
    UNSUPPORTED,
    ExecutionMode,
)
from ..backends import availability, native
from ..backends.availability import KernelId
from . import thresholds
from .thresholds import NEVER

KERNEL_BACKENDS = ("numba", "triton")
_DEVICE_BACKENDS = {"cpu": "numba", "cuda": "triton"}

# The operations.
#: A call to one of elukit's functions. The kernels compete with other exact implementations.
FUNCTION = "function"
#: A call to a fused module. The kernels compete with the module's original `forward`.
MODULE = "module"
#: A fused module that also adds the bias of the convolution before it.
CONVOLUTION_BIAS = "convolution bias"
#: Freeing an activation's output, which the backward pass then recomputes.
RECOMPUTATION = "recomputation"
#: Linear layers and their activations, on the native matmul, one row block at a time.
ROW_BLOCK_MLP = "row-block mlp"
#: The same layers in Triton's kernels, matmuls included. The size of an MLP is its row count.
FUSED_MLP = "fused mlp"

# What runs when the size is below `Selection.min_size`.
#: The native operators or, for any operation but FUNCTION, the model's original code.
NATIVE = "native"
#: The formula in native operators, under elukit's autograd rule.
DECOMPOSITION = "decomposition"
#: The formula in native operators, which torch's autograd differentiates.
TRACED_DECOMPOSITION = "traced decomposition"
#: The operators that an exported graph can hold.
EXPORT = "export"

#: torch saves so little for these that a fused MLP would take more memory under a gradient penalty.
_PIECEWISE_LINEAR = ("relu", "leaky_relu", "prelu")


class Request(NamedTuple):
    """Everything but the size that the choice of an implementation depends on."""

    operation: str
    #: The activation's key or, for an MLP, that of each activation.
    keys: tuple[str, ...]
    #: The dtype of the result.
    dtype: torch.dtype
    device_type: str
    requires_grad: bool
    mode: ExecutionMode = EAGER
    forced_backend: str = ""
    has_saved_tensor_hooks: bool = False
    #: The dtype that autocast converts to on this device, or None if autocast is off.
    autocast_dtype: torch.dtype | None = None
    #: Each parameter's value, or None where it is a tensor.
    scalar_params: tuple[Any, ...] = ()
    #: The call has no bias and no residual.
    has_no_addends: bool = True
    inplace: bool = False
    #: The user allows the backward pass to recompute activation outputs.
    allows_recomputation: bool = True
    #: For FUNCTION: under `torch.func`, the bias has no batch dimension.
    has_unbatched_bias: bool = True
    #: For FUNCTION: native operators will run eagerly, and `torch.prelu` accepts these operands.
    allows_native: bool = True
    #: For FUNCTION: a tracer or transform may differentiate the call, despite `requires_grad`.
    is_traced: bool = False
    #: For an MLP: the width of the input, then of each layer's output.
    widths: tuple[int, ...] = ()
    #: float32 matmuls run in TF32.
    allows_tf32: bool = False
    #: The request represents many activations, so the failure of one kernel is ignored.
    ignores_failures: bool = False
    #: Why the caller's modules or tensors rule the kernels out, or "".
    unsupported_reason: str = ""


class Selection(NamedTuple):
    """`backend` runs from `min_size` up, and `fallback` below that."""

    backend: str
    min_size: int
    #: What `backend` does or, if `min_size` is NEVER, why it does not run.
    reason: str
    fallback: str = NATIVE
    #: For FUNCTION: the native operator, unless that is `torch.prelu`.
    operator: native.NativeOperator | None = None


def get_selection(request: Request) -> Selection:
    """Return `select_implementation(request)`, from the cache outside torch.compile."""
    if torch.compiler.is_dynamo_compiling():
        return select_implementation(request)
    selection: Selection | None = cache.get(request)
    return selection or add_to_cache(request, select_implementation(request))


#: The results of `select_implementation`, and what the fast paths derive from them.
cache = availability.selection_cache
#: The widths of each fused MLP whose backward pass has run with `create_graph=True`.
_double_backward_widths: set[tuple[int, ...]] = set()


def add_to_cache(key: Any, value: Any) -> Any:
    """Store `value` in `cache`, and return it."""
    if len(cache) >= 4096:  # A parameter may change at every step.
        cache.clear()
    cache[key] = value
    return value


def select_implementation(request: Request) -> Selection:
    """Return the implementation for `request`, with the reason. torch.compile can trace this."""
    operation, forced_backend = request.operation, request.forced_backend
    operator, fallback = _select_fallback(request) if operation == FUNCTION else (None, NATIVE)
    backend = forced_backend or _DEVICE_BACKENDS.get(request.device_type, "")
    reason = request.unsupported_reason or _find_unsupported_reason(request, backend)
    if reason:
        return Selection("", NEVER, reason, fallback, operator)

    if operation == FUSED_MLP:
        return _select_fused_mlp(request)
    if operation == ROW_BLOCK_MLP:
        min_size, reason = _get_min_row_count(request), "one operation with its Linear layers"
    elif operation == RECOMPUTATION:
        min_size, reason = _get_threshold(request, _get_recomputation_row(request)), "recomputed"
    else:
        min_size = 0 if forced_backend else _get_min_numel(request, operator)
        reason = f"elukit's {request.device_type.upper()} kernel"
    if min_size == NEVER:
        reason = f"the native operator is as fast on {request.device_type.upper()}"
    return Selection(backend, min_size, reason, fallback, operator)


def _select_fallback(request: Request) -> tuple[native.NativeOperator | None, str]:
    """Return the native operator of a function if it has one, and what runs without a kernel."""
    key, mode = request.keys[0], request.mode
    has_tensor_params = any(value is None for value in request.scalar_params)
    is_cpu = request.device_type == "cpu"
    operator = (
        None
        if has_tensor_params
        else native.find_operator(key, request.scalar_params, request.dtype, is_cpu)
    )
    if mode == EXPORTED:
        return operator, EXPORT
    is_native = is_single_operator = False
    if request.allows_native and not request.forced_backend:
        if operator is None:
            # Autocast would round prelu's operands.
            is_native = key in native.PRELU_KEYS and request.autocast_dtype is None
        else:
            is_native = operator.has_exact_derivative or not (
                request.requires_grad or request.is_traced
            )
            if request.has_no_addends:
                is_single_operator = operator.is_single_operator and not (
                    request.inplace and not operator.apply_inplace
                )
            else:  # Autograd then saves z, as it does for a kernel under saved-tensor hooks.
                is_compute_dtype = request.dtype == get_compute_dtype(request.dtype)
                is_single_operator = (
                    operator.is_single_operator and is_compute_dtype and not request.inplace
                )
    if is_native and is_single_operator:
        return operator, NATIVE
    if request.has_saved_tensor_hooks:
        # A checkpoint matches the tensors that two runs save, so save the same as the kernels.
        return operator, DECOMPOSITION
    # An out-of-place operator would save the x that an in-place call then overwrites.
    if is_native and not (request.inplace and request.has_no_addends):
        return operator, NATIVE
    has_autograd_rule = mode in (EAGER, INTERCEPTED, COMPILED)
    return operator, DECOMPOSITION if has_autograd_rule else TRACED_DECOMPOSITION


def _find_unsupported_reason(request: Request, backend: str) -> str:
    """Return why `backend` cannot run `request` at any size, or ""."""
    operation, mode = request.operation, request.mode
    if request.dtype not in DTYPE_NAMES:
        return f"elukit has no kernels for {request.dtype}"
    if operation == RECOMPUTATION and mode == COMPILED:  # Inductor's generated code recomputes.
        return _find_recomputation_reason(request)
    if not backend:
        return f"elukit has no kernels for {request.device_type} here"
    if operation == FUNCTION:
        reason = _find_function_reason(request)
    elif operation == FUSED_MLP:
        reason = _find_fused_mlp_reason(request, backend)
    elif mode != EAGER:
        reason = f"the call is {mode}"
    elif operation == RECOMPUTATION:
        reason = _find_recomputation_reason(request)
    elif operation == ROW_BLOCK_MLP:
        reason = _find_mlp_reason(request) or _find_module_reason(request)
    elif operation == CONVOLUTION_BIAS and request.has_saved_tensor_hooks:
        reason = "under saved-tensor hooks, the model must save what the baseline saves"
    else:
        reason = _find_module_reason(request)
    is_exempt = request.forced_backend or request.ignores_failures
    return reason or ("" if is_exempt else _find_failure(request, backend))


def _find_function_reason(request: Request) -> str:
    if request.forced_backend == "torch":
        return "the torch back end is forced"
    if request.mode in (EXPORTED, UNSUPPORTED):
        return "it supports only base CPU or CUDA tensors, outside tracing and export"
    has_tensor_params = any(value is None for value in request.scalar_params)
    is_transformable = request.has_unbatched_bias and not (has_tensor_params or request.inplace)
    if request.mode == TRANSFORMED and not is_transformable:
        return (
            "under torch.func and forward-mode AD, it supports only out-of-place calls with scalar "
            "parameters and one bias for the whole batch"
        )
    return ""


def _find_module_reason(request: Request) -> str:
    key, autocast_dtype = request.keys[0], request.autocast_dtype
    if request.requires_grad and request.has_saved_tensor_hooks and None in request.scalar_params:
        return "under saved-tensor hooks, the model must save what the baseline saves"
    if autocast_dtype is not None and request.dtype != torch.float64:
        is_upcast = request.device_type == "cuda" and request.dtype != torch.float32
        if "softplus" in request.keys and is_upcast:
            return "autocast runs Softplus in float32"
        if key == "prelu" and request.dtype != autocast_dtype:
            return "autocast converts the input of PReLU"
    has_negative_param = any(value is not None and value < 0 for value in request.scalar_params)
    is_invertible = ACTIVATIONS[key].has_derivative_from_output and not has_negative_param
    if request.inplace and request.requires_grad and not is_invertible:
        return "in place, the output does not determine the derivative"
    return ""


def _find_recomputation_reason(request: Request) -> str:
    if not (request.requires_grad and request.allows_recomputation):
        return "recomputation is off"
    if request.has_saved_tensor_hooks:
        return "saved-tensor hooks decide what is saved"
    return "an in-place activation saves only one tensor" if request.inplace else ""


def _find_mlp_reason(request: Request) -> str:
    if request.forced_backend == "torch":
        return "the torch back end is forced"
    if not request.requires_grad:
        return ""
    if any(key in _PIECEWISE_LINEAR for key in request.keys):
        return "torch saves less for a piecewise-linear activation"
    return _find_recomputation_reason(request)


def _find_fused_mlp_reason(request: Request, backend: str) -> str:
    if backend != "triton" or request.dtype == torch.float64:
        return "the MLP kernels need Triton, and float32 or half precision"
    if request.mode not in (EAGER, COMPILED):
        return f"the call is {request.mode}"
    if max(request.widths) > thresholds.MAX_FUSED_MLP_WIDTH:
        return f"a layer is wider than {thresholds.MAX_FUSED_MLP_WIDTH}"
    return _find_recomputation_reason(request) if request.requires_grad else ""


def _select_fused_mlp(request: Request) -> Selection:
    min_row_count = 1
    if not request.forced_backend:
        limits = thresholds.get_fused_mlp_limits(
            request.dtype, request.allows_tf32, request.requires_grad
        )
        if limits is None or max(request.widths) > limits.max_width:
            return Selection("", NEVER, "the MLP kernels are not known to be faster here")
        is_eager_training = request.requires_grad and request.mode == EAGER
        if is_eager_training and request.widths in _double_backward_widths:
            return Selection("", NEVER, "a double backward pass would repeat the forward pass")
        min_row_count = limits.min_row_count
    return Selection("triton", min_row_count, "one Triton kernel with its Linear layers")


def record_double_backward(widths: tuple[int, ...]) -> None:
    """Send later training calls with these `widths` to separate layers, unless Triton is forced."""
    if widths not in _double_backward_widths:
        # A Sequential also tries the layers from each later Linear on.
        _double_backward_widths.update(widths[start:] for start in range(len(widths)))
        cache.clear()


def _find_failure(request: Request, backend: str) -> str:
    """Return the error of a back end or a kernel that `request` needs and that failed, or ""."""
    if torch.compiler.is_dynamo_compiling():
        return ""  # The operator in a compiled graph falls back at run time.
    failures = availability.failures
    keys = (FUSED_MLP,) if request.operation == FUSED_MLP else request.keys
    kernels = [
        KernelId(backend, key, request.dtype, request.has_no_addends, is_backward)
        for key in keys
        for is_backward in {False, request.requires_grad}
    ]
    return next((failures[kernel] for kernel in (backend, *kernels) if kernel in failures), "")


def _get_threshold(request: Request, row: str) -> int:
    """Return the minimum numel in `row` of the threshold table, for the request's mode."""
    min_numels = thresholds.get_thresholds(
        request.device_type, row, request.dtype, request.allows_tf32
    )
    if request.mode == COMPILED:
        return min_numels.compiled
    if request.mode == TRANSFORMED:
        return min_numels.transformed
    return min_numels.training if request.requires_grad else min_numels.inference


def _get_recomputation_row(request: Request) -> str:
    return thresholds.get_row_for_keys("saved output", request.keys)


def _get_min_numel(request: Request, operator: native.NativeOperator | None) -> int:
    """Return the size from which a kernel is faster than the fallback."""
    key, operation = request.keys[0], request.operation
    if operation != FUNCTION:
        row = thresholds.MODULE_ROWS.get(key, thresholds.DEFAULT_MODULE_ROW)
        row = row if request.has_no_addends else thresholds.get_row_with_add(row)
        min_numel = _get_threshold(request, row)
        saves_input = key not in thresholds.SAVES_OUTPUT and not request.inplace
        if request.device_type == "cuda" and saves_input:
            # Only a kernel's output can be recomputed. `recompute=False` runs the kernel from the
            # same size, so that it gives the same bits.
            min_numel = min(min_numel, _get_threshold(request, _get_recomputation_row(request)))
        return min_numel

    if operator is None and key not in native.PRELU_KEYS:
        # Under torch.func, a call that gets no kernel leaves its derivatives to autograd.
        needs_autograd_rule = request.mode == TRANSFORMED and ACTIVATIONS[key].needs_own_derivatives
        return 0 if needs_autograd_rule else _get_threshold(request, "decomposition")
    is_inference = request.mode in (EAGER, INTERCEPTED) and not request.requires_grad
    if operator is not None and not (operator.has_exact_derivative or is_inference):
        return _get_threshold(request, "decomposition")
    row = "prelu" if operator is None else operator.threshold_key
    is_half = request.dtype != get_compute_dtype(request.dtype)
    if is_half and (row == "prelu" or not request.has_no_addends):
        row = "expression"
    return _get_threshold(
        request, row if request.has_no_addends else thresholds.get_row_with_add(row)
    )


def _get_min_row_count(request: Request) -> int:
    """Return the number of rows from which a row-block MLP is faster than separate layers."""
    min_numel = _get_threshold(request, thresholds.get_row_for_keys("layers", request.keys))
    if min_numel == NEVER:
        return NEVER
    hidden_widths = request.widths[1:-1]
    # On CUDA the host time per layer is constant, and the mean device time must exceed it.
    is_cuda = request.device_type == "cuda"
    width = sum(hidden_widths) // len(hidden_widths) if is_cuda else max(hidden_widths)
    # All weight gradients are live at once, so they must be small relative to the memory saved.
    return max(
        thresholds.MIN_ROW_COUNT,
        -(-min_numel // width),
        thresholds.ROWS_PER_WIDTH * max(request.widths),
    )
