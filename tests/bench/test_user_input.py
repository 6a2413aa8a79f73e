"""User-defined shapes, baselines and activations in elukit-bench, and size sweeps."""

import sys
from pathlib import Path

import pytest
from benching import (
    QUICK_OPTIONS,
    create_result,
    create_row,
    read_rows,
    run_command,
)

from elukit.bench import options
from elukit.bench.harness.errors import UserError
from elukit.bench.report.rows import compute_speedup
from elukit.bench.studies import create_result_tables

pytestmark = pytest.mark.usefixtures("bench_directory")

USER_SOURCE = """
import torch
import torch.nn.functional as F
import elukit

def elu(z): return F.elu(z)
def with_dim(x, bias, dim): return F.elu(x + bias.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim)))
def with_bias(x, bias): return F.elu(x + bias)
def relu(z): return F.relu(z)
def elu_sum(z): return F.elu(z).sum()
def elu_inplace(x, bias): return F.elu_(x.add_(bias))
def elu_detached(z): return F.elu(z.detach())

@elukit.activation
def squareplus(z, b=4.0): return (z + elukit.elementary.sqrt(z * z + b)) / 2
@elukit.activation
def scaled(z, gain): return gain * z
"""


@pytest.fixture(autouse=True)
def user_module(bench_directory, monkeypatch):
    Path("custom.py").write_text(USER_SOURCE)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    sys.modules.pop("custom", None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(
            (text, [(4096, 512)])
            for text in (
                *("4096x512", "4096×512", "4096,512", "(4096, 512)", "4096 X 512", "4096 512"),
                *("4,096x512", "4 096 x 512", "4_096*512", "4,096, 512", "torch.Size([4096, 512])"),
            )
        ),
        *(
            (text, [(64, 32), (16, 8)])
            for text in ("64x32,16x8", "64x32, 16x8", "64x32 16x8", "(64,32),(16,8)", "64,32;16,8")
        ),
        ("8x240,000x4", [(8, 240000, 4)]),
        ("24,576x512", [(24576, 512)]),
        ("(24,576, 512)", [(24576, 512)]),
        ("24,576", [(24, 576)]),
        ("4,096", [(4096,)]),
        ("64x128, 256x8", [(64, 128), (256, 8)]),
    ],
)
def test_shape_notations(text, expected):
    assert options.parse_shapes([text]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("64x128,256x8", "could mean 64×128256×8, or 64×128 and 256×8"),
        *((text, "as integers") for text in ("4.096x512", "4kx8", "1,024,512", "8x4,16", "")),
    ],
)
def test_an_ambiguous_or_invalid_shape_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        options.parse_shapes([text])


def test_user_baselines_are_validated_and_timed_in_each_supporting_framework():
    baselines = "eager,custom:elu,custom.py:with_dim,custom:with_bias,custom:relu,jax.nn:elu"
    case = "--shape 2x3x4 --dim 1 --dtype fp32 --pass bwd"
    output = run_command(f"speed {case} --peer {baselines} {QUICK_OPTIONS}")
    torch_row, jax_row = read_rows()
    assert [*torch_row["wall"]] == ["elukit", *baselines.split(",")[:-1], "copy"]
    assert [*jax_row["wall"]] == ["elukit", "jax.nn:elu", "copy"] and "note" not in jax_row
    assert torch_row["note"] == "custom:relu differs from the float64 reference"
    assert "vs custom:elu" in output


def test_a_failing_or_mutating_user_baseline_does_not_affect_the_others():
    baselines = "custom:elu_sum,custom:elu_detached,custom:elu_inplace,eager"
    run_command(
        f"speed --shape 4x8 --dtype fp32 --framework torch --peer {baselines} {QUICK_OPTIONS}"
    )
    forward, backward = read_rows()
    assert forward["note"].startswith("custom:elu_sum failed: ValueError: the result has shape ()")
    assert "custom:elu_inplace writes into x" in forward["note"]
    assert forward["disqualified"] == ["custom:elu_inplace"]
    assert backward["note"].count("failed") == 3
    assert [*backward["wall"]] == ["elukit", "eager", "copy"]


def test_same_named_files_load_separately_and_an_incorrect_baseline_is_disqualified():
    for directory, function in (("old", "elu"), ("new", "relu")):
        Path(directory).mkdir()
        Path(directory, "custom.py").write_text(f"from torch.nn.functional import {function} as f")
    baselines = "eager,old/custom.py:f,new/custom.py:f"
    run_command(f"speed --shape 4x8 --dtype fp32 --pass fwd --peer {baselines} {QUICK_OPTIONS}")
    row = read_rows()[0]
    assert row["disqualified"] == ["new/custom.py:f"]
    wall = {
        "elukit": [1, 0],
        "eager": [3, 0],
        "old/custom.py:f": [2, 0],
        "new/custom.py:f": [0.1, 0],
    }
    assert compute_speedup(row | {"wall": wall}, "wall").value == 2


def test_a_user_baseline_extends_the_defaults_and_runs_in_accuracy():
    assert [*options.parse_baselines(["custom:elu"], ["eager"])] == ["eager", "custom:elu"]
    baselines = "--peer eager,custom:relu --framework torch"
    run_command(f"accuracy --activation elu --dtype fp32 {baselines} --device cpu -o out.json")
    assert read_rows()[0]["ulp"]["custom:relu"][0] > 1e6 > read_rows()[0]["ulp"]["eager"][0]


def test_user_activation():
    baselines = "--peer eager,in-place,jax.nn"
    case = "--shape 4x8 --activation custom:squareplus --dtype bf16 --pass bwd --residual"
    run_command(f"speed {case} {baselines} {QUICK_OPTIONS}")
    assert [[*row["wall"]][1] for row in read_rows()] == ["eager", "jax.nn"]
    assert all(row["ulp"]["elukit"] <= 0.51 and "note" not in row for row in read_rows())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--peer absent:f", "No module named 'absent'"),
        ("--peer absent.py:f", "there is no file absent.py"),
        ("--peer custom:absent", "no attribute 'absent'"),
        ("--peer torch.nn:ELU", "is not a function"),
        ("--peer custom:elu --framework jax", "In jax, TypeError"),
        ("--activation custom:elu", "give it as --peer"),
        ("--activation custom:scaled", "needs a default for gain"),
    ],
)
def test_invalid_functions_are_rejected(arguments, message):
    assert message in run_command(f"speed --shape 4x8 {arguments}", status=2)


def test_size_sweep():
    sizes = "--width 8 --smallest 10 --largest 70 --peer eager,jax.nn --pass fwd"
    assert "break-even" in run_command(f"sizes {sizes} {QUICK_OPTIONS} -o out.png")
    assert [row["elements"] for row in read_rows()] == [16, 32, 64] * 2
    assert ["kernels" in row["wall"] for row in read_rows()] == [True] * 3 + [False] * 3
    assert "No shape" in run_command("sizes --largest 8", status=2)


def test_a_sweep_reports_the_break_even_sizes():
    def create_sweep_row(numel, elukit, kernels):
        wall = {"elukit": [elukit, 0], "eager": [1, 0], "kernels": [kernels, 0], "copy": [0.1, 0]}
        return create_row(case="", elements=numel, wall=wall)

    rows = [
        create_sweep_row(512, 0.9, 3),
        create_sweep_row(1024, 2, 2),
        create_sweep_row(2048, 1.1, 0.9),
        create_sweep_row(2**20, 0.5, 0.5),
    ]
    table = create_result_tables(create_result(study="sizes", rows=rows))[-1]
    assert table.rows[0][1:] == ["elukit to 512, eager to 2k, elukit to 1M", "1M", "2k"]
