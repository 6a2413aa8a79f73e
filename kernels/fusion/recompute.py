"""Recomputes an activation output y in the backward pass, so that only its input z is kept.

The activation saves z, and each consumer of y saves y. Both get a `Mark`. The next fused
activation traverses the autograd graph, and moves each saved y and z into a `SavedStorage`, which
frees y. That needs no knowledge of the model, and changes no other saved tensor.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._base import internals
from .._base.call import OpSpec
from .._base.forced_backend import forced
from ..backends import allocation, plan
from ..dispatch import selection
from ..dispatch.selection import Request
from ..ops.activation import autograd
from . import marks, padding
from .marks import Layout, Mark, Origin, find_saved_storage
from .saved_storage import SavedStorage, create_call, create_placeholder_hook, retry_shared_storages

#: Keys of a node's `metadata`: an activation's `Origin`, and the traversal that visited the node.
_ORIGIN, _VISITOR = "elukit.origin", "elukit.visitor"
#: Each operator that saved y recomputes it separately, so y is kept if more than this many did.
_MAX_READER_COUNT = 2
#: A traversal visits at most one node for this many elements of z, which bounds its time.
_ELEMENTS_PER_NODE, _MIN_NODE_COUNT = 2048, 128
_INTEGER_DTYPES = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def create_request(key: str, dtype: torch.dtype, device_type: str, **fields: Any) -> Request:
    """Return the request to recompute the output of the activation `key`."""
    return Request(selection.RECOMPUTATION, (key,), dtype, device_type, True, **fields)


def call_with_recomputation(activate: Callable[[Tensor], Any], x: Tensor, key: str) -> Any:
    """Return `activate(x)`, such that autograd keeps one tensor for it rather than two.

    `key` names the activation. Under torch.compile, `activate` must have no side effect.
    """
    if type(x) is not Tensor or not (x.requires_grad and torch.is_grad_enabled()):
        return activate(x)
    device_type = internals.get_device_type(x)
    if torch.compiler.is_dynamo_compiling():
        request = create_request(key, x.dtype, device_type, mode=internals.get_execution_mode([x]))
        selected = selection.get_selection(request)
        if internals.has_static_numel(x, selected.min_size) and internals.can_trace_checkpoint():
            return checkpoint(activate, x, use_reentrant=False)
        return activate(x)
    if not internals.is_untraced():
        return activate(x)
    allows_tf32 = internals.is_tf32_allowed(device_type)
    request = create_request(
        key, x.dtype, device_type, forced_backend=forced.name, allows_tf32=allows_tf32
    )
    if x.numel() < selection.get_selection(request).min_size or not _can_replace_saved_tensors(x):
        return activate(x)
    # A GPU runs the kernel during the traversal. A CPU reuses the memory that the traversal frees.
    if x.is_cpu:
        _replace_saved_tensors(x)
    base = internals.get_base(x)
    mark, can_mark = marks.get_mark(base), not marks.has_foreign_alias(base)
    was_marked = mark is not None and mark.is_unmodified(base)
    with allocation.pad_outputs(allocation.FORWARD_PADDING):
        y = activate(x)
    op_spec = autograd.get_op_spec(y.grad_fn) if type(y) is Tensor else None
    if was_marked and op_spec is not None and not op_spec.inplace:
        marks.track_writes(base)  # The launch asked for a mutable pointer, but only read.
    if not x.is_cpu:
        _replace_saved_tensors(x)
    if can_mark and op_spec is not None:
        _mark_activation(y, op_spec)
    return y


def release_outputs(x: Tensor) -> None:
    """Free the activation outputs that are saved in the autograd graph of x."""
    if autograd.is_grad_required([x]) and _can_replace_saved_tensors(x):
        _replace_saved_tensors(x)


def _can_replace_saved_tensors(x: Tensor) -> bool:
    """Return whether nothing else observes or hooks the saved tensors of an operation on x."""
    return (
        internals.get_dynamo_callback() is None
        and internals.can_bypass_dispatcher([x])
        and not (internals.has_saved_tensor_hooks() or internals.has_function_modes())
    )


def _mark_activation(y: Tensor, op_spec: OpSpec) -> None:
    """Mark y and its pre-activation, if a kernel can recompute y."""
    node: Any = y.grad_fn
    if op_spec.saves_output or op_spec.backend == "torch" or not y.numel():
        return
    z, residual, *broadcast_operands = node.saved_tensors
    input_mark = None if residual is not None else marks.add_mark(internals.get_base(z))
    # An input with an origin is another activation's output, which may be freed itself.
    if input_mark is None or input_mark.origin is not None:
        return
    input_mark.reader_count += 1
    # FSDP frees the bias and the parameters after the call, so these are copies.
    copies = tuple(
        [None if operand is None else operand.detach().clone() for operand in broadcast_operands]
    )
    origin = node.metadata[_ORIGIN] = Origin(op_spec, input_mark, Layout.from_tensor(z), copies)
    marks.add_mark(y, origin)


def _replace_saved_tensors(x: Tensor) -> None:
    """Move each marked tensor that is saved in the autograd graph of x into its `SavedStorage`."""
    retry_shared_storages()
    # The keys keep the tensors alive until the end, so that they outlive their saved views.
    inputs: dict[Tensor, list[Any]] = {}
    outputs: dict[Tensor, list[Any]] = {}
    for node in _traverse_new_nodes(x):
        for slot in internals.list_saved_slots(node):
            base = internals.get_base(saved := slot.data)
            mark = marks.get_mark(base)
            if mark is None and internals.get_padding(base.grad_fn) is None:
                continue
            if not (_is_strided_view(saved, base) and _has_saved_version(node, base, mark)):
                continue
            if internals.get_padding(node) is not None:  # A pad saves its input only for the shape.
                slot.register_hooks(_discard_tensor, create_placeholder_hook(saved))
            else:
                is_input = mark is not None and mark.origin is None
                (inputs if is_input else outputs).setdefault(base, []).append(slot)
    for base, slots in inputs.items():
        if (mark := marks.get_mark(base)) is not None and mark.has_same_metadata(base):
            _hook_slots(slots, base, mark)
    for base, slots in outputs.items():
        if (mark := _verify_output(base, slots)) is not None:
            _replace_output(slots, base, mark)


def _verify_output(base: Tensor, slots: list[Any]) -> Mark | None:
    """Return the mark of `base` if it is an activation's output, padded or not, and unmodified."""
    mark = marks.get_mark(base)
    node: Any = base.grad_fn
    activation = node if internals.get_padding(node) is None else node.next_functions[0][0]
    origin = None if activation is None else activation.metadata.get(_ORIGIN)
    source = None if origin is None else find_saved_storage(origin.input_mark)
    if origin is None or source is None or source.tensor is None:
        return None
    if mark is not None and mark.is_unmodified(base) and source.mark.is_unmodified(source.tensor):
        return mark
    # A pad's result has no mark yet, and some operators ask for a mutable pointer only to read.
    # A comparison covers both, but on a GPU its result could not be read without synchronising.
    if base.is_cuda:
        return None
    if mark is not None and (mark.saved_storage or not mark.has_same_metadata(base)):
        return None
    if marks.has_foreign_alias(base, sum(slot.data is base for slot in slots)):
        return None
    return _mark_by_comparison(
        base, source, origin._replace(padding=internals.get_padding(node) or ())
    )


