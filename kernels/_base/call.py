"""`ActivationCall`: an activation and its operands, as every later layer receives them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPE_NAMES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}

#: The result of `ActivationCall.flatten`, as an operator's arguments. `tensor_indices` lists the
#: parameters that are tensors, whose entries in `scalar_params` are placeholders.
SCHEMA = (
    "Tensor x, Tensor? residual, Tensor? bias, Tensor[] tensor_params, int[] tensor_indices, "
    "str key, float[] scalar_params, int dim, bool inplace, bool saves_output, str backend, "
    "int order"
)


class OpSpec(NamedTuple):
    """The non-tensor arguments of an activation call."""

    #: The activation's key in `ACTIVATIONS`.
    key: str
    #: Each parameter's value, or None where it is the next of the call's `tensor_params`.
    scalar_params: tuple[Any, ...]
    #: The channel dimension, counted from the end, so that it is invariant under `vmap`.
    dim: int
    #: The output is written into x.
    inplace: bool
    #: The backward pass computes the derivative from the output, which it receives as x.
    saves_output: bool
    #: "numba", "triton" or "torch", or "" until an implementation is selected.
    backend: str
    #: The backward pass multiplies by the derivative of order `order + 1`.
    order: int = 0


class ActivationCall(NamedTuple):
    """An activation of z = x + bias + residual, with validated arguments."""

    op_spec: OpSpec
    x: Tensor
    residual: Tensor | None
    bias: Tensor | None
    #: The parameters that are tensors. Each is scalar, or lies along `dim`.
    tensor_params: tuple[Tensor, ...]

    @property
    def broadcast_operands(self) -> tuple[Any, ...]:
        """The bias or None, then `tensor_params`: the operands whose gradients are reductions."""
        return self.bias, *self.tensor_params

    @property
    def tensors(self) -> list[Tensor]:
        _, x, residual, bias, tensor_params = self
        if residual is None and bias is None:
            return [x, *tensor_params]
        return [t for t in (x, residual, bias, *tensor_params) if t is not None]

    @property
    def parameters(self) -> list[Any]:
        """Each parameter in order, as a float or a tensor."""
        tensor_params = iter(self.tensor_params)
        return [
            next(tensor_params) if value is None else value for value in self.op_spec.scalar_params
        ]

    @property
    def has_no_addends(self) -> bool:
        """Whether the call has no bias and no residual, so that z is x."""
        return self.bias is None and self.residual is None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the result."""
        return get_result_dtype(self.x, self.residual)

    def replace_spec(self, **changes: Any) -> "ActivationCall":
        return self._replace(op_spec=self.op_spec._replace(**changes))

    def reshape_for_broadcast(self, operand: Tensor) -> Tensor:
        """Return a 0-d or 1-D `operand`, reshaped to broadcast against x."""
        return reshape_for_broadcast(operand, self.op_spec.dim, self.x.ndim)

    def compute_preact(self, dtype: torch.dtype) -> Tensor:
        """Return x + bias + residual, added left to right in `dtype` by native operators."""
        z = cast(self.x, dtype)
        if self.bias is not None:
            z = z + self.reshape_for_broadcast(cast(self.bias, dtype))
        return z if self.residual is None else z + cast(self.residual, dtype)

    def flatten(self) -> tuple[Any, ...]:
        """Return the arguments that `SCHEMA` describes."""
        key, scalar_params, *options = self.op_spec
        tensor_indices = [index for index, value in enumerate(scalar_params) if value is None]
        values = [0.0 if value is None else value for value in scalar_params]
        return (
            self.x,
            self.residual,
            self.bias,
            [*self.tensor_params],
            tensor_indices,
            key,
            values,
            *options,
        )

    @classmethod
    def unflatten(cls, *arguments: Any) -> "ActivationCall":
        """Undo `flatten`."""
        x, residual, bias, tensor_params, tensor_indices, key, values, *options = arguments
        scalar_params = tuple(None if i in tensor_indices else v for i, v in enumerate(values))
        return cls(OpSpec(key, scalar_params, *options), x, residual, bias, tuple(tensor_params))


def get_result_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    """Return x's dtype, promoted with the residual's."""
    if residual is None or residual.dtype == x.dtype:
        return x.dtype
    return torch.promote_types(x.dtype, residual.dtype)


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the arithmetic for a result of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor.to(dtype)`, without the cost of that call if the dtype already matches."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype=dtype)


def reshape_for_broadcast(operand: Tensor, dim: int, rank: int) -> Tensor:
    """Return a 0-d or 1-D `operand`, reshaped to broadcast along `dim` of `rank` dimensions."""
    if operand.ndim == 0:
        return operand
    if rank == 0:
        return operand.squeeze(0)
    trailing_rank = rank - 1 - dim % rank
    return operand[(slice(None),) + (None,) * trailing_rank] if trailing_rank else operand
