"""The row-block MLP's autograd rule: Linear layers and their activations, one row block at a time.

A block passes through every layer while it is in cache. Autograd saves only each pre-activation z,
from which the backward pass recomputes the activation output.
"""

from collections.abc import Sequence
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._base import internals
from ..._base.call import ActivationCall, OpSpec, get_compute_dtype
from ..._base.execution_mode import EAGER
from ..._base.internals import check_version
from ...backends import allocation, matmul, plan
from ..activation import autograd, general

#: Each block's rows. A single block is None, which saves the host time of slicing.
RowBlocks = list[slice | None]


class Layer(NamedTuple):
    """A Linear layer and its activation. The last layer has none."""

    weight: Any
    bias: Any
    op_spec: OpSpec | None


def run_layers(x: Tensor, layers: Sequence[Layer], row_blocks: list[slice]) -> Tensor:
    """Return the output for a matrix x, which has the layers' dtype."""
    blocks: RowBlocks = [*row_blocks] if len(row_blocks) > 1 else [None]
    # Leading layers that require no gradient save no tensors.
    frozen_count = 0
    while frozen_count < len(layers) and not _is_grad_required(x, layers[frozen_count]):
        frozen_count += 1
    if frozen_count:
        x = _run_forward(x, layers[:frozen_count], None, blocks)
    if frozen_count < len(layers):
        weights, biases, op_specs = zip(*layers[frozen_count:], strict=True)
        x = _apply_eagerly(blocks, op_specs, x, *weights, *biases)[0]
    return x


def _is_grad_required(x: Tensor, layer: Layer) -> bool:
    return autograd.is_grad_required([t for t in (x, layer.weight, layer.bias) if t is not None])


def _allocate_matrix(template: Tensor, width: int) -> Tensor:
    return allocation.request_huge_pages(template.new_empty(template.shape[0], width))


def _get_rows(matrix: Any, block: slice | None) -> Any:
    """Return the rows of `matrix` in `block`, or `matrix` itself if either is None."""
    return matrix if block is None or matrix is None else matrix[block]


def _run_forward(
    x: Tensor, layers: Sequence[Layer], preacts: list[Tensor] | None, blocks: RowBlocks
) -> Tensor:
    """Return the output. `preacts` is None, or an empty list that receives each pre-activation."""
    output = _allocate_matrix(x, layers[-1].weight.shape[0])
    for block in blocks:
        y = _get_rows(x, block)
        for index, (weight, bias, op_spec) in enumerate(layers):
            is_last = index == len(layers) - 1
            z = output if is_last else None
            if preacts is not None and not is_last:
                # Allocate on first use, after the outputs of earlier layers have been freed.
                if index == len(preacts):
                    preacts.append(_allocate_matrix(x, weight.shape[0]))
                z = preacts[index]
            y = matmul.linear(y, weight, bias, _get_rows(z, block))
            if op_spec is not None:
                call = ActivationCall(op_spec, y, None, None, ())
                y = plan.run_forward(call, y if preacts is None or is_last else None)
    return output


