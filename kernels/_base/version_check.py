"""Checks at import that torch has every private name that `internals` uses."""

from pkgutil import resolve_name

import torch

TESTED_VERSIONS = "2.11 to 2.16"

#: The private attributes, by the path of their owner within `torch`.
PRIVATE_NAMES = {
    "_C": (
        "DispatchKeySet _FunctionBase _are_functorch_transforms_active _dispatch_key_parse "
        "_dispatch_keys _dispatch_tls_local_include_set _has_mkldnn _is_any_autocast_enabled "
        "_is_cow_tensor _is_torch_function_mode_enabled _is_tracing _len_torch_dispatch_stack "
        "_select_conv_backend _storage_Use_Count _will_engine_execute_node"
    ),
    "_C._FunctionBase": "_raw_saved_tensors maybe_clear_saved_tensors",
    "_C._autograd": (
        "_get_creation_meta _get_current_graph_task_keep_graph "
        "_saved_tensors_hooks_is_enabled _top_saved_tensors_default_hooks"
    ),
    "_C._dynamo.eval_frame": (
        "_FrameAction _FrameExecStrategy get_eval_frame_callback set_code_exec_strategy"
    ),
    "_C._functorch": "get_interpreter_stack get_unwrapped is_batchedtensor is_gradtrackingtensor",
    "_C._nn": "elu leaky_relu",
    "_guards.CompileContext": "try_get",
    "Tensor": "_base _lazy_clone _use_count _version",
    "UntypedStorage": "_cdata",
    "autograd.forward_ad": "_current_level",
    "nn.Conv1d": "_conv_forward",
    "nn.Module": "_call_impl _wrapped_call_impl",
    "nn.modules.module": "_has_any_global_hook",
    "ops.aten": "_unsafe_view",
    "overrides": "_get_current_function_mode_stack",
    "utils._device": "DeviceContext",
    "utils._python_dispatch": "_get_current_dispatch_mode_stack",
}
#: The attributes of `torch._C` that only a CUDA or ROCm build has.
CUDA_NAMES = "_cuda_getCurrentRawStream _cuda_getDevice"


def check_private_names() -> None:
    """Raise an ImportError that names the versions if torch lacks a private name."""
    groups = [*PRIVATE_NAMES.items()]
    if torch.backends.cuda.is_built():
        groups.append(("_C", CUDA_NAMES))
    for path in (f"{owner}.{name}" for owner, names in groups for name in names.split()):
        try:
            resolve_name(f"torch.{path}")
        except AttributeError as error:
            raise ImportError(
                f"elukit.torch needs torch.{path}, which torch {torch.__version__} does not have. "
                f"elukit is tested with torch {TESTED_VERSIONS}: install one of those, or upgrade "
                "elukit.",
                name="torch",
            ) from error
