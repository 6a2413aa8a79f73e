"""Every use of torch's private API. `version_check` verifies the names at import."""

import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Parameter
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .execution_mode import (
    COMPILED,
    EAGER,
    EXPORTED,
    INTERCEPTED,
    TRANSFORMED,
    UNSUPPORTED,
    ExecutionMode,
)

_C: Any = torch._C
_functorch = _C._functorch
_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The operators behind F.elu and F.leaky_relu. `elu` also takes `scale` and `input_scale`.
elu, leaky_relu = _C._nn.elu, _C._nn.leaky_relu

BASE_TENSOR_TYPES = (Tensor, Parameter)


def _create_mask_excluding(*keys: str) -> int:
    bits = 0
    for key in keys:
        bits |= _C.DispatchKeySet(_C._dispatch_key_parse(key)).raw_repr()
    return ~bits


# These masks exclude the known dispatch keys, so that any other key rules the kernels out: that of
# a sparse, lazily negated or all-zero tensor, or of a tracer.
_SPECIAL_TENSOR_KEYS = _create_mask_excluding(
    "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "AutocastCPU", "AutocastCUDA"
)
_SPECIAL_THREAD_KEYS = _create_mask_excluding("BackendSelect", "ADInplaceOrView")
_NON_MODE_KEYS = _create_mask_excluding("Python", "PythonTLSSnapshot")
_NON_TRANSFORM_KEYS = _create_mask_excluding(
    "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"
)
_get_tensor_keys, _get_thread_keys = _C._dispatch_keys, _C._dispatch_tls_local_include_set
_has_transforms = _C._are_functorch_transforms_active
_count_dispatch_modes = _C._len_torch_dispatch_stack
is_jit_tracing, _is_dynamo_compiling = _C._is_tracing, torch.compiler.is_dynamo_compiling
_MODULE_CALL, _MODULE_CALL_IMPL = torch.nn.Module._wrapped_call_impl, torch.nn.Module._call_impl
has_global_hooks = torch.nn.modules.module._has_any_global_hook
is_autocasting = _C._is_any_autocast_enabled
#: This returns None, except in code that runs between the graphs of a compiled function.
get_dynamo_callback = _C._dynamo.eval_frame.get_eval_frame_callback


def get_execution_mode(tensors: list[Tensor]) -> ExecutionMode:
    """Return the execution mode of an operation on `tensors` in this thread."""
    # `is_compiling` would also return True while another thread compiles.
    if _is_dynamo_compiling():
        has_base_types = all(type(t) in BASE_TENSOR_TYPES for t in tensors)
        is_supported = has_base_types and not is_transformed()
        return EXPORTED if _is_exporting() else COMPILED if is_supported else UNSUPPORTED
    if not _get_thread_keys().raw_repr() & _SPECIAL_THREAD_KEYS and _is_all_base(tensors):
        return TRANSFORMED if forward_ad._current_level >= 0 else EAGER
    if is_jit_tracing() or _is_exporting():
        return EXPORTED
    if (
        _get_thread_keys().raw_repr() & _SPECIAL_THREAD_KEYS & _NON_MODE_KEYS & _NON_TRANSFORM_KEYS
        or any(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())
        or not _is_all_base(map(unwrap_functorch, tensors))
    ):
        return UNSUPPORTED
    if not is_transformed() and _is_all_base(tensors):
        return INTERCEPTED
    # A Function has no rule for functionalize, and its jvp is hidden from an outer jvp.
    transforms = [layer.key().name for layer in _functorch.get_interpreter_stack() or ()]
    is_supported = transforms.count("Jvp") < 2 and set(transforms) <= {"Vmap", "Grad", "Jvp"}
    return TRANSFORMED if is_supported else UNSUPPORTED


