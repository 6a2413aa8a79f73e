"""Finds consecutive Linear layers and activations that can run as a row-block or a fused MLP."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import modules
from .._base import internals
from .._base.forced_backend import forced
from ..dispatch import selection
from ..dispatch.thresholds import NEVER
from ..ops.mlp import fused, row_blocks
from ..ops.mlp.arguments import create_request, has_many_rows
from . import flags, module_specs, patch_detection, recompute
from .module_specs import LAYER_SPECS, TORCH_SPECS, get_scalar_arguments

_NO_OP_CLASSES = (nn.Identity, nn.Dropout, nn.AlphaDropout, modules.AlphaDropout)
#: The classes that may occur between the Linear layers of a `LinearSequence`.
_INTERMEDIATE_CLASSES = {*_NO_OP_CLASSES, *TORCH_SPECS, *LAYER_SPECS} - {nn.PReLU}
#: The most permissive value of each request field that the cache key of `has_enough_rows` omits.
_PERMISSIVE_FIELDS: dict[str, Any] = {
    "has_saved_tensor_hooks": False,
    "unsupported_reason": "",
    "ignores_failures": True,
}


class LinearSequence(NamedTuple):
    """Two or more Linear layers, with an activation between each pair."""

    linears: list[Any]
    activations: list[Any]
    #: The number of children from the first Linear to the last, no-op modules included.
    child_count: int
    #: The child after the last Linear, if that is an activation that the Triton kernels can apply.
    final_activation: Any

    def call_if_selected(self, x: Tensor) -> tuple[Tensor | None, int]:
        """Return the output, or None to fall back, and the number of children that it covers."""
        weights, biases = internals.get_linear_parameters(self.linears)
        hidden = tuple([get_scalar_arguments(module) for module in self.activations])
        allows_recomputation = self._is_recomputation_enabled()
        if fused.can_be_selected(x):
            final = self.final_activation and get_scalar_arguments(self.final_activation)
            y = fused.call_if_selected(x, weights, biases, (*hidden, final), allows_recomputation)
            if y is not None:
                return y, self.child_count + (final is not None)
        if not has_many_rows(x):
            return None, 0
        y = row_blocks.call_if_selected(
            x, weights, biases, hidden, recompute.release_outputs, allows_recomputation
        )
        return y, self.child_count

    def create_request(
        self, operation: str, dtype: torch.dtype, device_type: str, requires_grad: bool
    ) -> selection.Request:
        """Return the request for a call to these modules on this thread."""
        keys = tuple(map(module_specs.get_key, self.activations))
        widths = self.linears[0].in_features, *[max(m.out_features, 1) for m in self.linears]
        allows_recomputation = self._is_recomputation_enabled()
        return create_request(
            operation, keys, widths, dtype, device_type, requires_grad, allows_recomputation
        )

    def _is_recomputation_enabled(self) -> bool:
        return all(map(flags.is_recomputation_enabled, self.activations))


def has_enough_rows(children: Sequence[Any], x: Tensor) -> bool:
    """Return False if x has too few rows for every sequence in `children`, in any state."""
    if forced.name == "triton":
        return True
    if not has_many_rows(x):
        return False
    # The key holds no class, since that of a parametrized module refers to the module.
    structure = [
        m.out_features if type(m) is nn.Linear else None if type(m) in _INTERMEDIATE_CLASSES else ""
        for m in children
    ]
    device_type, requires_grad = internals.get_device_type(x), torch.is_grad_enabled()
    state = (
        x.dtype,
        internals.get_autocast_dtype(device_type),
        internals.is_tf32_allowed(device_type),
    )
    cache_key = (*structure, *state, device_type, requires_grad, forced.name)
    if (min_row_count := selection.cache.get(cache_key)) is None:
        # With gradients enabled, frozen layers still run as they do in inference.
        requests = [
            create_request(operation, ("elu",), (1, *widths, 1), x.dtype, device_type, is_training)
            for operation in (selection.ROW_BLOCK_MLP, selection.FUSED_MLP)
            for widths in _list_hidden_widths(structure)
            for is_training in {False, requires_grad}
        ]
        sizes = [
            selection.get_selection(r._replace(**_PERMISSIVE_FIELDS)).min_size for r in requests
        ]
        min_row_count = selection.add_to_cache(cache_key, min(sizes, default=NEVER))
    return bool(row_blocks.get_row_count(x) >= min_row_count)


def _list_hidden_widths(structure: Sequence[Any]) -> list[list[int]]:
    """Return the hidden widths of each sequence.

    `structure` has `out_features` for a Linear, None for an intermediate module, and "" otherwise.
    """
    groups: list[list[int]] = [[]]
    for item in structure:
        if isinstance(item, int):
            groups[-1].append(max(item, 1))
        elif item is not None:
            groups.append([])
    return [widths[:-1] for widths in groups if len(widths) > 1]


def match_prefix(children: Sequence[Any]) -> LinearSequence | None:
    """Return the longest prefix of `children` that runs only matmuls, bias adds and activations."""
    linears: list[Any] = []
    activations: list[Any] = []
    child_count = 0
    if internals.has_global_hooks() or not patch_detection.is_original_function(F, "linear"):
        return None
    for index, child in enumerate(children, 1):
        if child is None or internals.has_own_hooks(child) or flags.has_instance_forward(child):
            break
        child_class, expects_linear = type(child), len(linears) == len(activations)
        if child_class is nn.Linear:
            if not (expects_linear and patch_detection.has_original_forward(child_class)):
                break
            linears.append(child)
            child_count = index
        elif child_class in _NO_OP_CLASSES:
            if not (linears and _is_no_op(child)):
                break
        elif not expects_linear and _is_supported_activation(child):
            activations.append(child)
        else:
            break
    if len(linears) < 2:
        return None
    hidden, final = activations[: len(linears) - 1], activations[len(linears) - 1 :]
    # CUDA's autocast gives Softplus a float32 output.
    is_widened = final and type(final[0]) is nn.Softplus and internals.is_autocasting()
    has_final = len(final) > 0 and final[0] is children[child_count] and not is_widened
    return LinearSequence(linears, hidden, child_count, final[0] if has_final else None)


def _is_no_op(module: Any) -> bool:
    is_inactive = type(module) is nn.Identity or module.p == 0 or not module.training
    return is_inactive and patch_detection.has_original_forward(type(module))


def _is_supported_activation(module: Any) -> bool:
    is_enabled = flags.is_fused(module) or type(module) in LAYER_SPECS
    return is_enabled and module_specs.has_only_scalar_params(module)
