"""Runs a fused Sequential, and fuses its linear sequences and convolution biases where selected."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._base import internals
from .._base.internals import has_own_hooks
from ..compat.class_forward import get_original_forward
from ..ops.mlp import fused
from . import convolutions, flags, linear_sequences, module_specs, patch_detection

#: The subclasses whose own `forward` only calls each child in turn, by module and name.
_IN_ORDER_SUBCLASSES = (("rsl_rl.modules.mlp", "MLP"), ("rsl_rl.networks.mlp", "MLP"))
_CONVOLUTION_CLASSES = frozenset(convolutions.LAYER_CLASSES)
#: The children whose `forward` may be called directly.
_DIRECT_CALL_CLASSES = {
    nn.Linear,
    *_CONVOLUTION_CLASSES,
    *module_specs.TORCH_SPECS,
    *module_specs.LAYER_SPECS,
}


def call_module(forward: Callable[..., Any], sequential: Any, x: Any) -> Any:
    """Return the Sequential's output."""
    if internals.has_global_hooks() or not is_in_order_container(sequential):
        return forward(sequential, x)
    children = [*sequential]
    if not _CONVOLUTION_CLASSES.isdisjoint(map(type, children)):
        return _call_with_fusion(children, x)
    is_before_linear = True
    for child in children:
        if is_before_linear and type(child) is nn.Linear:  # Earlier children may reshape x.
            is_before_linear = False
            if linear_sequences.has_enough_rows(children, x):
                # Pass x through a list, so that this frame holds no reference to it.
                inputs, x = [x], None
                return _call_with_fusion(children[children.index(child) :], inputs.pop())
        # Skipping `Module.__call__` for a child with no hooks offsets the cost of these checks.
        can_call_forward = type(child) in _DIRECT_CALL_CLASSES and not has_own_hooks(child)
        x = child.forward(x) if can_call_forward else child(x)
    return x


def _call_with_fusion(children: list[Any], x: Any) -> Any:
    index = 0
    while index < len(children):
        child, child_class = children[index], type(children[index])
        if child_class is nn.Linear:
            remaining = children[index:]
            sequence = (
                linear_sequences.match_prefix(remaining)
                if linear_sequences.has_enough_rows(remaining, x)
                else None
            )
            y, child_count = (None, 0) if sequence is None else sequence.call_if_selected(x)
            if y is not None:
                x, y = y, None
                index += child_count
                continue
        elif child_class in _CONVOLUTION_CLASSES and convolutions.can_fuse_bias(children, index, x):
            # Two statements, so that the layer's input is freed before the activation allocates.
            x = convolutions.convolve_without_bias(child, x)
            x = convolutions.add_bias_and_activate(children[index + 1], x, child.bias)
            index += 2
            continue
        can_call_forward = child_class in _DIRECT_CALL_CLASSES and not has_own_hooks(child)
        x = child.forward(x) if can_call_forward else child(x)
        index += 1
    return x


def call_compiled(forward: Callable[..., Any], sequential: Any, x: Tensor) -> Any:
    """Return the Sequential's output, while torch.compile traces."""
    if not (fused.can_be_selected(x) and _can_trace_children(type(sequential))):
        return forward(sequential, x)
    children, index = [*sequential], 0
    while index < len(children):
        sequence = linear_sequences.match_prefix(children[index:]) if type(x) is Tensor else None
        y, child_count = (None, 0) if sequence is None else sequence.call_if_selected(x)
        x, index = (children[index](x), index + 1) if y is None else (y, index + child_count)
    return x


@internals.assume_constant_result
def _can_trace_children(cls: Any) -> bool:
    return _is_in_order_class(cls, cls.forward) and not internals.has_global_hooks()


def call_as_fused(sequential: Any, x: Any) -> Any:
    """Return `sequential(x)` as if it were fused. For a Sequential inside an elukit layer."""
    if type(x) is Tensor and not (
        internals.has_hooks(sequential) or flags.has_instance_forward(sequential)
    ):
        if is_dynamo_compiling():
            return call_compiled(lambda module, x: module(x), sequential, x)
        if internals.is_untraced() and not internals.get_dynamo_callback():
            return call_module(type(sequential).forward, sequential, x)
    return sequential(x)


def is_in_order_container(container: Any) -> bool:
    """Return whether the `forward` of this module's class only calls each child in turn."""
    cls: Any = type(container)
    return isinstance(container, nn.Sequential) and _is_in_order_class(cls, cls.forward)


@lru_cache(maxsize=64)
def _is_in_order_class(cls: Any, current_forward: Any) -> bool:
    """`current_forward` is in the key of the cache, since other code may replace it."""
    forward = get_original_forward(cls)
    if patch_detection.is_original_method(forward, nn.Sequential, "forward"):
        return True
    owner = patch_detection.find_forward_owner(cls)
    is_listed = any(owner is patch_detection.find_class(*name) for name in _IN_ORDER_SUBCLASSES)
    # A loop over `self` has an empty `co_names`. Another release of the class might do more.
    return is_listed and patch_detection.has_original_forward(cls) and not forward.__code__.co_names
