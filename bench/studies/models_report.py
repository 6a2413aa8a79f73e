"""The tables and the plot of `models`. In its rows, the provider "stock" is the baseline."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..harness.results import Row
from ..report import plot
from ..report import table as text
from ..report.rows import Ratio, compute_ratio
from ..report.table import Table, format_duration, format_ratio
from .model_specs import GPU_MODES

#: The label and color of each provider in the plot.
_BAR_STYLES = {
    "elukit": {"label": "elukit", "color": "C0"},
    "compiled": {"label": "torch.compile", "color": "C3"},
    "in place": {"label": "inplace=True", "color": "C1"},
    "checkpoint": {"label": "checkpoint", "color": "C7"},
}
_PRECISIONS = {"gpu-tf32": "TF32", "gpu-autocast": "autocast"}


def create_tables(rows: list[Row]) -> Iterator[Table]:
    step_rows = [row for row in rows if row["mode"] not in ("peers", *GPU_MODES)]
    yield Table("cases", "Model steps", [*map(_format_step, step_rows)], 4)
    yield Table("cases", "Training", [record for row in rows for record in _format_losses(row)], 2)
    gpu_records = [_format_gpu_step(row) for row in rows if row["mode"] in GPU_MODES]
    yield Table("summary", "Speed-up over eager, in wall time", gpu_records, 3)
    for step, part in (("training", "summary"), ("inference", "cases")):
        title = f"{step.capitalize()}: speed-up over the eager baseline, and peak MB"
        yield Table(part, title, [*map(_format_providers, _select_peers_mode(rows, step))])


def _select_peers_mode(rows: list[Row], step: str) -> list[Row]:
    return [row for row in rows if (row["mode"], row["step"]) == ("peers", step)]


def _compute_speedup(row: Row, provider: str) -> Ratio:
    return compute_ratio(row["wall"]["stock"], row["wall"][provider])


def _format_model(row: Row) -> str:
    return f"{row['model']} {text.format_shape(row['input'])}"


def _format_peak_memory(row: Row) -> str:
    return text.format_megabytes(row["memory"]["stock"], row["memory"]["elukit"])


def _format_step(row: Row) -> dict[str, str]:
    return {
        "model": _format_model(row),
        **{field: row[field] for field in ("dtype", "mode", "step")},
        "baseline": format_duration(row["wall"]["stock"][0]),
        "elukit": format_duration(row["wall"]["elukit"][0]),
        "speed-up": format_ratio(_compute_speedup(row, "elukit")),
        "peak MB, baseline / elukit": _format_peak_memory(row),
    }


def _format_losses(row: Row) -> Iterator[dict[str, str]]:
    for name, (first_loss, last_loss) in row.get("loss", {}).items():
        record = {"model": _format_model(row), "provider": text.get_display_name(name)}
        losses = {"first loss": f"{first_loss:.4g}", "last loss": f"{last_loss:.4g}"}
        yield record | {"steps": str(row["training steps"])} | losses


def _format_gpu_step(row: Row) -> dict[str, str]:
    return {
        "model": _format_model(row),
        "precision": _PRECISIONS.get(row["mode"]) or row["dtype"],
        "step": row["step"],
        "eager": format_duration(row["wall"]["stock"][0]),
        "fuse": format_ratio(_compute_speedup(row, "elukit")),
        "recompute=False": format_ratio(_compute_speedup(row, "elukit, recompute=False")),
        "peak MB, eager / fuse": _format_peak_memory(row),
    }


def _format_providers(row: Row) -> dict[str, str]:
    record = {"model": _format_model(row)}
    for name, timing in row["wall"].items():
        speedup = text.format_factor(_compute_speedup(row, name).value)
        speed = format_duration(*timing) if name == "stock" else speedup
        record[text.get_display_name(name)] = f"{speed}, {row['memory'][name] / 1e6:.0f}"
    return record


def draw_plot(figure: Any, rows: list[Row]) -> str:
    """Draw the training steps of the mode "peers" or, if there are none, every step."""
    selected = _select_peers_mode(rows, "training")
    labels = [*map(_format_model, selected)] or [*map(text.format_case, rows)]
    rows, artists = selected or rows, []
    names = [name for name in _BAR_STYLES if any(name in row["wall"] for row in rows)]
    figure.set_size_inches(10, 2 + (0.15 + 0.09 * len(names)) * len(rows))
    (memory_axes, time_axes), height = figure.subplots(1, 2, sharey=True), 0.8 / len(names)
    for i, name in enumerate(names):
        timed = {index: row for index, row in enumerate(rows) if name in row["wall"]}
        y, style = np.array([*timed]) - 0.4 + (i + 0.5) * height, _BAR_STYLES[name]
        savings = [row["memory"]["stock"] / max(row["memory"][name], 1) for row in timed.values()]
        x, errors = plot.compute_error_bars([_compute_speedup(row, name) for row in timed.values()])
        artists.append(memory_axes.barh(y, savings, height, **style))
        time_axes.barh(y, x, height, xerr=errors, error_kw={"lw": 0.8}, **style)
    for axes, title in ((memory_axes, "Peak memory reduction"), (time_axes, "Speed-up")):
        plot.set_ratio_axes(axes, labels)
        axes.set_title(title)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}×")
    plot.add_legend(figure, artists)
    return f"A {'training' if selected else 'model'} step relative to the eager baseline (1×)"
