"""The tables and the plot of `speed`."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import numpy as np

from ..harness.cases import BACKWARD
from ..harness.results import Row
from ..report import plot
from ..report import rows as query
from ..report import table as text
from ..report.rows import compute_bandwidth, compute_speedup, group_rows, list_baselines
from ..report.table import Table, format_ratio

_SUMMARY_MIN_NUMEL = 256_000
_COLORS = {"float32": "C0", "bfloat16": "C1", "float16": "C2", "float64": "C4"}
#: Workloads whose name adds nothing to the case's label.
_GENERIC_WORKLOADS = ("family", "smooth", "small", "custom", "sizes", "view", "channels-last")


def create_tables(rows: list[Row]) -> Iterator[Table]:
    clocks = [clock for clock in ("device", "wall") if any(clock in row for row in rows)]
    for clock in clocks:
        timed = [row for row in rows if clock in row]
        tables = [*create_detail_tables(timed, clock)]
        for table in (*tables, _create_case_table(timed, clock), _create_summary(timed, clock)):
            yield table._replace(title=table.title + f", {clock} time" * (len(clocks) > 1))


def _format_workload(row: Row) -> str:
    is_generic = row["workload"] in _GENERIC_WORKLOADS
    return str(row["case"] if is_generic else f"{row['workload']} {row['case']}")


def _compute_copy_fraction(row: Row, clock: str) -> float:
    return compute_bandwidth(row, clock, "elukit") / compute_bandwidth(row, clock, "copy")


def create_detail_tables(rows: list[Row], clock: str) -> Iterator[Table]:
    for key, group in group_rows(rows, "framework", "dtype", "pass").items():
        baselines, records = list_baselines(group, clock), []
        for row in group:
            valid_baselines = query.list_valid_baselines(row, clock)
            peaks = sorted(peak for name, peak in row["memory"].items() if name in valid_baselines)
            record = {
                "case": _format_workload(row),
                "elukit": text.format_duration(*row[clock]["elukit"]),
                **{f"vs {b}": format_ratio(compute_speedup(row, clock, b)) for b in baselines},
                "GB/s": text.format_number(compute_bandwidth(row, clock, "elukit")),
                "of copy": f"{_compute_copy_fraction(row, clock):.0%}",
                "peak MB": text.format_megabytes(row["memory"]["elukit"], *peaks[:1]),
            }
            records.append(record)
        yield Table("details", f"{' '.join(key)} (peak MB: elukit / the lowest baseline)", records)


def _create_case_table(rows: list[Row], clock: str) -> Table:
    records: dict[str, dict[str, str]] = {}
    for row in rows:
        if speedup := compute_speedup(row, clock):
            record = records.setdefault(_format_workload(row), {"case": _format_workload(row)})
            record[text.format_series(row)] = format_ratio(speedup, with_spread=False)
    title = "Speed-up over the fastest baseline (below 1× is a slowdown)"
    return Table("cases", title, [*records.values()], is_redundant=True)


def _create_summary(rows: list[Row], clock: str) -> Table:
    rows = [r for r in rows if r["elements"] >= _SUMMARY_MIN_NUMEL and compute_speedup(r, clock)]
    baselines = [name for name in list_baselines(rows, clock) if name not in ("in-place", "jax.nn")]
    records = []
    for group in group_rows(rows, "framework", "dtype", "pass").values():
        record = {"": text.format_series(group[0])}
        for name in (*baselines, "fastest"):
            record[f"vs {name}"] = text.MISSING
            if speedups := [s.value for row in group if (s := compute_speedup(row, clock, name))]:
                mean, worst = map(text.format_factor, (geometric_mean(speedups), min(speedups)))
                record[f"vs {name}"] = f"{mean} ({worst})"
        copy_fraction = geometric_mean(_compute_copy_fraction(row, clock) for row in group)
        records.append(record | {"of copy": f"{copy_fraction:.0%}"})
    return Table("summary", "Speed-up from 256k elements up: geometric mean (worst case)", records)


def create_demo_tables(rows: list[Row]) -> Iterator[Table]:
    for (framework, case), group in group_rows(rows, "framework", "case").items():
        records, clock = [], query.select_clock(*group)
        for row in group:
            for name, error in row["ulp"].items():
                is_elukit, speedup = name == "elukit", compute_speedup(row, clock, name)
                record = {
                    **{field: row[field] if is_elukit else "" for field in ("dtype", "pass")},
                    "provider": name,
                    "worst ulp": text.format_number(error),
                    f"{clock} time": text.format_duration(*row[clock][name]),
                    "speed-up": "" if is_elukit else format_ratio(speedup, with_spread=False),
                }
                records.append(record)
        title = f"{framework}: elu(x + bias) at {case}. Error is of y, or with backward of dx"
        yield Table("summary", title, records, 3)


def draw_plot(figure: Any, rows: list[Row]) -> str:
    clock, artists = query.select_clock(*rows), []
    labels, groups = [*dict.fromkeys(map(_format_workload, rows))], group_rows(rows, "framework")
    figure.set_size_inches(10, 2 + 0.26 * len(labels))
    all_axes = figure.subplots(1, len(groups), sharex=True, sharey=True, squeeze=False)[0]
    for axes, ((framework,), group) in zip(all_axes, groups.items(), strict=True):
        all_series = group_rows(group, "dtype", "pass")
        for i, ((dtype, pass_), series) in enumerate(all_series.items()):
            ratios = [compute_speedup(row, clock) or (np.nan, 0) for row in series]
            speedups, errors = plot.compute_error_bars(ratios)
            offset = 0.6 * ((i + 0.5) / len(all_series) - 0.5)
            y = [labels.index(_format_workload(row)) + offset for row in series]
            marker = {"fmt": "D", "fillstyle": "none"} if pass_ == BACKWARD else {"fmt": "o"}
            style = {"color": _COLORS[dtype], "markersize": 4, "elinewidth": 0.8, **marker}
            artists += [axes.errorbar(speedups, y, xerr=errors, label=f"{dtype} {pass_}", **style)]
        axes.set_xscale("log")
        baselines = text.sanitize_text(", ".join(list_baselines(group, clock)))
        axes.set_title(f"{framework}, against {baselines}", size=9, wrap=True)
        plot.set_log_ticks(axes.xaxis, (1, 2, 5), "×")
        plot.set_ratio_axes(axes, labels)
    plot.add_legend(figure, artists, 4)
    return f"elukit's speed-up over the fastest baseline, {clock} time (below 1× is a slowdown)"