class _RowBlockMLP(torch.autograd.Function):
    """Takes the row blocks, the `OpSpec`s, x, each weight and each bias.

    Returns the output, then each pre-activation. As outputs, the pre-activations propagate a second
    derivative to the weights without repeating a matmul.
    """

    @staticmethod
    def forward(ctx: Any, blocks: RowBlocks, op_specs: Any, x: Tensor, *parameters: Any) -> Any:
        weights, biases = parameters[: len(op_specs)], parameters[len(op_specs) :]
        layers = [*map(Layer, weights, biases, op_specs)]
        preacts: list[Tensor] = []
        output = _run_forward(x, layers, preacts, blocks)
        ctx.blocks, ctx.op_specs = blocks, op_specs
        ctx.is_tensor_flags = [False, False, True, *(tensor is not None for tensor in parameters)]
        ctx.set_materialize_grads(False)
        # As in torch's Linear, x and the first weight are each saved only for the other's gradient.
        saved_x = x if weights[0].requires_grad else None
        inputs = saved_x, weights[0] if x.requires_grad else None, *weights[1:]
        ctx.save_for_backward(*inputs, *preacts)
        ctx.versions = [None if t is None else internals.get_version(t) for t in inputs]
        ctx.unchecked_indices = set()
        return output, *preacts

    @staticmethod
    @internals.skip_dynamo_frame
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        defined_grads = [grad for grad in grads if grad is not None]
        if not defined_grads:
            return (None,) * len(ctx.needs_input_grad)
        can_reuse_buffers = (
            not torch.is_grad_enabled() and internals.get_execution_mode(defined_grads) == EAGER
        )
        accumulator = _GradientAccumulator(ctx, defined_grads[0], can_reuse_buffers)
        with torch.autocast(defined_grads[0].device.type, enabled=False):
            for block in ctx.blocks if can_reuse_buffers else [None]:
                accumulator.accumulate_block(block, [_get_rows(grad, block) for grad in grads])
        parameter_grads = *accumulator.weight_grads, *accumulator.bias_grads
        return None, None, accumulator.input_grad, *parameter_grads


_apply_eagerly = internals.get_eager_apply(_RowBlockMLP)


def _unpack_saved_tensors(ctx: Any, lowest_layer: int) -> tuple[Any, ...]:
    """Return `ctx.saved_tensors`, and check their versions only from `lowest_layer` up.

    With separate layers this pass would not reach the lower ones, so their tensors may be modified.
    """
    # x and the first weight come first, then one weight per layer.
    unneeded_count = lowest_layer + 1 if lowest_layer else 0
    if unneeded_count and not torch.compiler.is_compiling():
        for index, slot in enumerate(internals.get_function_slots(ctx)[:unneeded_count]):
            if slot is not None and slot.unpack_hook is None and slot.data is not None:
                # Autograd does not check the version of a saved tensor that has hooks.
                slot.register_hooks(Tensor.detach, lambda tensor: tensor)
                ctx.unchecked_indices.add(index)
    saved: tuple[Any, ...] = ctx.saved_tensors
    for index in ctx.unchecked_indices:
        if index >= unneeded_count:
            check_version(saved[index], ctx.versions[index])
    return saved


