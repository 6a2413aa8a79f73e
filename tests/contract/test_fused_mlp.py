"""The fused MLP's Triton kernels against float64, with the baseline's error as the unit."""

import pytest
from checks import ELU_FAMILY, OTHER_ACTIVATIONS, parametrize_activations
from mlps import MODES, check_accuracy, split_small_inputs
from torch_backends import needs_triton

pytestmark = [needs_triton, pytest.mark.moves_to_gpu]


@parametrize_activations(
    [*(ELU_FAMILY[index] for index in (1, 4, 5, 8, 10, 11)), *OTHER_ACTIVATIONS]
)
def test_each_activation(name, parameters):
    check_accuracy((9, 24, 16), 50, "float32", name, activate_final=True, **parameters)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("widths", [(35, 140, 17, 24), (32, 32, 32, 32, 32, 32, 16)], ids=str)
def test_each_precision_in_chunks_and_splits(widths, mode):
    with split_small_inputs():
        check_accuracy(widths, 131, mode)


@pytest.mark.parametrize("widths", [(1, 1, 1), (3, 1024, 20), (1023, 2, 130), (40, 24)], ids=str)
def test_extreme_widths_and_depth(widths):
    check_accuracy(widths, 40, "float16", "sigmoid")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("widths", "row_count"),
    [
        ((235, 512, 256, 128, 12), 24576),
        ((108, 400, 200, 100, 21), 32771),
        ((3, 1024, 1000, 8), 5000),
    ],
    ids=str,
)
def test_full_size_networks(widths, row_count, mode):
    check_accuracy(widths, row_count, mode)
