"""Overrides the size thresholds, so that small tensors can run the kernels, and records calls."""

from contextlib import contextmanager
from unittest import mock

import torch

from elukit.torch.backends import plan
from elukit.torch.dispatch import selection, thresholds
from elukit.torch.fusion import convolutions
from elukit.torch.ops.mlp import row_block_autograd, row_blocks

#: The threshold under which every tensor counts as small, or as large.
THRESHOLDS = {"small": thresholds.NEVER, "large": 0}


@contextmanager
def override_thresholds(size):
    """Set every threshold. `fuse` reads them too, so call it inside the block."""
    table = dict.fromkeys(thresholds.CUDA, thresholds.Thresholds(*[THRESHOLDS[size]] * 4))
    with (
        mock.patch.dict(thresholds.CPU, table),
        mock.patch.dict(thresholds.CUDA, table),
        mock.patch.object(thresholds, "MIN_MODULE_NUMEL", THRESHOLDS[size]),
        mock.patch.dict(selection.cache, clear=True),
    ):
        yield


@contextmanager
def force_two_row_blocks():
    """Run row-block MLPs at any row count, in blocks of two rows. Yield a list of their layers."""
    records, run_layers = [], row_block_autograd.run_layers

    def record_and_call(x, layers, blocks):
        records.append(layers)
        return run_layers(x, layers, blocks)

    with (
        mock.patch.object(thresholds, "MIN_ROW_COUNT", 1),
        mock.patch.object(thresholds, "ROWS_PER_WIDTH", 0),
        mock.patch.object(
            row_blocks, "_count_row_blocks", lambda x, *_: -(-row_blocks.get_row_count(x) // 2)
        ),
        mock.patch.dict(selection.cache, clear=True),
        mock.patch.object(row_block_autograd, "run_layers", record_and_call),
    ):
        yield records


@contextmanager
def enable_convolution_bias_fusion():
    """Fuse the bias of a CPU convolution into the activation, as is done for cuDNN."""
    with (
        mock.patch.object(convolutions, "DEVICE_TYPE", "cpu"),
        mock.patch.object(convolutions.internals, "get_convolution_backend", lambda *_: "Cudnn"),
        mock.patch.dict(selection.cache, clear=True),
    ):
        yield


@contextmanager
def record_kernel_calls():
    """Yield a list of the `ActivationCall` of each kernel launch, with x on the meta device.

    A reference to x itself would keep the output from being freed.
    """
    records, launch = [], plan._launch

    def record_and_call(backend, call, *arguments):
        records.append(call._replace(x=torch.empty_like(call.x, device="meta")))
        return launch(backend, call, *arguments)

    with mock.patch.object(plan, "_launch", record_and_call):
        yield records