def _is_exporting() -> bool:
    # In torch 2.11 the public function also returns True under torch.compile. 2.16 has no flag.
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_base_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is a strided Tensor or Parameter with no special dispatch key."""
    return _is_all_base([tensor])


def is_all_untransformed(tensors: list[Tensor]) -> bool:
    """Return whether all `tensors` are base tensors, with no tangent and no `vmap` dimension."""
    return _is_all_base(tensors) and all(forward_ad.unpack_dual(t)[1] is None for t in tensors)


def can_bypass_dispatcher(tensors: list[Tensor]) -> bool:
    """Return whether all `tensors` are base tensors, and no mode, transform or tracer is active."""
    return not _get_thread_keys().raw_repr() & _SPECIAL_THREAD_KEYS and _is_all_base(tensors)


def is_eager_tensor(x: Tensor) -> bool:
    """Return whether the mode for an x of type Tensor is EAGER, and no function mode is active."""
    return not (
        _get_thread_keys().raw_repr() & _SPECIAL_THREAD_KEYS
        or _get_tensor_keys(x).raw_repr() & _SPECIAL_TENSOR_KEYS
        or forward_ad._current_level >= 0
        or _C._is_torch_function_mode_enabled()
    )


def is_untraced() -> bool:
    """Return whether no compiler, tracer, transform or dispatch mode is active in this thread.

    This is faster than `get_execution_mode` but ignores the tensors, so it suffices only for code
    that runs native operators.
    """
    return not (
        _is_dynamo_compiling()
        or is_jit_tracing()
        or _has_transforms()
        or _count_dispatch_modes()
        or forward_ad._current_level >= 0
    )


def is_tracing() -> bool:
    """Return whether torch.compile, torch.export or torch.jit.trace is tracing this call."""
    return torch.compiler.is_compiling() or is_jit_tracing()


def is_compilation_running() -> bool:
    """Return whether the caller was called, directly or not, by the compiler itself."""
    # In torch 2.11 the public function returns True only in the code that Dynamo traces.
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def is_transformed() -> bool:
    """Return whether `torch.func` or forward-mode AD is active. torch.compile can trace this."""
    return _has_transforms() or forward_ad._current_level >= 0


def has_static_numel(x: Tensor, min_numel: int) -> bool:
    """Return whether x is known to have `min_numel` elements, while torch.compile traces."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # A direct comparison would recompile whenever a dynamic size crosses `min_numel`.
    return statically_known_true(x.numel() >= min_numel)


def guard_min_numel(x: Tensor, min_numel: int) -> bool:
    """Return whether x has `min_numel` elements. torch.compile guards a dynamic size on that."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(x.numel() >= min_numel)


def specialize_scalars(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return `values` as constants. While torch.compile traces, this guards on each number."""
    if not _is_dynamo_compiling():
        return tuple(values)
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return tuple([guard_scalar(v) if isinstance(v, (int, float)) else v for v in values])


def is_autograd_active() -> bool:
    """Return whether grad mode, `torch.func` or forward-mode AD is active."""
    return torch.is_grad_enabled() or is_transformed()


def unwrap_functorch(tensor: Tensor) -> Tensor:
    """Return the tensor that holds the data, with all the dimensions that `vmap` hides."""
    while _functorch.is_gradtrackingtensor(tensor) or _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _is_all_base(tensors: Iterable[Tensor]) -> bool:
    """Return whether `is_base_tensor` holds for all `tensors`."""
    for tensor in tensors:
        if (
            type(tensor) not in BASE_TENSOR_TYPES
            or _get_tensor_keys(tensor).raw_repr() & _SPECIAL_TENSOR_KEYS
        ):
            return False
    return True


def has_saved_tensor_hooks() -> bool:
    """Return whether saved tensors pass through hooks, as they do inside a checkpoint."""
    if _is_dynamo_compiling():
        return False  # The compiler decides what a graph saves.
    return _C._autograd._top_saved_tensors_default_hooks(False) is not None


def get_device_type(x: Tensor) -> str:
    """Return `x.device.type`, without the microsecond that constructing the device takes."""
    return "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type


def get_autocast_dtype(device_type: str) -> torch.dtype | None:
    """Return the dtype that autocast converts to on this device, or None if autocast is off."""
    if not is_autocasting():
        return None
    # Dynamo in torch 2.11 cannot trace `is_autocast_available`.
    if device_type not in ("cpu", "cuda") and not torch.amp.is_autocast_available(device_type):
        return None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def is_tf32_allowed(device_type: str) -> bool:
    """Return whether torch's float32 matmuls on this device run in TF32."""
    return device_type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


def has_function_modes() -> bool:
    """Return whether a TorchFunctionMode is active, other than that of a default device."""
    modes = (
        _C._is_torch_function_mode_enabled() and torch.overrides._get_current_function_mode_stack()
    )
    return bool(modes) and any(type(mode) is not DeviceContext for mode in modes)


def is_writable(x: Tensor, requires_grad: bool) -> bool:
    """Return whether torch would accept a write to x. A Function checks only after the write."""
    if x.is_inference():
        return torch.is_inference_mode_enabled()
    if not requires_grad:
        return True
    base = x._base
    if base is not None and _C._autograd._get_creation_meta(x).name != "DEFAULT":
        return False
    return not any(t is not None and t.requires_grad and t.is_leaf for t in (x, base))


