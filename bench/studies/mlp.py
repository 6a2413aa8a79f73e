"""Times the fused MLP's Triton kernels against eager PyTorch and the modes of torch.compile."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from itertools import product

from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..report.rows import compute_speedup
from ..report.table import Table, format_duration, format_megabytes, format_ratio, format_shape
from .model_specs import MLP_WIDTHS

#: "bfloat16" is autocast with float32 weights.
PRECISIONS = ("bfloat16", "tf32", "float32")
#: "elukit-compiled" is the fused model under torch.compile's default mode.
BASELINES = ("eager", "compile", "reduce-overhead", "max-autotune", "elukit-compiled")
#: The size of a rollout in robot RL. Inference runs on this many rows, unless training has fewer.
INFERENCE_ROW_COUNT = 4096


def create_jobs(
    framework: Framework,
    networks: Sequence[str],
    precisions: Sequence[str],
    row_counts: Sequence[int],
    baselines: Sequence[str],
    seconds: float,
) -> list[Job]:
    """Return a training step for each of `row_counts`, and one of inference."""
    measure_case = import_module(".torch_mlp", __package__).measure_case
    steps = [
        ("inference", min(INFERENCE_ROW_COUNT, *row_counts)),
        *product(["training"], sorted({*row_counts})),
    ]
    rows = [
        {"model": name, "input": [row_count, MLP_WIDTHS[name][0]], "dtype": dtype, "step": step}
        for name, dtype, (step, row_count) in product(networks, precisions, steps)
    ]
    return [Job(row, partial(measure_case, framework, row, baselines, seconds)) for row in rows]


def create_tables(rows: list[Row]) -> Iterator[Table]:
    baselines = [name for name in BASELINES if any(name in row["wall"] for row in rows)]
    wall_records, device_records = [], []
    for row in rows:
        network = f"{row['model']} {format_shape(row['input'])}"
        case = {"network": network, "precision": row["dtype"], "step": row["step"]}
        record = case | {"elukit": format_duration(row["wall"]["elukit"][0])}
        record |= {name: format_ratio(compute_speedup(row, "wall", name)) for name in baselines}
        peaks = format_megabytes(row["memory"]["eager"], row["memory"]["elukit"])
        wall_records.append(record | {"peak MB, eager / elukit": peaks})
        if times := row.get("device"):
            names = [name for name in ("elukit", *baselines) if name in times]
            device_records.append(case | {name: format_duration(times[name][0]) for name in names})
    title = "Wall time of the Triton MLP, and its speed-up over each baseline"
    yield Table("summary", title, wall_records, 3)
    yield Table("cases", "Device time, summed over a step's kernels", device_records, 3)
