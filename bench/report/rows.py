"""Queries on the rows of a result. `clock` is the row's field "wall" or "device"."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..harness.cases import FORCED_KERNELS, ITEMSIZE
from ..harness.results import Result, Row

#: The fields that identify a case, in display order.
CASE_FIELDS = (
    *("framework", "part", "model", "workload", "case", "activation", "function", "input"),
    *("dtype", "route", "mode", "step", "pass"),
)
_NON_BASELINES = ("elukit", FORCED_KERNELS, "copy")


class Ratio(NamedTuple):
    value: float
    #: The interquartile range over the value.
    spread: float


def compute_ratio(numerator: Sequence[float], denominator: Sequence[float]) -> Ratio:
    """Divide two (value, spread) pairs. The spreads add in quadrature."""
    return Ratio(numerator[0] / denominator[0], math.hypot(numerator[1], denominator[1]))


def compute_speedup(row: Row, clock: str, baseline: str = "fastest") -> Ratio | None:
    """Return the time of `baseline` over elukit's, or None if either did not run.

    In a row with the provider "stock", which is the unmodified model, "fastest" selects that.
    """
    times, names = row[clock], [baseline]
    if baseline == "fastest":
        names = ["stock"] if "stock" in times else list_valid_baselines(row, clock)
    timings = [times[name] for name in names if name in times]
    return compute_ratio(min(timings), times["elukit"]) if timings and "elukit" in times else None


def compute_bandwidth(row: Row, clock: str, provider: str) -> float:
    """Return the minimum memory traffic of the case over the provider's time, in GB/s."""
    tensor_count = 2 if provider == "copy" else row["tensors"]
    byte_count = tensor_count * row["elements"] * ITEMSIZE[row["dtype"]]
    return float(byte_count / row[clock][provider][0] / 1e9)


def select_clock(*rows: Row) -> str:
    return "device" if all("device" in row for row in rows) else "wall"


def list_baselines(rows: Iterable[Row], clock: str) -> list[str]:
    providers = dict.fromkeys(name for row in rows for name in row[clock])
    return [name for name in providers if name not in _NON_BASELINES]


def list_valid_baselines(row: Row, clock: str) -> list[str]:
    """Return the baselines that may count as the fastest."""
    disqualified = row.get("disqualified", ())
    return [name for name in list_baselines([row], clock) if name not in disqualified]


def list_measured_rows(result: Result) -> list[Row]:
    """Return the rows with measurements. A failed row of `accuracy` still has its errors."""
    return [row for row in result["rows"] if "activation" in row or not get_errors(row)]


def get_errors(row: Row) -> dict[str, str]:
    return {status: row[status] for status in ("failed", "skipped") if status in row}


def group_rows(rows: Iterable[Row], *fields: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row[field] for field in fields), []).append(row)
    return groups
