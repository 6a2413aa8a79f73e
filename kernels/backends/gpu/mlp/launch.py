"""Launches the fused MLP's kernels: two in the forward pass, and up to four in the backward one."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from elukit._formula import get_formula

from ...._base.call import DTYPE_NAMES
from ... import programs
from ...availability import KernelUnavailableError
from .. import codegen
from ..launcher import INTERPRETED, CompiledLauncher, check_device, get_variants
from . import config, layout
from .backward import elukit_mlp_backward
from .config import Device, MatmulConfig
from .forward import elukit_mlp_forward, elukit_mlp_pack
from .layout import DeviceFunction
from .parameter_gradients import elukit_mlp_parameter_gradients
from .spec import ForwardResult, GradientMask, MLPSpec

#: The backward pass takes more rows than this in two chunks, which halves the gradient buffer.
MAX_SINGLE_CHUNK_ROWS = 1024
#: A split of the weight gradients has at least this many rows, which bounds the partial sums.
MIN_SPLIT_ROWS = 1024
#: The first derivative, for `build_kernel_programs`: from z, of order 0, with no reduction.
_DERIVATIVE = (False, 0, (False,))


class _Kernel:
    """A kernel with its compile-time arguments, and its compiled variants for any scalar values."""

    def __init__(
        self, kernel: Any, kernel_layout: Hashable, tiles: MatmulConfig, *key: Any
    ) -> None:
        self.kernel, self.constants, self.options = kernel, (kernel_layout, tiles), tiles.options
        self.variants = get_variants(kernel.__name__, kernel_layout, tiles, *key)

    def bind(self, program_count: int, *arguments: Any) -> CompiledLauncher:
        arguments += self.constants
        return CompiledLauncher(self.kernel, program_count, self.options, arguments, self.variants)


class LaunchPlan:
    """The launches of one MLP on one device, for any row count."""

    def __init__(self, spec: MLPSpec, device_index: int) -> None:
        check_device(torch.empty(0, device="cpu" if device_index < 0 else device_index))
        self.spec, self.device_index, self.device = spec, device_index, get_device(device_index)
        self.config = config.get_config(spec.dtype, spec.allows_tf32, self.device)
        self.dtypes = spec.dtype, spec.input_dtype, spec.parameter_dtype
        self.activations, self.scalar_params = _generate_functions(spec, None)
        tiles = self.config.forward
        self.layout = layout.create_forward_layout(spec, self.activations, tiles)
        pack = _Kernel(elukit_mlp_pack, self.layout, tiles, *self.dtypes)
        self.pack = pack.bind(self.layout.pack_program_count)
        param_counts = tuple(map(len, self.scalar_params))
        self.forward = _Kernel(elukit_mlp_forward, self.layout, tiles, *self.dtypes, param_counts)
        self.backward_plans: dict[GradientMask, _BackwardPlan] = {}

    def run_forward(self, x: Tensor, parameters: Sequence[Tensor], results: ForwardResult) -> None:
        """Fill `results`. `parameters` is each weight, then each bias. All are contiguous."""
        output, packed, preacts, staged_input = results
        self.pack.launch(self.device_index, (packed, *parameters))
        row_count, workspace = x.numel() // self.spec.widths[0], None
        if self.layout.workspace_width:
            workspace = packed.new_empty(row_count * self.layout.workspace_width)
        block_count = -(-row_count // self.config.forward.block_m)
        forward = self.forward.bind(block_count, self.scalar_params, row_count)
        forward.launch(self.device_index, (packed, x, preacts, output, staged_input, workspace))

    def run_backward(self, mask: GradientMask, *operands: Any) -> None:
        """Compute the gradients in `mask`. `operands` are those of `_BackwardPlan.run`."""
        if (plan := self.backward_plans.get(mask)) is None:
            plan = self.backward_plans[mask] = _BackwardPlan(self, mask)
        plan.run(*operands)


class _BackwardPlan:
    def __init__(self, plan: LaunchPlan, mask: GradientMask) -> None:
        self.spec, self.mask, self.device_index = plan.spec, mask, plan.device_index
        spec, tiles = plan.spec, plan.config
        derivatives, self.scalar_params = _generate_functions(spec, _DERIVATIVE)
        self.layout = layout.create_backward_layout(
            spec, mask, plan.activations, derivatives, tiles
        )
        # The signature has the scalar parameters of every layer, even of one that is not reached.
        key = (*plan.dtypes, mask, tuple(map(len, self.scalar_params)))
        self.backward = _Kernel(elukit_mlp_backward, self.layout, tiles.backward, *key)
        self.parameter_gradients = _Kernel(
            elukit_mlp_parameter_gradients, self.layout, tiles.weight_gradient, *key
        )
        self.max_split_count = plan.device.multiprocessor_count // max(self.layout.tile_count, 1)

    def run(
        self,
        output_grad: Tensor,
        packed: Tensor,
        preacts: Any,
        layer_input: Tensor,
        gradients: list[Tensor],
    ) -> None:
        spec, plan, device_index = self.spec, self.layout, self.device_index
        row_count = output_grad.numel() // spec.widths[-1]
        block_count = -(-row_count // plan.block_rows)
        chunk_block_count = (
            block_count if row_count <= MAX_SINGLE_CHUNK_ROWS else -(-block_count // 2)
        )
        split_count = max(1, min(self.max_split_count, row_count // MIN_SPLIT_ROWS))
        counter_offset = block_count * plan.grad_width + split_count * plan.partial_numel

        grads = packed.new_empty(chunk_block_count * plan.block_rows * plan.grad_width)
        reductions = packed.new_empty(counter_offset + plan.tile_count, dtype=torch.float32)
        input_grad, *results = gradients if self.mask.input else (None, *gradients)

        for first_block in range(0, block_count, chunk_block_count):
            end_block = min(first_block + chunk_block_count, block_count)
            backward = self.backward.bind(
                end_block - first_block, self.scalar_params, first_block, row_count, counter_offset
            )
            backward.launch(
                device_index, (packed, input_grad, preacts, output_grad, grads, reductions)
            )
            program_count = plan.tile_count * split_count
            if end_block == block_count and plan.bias_groups:
                program_count += plan.grad_width // layout.BIAS_TILE
            if program_count:
                rows = first_block * plan.block_rows, min(end_block * plan.block_rows, row_count)
                kernel = self.parameter_gradients.bind(
                    program_count, self.scalar_params, *rows, row_count, split_count
                )
                kernel.launch(device_index, (grads, layer_input, preacts, reductions, *results))


@cache
def get_device(index: int) -> Device:
    """Return the properties of the current GPU, which has this index, or raise on failure."""
    if INTERPRETED:
        return Device("cuda", has_tensor_memory=False, multiprocessor_count=8)
    try:
        driver = triton.runtime.driver.active
        target, properties = driver.get_current_target(), driver.utils.get_device_properties(index)
    except Exception as error:
        raise KernelUnavailableError("triton", error, affects_backend=True) from error
    has_tensor_memory = target.backend == "cuda" and 100 <= target.arch < 120
    return Device(target.backend, has_tensor_memory, properties["multiprocessor_count"])


def _generate_functions(
    spec: MLPSpec, derivative: programs.Backward | None
) -> tuple[list[DeviceFunction | None], tuple[tuple[float, ...], ...]]:
    """Return each layer's activation or derivative, and the scalar parameters that they index."""
    functions: dict[Any, DeviceFunction | None] = {None: None}
    scalar_params: list[tuple[float, ...]] = []
    dtype_name = DTYPE_NAMES[spec.dtype]
    for activation in spec.activations:
        if activation is not None and activation not in functions:
            formula, values = get_formula(*activation, dtype_name)
            program = programs.build_kernel_programs(formula, derivative, dtype_name).body
            function = codegen.generate_triton_function(program, 32, spec.dtype == torch.float32)
            functions[activation] = DeviceFunction(function, len(scalar_params))
            scalar_params.append(values or (0.0,))  # Triton mishandles an empty tuple.
    layer_functions = [functions[activation] for activation in spec.activations]
    return layer_functions, tuple(scalar_params) or ((0.0,),)
