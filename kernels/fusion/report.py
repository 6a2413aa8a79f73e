"""The report that `fuse` returns, built from the results of `select_implementation`."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import nn

from .._base.internals import is_tf32_allowed
from ..dispatch.selection import (
    FUNCTION,
    FUSED_MLP,
    ROW_BLOCK_MLP,
    Request,
    Selection,
    get_selection,
)
from ..dispatch.thresholds import NEVER
from . import activations, convolutions, flags, module_specs, recompute
from .module_tree import ModuleLocation

Status = Literal["fused", "swapped", "left alone"]


class ReportEntry(NamedTuple):
    """The implementation that is selected for one activation in a model."""

    #: The module's path in the model.
    name: str
    #: The name of the activation's class.
    activation: str
    #: "swapped" means elukit's kernel, and "fused" that it runs together with adjacent layers.
    status: Status
    reason: str


@dataclass(frozen=True, repr=False)
class FuseReport:
    """The result of `fuse`: an iterable with one entry for each activation. It prints as a table.

    Args:
        entries: Named tuples `(name, activation, status, reason)`, in the model's order. `name` is
            the module's path, and `activation` the name of its class. `status` is "fused",
            "swapped" or "left alone". `reason` says what runs and from which size, or why not.

    >>> report = ek.fuse(torch.nn.Sequential(torch.nn.ELU(), torch.nn.ReLU()))
    >>> [(entry.name, entry.activation, entry.status) for entry in report]
    [('0', 'ELU', 'swapped'), ('1', 'ReLU', 'left alone')]
    """

    entries: tuple[ReportEntry, ...]

    def __iter__(self) -> Iterator[ReportEntry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        if not self.entries:
            return "The model holds no activation module that elukit knows."
        cells = [(entry.name or "(model)", entry.activation, entry.status) for entry in self]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join([*map(str.ljust, row, widths), entry.reason])
            for row, entry in zip(cells, self, strict=True)
        ]
        status_counts = Counter(entry.status for entry in self)
        lines.append(", ".join(f"{status_counts[s]} {s}" for s in get_args(Status)) + ".")
        if status_counts["left alone"] < len(self):
            lines.append(
                "torch's own code runs on smaller inputs, and under compile or torch.func."
            )
        return "\n".join(lines)


def describe_selection(location: ModuleLocation, model: nn.Module) -> tuple[Status, str]:
    """Return a fused activation's status and reason, on the device of the nearest parameter."""
    module = location.module
    owners = [m for m in (module, location.previous, location.parent, model) if m is not None]
    tensor = next(chain(*[owner.parameters() for owner in owners], model.buffers()), None)
    device_type = "cpu" if tensor is None or tensor.is_meta else tensor.device.type
    dtype = tensor.dtype if tensor is not None and tensor.is_floating_point() else torch.float32

    status: Status = "swapped"
    if (spec := module_specs.get_spec(type(module))) is None:
        request = _create_function_request(module, dtype, device_type)
        training = get_selection(request)
        parts = ["it is elukit's own layer already"]
    else:
        create_request = partial(activations.create_request, spec, module, dtype, device_type)
        if location.adds_convolution_bias and device_type == convolutions.DEVICE_TYPE:
            status, create_request = "fused", partial(convolutions.create_request, module, dtype)
        inference, training = _select_for_both_phases(create_request)
        parts = _describe_sizes(inference, training, "elements")
        if parts and status == "fused":
            parts.append(f"under cuDNN it adds the {type(location.previous).__name__}'s bias")
    if parts and module_specs.is_recomputable(module):
        request = recompute.create_request(
            module_specs.get_key(module),
            dtype,
            device_type,
            allows_recomputation=flags.is_recomputation_enabled(module),
            allows_tf32=is_tf32_allowed(device_type),
        )
        # Only a kernel's output is recomputed.
        if (min_numel := max(get_selection(request).min_size, training.min_size)) != NEVER:
            parts.append(f"recomputed from {min_numel:,} elements")
    if (sequence := location.linear_sequence) is not None:
        for operation in ROW_BLOCK_MLP, FUSED_MLP:
            create_request = partial(sequence.create_request, operation, dtype, device_type)
            if sequence_parts := _describe_sizes(*_select_for_both_phases(create_request), "rows"):
                status, parts = "fused", [*sequence_parts, *parts]
    return (status, "; ".join(parts)) if parts else ("left alone", training.reason)


def _select_for_both_phases(
    create_request: Callable[[bool], Request],
) -> tuple[Selection, Selection]:
    """Return the selections for inference and for training, by `create_request(requires_grad)`."""
    return get_selection(create_request(False)), get_selection(create_request(True))


def _create_function_request(module: nn.Module, dtype: torch.dtype, device_type: str) -> Request:
    """Return the request that a layer in `LAYER_SPECS` makes in training."""
    keys, has_bias = (module_specs.get_key(module),), hasattr(module, "bias")
    scalar_params: tuple[Any, ...] = (None,)  # Any tensor parameter rules out the same operators.
    if module_specs.has_only_scalar_params(module):
        scalar_params = module_specs.get_scalar_arguments(module)[1]
    elif has_bias and not isinstance(module.alpha, torch.Tensor):
        scalar_params = (module.alpha,)
    return Request(
        FUNCTION,
        keys,
        dtype,
        device_type,
        True,
        scalar_params=scalar_params,
        has_no_addends=not has_bias,
    )


def _describe_sizes(inference: Selection, training: Selection, unit: str) -> list[str]:
    """Return a description of the back end and its thresholds, or [] if it is never selected."""
    if inference.min_size == training.min_size:
        is_never = training.min_size == NEVER
        return [] if is_never else [f"{training.reason} from {training.min_size:,} {unit}"]
    if inference.min_size == NEVER:
        return [f"{training.reason} from {training.min_size:,} {unit} in training"]
    text = f"{inference.reason} from {inference.min_size:,} {unit} in inference"
    return [text if training.min_size == NEVER else f"{text}, {training.min_size:,} in training"]
