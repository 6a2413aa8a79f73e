"""Traverses a model, and gives each module's path, parent and siblings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from .._base import internals
from . import convolutions, flags, linear_sequences, sequential


class ModuleLocation(NamedTuple):
    """One occurrence of a module in a model. A shared module has several."""

    module_path: str
    #: None for the model itself.
    parent: Any
    #: The parent's children, of which the module is at `child_index`.
    siblings: list[Any]
    child_index: int

    @property
    def module(self) -> Any:
        return self.siblings[self.child_index]

    @property
    def previous(self) -> Any:
        return self.siblings[self.child_index - 1] if self.child_index else None

    @property
    def can_fuse_with_layer(self) -> bool:
        """Whether the parent could run this activation together with a layer before it."""
        parent = self.parent
        if not sequential.is_in_order_container(parent) or flags.has_instance_forward(parent):
            return False
        linear_count = sum(isinstance(sibling, nn.Linear) for sibling in self.siblings)
        follows_convolution = isinstance(self.previous, convolutions.LAYER_CLASSES)
        return self.child_index > 0 and (linear_count > 1 or follows_convolution)

    @property
    def adds_convolution_bias(self) -> bool:
        """Whether this fused activation can add the bias of the convolution before it."""
        return self.can_fuse_with_layer and convolutions.is_fusable_pair(self.previous, self.module)

    @property
    def linear_sequence(self) -> linear_sequences.LinearSequence | None:
        """The `LinearSequence` that contains this fused activation, or None."""
        if not self.can_fuse_with_layer:
            return None
        start = 0
        while start < self.child_index:
            sequence = linear_sequences.match_prefix(self.siblings[start:])
            start += 1 if sequence is None else sequence.child_count
        return sequence if start > self.child_index else None


def iterate_locations(model: nn.Module) -> Iterator[ModuleLocation]:
    """Yield the location of every module in pre-order, starting with `model` itself."""
    visited_ids = set()

    def visit_location(location: ModuleLocation) -> Iterator[ModuleLocation]:
        yield location
        if id(module := location.module) not in visited_ids:
            visited_ids.add(id(module))
            slots = internals.get_child_slots(module)
            children = [*slots.values()]
            for index, key in enumerate(slots):
                if children[index] is not None:
                    module_path = f"{location.module_path}.{key}" if location.module_path else key
                    yield from visit_location(ModuleLocation(module_path, module, children, index))

    return visit_location(ModuleLocation("", None, [model], 0))
