"""Holds a marked tensor for autograd, and frees an activation's output once that is safe.

An output y is freed only when neither y nor its pre-activation z has been written to, and no tensor
outside this module refers to the memory of either. No later write is then possible, so recomputing
y gives what the baseline would have read. Until then the backward pass reads y itself.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base import internals
from .._base.call import ActivationCall
from ..backends import allocation, plan
from ..ops.activation import operators
from . import marks, padding
from .marks import Layout, Mark, Origin

#: Autograd calls this to unpack a saved tensor. The argument is the pack hook's result, None.
UnpackHook = Callable[[None], Tensor]


class SavedStorage:
    """The memory of one marked tensor. Only the unpack hooks of autograd keep this alive."""

    def __init__(self, base: Tensor, mark: Mark) -> None:
        self.mark, self.layout = mark, mark.layout
        #: An alias, so that `base` itself is destroyed with the program's last reference to it.
        self.tensor: Tensor | None = base.detach()
        #: The memory is unmodified, and only `tensor` refers to it.
        self.is_exclusive = False
        #: For an output: its pre-activation, and a copy of each border that padding added.
        self.source: SavedStorage | None = None
        self.borders: list[Tensor] = []
        #: For a pre-activation: the outputs that can be recomputed from it.
        self.dependents: list[weakref.ref[SavedStorage]] = []
        #: The last recomputed storage, which a graph for higher derivatives may still hold.
        self.last_result: tuple[int, Callable[[], Any]] = (0, lambda: None)
        #: The last view is being destroyed, which destroys the marked tensor with it.
        self.is_destroyed_by_view = False
        #: The program replaced the marked tensor's `.data`, and then dropped the tensor.
        self.was_replaced = False
        self.base_reference = weakref.ref(base, partial(_handle_destruction, weakref.ref(self)))
        mark.saved_storage = weakref.ref(self)

    def link_source(self, source: "SavedStorage") -> None:
        """Record `source` as the pre-activation from which this output is recomputed."""
        assert self.tensor is not None and self.mark.origin is not None
        # A copy of the borders serves every mode of padding, and any constant.
        borders = padding.split_padded(self.tensor, self.mark.origin.padding)[1:]
        self.source, self.borders = source, [border.clone() for border in borders]
        source.dependents.append(weakref.ref(self))

    def __del__(self) -> None:
        if self.tensor is not None:  # The program may still use the memory, so clear its mark.
            self.tensor.untyped_storage().data_ptr()

    def update_exclusivity(self, max_owner_count: int) -> None:
        """Set `is_exclusive`, and free each output that is exclusive along with its source.

        The marked tensor and its views must be unreachable.
        """
        if self.tensor is None or not self.mark.is_unmodified(self.tensor):
            _shared_storages.pop(id(self), None)
        elif internals.count_storage_owners(self.tensor) > max_owner_count:
            _shared_storages[id(self)] = self
        else:
            _shared_storages.pop(id(self), None)
            self.is_exclusive = True
            for saved in (self, *[dependent() for dependent in self.dependents]):
                if saved and saved.is_exclusive and saved.source and saved.source.is_exclusive:
                    saved.tensor = None

    def create_unpack_hook(self, saved: Tensor) -> UnpackHook:
        """Return the unpack hook for `saved`, which is the marked tensor or a view."""
        layout, is_view = Layout.from_tensor(saved), internals.get_base(saved) is not saved
        callback = partial(_handle_view_destruction, weakref.ref(self)) if is_view else None
        saved_reference = weakref.ref(saved, callback)

        @internals.skip_dynamo_frame
        def unpack(_: None) -> Tensor:
            base_values = self.tensor
            if self.was_replaced and not is_view:
                raise RuntimeError(
                    f"elukit: the .data of a saved tensor of shape {tuple(layout.shape)} was "
                    "replaced, and the new data has been freed. Keep a reference to the tensor "
                    "until the backward pass, or call fuse with recompute=False."
                )
            if torch.compiler.is_dynamo_compiling():  # Compiled autograd traces this.
                if base_values is None:
                    arguments = self._create_call().flatten()
                    base_values = self._restore_layout(torch.ops.elukit.forward.default(*arguments))
            elif base_values is None:
                base_values = self._recompute()
            else:
                internals.check_version(base_values, self.mark.version)
                if (original := saved_reference()) is not None:  # Its `.data` may be replaced.
                    return original.detach()
            return base_values if layout == self.layout else base_values.as_strided(*layout)

        return unpack

    def _create_call(self) -> ActivationCall:
        origin, source = self.mark.origin, self.source
        assert origin is not None and source is not None and source.tensor is not None
        return create_call(origin, source.tensor)

    def _recompute(self) -> Tensor:
        call = self._create_call()
        assert self.source is not None
        internals.check_version(call.x, self.source.mark.version)
        if not internals.can_bypass_dispatcher([call.x]):
            return self._restore_layout(operators.call_forward(call))
        stream, (last_stream, last_storage) = marks.get_stream(call.x), self.last_result
        if stream == last_stream and (storage := last_storage()) is not None:
            return call.x.new_empty(0).set_(storage, 0, self.layout.shape, self.layout.strides)
        with allocation.pad_outputs(allocation.BACKWARD_PADDING):
            base_values = self._restore_layout(plan.run_forward(call))
        self.last_result = stream, weakref.ref(base_values.untyped_storage())
        return base_values

    def _restore_layout(self, y: Tensor) -> Tensor:
        shape, strides, _ = self.layout
        if (y.shape, y.stride()) == (shape, strides):
            return y
        base_values = y.new_empty_strided(shape, strides)
        if internals.get_execution_mode([base_values]) == internals.EAGER:
            allocation.request_huge_pages(base_values)
        assert self.mark.origin is not None
        parts = padding.split_padded(base_values, self.mark.origin.padding)
        for part, values in zip(parts, [y, *self.borders], strict=True):
            part.copy_(values)
        return base_values


#: The storages whose marked tensor is destroyed, but which had another owner when last checked.
_shared_storages: weakref.WeakValueDictionary[int, SavedStorage] = weakref.WeakValueDictionary()


def _handle_view_destruction(reference: "weakref.ref[SavedStorage]", _: Any) -> None:
    if (saved := reference()) is not None:
        saved.is_destroyed_by_view = internals.has_one_owner(saved.base_reference)


def _handle_destruction(reference: "weakref.ref[SavedStorage]", _: Any) -> None:
    if (saved := reference()) is None or saved.tensor is None:
        return
    # The tensors that are being destroyed still count, unless they have moved to another storage.
    owner_count = 2 + saved.is_destroyed_by_view
    saved.was_replaced = internals.count_storage_owners(saved.tensor) < owner_count
    saved.update_exclusivity(owner_count)


def retry_shared_storages() -> None:
    """Free each output in `_shared_storages` whose other owners have been destroyed since."""
    for reference in _shared_storages.valuerefs():
        if (saved := reference()) is not None:
            saved.update_exclusivity(1)


def create_call(origin: Origin, input_base: Tensor) -> ActivationCall:
    """Return the call that computes the output, given an alias of its pre-activation's base."""
    bias, *tensor_params = origin.broadcast_operands
    z = input_base.as_strided(*origin.input_layout)
    return ActivationCall(origin.op_spec, z, None, bias, tuple(tensor_params))


def create_placeholder_hook(saved: Tensor) -> UnpackHook:
    """Return the unpack hook for a saved tensor whose values are never read."""
    shape, strides, _ = Layout.from_tensor(saved)
    dtype, device = saved.dtype, saved.device
    return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device)