class _GradientAccumulator:
    """Accumulates the gradients of one backward pass. Each list has one item per layer.

    `can_reuse_buffers` holds only if grad mode is off and no transform or dispatch mode is active.
    Otherwise all rows form one block, in differentiable out-of-place operators.
    """

    def __init__(self, ctx: Any, grad: Tensor, can_reuse_buffers: bool) -> None:
        self.op_specs, self.can_reuse_buffers = ctx.op_specs, can_reuse_buffers
        depth = len(ctx.op_specs)
        self.is_single_block = len(ctx.blocks) == 1
        needs_x_grad, *needs_grad = internals.get_needs_input_grad(ctx, ctx.is_tensor_flags)[2:]
        self.needs_x_grad = needs_x_grad
        self.needs_weight_grad, self.needs_bias_grad = needs_grad[:depth], needs_grad[depth:]
        needs_layer_grad = [*map(or_, self.needs_weight_grad, self.needs_bias_grad)]
        #: The first layer that this pass must reach.
        self.lowest_layer = 0 if needs_x_grad else [*needs_layer_grad, True].index(True)
        self.x, *saved = _unpack_saved_tensors(ctx, self.lowest_layer)
        self.weights, self.preacts = saved[:depth], saved[depth:]
        self.last_block = ctx.blocks[-1]
        if can_reuse_buffers:  # Unless the graph is retained, `preacts` is then the only owner.
            internals.release_saved_tensors(ctx)
        #: A zero bias makes the kernel reduce the bias gradient. z already includes the real bias.
        self.zero_biases: list[Any] = [None] * depth
        if any(self.needs_bias_grad[:-1]):
            widths = [z.shape[1] for z in self.preacts]
            zeros = grad.new_zeros(max(widths), dtype=get_compute_dtype(grad.dtype))
            self.zero_biases = [zeros[:width] for width in widths]
        self.input_grad: Tensor | None = None
        if needs_x_grad and can_reuse_buffers:
            self.input_grad = _allocate_matrix(grad, self.weights[0].shape[1])
        self.weight_grads: list[Any] = [None] * depth
        self.bias_grads: list[Any] = [None] * depth

    def accumulate_block(self, block: slice | None, grads: list[Any]) -> None:
        """Backpropagate one block. `grads` has the output's gradient, then each z's."""
        dy, preact_grads = grads[0], [*grads[1:], None]  # The last layer's z is the output.
        for index in reversed(range(self.lowest_layer, len(self.op_specs))):
            dz = self._compute_preact_grad(index, block, dy, preact_grads[index])
            dy = None  # Free the buffer before the next allocation.
            if self.can_reuse_buffers and block is self.last_block and index < len(self.preacts):
                self.preacts[index] = None
            if dz is None:
                continue
            if self.needs_weight_grad[index]:
                self._accumulate_weight_grad(index, dz, self._recompute_input(index, block))
            if index == self.lowest_layer and not self.needs_x_grad:
                break
            if self.can_reuse_buffers:
                output = None if index else _get_rows(self.input_grad, block)
                dy = matmul.linear(dz, self.weights[index].t(), None, output)
            else:
                dy = dz.mm(self.weights[index])
        if not self.can_reuse_buffers:
            self.input_grad = dy

    def _compute_preact_grad(
        self, index: int, block: slice | None, dy: Any, external_grad: Tensor | None
    ) -> Any:
        """Return the gradient of a layer's z, and accumulate the gradient of its bias.

        `external_grad` is the gradient of z as an output, which exists only in a double backward.
        """
        dz, block_sum, op_spec = dy, None, self.op_specs[index]
        if dy is not None and op_spec is not None:
            reductions = (self.needs_bias_grad[index] and external_grad is None,)
            bias = self.zero_biases[index] if reductions[0] else None
            call = ActivationCall(op_spec, _get_rows(self.preacts[index], block), None, bias, ())
            if self.can_reuse_buffers:
                dz, block_sum = plan.run_backward(call, dy, reductions, dy)
            else:
                dz, block_sum = autograd.compute_gradients(call, dy, reductions)
        if external_grad is not None:
            dz = external_grad if dz is None else dz + external_grad
        if dz is not None and self.needs_bias_grad[index]:
            if block_sum is None:
                block_sum = dz.sum(0, dtype=get_compute_dtype(dz.dtype))
            partial_sum = self.bias_grads[index]
            self.bias_grads[index] = block_sum if partial_sum is None else partial_sum + block_sum
        return dz

    def _recompute_input(self, index: int, block: slice | None) -> Tensor:
        """Return a layer's input, which is recomputed unless it is x."""
        if not index:
            return _get_rows(self.x, block)
        preact = _get_rows(self.preacts[index - 1], block)
        call = ActivationCall(self.op_specs[index - 1], preact, None, None, ())
        if self.can_reuse_buffers:
            return plan.run_forward(call)
        return general.run_call(call.replace_spec(backend=""))

    def _accumulate_weight_grad(self, index: int, dz: Tensor, y: Tensor) -> None:
        if not self.can_reuse_buffers:
            self.weight_grads[index] = dz.t().mm(y)
        elif self.is_single_block:
            self.weight_grads[index] = matmul.multiply_transposed(dz, y)
        else:
            partial_sum = self.weight_grads[index]
            self.weight_grads[index] = matmul.accumulate_weight_gradient(dz, y, partial_sum)