def get_eager_apply(function: Any) -> Callable[..., Any]:
    """Return a Function's `apply`, without the slow Python wrapper that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply


def is_node_of(node: Any, function: Any) -> bool:
    """Return whether an autograd node belongs to this Function."""
    return type(node) is function._backward_cls


def get_needs_input_grad(ctx: Any, is_tensor_flags: Sequence[bool]) -> list[bool]:
    """Return `ctx.needs_input_grad`, with False where this backward pass needs no gradient."""
    if not isinstance(ctx, _C._FunctionBase):  # Compiled autograd passes a proxy as `ctx`.
        return [*ctx.needs_input_grad]
    edges = iter(ctx.next_functions)
    return [is_tensor and _is_node_executed(next(edges)[0]) for is_tensor in is_tensor_flags]


def _is_node_executed(node: Any) -> bool:
    try:
        return node is not None and bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # torch raises for a leaf among the `inputs` of `autograd.grad`.
        return True


def list_saved_slots(node: Any) -> list[Any]:
    """Return a node's SavedTensors that still hold a tensor as their `data`, and have no hooks."""
    slots: list[Any] = []
    node_class: Any = type(node)
    for name in _list_slot_names(node_class):
        try:
            value = getattr(node, name)
        except RuntimeError:  # A backward pass has freed them.
            continue
        slots += value if isinstance(value, tuple) else [value]
    return [s for s in slots if s is not None and s.unpack_hook is None and s.data is not None]


@cache
def _list_slot_names(node_class: type) -> list[str]:
    return [name for name in dir(node_class) if name.startswith("_raw_saved_")]


def get_padding(node: Any) -> tuple[int, ...] | None:
    """Return `F.pad`'s amounts, if the node is that of a constant, reflected or replicated pad."""
    attribute = _get_padding_attribute(type(node))  # type: ignore[arg-type]
    return tuple(getattr(node, attribute)) if attribute else None


@cache
def _get_padding_attribute(node_class: type) -> str:
    name = node_class.__name__
    if name == "ConstantPadNdBackward0":
        return "_saved_pad"
    is_pad = name.startswith(("ReflectionPad", "ReplicationPad")) and name.endswith("DBackward0")
    return "_saved_padding" if is_pad else ""


def mark_copy_on_write(tensor: Tensor) -> bool:
    """Mark the tensor's storage until the next request for a mutable pointer, if torch can.

    The clone is dropped at once. With one owner left, that request clears the mark and copies
    nothing. Return False for memory that torch's allocator does not own.
    """
    try:
        tensor.detach()._lazy_clone()
    except RuntimeError:
        return False
    return True


is_copy_on_write = _C._is_cow_tensor


def get_storage_id(tensor: Tensor) -> int:
    """Return the identity of the tensor's storage. `data_ptr` would clear a copy-on-write mark."""
    return int(tensor.untyped_storage()._cdata)


def count_storage_owners(tensor: Tensor) -> int:
    """Count the tensors on this one's storage, and the storage object if the program holds it."""
    storage, control = tensor.untyped_storage(), object()
    # The storage and its Python object each hold a reference to the other.
    has_python_owner = sys.getrefcount(storage) > sys.getrefcount(control) + 1
    return int(_C._storage_Use_Count(storage._cdata)) - 1 + has_python_owner


def count_references(tensor: Any) -> int:
    """Count the C++ references to a tensor, such as those of its views and of saved tensors."""
    return int(tensor._use_count()) - 1


def can_unpack_saved_tensors(node: Any) -> bool:
    """Return whether no tensor that a native autograd node saved has been modified since."""
    if isinstance(node, _C._FunctionBase):  # It unpacks all tensors at once, running their hooks.
        return False
    try:
        for name in _list_slot_names(type(node)):  # type: ignore[arg-type]
            slots = getattr(node, name)
            if isinstance(slots, tuple):
                return False
            if slots.unpack_hook is None:
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError:
        return False
    return True


def has_one_owner(reference: Callable[[], Tensor | None]) -> bool:
    """Return whether one C++ reference, such as a view's, is all that keeps a tensor alive."""
    tensor, control = reference(), object()
    # The tensor and its Python object each hold a reference to the other.
    has_no_python_owner = sys.getrefcount(tensor) == sys.getrefcount(control) + 1
    return tensor is not None and has_no_python_owner and count_references(tensor) == 1


def is_compiled_node(node: Any) -> bool:
    """Return whether an autograd node is the backward pass of a compiled graph."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def release_saved_tensors(ctx: Any) -> None:
    """Drop a Function's saved tensors during its backward pass, unless the graph is retained."""
    if isinstance(ctx, _C._FunctionBase):  # Compiled autograd passes a proxy as `ctx`.
        ctx.maybe_clear_saved_tensors()


def is_graph_retained(ctx: Any) -> bool:
    """Return whether the Function whose backward pass is running may run it again."""
    is_eager_node = isinstance(ctx, _C._FunctionBase)  # Compiled autograd passes a proxy.
    return not is_eager_node or _C._autograd._get_current_graph_task_keep_graph()


def get_function_slots(ctx: Any) -> tuple[Any, ...]:
    """Return the SavedTensor, or None, for each argument of a Function's `save_for_backward`."""
    return tuple(ctx._raw_saved_tensors)