def _replace_output(slots: list[Any], base: Tensor, mark: Mark) -> None:
    assert mark.origin is not None
    mark.reader_count += len(slots)
    source = find_saved_storage(mark.origin.input_mark)
    if source is None or mark.reader_count > _MAX_READER_COUNT:
        return
    # The readers all precede the current operation, so they are ordered before a reuse of y's
    # memory only if it was allocated on the current stream.
    if mark.stream != marks.get_stream(base):
        return
    # Each reader recomputes all of y, so y is kept if one saved at most half of it.
    if all(2 * slot.data.numel() > base.numel() for slot in slots):
        saved_storage = _hook_slots(slots, base, mark)
        if saved_storage.source is None:
            saved_storage.link_source(source)


def _hook_slots(slots: list[Any], base: Tensor, mark: Mark) -> SavedStorage:
    saved_storage = find_saved_storage(mark) or SavedStorage(base, mark)
    for slot in slots:
        slot.register_hooks(_discard_tensor, saved_storage.create_unpack_hook(slot.data))
    return saved_storage


def _discard_tensor(_: Tensor) -> None:
    return None


def _traverse_new_nodes(x: Tensor) -> Iterator[Any]:
    """Yield the unvisited nodes of the autograd graph of x, breadth first."""
    queue = deque([x.grad_fn])
    remaining_node_count = max(x.numel() // _ELEMENTS_PER_NODE, _MIN_NODE_COUNT)
    visitor = object()
    while queue and remaining_node_count:
        node: Any = queue.popleft()
        if node is None or _VISITOR in (metadata := node.metadata):
            continue
        # `setdefault` gives each node to one traversal, even among threads that share a graph.
        if (edges := node.next_functions) and metadata.setdefault(_VISITOR, visitor) is visitor:
            remaining_node_count -= 1
            queue += [input_node for input_node, _ in edges]
            yield node


def _is_strided_view(saved: Tensor, base: Tensor) -> bool:
    """Return whether `as_strided` on `base` reproduces `saved`, with no attribute lost."""
    if saved is base:
        return internals.can_bypass_dispatcher([base]) and not vars(base)
    return (
        internals.can_bypass_dispatcher([saved, base])
        and saved.dtype == base.dtype
        and saved.untyped_storage() is base.untyped_storage()
        and not vars(saved)
    )


def _has_saved_version(node: Any, base: Tensor, mark: Mark | None) -> bool:
    """Return False if `node` may have saved `base` before a write, and must raise for that."""
    if (version := internals.get_version(base)) == 0:
        return True
    origin = node.metadata.get(_ORIGIN)
    is_activation_input = origin is not None and origin.input_mark is mark
    if is_activation_input and mark is not None:
        return version == mark.version
    # A pad's result has no mark to hold its version, so it must never have been written to.
    return mark is not None and internals.can_unpack_saved_tensors(node)


def _mark_by_comparison(output: Tensor, source: SavedStorage, origin: Origin) -> Mark | None:
    """Mark `output` and its pre-activation again, if recomputing gives the same bits."""
    assert source.tensor is not None
    was_marked = source.mark.is_unmodified(source.tensor)
    # A new mark would hide a write from any other activation of this input.
    if source.mark.reader_count > 1 and not was_marked:
        return None
    recomputation = create_call(origin, source.tensor)
    if not padding.has_padded_layout(output, recomputation.x, origin.padding):
        return None
    y = plan.run_forward(recomputation)
    if was_marked:  # The launch asks for a mutable pointer, although it only reads.
        marks.track_writes(source.tensor)
    interior = padding.split_padded(output.detach(), origin.padding)[0]
    expected, actual = (tensor.view(_INTEGER_DTYPES[y.itemsize]) for tensor in (y, interior))
    # These two vectorised passes are faster than `torch.equal`.
    if expected.bitwise_xor_(actual).as_strided((y.numel(),), (1,)).view(torch.uint8).amax():
        return None
    is_tracked = marks.track_writes(source.tensor) and marks.track_writes(output)
    return marks.add_mark(output, origin) if is_tracked else None
