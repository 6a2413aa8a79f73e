"""The shapes, tables and roofline plot of a size sweep. `speed` measures its cases."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..harness.cases import FORCED_KERNELS
from ..harness.errors import UserError
from ..harness.results import Row
from ..report import plot
from ..report.rows import compute_bandwidth, group_rows, list_valid_baselines, select_clock
from ..report.table import MISSING, Table, format_series, sanitize_text
from .speed_report import create_detail_tables


def list_shapes(width: int, min_numel: int, max_numel: int) -> list[tuple[int, int]]:
    """Return 2-D shapes from `min_numel` to `max_numel` elements, doubling the row count."""
    row_counts = [-(-min_numel // width) << i for i in range(64)]
    if shapes := [(row_count, width) for row_count in row_counts if row_count * width <= max_numel]:
        return shapes
    raise UserError(f"No shape of --width {width} has {min_numel} to {max_numel} elements.")


def _group_sweeps(rows: list[Row]) -> dict[str, list[Row]]:
    """Group the rows that differ only in size, and sort each group by size."""
    rows = [row | {"variant": row["case"].partition(", ")[2]} for row in rows]
    rows.sort(key=lambda row: row["elements"])
    sweeps = group_rows(rows, "framework", "dtype", "pass", "variant").values()
    return {f"{format_series(sweep[0])} {sweep[0]['variant']}".strip(): sweep for sweep in sweeps}


def _find_fastest(row: Row, clock: str) -> str:
    return min(["elukit", *list_valid_baselines(row, clock)], key=lambda name: row[clock][name][0])


def _format_numel(numel: float) -> str:
    scale, unit = (2**20, "M") if numel >= 2**20 else (2**10, "k")
    return f"{numel / scale:.3g}{unit}" if numel >= 2**10 else f"{numel:.0f}"


def _find_break_even(sweep: list[Row], clock: str, provider: str) -> str:
    """Return the size from which `provider` is faster than every baseline at every larger size."""
    break_even = MISSING
    for row in reversed(sweep):
        times = [row[clock][name][0] for name in list_valid_baselines(row, clock)]
        if provider not in row[clock] or row[clock][provider][0] >= min(times, default=0):
            break
        break_even = _format_numel(row["elements"])
    return break_even


def create_tables(rows: list[Row]) -> Iterator[Table]:
    clock = select_clock(*rows)
    yield from create_detail_tables(rows, clock)
    records = [
        {
            "": name,
            "fastest provider": ", ".join(
                f"{fastest} to {_format_numel([*span][-1]['elements'])}"
                for fastest, span in groupby(sweep, lambda row: _find_fastest(row, clock))
            ),
            "elukit break-even": _find_break_even(sweep, clock, "elukit"),
            "kernels break-even": _find_break_even(sweep, clock, FORCED_KERNELS),
        }
        for name, sweep in _group_sweeps(rows).items()
    ]
    yield Table("summary", "The fastest at each size, in elements (k is 1024)", records, 2)


def draw_plot(figure: Any, rows: list[Row]) -> str:
    clock, sweeps, artists = select_clock(*rows), _group_sweeps(rows), []
    styles = plot.get_line_styles(name for row in rows for name in row[clock])
    column_count = min(len(sweeps), 2)
    row_count = -(-len(sweeps) // column_count)
    figure.set_size_inches(max(7, 5 * column_count), 1.2 + 3 * row_count)
    for index, (title, sweep) in enumerate(sweeps.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, yscale="log")
        for name, style in styles.items():
            if timed := [row for row in sweep if name in row[clock]]:
                bandwidths = [(compute_bandwidth(r, clock, name), r[clock][name][1]) for r in timed]
                x, (y, errors) = [r["elements"] for r in timed], plot.compute_error_bars(bandwidths)
                artists.append(axes.errorbar(x, y, errors, elinewidth=0.8, **style))
        for row in sweep:
            span = row["elements"] * 2**-0.5, row["elements"] * 2**0.5
            axes.axvspan(*span, 0, 0.04, color=styles[_find_fastest(row, clock)]["color"], lw=0)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda value, _: _format_numel(value))
        axes.set(title=sanitize_text(title), xlabel="elements", ylabel="GB/s")
        axes.set_ylim(bottom=axes.get_ylim()[0] / 1.3)
        plot.set_log_ticks(axes.yaxis, (1, 3))
    plot.add_legend(figure, artists, 4)
    return f"Bandwidth by size, {clock} time. A copy is the roofline; the strip shows the fastest"