def get_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def reshape_without_view(y: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape a newly allocated y without making it an autograd view, as `torch.matmul` does."""
    result: Tensor = torch.ops.aten._unsafe_view.default(y, shape)
    return result


def get_version(tensor: Tensor) -> int:
    """Return the tensor's version counter, which each in-place operator increments."""
    return tensor._version


def check_version(tensor: Tensor, expected_version: int) -> None:
    """Raise autograd's error for a modified tensor. Autograd skips this check under hooks."""
    if (version := get_version(tensor)) != expected_version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {tuple(tensor.shape)} is at version {version}; expected "
            f"version {expected_version} instead"
        )


def has_onednn_avx512() -> bool:
    """Return whether oneDNN uses AVX-512 on an AMD processor, within `ONEDNN_MAX_CPU_ISA`."""
    # On those processors, oneDNN supports bfloat16 if and only if it may use AVX-512.
    return bool(_C._has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def call_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(x, weight, bias)` by oneDNN, outside autograd."""
    bias = None if bias is None else bias.contiguous()
    z: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return z


def compute_onednn_weight_gradient(dz: Tensor, x: Tensor) -> Tensor:
    """Return dzᵀ·x by oneDNN, outside autograd."""
    weight = x.new_empty(()).expand(dz.shape[1], x.shape[1])  # Only its shape and dtype are read.
    return torch.mkldnn_linear_backward_weights(dz.to_mkldnn(), x.to_mkldnn(), weight, False)[0]


def skip_dynamo_frame(function: _Function) -> _Function:
    """Keep Dynamo from starting a graph at `function` or below it.

    Dynamo still traces the function as part of a caller's graph. `torch.compiler.disable` would
    forbid that too, and imports Dynamo, which takes a second.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


def assume_constant_result(function: _Function) -> _Function:
    """Mark `function` as `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@assume_constant_result
def can_trace_checkpoint() -> bool:
    """Return whether elukit may insert a checkpoint into the graph that Dynamo is tracing.

    A checkpoint needs saved-tensor hooks, and inside a user's checkpoint it would override that
    one's policy.
    """
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        is_root_graph = InstructionTranslator.current_tx().output.current_tracer.parent is None
    except (ImportError, AttributeError):  # Importing Dynamo is too slow for `version_check`.
        return False
    return is_root_graph and bool(_C._autograd._saved_tensors_hooks_is_enabled())


def get_current_device() -> int:
    """Return `torch.cuda.current_device()`, once CUDA has started."""
    return _C._cuda_getDevice()


def get_current_stream(device: int) -> int:
    """Return `torch.cuda.current_stream(device).cuda_stream`, microseconds faster than that."""
    return _C._cuda_getCurrentRawStream(device)


def has_hooks(module: torch.nn.Module) -> bool:
    """Return whether a call to `module` does anything but run its `forward`."""
    return has_own_hooks(module) or bool(has_global_hooks())


def has_own_hooks(module: torch.nn.Module) -> bool:
    """Return `has_hooks(module)`, ignoring global hooks."""
    # A module's attributes are slow to read, because its class defines `__getattr__`.
    state, module_class = vars(module), type(module)
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or state.get("_compiled_call_impl") is not None
        or module_class.__call__ is not _MODULE_CALL
        or module_class._call_impl is not _MODULE_CALL_IMPL
    )


def get_parameter(state: dict[str, Any], name: str) -> Any:
    """Return a module's parameter or None, given its `__dict__`. `getattr` takes a microsecond."""
    return None if name in state else state["_parameters"].get(name)


def get_linear_parameters(layers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Return each layer's `weight`, and each one's `bias`, without `Module.__getattr__`."""
    weights, biases = [], []
    for layer in layers:
        state = layer.__dict__
        parameters = state["_parameters"]
        is_registered = "weight" in parameters and "bias" in parameters
        is_registered = is_registered and "weight" not in state and "bias" not in state
        weights.append(parameters["weight"] if is_registered else layer.weight)
        biases.append(parameters["bias"] if is_registered else layer.bias)
    return weights, biases


def get_child_slots(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's children by name. `named_children` lists a shared child only once."""
    return module._modules


def get_convolution_backend(layer: Any, x: Tensor, weight: Tensor) -> str:
    """Return the name of the back end that torch selects for this Conv or ConvTranspose layer."""
    padding = layer._reversed_padding_repeated_twice[::-2]
    geometry = layer.stride, padding, layer.dilation, layer.transposed, layer.output_padding
    return str(_C._select_conv_backend(x, weight, None, *geometry, layer.groups).name)


def get_conv_forward(layer: Any) -> Callable[[Tensor, Tensor, Tensor | None], Tensor]:
    """Return the method that pads and convolves for a Conv layer, given x, a weight and a bias."""
    method: Callable[..., Tensor] = layer._conv_forward
    return method
