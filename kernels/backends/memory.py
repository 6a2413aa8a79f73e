"""Checks of tensor layout and storage. The kernels take raw pointers, and rely on these checks."""

from itertools import pairwise

from torch import Tensor

from .._base.call import ActivationCall


def check_operands(call: ActivationCall, grad: Tensor | None) -> None:
    """Raise unless all the tensors are on x's device, with shapes compatible with x's."""
    shape, device = call.x.shape, call.x.device
    for index, tensor in enumerate((grad, call.residual, *call.broadcast_operands)):
        if tensor is None:
            continue
        if index < 2:
            is_compatible = tensor.shape == shape
        else:
            is_compatible = tensor.numel() == 1 or tensor.shape == (shape[call.op_spec.dim],)
        if not is_compatible or tensor.device != device:
            raise RuntimeError(
                f"elukit: a tensor of shape {tuple(tensor.shape)} on {tensor.device} no "
                f"longer fits an input of shape {tuple(shape)} on {device}"
            )


def compute_span(tensor: Tensor) -> int:
    """Return the number of storage elements from a non-empty tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum([(n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)])


def check_storage(tensor: Tensor, span: int) -> None:
    """Raise unless the storage still holds `span` elements from the tensor's offset."""
    required_bytes = (tensor.storage_offset() + span) * tensor.itemsize
    if required_bytes > (storage_bytes := tensor.untyped_storage().nbytes()):
        raise RuntimeError(
            f"elukit: the storage of a tensor of shape {tuple(tensor.shape)} was freed or shrunk: "
            f"it holds {storage_bytes} bytes of {required_bytes}"
        )


def has_same_layout(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors of one shape have equal strides, ignoring dimensions of size 1."""
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def is_dense(x: Tensor) -> bool:
    """Return whether x is non-overlapping and dense: a permutation of a contiguous tensor."""
    if x.is_contiguous():
        return True
    expected_stride = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size != 1 and stride != expected_stride:
            return False
        expected_stride *= size
    return True


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Return whether the storages overlap. Distinct storages can, if both wrap one NumPy array."""
    first, second = a.untyped_storage(), b.untyped_storage()
    return -second.nbytes() < second.data_ptr() - first.data_ptr() < first.nbytes()


def get_row_gap(x: Tensor) -> int:
    """Return the bytes between the rows of a view that is sliced in its last dimension, or 0."""
    leading = [(n, s) for n, s in zip(x.shape[:-1], x.stride(), strict=False) if n != 1]
    if not leading or x.stride(-1) != 1 or any(a[1] != n * s for a, (n, s) in pairwise(leading)):
        return 0
    return (leading[-1][1] - x.shape[-1]) * x.itemsize
