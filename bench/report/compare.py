"""Compares two results of one study, case by case."""

import math
from collections.abc import Iterator
from statistics import geometric_mean

from ..harness.errors import UserError
from ..harness.results import Result, Row
from . import rows as query
from . import table as text
from .csv_output import iterate_metrics
from .rows import Ratio, compute_ratio
from .table import Table, format_case, format_ratio

#: Two runs of the same code differ by up to about this fraction, whatever their spreads.
_NOISE_FLOOR = 0.1

RowPairs = dict[str, tuple[Row, Row]]


def create_comparison_tables(a: Result, b: Result) -> list[Table]:
    if a["study"] != b["study"]:
        raise UserError(f"Cannot compare results of different studies: {a['study']}, {b['study']}.")
    a_rows, b_rows = ({format_case(r): r for r in query.list_measured_rows(run)} for run in (a, b))
    pairs = {case: (row, b_rows[case]) for case, row in a_rows.items() if case in b_rows}
    errors = [
        {"case": format_case(row), "note": f"{status} in {run}: {message}"}
        for run, result in (("A", a), ("B", b))
        for row in result["rows"]
        for status, message in query.get_errors(row).items()
    ]
    if not pairs and not errors:
        raise UserError("The two results have no measured case in common.")
    timed = {case: pair for case, pair in pairs.items() if "elukit" in pair[0].get("wall", ())}
    unpaired = [
        {"case": case, "run": "A" if case in a_rows else "B"}
        for case in a_rows | b_rows
        if case not in pairs
    ]
    tables = [
        _compare_metrics({case: pair for case, pair in pairs.items() if case not in timed}),
        Table("notes", "Measured in one run only", unpaired, 2),
        *_compare_times(timed),
        Table("notes", "Failed or skipped", errors, 2),
    ]
    return [table for table in tables if table.records]


def _classify_change(change: Ratio | None, increase: str, decrease: str) -> str:
    """Return `increase` or `decrease`, or "" if `change` is within the noise."""
    if change is None or abs(math.log(change.value)) <= max(change.spread, _NOISE_FLOOR):
        return ""
    return increase if change.value > 1 else decrease


def _compute_change(a: tuple[float, float | None], b: tuple[float, float | None]) -> Ratio:
    """Return b / a for two (value, spread) pairs, extended to zero and negative values."""
    factor = 1 + abs(b[0] - a[0]) / max(min(abs(a[0]), abs(b[0])), 1e-6)
    return Ratio(factor if b[0] > a[0] else 1 / factor, math.hypot(a[1] or 0, b[1] or 0))


def _compare_times(pairs: RowPairs) -> Iterator[Table]:
    records, changes = [], []
    for case, pair in pairs.items():
        clock = query.select_clock(*pair)
        timings = [row[clock]["elukit"] for row in pair]
        changes.append(compute_ratio(*timings))
        # The speed-up counts only the baselines that both runs have.
        baselines = set.intersection(*({*query.list_valid_baselines(r, clock)} for r in pair))
        shared = [{name: row[clock][name] for name in ("elukit", *baselines)} for row in pair]
        before, after = (query.compute_speedup({clock: times}, clock) for times in shared)
        speedup_change = compute_ratio(after, before) if before and after else None
        memory = [row["memory"]["elukit"] for row in pair if "memory" in row]
        memory_change = _compute_change((memory[0], 0), (memory[-1], 0)) if memory else None
        verdicts = (
            _classify_change(changes[-1], "faster", "slower"),
            _classify_change(speedup_change, "higher speed-up", "lower speed-up"),
            _classify_change(memory_change, "larger", "smaller"),
        )
        record = {
            "case": case,
            "beyond noise": ", ".join(filter(None, verdicts)),
            "time": " / ".join(text.format_duration(seconds) for seconds, _ in timings),
            "A over B": format_ratio(changes[-1]),
            "speed-up": f"{format_ratio(before, False)} / {format_ratio(after, False)}",
            "peak MB": text.format_megabytes(*memory) or text.MISSING,
        }
        records.append(record)
    yield Table("cases", "elukit in A / B", records, 2)
    if changes:
        labels = [_classify_change(c, "faster", "slower") or "within noise" for c in changes]
        counts = {label: str(labels.count(label)) for label in ("faster", "slower", "within noise")}
        mean = text.format_factor(geometric_mean(change.value for change in changes))
        yield Table("summary", "Times in B", [counts | {"A over B, geometric mean": mean}], 0)


def _compare_metrics(pairs: RowPairs) -> Table:
    """Compare the rows that have no timing of elukit. Only the last point of a curve counts."""
    records = []
    for case, pair in pairs.items():
        a, b = (
            {
                " ".join(map(text.get_display_name, (provider, metric.split(" at ")[0]))): (v, s)
                for provider, metric, v, s in iterate_metrics(row | {"curves": {}})
            }
            for row in pair
        )
        for metric in filter(b.__contains__, a):
            verdict = _classify_change(_compute_change(a[metric], b[metric]), "higher", "lower")
            values = {"A": text.format_number(a[metric][0]), "B": text.format_number(b[metric][0])}
            records.append({"case": case, "metric": metric, "beyond noise": verdict, **values})
    return Table("cases", "Metrics", records, 3)
