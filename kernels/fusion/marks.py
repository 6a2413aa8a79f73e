"""Detects every write to a tensor, with no pass over its data and no synchronisation.

Autograd's version counter misses a write through `.data`, NumPy or a raw kernel. Each of those
must first ask the storage for a mutable pointer, which clears a copy-on-write mark. A read that
asks for one counts as a write, which only keeps a tensor that could have been freed.
"""

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base import internals
from .._base.call import OpSpec
from ..compat.record_stream import wrap_record_stream

#: With an output's index, the key of its `Mark` in the `metadata` of its autograd node.
_MARK = "elukit.mark"


class Layout(NamedTuple):
    """The arguments of `as_strided` that locate a tensor in its storage."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset())


class Origin(NamedTuple):
    """The arguments that recompute an activation output from its pre-activation."""

    op_spec: OpSpec
    input_mark: "Mark"
    input_layout: Layout
    #: Copies of the bias, or None, and of each tensor parameter.
    broadcast_operands: tuple[Any, ...]
    #: The amounts by which `F.pad` then padded the output.
    padding: tuple[int, ...] = ()


class Mark:
    """The state of a base tensor when it was marked. It holds no reference to the tensor."""

    def __init__(self, base: Tensor, origin: Origin | None) -> None:
        self.storage_id, self.version = internals.get_storage_id(base), internals.get_version(base)
        self.layout, self.stream = Layout.from_tensor(base), get_stream(base)
        #: None for a pre-activation.
        self.origin = origin
        #: For an output, the operators that saved it. For a pre-activation, the activations of it.
        self.reader_count = 0
        #: The tensor's `SavedStorage`, once it has one.
        self.saved_storage: weakref.ref[Any] | None = None
        # An alias may outlive the tensor, and must then behave as if it had never been marked.
        references = weakref.ref(self), weakref.ref(base.untyped_storage())
        self.base_reference = weakref.ref(base, partial(_clear_unused_mark, *references))

    def is_unmodified(self, base: Tensor) -> bool:
        """Return whether `base` is the marked tensor, and nothing has written to it since."""
        return internals.is_copy_on_write(base) and self.has_same_metadata(base)

    def has_same_metadata(self, base: Tensor) -> bool:
        """Return whether `base` has the marked storage, layout and version."""
        is_same_storage = internals.get_storage_id(base) == self.storage_id
        is_same_layout = Layout.from_tensor(base) == self.layout
        return is_same_storage and is_same_layout and internals.get_version(base) == self.version


def _clear_unused_mark(mark_reference: Any, storage_reference: Any, _: Any) -> None:
    mark, storage = mark_reference(), storage_reference()
    if storage is not None and (mark is None or find_saved_storage(mark) is None):
        storage.data_ptr()


def find_saved_storage(mark: Mark) -> Any:
    """Return the mark's `SavedStorage`, or None."""
    return None if mark.saved_storage is None else mark.saved_storage()


def has_foreign_alias(base: Tensor, slot_count: int = 0) -> bool:
    """Return whether the storage has more owners than `base` and its views can account for.

    Such an owner, as from DLPack, may hold a pointer through which it writes undetected.
    `slot_count` is the number of saved tensors that are known to be `base` itself.
    """
    mark = get_mark(base)
    internal_count = 1 + (mark is not None and find_saved_storage(mark) is not None)
    max_view_count = internals.count_references(base) - slot_count
    return internals.count_storage_owners(base) > internal_count + max_view_count


def get_stream(tensor: Tensor) -> int:
    """Return the current stream of the tensor's device, or 0 on a CPU."""
    return 0 if tensor.is_cpu else internals.get_current_stream(tensor.get_device())


def get_mark(base: Tensor) -> Mark | None:
    """Return the mark of a tensor that is not a view, even if the tensor was modified since."""
    node: Any = base.grad_fn
    return None if node is None else node.metadata.get((_MARK, base.output_nr))


def track_writes(tensor: Tensor) -> bool:
    """Make the next write to the tensor's storage detectable. Return False on failure."""
    if not tensor.is_cpu:
        wrap_record_stream(_has_marked_storage)
    # NumPy keeps a pointer that it has taken, and makes the storage non-resizable.
    storage = tensor.untyped_storage()
    if not (storage.resizable() and internals.mark_copy_on_write(tensor)):
        return False
    vars(storage)["resize_"] = partial(_resize_storage, weakref.ref(storage))
    return True


def _has_marked_storage(tensor: Tensor) -> bool:
    return internals.is_base_tensor(tensor) and internals.is_copy_on_write(tensor)


def _resize_storage(storage_reference: Any, size: int) -> Any:
    """Clear the mark first: torch leaves a marked storage unusable when it resizes it."""
    storage = storage_reference()
    storage.data_ptr()
    return type(storage).resize_(storage, size)


def add_mark(base: Tensor, origin: Origin | None = None) -> Mark | None:
    """Return the mark of a tensor that is not a view, or None if it cannot have one.

    A tensor is marked only once, since a second mark would hide a write after the first.
    """
    node: Any = base.grad_fn
    # Inductor's CUDA graphs identify the memory of their outputs by its deleter.
    if node is None or internals.is_compiled_node(node):
        return None
    if (mark := get_mark(base)) is not None:
        return mark
    if not track_writes(base):
        return None
    mark = node.metadata[_MARK, base.output_nr] = Mark(base, origin)
    return mark
