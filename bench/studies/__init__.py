"""The studies. Each has `create_jobs` and `create_tables`, and most have `draw_plot`.

A `torch_` or `jax_` module holds a study's providers, and is imported only when a case runs.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..harness.results import Result, Row
from ..report.plot import PlotFunction
from ..report.rows import get_errors, list_measured_rows
from ..report.table import Table, format_case
from . import accuracy, activations, host, mlp, models_report, routes, sizes, speed_report, startup


class Study(NamedTuple):
    create_tables: Callable[[list[Row]], Iterable[Table]]
    draw_plot: PlotFunction | None = None


STUDIES = {
    "speed": Study(speed_report.create_tables, speed_report.draw_plot),
    "demo": Study(speed_report.create_demo_tables),
    "sizes": Study(sizes.create_tables, sizes.draw_plot),
    "models": Study(models_report.create_tables, models_report.draw_plot),
    "routes": Study(routes.create_tables, routes.draw_plot),
    "host": Study(host.create_tables),
    "mlp": Study(mlp.create_tables),
    "startup": Study(startup.create_tables),
    "accuracy": Study(accuracy.create_tables, accuracy.draw_plot),
    "activations": Study(activations.create_tables, activations.draw_plot),
}


def create_result_tables(result: Result) -> list[Table]:
    """Return the study's non-empty tables, then one with the failures, skips and notes."""
    rows, notes = list_measured_rows(result), []
    tables = [*STUDIES[result["study"]].create_tables(rows)] if rows else []
    for row in result["rows"]:
        messages = [*map(": ".join, get_errors(row).items()), row.get("note")]
        notes += [{"case": format_case(row), "note": message} for message in messages if message]
    return [table for table in (*tables, Table("notes", "Notes", notes, 2)) if table.records]
