"""`Table`, and the functions that format its cells."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..harness.cases import BACKWARD
from ..harness.results import NON_FINITE_VALUE, Result, Row
from .rows import CASE_FIELDS, Ratio

MISSING = "–"
#: Result files use the keys as provider and metric names. Tables and plots show the values.
_DISPLAY_NAMES = {
    "stock": "baseline",
    "stock elu": "native elu",
    "stock selu": "native selu",
    "slope ulp": "derivative ulp",
}


class Table(NamedTuple):
    #: The name by which a block of a Markdown page selects the table.
    part: str
    title: str
    #: Each line's cells, by column name. Columns are ordered by their first occurrence.
    records: Sequence[Mapping[str, str]]
    #: The number of leading columns that hold left-aligned text. The rest are numeric.
    text_column_count: int = 1
    #: True if it only rearranges other tables. The terminal omits it.
    is_redundant: bool = False

    @property
    def header(self) -> list[str]:
        return list(dict.fromkeys(column for record in self.records for column in record))

    @property
    def rows(self) -> list[list[str]]:
        header = self.header
        return [[record.get(column, MISSING) for column in header] for record in self.records]


def get_display_name(name: str) -> str:
    return _DISPLAY_NAMES.get(name, name)


def format_case_fields(row: Row) -> dict[str, str]:
    fields = [field for field in CASE_FIELDS if field in row]
    return {f: format_shape(row[f]) if f == "input" else str(row[f]) for f in fields}


def format_case(row: Row) -> str:
    return " ".join(format_case_fields(row).values())


def format_hardware(result: Result) -> str:
    descriptions = (
        device["gpu"]
        or f"{result['cpu']}, {device['threads']} thread{'s' * (device['threads'] > 1)}"
        for device in result["devices"].values()
    )
    return " and ".join(dict.fromkeys(descriptions))


def format_setup(result: Result) -> str:
    """Return the run's hardware, versions, commit, date, label and warnings."""
    metadata = (
        format_hardware(result),
        result["system"],
        ", ".join(f"{name} {version}" for name, version in result["versions"].items()),
        result.get("commit") and f"commit {result['commit']}",
        result["date"],
        result.get("label"),
    )
    sentences = ["; ".join(filter(None, metadata)) + ".", *result.get("warnings", ())]
    return " ".join(sentences) + ("" if result["complete"] else " The run did not finish.")


def sanitize_text(text: str) -> str:
    """Remove line breaks and control characters."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


def format_shape(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape))


def format_number(value: float) -> str:
    if value >= NON_FINITE_VALUE:
        return "∞"
    return format(value, ".3g" if value < 100 else ".0f" if value < 1e5 else ".0e")


def format_factor(value: float) -> str:
    return f"{value:.{2 if value < 10 else 0}f}×"


def format_ratio(ratio: Ratio | None, with_spread: bool = True) -> str:
    if ratio is None:
        return MISSING
    return format_factor(ratio.value) + _format_spread(ratio.spread if with_spread else None)


def format_duration(seconds: float, spread: float | None = None) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{format_number(seconds * scale)} {unit}{_format_spread(spread)}"


def _format_spread(spread: float | None) -> str:
    return "" if spread is None else f" ±{spread / 2:.0%}"


def format_megabytes(*byte_counts: float) -> str:
    return " / ".join(format_number(byte_count / 1e6) for byte_count in byte_counts)


def format_series(row: Row) -> str:
    """Return the row's framework, dtype and pass, such as "torch bf16 fwd"."""
    dtype = row.get("dtype", "float32").replace("bfloat", "bf").replace("float", "fp")
    return f"{row['framework']} {dtype} {'fwd+bwd' if row['pass'] == BACKWARD else 'fwd'}"
