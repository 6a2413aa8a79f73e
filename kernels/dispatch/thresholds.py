"""The sizes from which a kernel is faster than the native operators."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from .._base.internals import assume_constant_result

#: More elements than any tensor has.
NEVER = 2**63 - 1


class Thresholds(NamedTuple):
    """The minimum `x.numel()` at which the kernels run, in each execution mode."""

    #: Eager, where no operand requires a gradient.
    inference: int
    #: Eager, where an operand requires a gradient.
    training: int
    #: Under `torch.func` or forward-mode AD, counting the dimensions that `vmap` hides.
    transformed: int
    #: Under `torch.compile`, where the alternative is code that Inductor generates. A dynamic
    #: size counts as small.
    compiled: int


# Each row is named after the baseline that the kernel competes with:
# - a native operator or one of similar speed, alone or after an "add" of the bias or residual;
# - the "xielu" module of transformers;
# - an "expression" of a few operators, such as a half-precision sum that is first upcast;
# - the "decomposition", of a dozen operators or more;
# - a "saved output" of an activation, which the backward pass could recompute instead;
# - separate "layers", which could run as a row-block MLP. The size is that of the widest hidden
#   activation on a CPU, and the mean over the hidden activations on CUDA.
# The last two have a "fast" variant for `_FAST_NATIVE_KEYS`.
# docs/performance.md says which CPU sizes are measured, and how. In a compiled model, Inductor
# writes an activation without a bias or residual over the previous layer's output, which an elukit
# kernel may not do.
CPU = {
    "elu": Thresholds(2**14, 2**18, 2**21, NEVER),
    "add, elu": Thresholds(2**14, 2**17, 2**21, 2**21),
    "leaky_relu": Thresholds(2**24, 2**24, NEVER, NEVER),
    "add, leaky_relu": Thresholds(2**19, 2**20, NEVER, 2**23),
    "prelu": Thresholds(NEVER, 2**18, NEVER, NEVER),
    "add, prelu": Thresholds(2**20, 2**17, NEVER, 2**23),
    "expression": Thresholds(2**13, 2**14, 2**20, 2**21),
    "tanh": Thresholds(2**16, 2**18, NEVER, NEVER),
    "silu": Thresholds(2**18, 2**20, NEVER, NEVER),
    "gelu": Thresholds(2**22, 2**20, NEVER, NEVER),
    "xielu": Thresholds(2**14, 2**13, NEVER, NEVER),
    "decomposition": Thresholds(0, 0, 2**14, 2**21),
    "saved output": Thresholds(NEVER, 2**19, NEVER, 2**20),
    "fast, saved output": Thresholds(NEVER, 2**23, NEVER, 2**20),
    "layers": Thresholds(2**20, 2**20, NEVER, NEVER),
    "fast, layers": Thresholds(2**22, 2**22, NEVER, NEVER),
}
# The CUDA sizes follow from whole steps measured on an H100; docs/performance.md has the figures.
# A path is selected only where its device time exceeds its host time, since the host then runs
# ahead. The sizes are for float32, and double in half precision. Matmuls on tensor cores leave the
# host less time, so they have "tf32" rows.
_TENSOR_CORE_MIN_NUMEL = 22 * 2**20
CUDA = {
    "elu": Thresholds(NEVER, 2**26, NEVER, NEVER),
    "leaky_relu": Thresholds(NEVER, NEVER, NEVER, NEVER),
    "prelu": Thresholds(NEVER, 2**24, NEVER, NEVER),
    "tanh": Thresholds(NEVER, NEVER, NEVER, NEVER),
    "silu": Thresholds(NEVER, NEVER, NEVER, NEVER),
    "gelu": Thresholds(NEVER, NEVER, NEVER, NEVER),
    **{
        f"add, {row}": Thresholds(2**23, 2**25, 2**26, NEVER)
        for row in ("elu", "leaky_relu", "prelu", "tanh", "silu", "gelu")
    },
    "expression": Thresholds(2**22, 2**22, 2**25, NEVER),
    "xielu": Thresholds(2**19, 2**19, NEVER, NEVER),
    "decomposition": Thresholds(0, 0, 2**23, NEVER),
    "saved output": Thresholds(NEVER, 2**24, NEVER, 2**23),
    "saved output, tf32": Thresholds(NEVER, _TENSOR_CORE_MIN_NUMEL, NEVER, 2**23),
    "fast, saved output": Thresholds(NEVER, 2**24, NEVER, 2**23),
    "fast, saved output, tf32": Thresholds(NEVER, _TENSOR_CORE_MIN_NUMEL, NEVER, 2**23),
    "layers": Thresholds(NEVER, 2**24, NEVER, NEVER),
    "layers, tf32": Thresholds(NEVER, _TENSOR_CORE_MIN_NUMEL, NEVER, NEVER),
    "fast, layers": Thresholds(NEVER, NEVER, NEVER, NEVER),
}
#: The row of each torch module's operator, by its activation's key.
MODULE_ROWS = {
    **dict.fromkeys(("elu", "selu", "celu", "softplus", "mish", "gelu_tanh"), "elu"),
    **dict.fromkeys(("relu", "leaky_relu"), "leaky_relu"),
    **dict.fromkeys(("sigmoid", "silu"), "silu"),
    **{key: key for key in ("tanh", "gelu", "prelu", "xielu")},
}
#: The row for any other key. That native operator is fast, so its thresholds are conservative.
DEFAULT_MODULE_ROW = "gelu"
#: torch saves the output of these activations, so their modules have no second tensor to free.
SAVES_OUTPUT = ("relu", "sigmoid", "tanh")
#: The activations whose native operators take little time.
_FAST_NATIVE_KEYS = {"relu", "leaky_relu", "sigmoid", "gelu"}
#: Below this size every fused module runs its original `forward`, with no cache lookup.
MIN_MODULE_NUMEL = min(
    min(table[row][:2]) for table in (CPU, CUDA) for row in table if row != "decomposition"
)
#: No fused MLP is selected on fewer rows, so a small call falls back without inspecting its layers.
MIN_ROW_COUNT = 1024
#: A fused MLP needs this many rows for each column of its widest weight.
ROWS_PER_WIDTH = 2


class FusedMLPLimits(NamedTuple):
    """The calls on which the fused MLP's Triton kernels beat separate layers."""

    min_row_count: int
    max_width: int


