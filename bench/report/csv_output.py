"""Results as CSV: one metric per line, so that every study has the same last five columns."""

import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any

from ..harness.results import NON_FINITE_VALUE, Result, Row
from .rows import CASE_FIELDS, compute_bandwidth, compute_speedup, get_errors
from .table import format_case_fields, format_hardware, sanitize_text

#: A provider, the metric's name, its value and its spread.
Metric = tuple[str, str, Any, float | None]
_METRIC_COLUMNS = ("contestant", "figure", "value", "spread", "note")


def encode_csv(results: Sequence[Result]) -> bytes:
    """Serialize `results`. The byte order mark makes spreadsheets decode the file as UTF-8."""
    records = []
    for result in results:
        run = {key: result.get(key) for key in ("label", "commit", "date")}
        run |= {"hardware": format_hardware(result), "study": result["name"]}
        for row in result["rows"]:
            case = run | format_case_fields(row) | {"elements": row.get("elements")}
            errors = [f"{status}: {message}" for status, message in get_errors(row).items()]
            notes = row.get("note", "").split("; ")  # Each starts with its provider's name.
            for metric in [*iterate_metrics(row)] or [("", "", None, None)]:
                note = "; ".join(errors + [n for n in notes if n.startswith(f"{metric[0]} ")])
                records.append(case | dict(zip(_METRIC_COLUMNS, (*metric, note), strict=True)))
    case_columns = [field for field in CASE_FIELDS if any(field in record for record in records)]
    columns = ["label", "commit", "date", "hardware", "study", *case_columns, "elements"]
    file = io.StringIO()
    writer = csv.DictWriter(file, [*columns, *_METRIC_COLUMNS])
    writer.writeheader()
    writer.writerows({k: _format_cell(v) for k, v in record.items()} for record in records)
    return file.getvalue().encode("utf-8-sig")


def iterate_metrics(row: Row) -> Iterator[Metric]:
    """Yield the metrics of a row of any study, under their names in the CSV format."""
    for clock in ("wall", "device"):
        for name, (seconds, spread) in row.get(clock, {}).items():
            yield name, f"{clock} seconds", seconds, spread
            if "tensors" in row:
                yield name, f"{clock} GB/s", compute_bandwidth(row, clock, name), spread
            if name != "elukit" and (speedup := compute_speedup(row, clock, name)):
                yield name, f"{clock} time over elukit's", *speedup
    for name, byte_count in row.get("memory", {}).items():
        yield name, "peak bytes", byte_count, None
    for name, errors in row.get("ulp", {}).items():
        if isinstance(errors, list):
            yield name, "value ulp", errors[0], None
            yield name, "slope ulp", errors[1], None
        else:
            yield name, "ulp", errors, None
    for name, curves in row.get("curves", {}).items():
        for quantity, curve in zip(("value", "slope"), curves, strict=True):
            for edge, error in zip(row["edges"], curve, strict=False):
                yield name, f"{quantity} ulp from z = {-edge:g}", error, None
    for state, stages in row.get("seconds", {}).items():
        yield from ((state, f"{stage} seconds", value, None) for stage, value in stages.items())
    for key in ("mean", "dead", "loss", "variance"):
        if row.get("part") == "digits" and key in row:
            for name, curve in zip(("lowest", "median", "highest"), row[key], strict=True):
                yield from ((name, f"{key} at epoch {i}", v, None) for i, v in enumerate(curve))
        elif key in row:
            yield from (("", f"{key} at layer {i}", v, None) for i, v in enumerate(row[key], 1))


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < NON_FINITE_VALUE else "inf"
    if isinstance(value, str):  # A spreadsheet would evaluate text that starts like a formula.
        return "'" * sanitize_text(value).startswith(("=", "+", "-", "@")) + sanitize_text(value)
    return value
