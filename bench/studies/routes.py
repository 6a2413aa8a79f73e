"""Times one activation against the native one in each execution context that `--route` names."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

from ..harness.cases import ITEMSIZE
from ..harness.errors import CaseSkipped
from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..harness.validation import require_close
from ..report import plot
from ..report.rows import compute_speedup, group_rows
from ..report.table import Table, format_ratio, format_shape

#: These run in every route by default, and are the only functions in JAX.
MAIN_FUNCTIONS = ("elu", "elu+bias")
#: These run in "eager" and "autograd" by default. "fused-" is torch's module after `fuse`.
OTHER_FUNCTIONS = (
    *("leaky_relu+bias", "prelu", "pelu", "elu_plus_one", "alpha_dropout"),
    *("layer-elu", "fused-elu", "fused-prelu", "fused-leaky_relu"),
)
FUNCTIONS = (*MAIN_FUNCTIONS, *OTHER_FUNCTIONS)
TORCH_ROUTES = (
    *("eager", "autograd", "double-backward", "checkpoint", "dispatch-mode"),
    *("compiled", "compiled-autograd", "vmap", "grad", "jvp", "vmap-grad", "dtensor", "subclass"),
)
#: "compile-time" traces and compiles the gradient of a 50-layer network.
JAX_ROUTES = ("eager", "compiled", "vmap", "grad", "compile-time")
ROUTES = tuple(dict.fromkeys([*TORCH_ROUTES, *JAX_ROUTES]))
DEFAULT_SHAPES = ((1, 512), (48, 500), (600, 500), (4096, 512))
_SERIES_FIELDS = ("framework", "function", "route", "dtype")


def create_jobs(
    frameworks: Sequence[Framework],
    functions: Sequence[str],
    routes: Sequence[str],
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[str],
    force_kernels: bool,
    seconds: float,
) -> list[Job]:
    """If `routes` is empty, each function runs in its default routes."""
    jobs = []
    for framework, function in product(frameworks, functions):
        is_main, is_jax = function in MAIN_FUNCTIONS, framework.name == "jax"
        if is_jax and (force_kernels or not is_main):
            continue
        supported = JAX_ROUTES if is_jax else TORCH_ROUTES
        defaults = supported if is_main else supported[:2]
        for route, dtype, shape in product(routes or defaults, dtypes, shapes):
            row: Row = {"framework": "jax"} if is_jax else {}
            row |= {"function": function, "route": route, "dtype": dtype, "input": list(shape)}
            if route in supported:
                jobs.append(Job(row, partial(measure_case, framework, row, force_kernels, seconds)))
    return jobs


def measure_case(framework: Framework, row: Row, force_kernels: bool, seconds: float) -> Row:
    """Validate and time one case. `force_kernels` selects elukit's kernels at any size."""
    shape, dtype = row["input"], row["dtype"]
    framework.require_memory(30 * shape[0] * shape[1] * ITEMSIZE[dtype])
    providers = import_module(f".{framework.name}_routes", __package__)
    with framework.enable_precision(dtype):
        x, bias = (framework.create_random(s, i, dtype) for i, s in enumerate((shape, shape[1:])))
        with providers.open_calls(row["function"], row["route"], x, bias, force_kernels) as calls:
            outputs = {}
            for name, call in calls.items():
                try:
                    outputs[name] = framework.to_numpy(providers.compute_output(call))
                except RuntimeError as error:
                    if name == "elukit" and not force_kernels:
                        raise
                    provider = "elukit" if name == "elukit" else "the baseline"
                    reason = str(error).partition("\n")[0]
                    raise CaseSkipped(f"{provider} does not support it: {reason}") from error
            require_close(outputs["stock"], outputs["elukit"], dtype)
            return {"wall": framework.measure_wall_times(calls, seconds)}


def _group_speedups(rows: list[Row]) -> dict[tuple[str, ...], dict[str, Any]]:
    """Return each series' speed-up by shape. A row without a "framework" field is PyTorch's."""
    groups = group_rows(({"framework": "torch"} | row for row in rows), *_SERIES_FIELDS)
    return {
        key: {format_shape(row["input"]): compute_speedup(row, "wall") for row in group}
        for key, group in groups.items()
    }


def create_tables(rows: list[Row]) -> Iterator[Table]:
    shapes = dict.fromkeys(format_shape(row["input"]) for row in rows)
    records = [
        dict(zip(_SERIES_FIELDS, key, strict=True))
        | {shape: format_ratio(speedups.get(shape)) for shape in shapes}
        for key, speedups in _group_speedups(rows).items()
    ]
    yield Table("summary", "Speed-up over the native function in the same context", records, 4)


def draw_plot(figure: Any, rows: list[Row]) -> str:
    series, artists = _group_speedups(rows), []
    figure.set_size_inches(9, 2 + 0.17 * len(series))
    axes = figure.add_subplot(xscale="log")
    for shape in dict.fromkeys(format_shape(row["input"]) for row in rows):
        ratios = {y: each[shape] for y, each in enumerate(series.values()) if shape in each}
        x, errors = plot.compute_error_bars([*ratios.values()])
        artists.append(axes.errorbar(x, [*ratios], None, errors, "o", ms=4, lw=0.8, label=shape))
    plot.set_ratio_axes(axes, [*map(" ".join, series)], size=8)
    plot.set_log_ticks(axes.xaxis, (1, 2, 5), "×")
    plot.add_legend(figure, artists)
    return "elukit's speed-up over the native function in the same context (below 1× is a slowdown)"
