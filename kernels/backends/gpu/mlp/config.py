"""The one heuristic for the fused MLP's tile sizes. Nothing is autotuned at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class MatmulConfig:
    """The largest tile of one kernel's matmuls: (block_m, block_k) times (block_k, block_n)."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    #: The most registers of a thread, or None. Without it ptxas takes all 255 of them.
    max_registers: int | None
    #: `tl.dot`'s `input_precision`.
    precision: str

    @property
    def options(self) -> dict[str, int]:
        """The options for Triton's compiler."""
        limit = {} if self.max_registers is None else {"maxnreg": self.max_registers}
        return {"num_warps": self.num_warps, "num_stages": self.num_stages, **limit}


class Config(NamedTuple):
    """The tiles of each kernel. They depend on neither the widths nor the row count."""

    #: M is rows, N is a layer's outputs and K is its inputs.
    forward: MatmulConfig
    #: M is rows, N is a layer's inputs and K is its outputs.
    backward: MatmulConfig
    #: M is a layer's inputs, N is its outputs and K is rows. K must divide `backward.block_m`.
    weight_gradient: MatmulConfig


class Device(NamedTuple):
    """The properties of a GPU that the launches depend on."""

    #: Triton's name for the vendor's back end: "cuda" or "hip".
    backend: str
    #: The accumulators lie in the 512 columns of tensor memory, as on sm_100.
    has_tensor_memory: bool
    multiprocessor_count: int


def get_config(dtype: torch.dtype, allows_tf32: bool, device: Device) -> Config:
    """Return tiles that fit 99 KB of shared memory on NVIDIA's GPUs, and 64 KB on AMD's."""
    # Each row is block_m, block_n, block_k, num_warps, num_stages and max_registers.
    # With 168 registers a multiprocessor holds three programs. Any other such limit causes spills.
    rows: Sequence[tuple[int, int, int, int, int, int | None]]
    if device.backend != "cuda":  # AMD's matrix cores multiply float32 exactly.
        precision, block_k = "ieee", 128 // dtype.itemsize
        rows = [(64, 128, block_k, 4, 2, None)] * 2 + [(128, 128, block_k, 8, 2, None)]
    elif dtype != torch.float32:
        precision = "ieee"
        rows = [(64, 128, 64, 4, 3, 168), (64, 128, 64, 8, 3, None), (128, 128, 64, 8, 3, None)]
    elif allows_tf32:
        precision = "tf32"
        rows = [(64, 128, 32, 4, 3, None), (64, 128, 32, 8, 3, None), (128, 128, 32, 8, 3, None)]
    else:
        # Three bfloat16 terms an operand hold all 24 bits. Two TF32 terms cost as much and hold 22.
        # In tensor memory, each of the six matmuls has a separate accumulator.
        precision, n = "bf16x6", 64 if device.has_tensor_memory else 128
        rows = [(64, n, 32, 4, 3, None), (64, n, 32, 8, 3, None), (128, n, 32, 8, 2, None)]
    return Config(*[MatmulConfig(*row, precision) for row in rows])


def fit_tile(width: int, limit: int) -> int:
    """Return the power of two that covers `width`, from `tl.dot`'s minimum of 16 up to `limit`."""
    return min(limit, max(16, 1 << (width - 1).bit_length()))