#: The widest layer that the fused MLP's kernels take.
MAX_FUSED_MLP_WIDTH = 1024
#: The limits by the GPU's compute capability, the precision ("half", "tf32" or "float32") and
#: `requires_grad`. Without an entry, only `ek.backend("triton")` selects the kernels. An entry
#: needs a run of `make gpu-check` on such a GPU, and `min_row_count >= MIN_ROW_COUNT`.
FUSED_MLP: dict[tuple[tuple[int, int], str, bool], FusedMLPLimits] = {}


@assume_constant_result
def get_fused_mlp_limits(
    dtype: torch.dtype, allows_tf32: bool, requires_grad: bool
) -> FusedMLPLimits | None:
    """Return the entry of `FUSED_MLP` for the current GPU, if there is one."""
    if not FUSED_MLP or torch.version.hip:
        return None
    precision = "half" if dtype.itemsize == 2 else "tf32" if allows_tf32 else "float32"
    return FUSED_MLP.get((torch.cuda.get_device_capability(), precision, requires_grad))


def get_cpu_block_numel() -> int:
    """Return how many elements of a fused MLP's widest activation stay in the CPU's caches."""
    return 2**18 * min(torch.get_num_threads(), 8)


def get_thresholds(device_type: str, row: str, dtype: torch.dtype, allows_tf32: bool) -> Thresholds:
    """Return a row of the device's table. Every device but the CPU uses the CUDA table."""
    if device_type == "cpu":
        return CPU.get(row) or CPU[row.removeprefix("add, ")]
    thresholds, is_half = CUDA[row], dtype.itemsize == 2
    if is_half or (allows_tf32 and dtype == torch.float32):
        thresholds = CUDA.get(f"{row}, tf32", thresholds)
    return Thresholds(*[min(2 * numel, NEVER) for numel in thresholds]) if is_half else thresholds


def get_row_with_add(row: str) -> str:
    """Return the "add" variant of `row` if it has one, and otherwise `row`."""
    return f"add, {row}" if f"add, {row}" in CUDA else row


def get_row_for_keys(row: str, keys: Iterable[str]) -> str:
    """Return the variant of "saved output" or of "layers" for the activations of these keys."""
    return f"fast, {row}" if any(key in _FAST_NATIVE_KEYS for key in keys) else row
