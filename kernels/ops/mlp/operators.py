"""The fused MLP as registered operators, which is how a compiler or a dispatch mode sees it."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from elukit._definition import ACTIVATIONS

from ...backends.gpu.mlp.spec import ForwardResult, GradientMask, MLPSpec
from ..library import library
from . import execution

#: The results of `flatten_spec`. `keys` joins the key of each layer's activation with commas.
_SPEC = (
    "int[] widths, str keys, float[] scalar_params, bool[] has_bias, ScalarType dtype, "
    "ScalarType input_dtype, ScalarType parameter_dtype, bool allows_tf32, int first_saved_layer, "
    "bool stages_input, bool is_forced"
)
for _schema in (
    f"mlp(Tensor x, Tensor[] parameters, {_SPEC}) -> Tensor",  # `autograd` implements this one.
    f"mlp_forward(Tensor x, Tensor[] parameters, {_SPEC}) -> Tensor[]",
    "mlp_backward(Tensor output_grad, Tensor packed, Tensor? preacts, Tensor layer_input, "
    f"bool needs_input, bool[] needs_weights, bool[] needs_biases, {_SPEC}) -> Tensor[]",
):
    library.define(_schema, tags=torch.Tag.pt2_compliant_tag)


def flatten_spec(spec: MLPSpec) -> tuple[Any, ...]:
    """Return `spec` as arguments of an operator."""
    widths, activations, *fields = spec
    keys = ",".join(["" if activation is None else activation[0] for activation in activations])
    scalar_params = [value for a in activations if a is not None for value in a[1]]
    return widths, keys, scalar_params, *fields


def unflatten_spec(*arguments: Any) -> MLPSpec:
    """Undo `flatten_spec`."""
    widths, keys, scalar_params, has_bias, *fields = arguments
    values = iter(scalar_params)
    activations = [
        (key, tuple(islice(values, len(ACTIVATIONS[key].parameters)))) if key else None
        for key in keys.split(",")
    ]
    return MLPSpec(tuple(widths), tuple(activations), tuple(has_bias), *fields)


def call_forward(spec: MLPSpec, x: Tensor, parameters: Sequence[Tensor]) -> ForwardResult:
    """Return the result of `execution.run_forward`, through the dispatcher."""
    results = torch.ops.elukit.mlp_forward.default(x, parameters, *flatten_spec(spec))
    preacts = results[2] if spec.preact_width else None
    return ForwardResult(*results[:2], preacts, results[-1] if spec.stages_input else None)  # type: ignore[call-arg]


def call_backward(spec: MLPSpec, mask: GradientMask, *tensors: Any) -> list[Tensor]:
    """Return the result of `execution.run_backward`, through the dispatcher."""
    results: list[Tensor] = torch.ops.elukit.mlp_backward.default(
        *tensors, *mask, *flatten_spec(spec)
    )
    return results


def _run_forward(x: Tensor, parameters: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    results = execution.run_forward(unflatten_spec(*arguments), x, parameters)
    return [tensor for tensor in results if tensor is not None]


def _fake_forward(x: Tensor, parameters: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    results = unflatten_spec(*arguments).allocate_results(x)
    return [tensor for tensor in results if tensor is not None]


def _unflatten_backward(arguments: Sequence[Any]) -> tuple[MLPSpec, GradientMask]:
    needs_input, needs_weights, needs_biases, *spec_arguments = arguments[4:]
    mask = GradientMask(needs_input, tuple(needs_weights), tuple(needs_biases))
    return unflatten_spec(*spec_arguments), mask


def _run_backward(*arguments: Any) -> list[Tensor]:
    return execution.run_backward(*_unflatten_backward(arguments), *arguments[:4])


def _fake_backward(*arguments: Any) -> list[Tensor]:
    spec, mask = _unflatten_backward(arguments)
    return spec.allocate_gradients(mask, arguments[0])


for _name, _real, _fake in (
    ("mlp_forward", _run_forward, _fake_forward),
    ("mlp_backward", _run_backward, _fake_backward),
):
    library.impl(_name, _real, "CPU")  # Triton's interpreter takes CPU tensors.
    library.impl(_name, _real, "CUDA")
    torch.library.register_fake(f"elukit::{_name}", _fake, lib=library)
