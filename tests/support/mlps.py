"""MLPs for the tests of the Triton kernels, and their float64 reference."""

from contextlib import ExitStack, contextmanager
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch_backends import GPU

import elukit.torch as ek
from elukit import reference
from elukit.torch._base import internals

#: The dtype of the tensors and that of autocast, for each precision mode.
MODES = {
    "float32": (torch.float32, None),
    "tf32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "float16": (torch.float16, None),
    "autocast": (torch.float32, torch.bfloat16),
}


def create_model(widths, activation_class=nn.ELU, activate_final=False):
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), activation_class())]
    return nn.Sequential(*(layers if activate_final else layers[:-1])).to(GPU)


@contextmanager
def record_launches():
    """Yield a list that collects the name of each Triton kernel that is launched."""
    from elukit.torch.backends.gpu.launcher import CompiledLauncher

    names, launch = [], CompiledLauncher.launch

    def record_launch(self, *arguments):
        names.append(self.kernel.__name__.removeprefix("elukit_"))
        launch(self, *arguments)

    with mock.patch.object(CompiledLauncher, "launch", record_launch):
        yield names


@contextmanager
def split_small_inputs():
    """Give a few hundred rows the two chunks and the splits of a large input."""
    from elukit.torch.backends.gpu.mlp import launch

    with mock.patch.multiple(launch, MAX_SINGLE_CHUNK_ROWS=64, MIN_SPLIT_ROWS=32):
        yield


@contextmanager
def use_precision_mode(mode, device_type=GPU):
    with ExitStack() as stack:
        if (autocast_dtype := MODES[mode][1]) is not None:
            stack.enter_context(torch.autocast(device_type, autocast_dtype))
        if mode == "tf32" and device_type == "cuda":
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            matmul.allow_tf32 = True
        elif mode == "tf32":
            stack.enter_context(mock.patch.object(internals, "is_tf32_allowed", return_value=True))
        yield


class _EmulatedTF32Linear(torch.autograd.Function):
    """Rounds each matmul's operands to TF32. On small shapes cuBLAS itself may stay in float32."""

    @staticmethod
    def round_to_tf32(tensor):
        return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.operands = [*map(_EmulatedTF32Linear.round_to_tf32, (x, weight))]
        return F.linear(*ctx.operands, bias)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), rounded = ctx.operands, _EmulatedTF32Linear.round_to_tf32(grad)
        return rounded @ weight, rounded.t() @ x, grad.sum(0)


def compute_reference(evaluate, x, weights, biases, output_grad, activate_final):
    """Return the output and all gradients in float64. `evaluate` gives a value and a derivative."""
    y, grad = (tensor.detach().double().cpu().numpy() for tensor in (x, output_grad))
    saved, weight_grads, bias_grads = [], [], []
    for index, parameters in enumerate(zip(weights, biases, strict=True)):
        weight, bias = (tensor.detach().double().cpu().numpy() for tensor in parameters)
        z, has_activation = y @ weight.T + bias, activate_final or index < len(weights) - 1
        value, derivative = evaluate(z) if has_activation else (z, 1)
        saved.append((y, weight, derivative))
        y = value
    for layer_input, weight, derivative in reversed(saved):
        grad = grad * derivative
        weight_grads.insert(0, grad.T @ layer_input)
        bias_grads.insert(0, grad.sum(0))
        grad = grad @ weight
    return [[y], [grad], weight_grads, bias_grads]


def check_accuracy(widths, row_count, mode, name="elu", activate_final=False, **parameters):
    """Check that each result's error against float64 is at most twice the baseline's."""
    function, dtype = getattr(ek, name), MODES[mode][0]
    layers = create_model(widths).to(dtype)[::2]
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    x = torch.randn(row_count, widths[0], device=GPU).to(dtype).requires_grad_()
    linear = _EmulatedTF32Linear.apply if mode == "tf32" else F.linear

    with use_precision_mode(mode):
        with ek.backend("triton"), record_launches() as launches:
            output = ek.mlp(
                x, weights, biases, function, activate_final=activate_final, **parameters
            )
        baseline = x
        for index, layer in enumerate(layers):
            baseline = linear(baseline, layer.weight, layer.bias)
            if activate_final or index < len(layers) - 1:
                baseline = function(baseline, **parameters)
    assert launches == ["mlp_pack", "mlp_forward"]
    output_grad, results = torch.randn_like(baseline), []
    for y in (output, baseline):
        with use_precision_mode(mode if mode == "tf32" else "float32"):
            x_grad, *grads = torch.autograd.grad(y, [x, *weights, *biases], output_grad)
        results.append([[y], [x_grad], grads[: len(layers)], grads[len(layers) :]])

    def evaluate(z):
        exact = reference.evaluate(name, z, **parameters)
        return exact.value, exact.derivative

    expected = compute_reference(evaluate, x, weights, biases, output_grad, activate_final)
    labels = "output", "input gradient", "weight gradients", "bias gradients"
    for label, actual, native, exact in zip(labels, *results, expected, strict=True):
        assert [(t.dtype, t.shape) for t in actual] == [(t.dtype, t.shape) for t in native]
        # By chance, the baseline's error on a few elements may be below that of one rounding.
        baseline_error = max(_compute_error(native, exact), torch.finfo(actual[0].dtype).eps / 2)
        ratio = _compute_error(actual, exact) / baseline_error
        assert ratio <= 2, f"the error of the {label} is {ratio:.2f} times the baseline's"


def _compute_error(tensors, expected):
    """Return the relative error of all the tensors together, in the 2-norm."""
    actual = torch.cat([t.detach().double().cpu().flatten() for t in tensors]).numpy()
    exact = np.concatenate([array.ravel() for array in expected])
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact)
