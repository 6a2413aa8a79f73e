"""The host time of a fused module and of the original, on inputs with negligible device time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

from ..harness.cases import BACKWARD, PASSES
from ..harness.errors import UserError
from ..harness.framework import Framework
from ..harness.results import Job, Row
from ..report.rows import compute_ratio
from ..report.table import Table, format_duration, format_ratio

_MODULES = ("ELU", "SiLU", "PReLU")
_SHAPE = (2, 16)


def open_stub_driver(module_name: str) -> AbstractContextManager[Any]:
    """Return a context in which Triton launches go to the stub driver in `module_name`, if any."""
    try:
        return import_module(module_name).device(emulate=False) if module_name else nullcontext()
    except (ImportError, AttributeError) as error:
        raise UserError(f"--stub-driver {module_name} cannot be used: {error}") from error


def create_jobs(framework: Framework, has_stub_driver: bool, seconds: float) -> list[Job]:
    """The "triton" cases require a GPU or a stub driver."""
    backends = ("native", "triton") if framework.gpu_name or has_stub_driver else ("native",)
    rows = [
        {"function": module, "route": backend, "pass": pass_}
        for backend, module, pass_ in product(backends, _MODULES, PASSES)
    ]
    return [Job(row, partial(measure_case, framework, row, seconds)) for row in rows]


def measure_case(framework: Framework, row: Row, seconds: float) -> Row:
    from torch import nn

    x, ek = framework.create_random(_SHAPE, 0), framework.elukit
    baseline, fused = (getattr(nn, row["function"])().to(x) for _ in range(2))
    baseline.forward = baseline.forward  # Bind it before `fuse` wraps the class's `forward`.
    ek.fuse(fused)
    grad = x.clone() if row["pass"] == BACKWARD else None
    calls = {
        name: framework.create_call(module.requires_grad_(grad is not None), [x], grad)
        for name, module in (("stock", baseline), ("elukit", fused))
    }
    with ek.backend("triton") if row["route"] == "triton" else nullcontext():
        framework.warm_up(calls)
        return {"wall": framework.measure_wall_times(calls, seconds)}


def create_tables(rows: list[Row]) -> Iterator[Table]:
    records = []
    for row in rows:
        baseline, fused = row["wall"]["stock"], row["wall"]["elukit"]
        times = {"baseline": baseline[0], "fused": fused[0], "overhead": fused[0] - baseline[0]}
        record = {"module": row["function"], "back end": row["route"], "pass": row["pass"]}
        record |= {column: format_duration(seconds) for column, seconds in times.items()}
        records.append(record | {"fused / baseline": format_ratio(compute_ratio(fused, baseline))})
    yield Table("summary", "Host time of one call", records, 3)
