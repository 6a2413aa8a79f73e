"""Plotting code that the studies share. Matplotlib is slow to import, so it is loaded lazily."""

import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..harness.cases import FORCED_KERNELS
from ..harness.results import Result, Row
from .rows import list_measured_rows
from .table import format_hardware, sanitize_text

#: Draws a study's rows on a Matplotlib figure, and returns the title.
PlotFunction = Callable[[Any, list[Row]], str]

_RC_PARAMS: Any = {
    "text.parse_math": False,
    # Store text in SVG and PDF as searchable text, not as outlines.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
}
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "elukit": {"label": "elukit", "color": "C0", "linewidth": 2.4},
    FORCED_KERNELS: {"label": "elukit, kernels forced", "color": "C9", "linestyle": ":"},
    "eager": {"label": "torch eager", "color": "C2", "linestyle": "--"},
    "in-place": {"label": "torch in place", "color": "C1", "linestyle": "-."},
    "compile": {"label": "torch.compile", "color": "C3", "linestyle": "--"},
    "jax.nn": {"label": "jax.nn", "color": "C4", "linestyle": ":"},
    "copy": {"label": "a copy", "color": "0.2"},
}


def render_plot(result: Result, draw_plot: PlotFunction, file_format: str) -> bytes:
    """Return the result's plot as a "png", "svg" or "pdf" file."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_RC_PARAMS):
        figure, file = Figure(layout="constrained"), io.BytesIO()
        title = draw_plot(figure, list_measured_rows(result))
        versions = ", ".join(f"{name} {result['versions'][name]}" for name in result["devices"])
        metadata = filter(None, [format_hardware(result), versions, result.get("label")])
        figure.suptitle(f"{title}\n{sanitize_text('; '.join(metadata))}")
        figure.savefig(file, format=file_format, dpi=110)
    return file.getvalue()


def get_line_styles(providers: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Return each provider's Matplotlib keywords. A user's providers cycle through C5 to C8."""
    names = dict.fromkeys(providers)
    styles = dict(_LINE_STYLES)
    for i, name in enumerate(name for name in names if name not in _LINE_STYLES):
        styles[name] = {"label": sanitize_text(name), "color": f"C{5 + i % 4}"}
    return {name: {"linewidth": 1.3} | styles[name] for name in names}


def compute_error_bars(measurements: Sequence[Sequence[float]]) -> tuple[Any, Any]:
    """Return the values of (value, spread) pairs, and error bars that end above zero."""
    values, spreads = np.array(measurements).T
    return values, values * np.minimum(spreads / 2, 0.9)


def set_log_ticks(axis: Any, subs: tuple[float, ...] = (1,), unit: str = "") -> None:
    from matplotlib.ticker import LogLocator, NullLocator

    axis.set_major_locator(LogLocator(subs=subs, numticks=20 if len(subs) > 1 else 6))
    axis.set_major_formatter(lambda value, _: f"{value:g}{unit}")
    axis.set_minor_locator(NullLocator())


def set_ratio_axes(axes: Any, labels: Sequence[str], **text_options: Any) -> None:
    """List `labels` down the y axis, and mark the ratio 1 on the x axis."""
    axes.axvline(1, color="0.2", linewidth=1)
    axes.set_yticks(range(len(labels)), [*map(sanitize_text, labels)], **text_options)
    axes.set_ylim(len(labels) - 0.4, -0.6)


def add_legend(figure: Any, artists: Iterable[Any], column_count: int = 6) -> None:
    """Add one entry for each distinct label of `artists`."""
    handles = {artist.get_label(): artist for artist in artists}
    figure.legend([*handles.values()], [*handles], loc="outside lower center", ncols=column_count)
