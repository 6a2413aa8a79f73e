"""The activation in native operators, for exported models, which run without elukit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._base.call import ActivationCall
from ..compat.torchscript_math import add_operands, compute_elu_plus_one, compute_prelu
from . import decomposition, native


class _ExportOps(decomposition.TorchOps):
    """ONNX has no Expm1, but Elu(t) is expm1(t) for t ≤ 0."""

    def exp(self, a: Any) -> Tensor:
        return self.to_tensor(a).exp()

    decay = exp

    def decay_minus_one(self, a: Any) -> Tensor:
        return F.elu(self.to_tensor(a))

    def expm1(self, a: Any) -> Tensor:
        t = self.to_tensor(a)
        return torch.where(t > 0, t.exp() - 1, F.elu(t))


def compute_value(call: ActivationCall) -> Tensor:
    """Return the activation with the native operators' accuracy, in a minimal graph."""
    (key, scalar_params, dim, inplace, *_), x, residual, bias, tensor_params = call
    z = add_operands(x, bias, residual, dim, inplace)
    if key == "elu_plus_one":
        return compute_elu_plus_one(z, inplace)
    if key in ("prelu", "leaky_relu"):
        if scalar_params[0] is None:
            return compute_prelu(z, tensor_params[0], dim, inplace)
        return F.leaky_relu(z, scalar_params[0], inplace)
    # ONNX defines Celu with max and min, which makes it another function for a negative α.
    if None not in scalar_params and not (key == "celu" and scalar_params[0] < 0):
        y = native.call_native_function(key, z, scalar_params, inplace, -1)
        if y is not None:
            return y
    preact_call = call._replace(x=z.clone() if inplace else z, residual=None, bias=None)
    y = decomposition.compute_value(preact_call, decomposition.FOR_AUTOGRAD, _ExportOps)
    return z.copy_(y) if inplace else y
