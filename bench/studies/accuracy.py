"""The error of the value and the derivative in ulp, across the range of each dtype."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, Literal

import numpy as np

from elukit.contract import error_and_bound
from elukit.reference import Floats

from ..harness.cases import ACTIVATION_PARAMS, Case, Functions
from ..harness.errors import format_error
from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..report import plot
from ..report.rows import group_rows
from ..report.table import Table, format_number
from .speed import assign_baselines

#: A curve holds the maximum error for -x in each of these bins.
_BIN_EDGES = np.geomspace(1e-7, 80, 37)
#: The contract's name for each result of a call.
_QUANTITIES: dict[str, Literal["value", "slope"]] = {"value": "value", "derivative": "slope"}


def create_jobs(
    frameworks: Sequence[Framework],
    activations: Sequence[str],
    dtypes: Sequence[str],
    baselines: Functions,
) -> list[Job]:
    """Only the first activation gets error curves, and torch.compile as a baseline."""
    assigned = assign_baselines(frameworks, baselines, [Case("", (64, 1), activations[0])])
    return [
        Job(
            {"framework": f.name, "activation": name, "dtype": dtype},
            partial(measure_case, f, name, dtype, assigned.get(f, {}), name == activations[0]),
        )
        for f, name, dtype in product(frameworks, activations, dtypes)
    ]


def _generate_inputs(dtype: str) -> Floats:
    """Return every half-precision number, or a sample of a wider dtype.

    This excludes zero, where derivatives are a convention, and float32 subnormals, which may flush.
    """
    if dtype == "float16":
        positive: Any = np.arange(1, 0x7C00, dtype=np.uint16).view(np.float16)
    elif dtype == "bfloat16":
        positive = (np.arange(0x80, 0x7F80, dtype=np.uint32) << 16).view(np.float32)
    else:
        ranges = np.geomspace(1e-30, 1e30, 2**14), np.geomspace(1e-8, 110, 2**17 - 2**14)
        positive = np.concatenate(ranges).astype(dtype)
    return np.concatenate([-positive, positive], dtype=np.float64)


def measure_case(
    framework: Framework, activation: str, dtype: str, baselines: Functions, is_first: bool
) -> Row:
    x = _generate_inputs(dtype)[:, None]
    case, bins = Case("accuracy", x.shape, activation), np.digitize(-x, _BIN_EDGES)
    providers = {"elukit": None} | {
        n: f for n, f in baselines.items() if is_first or n != "compile"
    }
    row: Row = {"ulp": {}}
    if is_first:
        row |= {"edges": _BIN_EDGES.tolist(), "curves": {}}
    params = ACTIVATION_PARAMS[activation]
    if (framework.name, activation) == ("jax", "softplus"):
        params = {"threshold": np.inf}
    with framework.enable_precision(dtype):
        inputs = case.create_inputs() | {"x": x, "bias": np.zeros(1)}
        calls = framework.create_calls(case, dtype, inputs, np.ones_like(x), providers)
        for name, call in calls.items():
            try:
                results = call()
            except Exception as exception:
                if providers[name] is None:
                    raise
                row["note"] = f"{name} failed: {format_error(exception)}"
                continue
            for (label, quantity), result in zip(_QUANTITIES.items(), results, strict=False):
                error, bound = error_and_bound(
                    case.function_name, quantity, x, framework.to_numpy(result), dtype, **params
                )
                row["ulp"].setdefault(name, []).append(error.max())
                if name == "elukit" and (error > bound).any():
                    row["failed"] = f"elukit's {label} is outside its contract"
                if is_first:
                    curve = [error[bins == i].max(initial=0) for i in range(1, len(_BIN_EDGES))]
                    row["curves"].setdefault(name, []).append([round(e, 2) for e in curve])
    return row


def create_tables(rows: list[Row]) -> Iterator[Table]:
    for part, selected in (("cases", rows), ("summary", [row for row in rows if "curves" in row])):
        for (framework,), group in group_rows(selected, "framework").items():
            records = [
                {"activation": row["activation"], "dtype": row["dtype"]}
                | {name: " / ".join(map(format_number, ulp)) for name, ulp in row["ulp"].items()}
                for row in group
            ]
            title = f"{framework}: worst error in ulp, value / derivative"
            yield Table(part, title, records, 2, is_redundant=part == "summary")


def draw_plot(figure: Any, rows: list[Row]) -> str:
    rows = [row for row in rows if "curves" in row]
    groups, artists = group_rows(rows, "dtype"), []
    styles = plot.get_line_styles(name for row in rows for name in row["curves"])
    figure.set_size_inches(max(7, 2.6 * len(groups)), 5.4)
    grid = figure.subplots(2, len(groups), sharex=True, squeeze=False)
    for column, ((dtype,), group) in zip(grid.T, groups.items(), strict=True):
        curves = {name: curve for row in group for name, curve in row["curves"].items()}
        curves["elukit"] = np.max([row["curves"]["elukit"] for row in group], axis=0)
        edges = np.array(group[0]["edges"])
        for i, axes in enumerate(column):
            for name, curve in curves.items():
                x, y = np.sqrt(edges[1:] * edges[:-1]), np.maximum(curve[i], 0.5)
                artists += axes.loglog(x, y, **styles[name])
            axes.set_ylim(0.35, max(10, axes.get_ylim()[1]))
            plot.set_log_ticks(axes.yaxis)
        column[0].set_title(dtype)
        column[1].set_xticks([1e-6, 1e-3, 1, 80], ["-1e-6", "-0.001", "-1", "-80"])
        column[1].set_xlabel("input")
    grid[0, 0].invert_xaxis()
    grid[0, 0].set_ylabel("value error, ulp")
    grid[1, 0].set_ylabel("derivative error, ulp")
    plot.add_legend(figure, artists)
    return f"Worst error of {rows[0]['activation']} (the minimum, 0.5 ulp, is correct rounding)"
