"""The fused MLP's autograd rule, for eager and compiled calls."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..._base import internals
from ..._base.execution_mode import COMPILED, EAGER, ExecutionMode
from ...backends.gpu.mlp.spec import GradientMask, MLPSpec
from ...dispatch import selection
from ..library import library
from . import decomposition, execution, operators


def call_eagerly(spec: MLPSpec, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Return the MLP's output. `parameters` is each weight, then each bias that is present."""
    if not spec.is_training:
        return execution.run_forward(spec, x, parameters).output
    output: Tensor = _apply_eagerly(EAGER, spec, x, *parameters)[0]
    return output


def call_compiled(spec: MLPSpec, x: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Record one operator in Dynamo's graph. AOTAutograd traces the Function behind it."""
    output: Tensor = torch.ops.elukit.mlp.default(x, parameters, *operators.flatten_spec(spec))
    return output


class _FusedMLP(torch.autograd.Function):
    """Takes the mode, the spec, x and the parameters, and returns a tuple with the output.

    A staged copy of an x that requires a gradient is a second output. A second derivative then
    reaches x through it, and x itself need not be saved.
    """

    @staticmethod
    def forward(
        ctx: Any, mode: ExecutionMode, spec: MLPSpec, x: Tensor, *parameters: Tensor
    ) -> Any:
        run_forward = execution.run_forward if mode == EAGER else operators.call_forward
        output, packed, preacts, staged_input = run_forward(spec, x, parameters)
        # The parameters give only their autograd edges. `packed` holds their values.
        ctx.mode, ctx.spec, ctx.parameters = mode, spec, parameters
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(packed, preacts, staged_input if spec.stages_input else x)
        return (output, staged_input) if spec.stages_input and x.requires_grad else (output,)

    @staticmethod
    @internals.skip_dynamo_frame
    def backward(ctx: Any, output_grad: Any, staged_grad: Any = None) -> tuple[Any, ...]:
        spec = ctx.spec
        is_tensor_flags = [False, False, *[True] * (len(ctx.needs_input_grad) - 2)]
        needs_grad = internals.get_needs_input_grad(ctx, is_tensor_flags)
        gradients: list[Any] = [None] * len(needs_grad)
        if output_grad is not None and any(needs_grad):
            results = iter(_compute_gradients(ctx, _create_mask(spec, needs_grad[2:]), output_grad))
            gradients = [next(results) if is_needed else None for is_needed in needs_grad]
        if staged_grad is not None and needs_grad[2]:
            term = staged_grad[..., : spec.widths[0]].to(spec.input_dtype)
            gradients[2] = term if gradients[2] is None else gradients[2] + term
        if not internals.is_graph_retained(ctx):
            ctx.parameters = ()  # Computed weights would otherwise live as long as the loss.
        return tuple(gradients)


_apply_eagerly = internals.get_eager_apply(_FusedMLP)


def _create_mask(spec: MLPSpec, needs_grad: Sequence[bool]) -> GradientMask:
    """`needs_grad` has a flag for x, for each weight, and for each bias that is present."""
    bias_flags = iter(needs_grad[1 + spec.depth :])
    biases = tuple([has_bias and next(bias_flags) for has_bias in spec.has_bias])
    return GradientMask(needs_grad[0], tuple(needs_grad[1 : 1 + spec.depth]), biases)


def _compute_gradients(ctx: Any, mask: GradientMask, output_grad: Tensor) -> list[Tensor]:
    spec, (packed, preacts, layer_input) = ctx.spec, ctx.saved_tensors
    mode = COMPILED if ctx.mode == COMPILED else internals.get_execution_mode([output_grad])
    if mode in (EAGER, COMPILED) and not torch.is_grad_enabled():
        run_backward = execution.run_backward if mode == EAGER else operators.call_backward
        return run_backward(spec, mask, output_grad, packed, preacts, layer_input)

    weights, biases = decomposition.unpack_parameters(spec, packed)
    if torch.is_grad_enabled():
        selection.record_double_backward(spec.widths)
        weights = [*map(_WithGradientEdge.apply, weights, ctx.parameters)]
        bias_layers = compress(range(spec.depth), spec.has_bias)
        for layer, bias in zip(bias_layers, ctx.parameters[spec.depth :], strict=True):
            biases[layer] = _WithGradientEdge.apply(biases[layer], bias)
    return decomposition.compute_gradients(spec, mask, output_grad, layer_input, weights, biases)


class _WithGradientEdge(torch.autograd.Function):
    """Returns the saved value of a parameter, and passes its gradient on to that parameter."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, parameter: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


def _apply_compiled(x: Tensor, parameters: Sequence[Tensor], *spec_arguments: Any) -> Any:
    return _apply_eagerly(COMPILED, operators.unflatten_spec(*spec_arguments), x, *parameters)[0]


library.impl("mlp", _apply_compiled, "CompositeImplicitAutograd")
