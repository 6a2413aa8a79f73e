"""Runs elukit-bench in this process."""

import json
from pathlib import Path

from typer.testing import CliRunner

from elukit.bench import cli
from elukit.bench.harness.results import load_result

STORED_RESULT_PATH = Path(__file__).parents[1] / "data" / "bench_v1.json"
QUICK_OPTIONS = "--device cpu --seconds 0 -o out.json"
SPEED_COMMAND = f"speed --shape 4x8 --dtype fp32 --peer eager,in-place,jax.nn {QUICK_OPTIONS}"


def run_command(command, *extra_arguments, status=0):
    arguments = [*command.split(), *map(str, extra_arguments)]
    result = CliRunner().invoke(cli.app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read_rows():
    return load_result(Path("out.json"))["rows"]


def create_result(**fields):
    """Return the stored version 1 result, with `fields` replaced."""
    return load_result(STORED_RESULT_PATH) | fields


def create_row(**fields):
    """Return the stored result's first row, with `fields` replaced."""
    return create_result()["rows"][0] | fields


def write_result(**fields):
    Path("edited.json").write_text(json.dumps(create_result(**fields)))
    return "edited.json"
