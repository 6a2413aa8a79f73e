"""Runs a study's jobs, and writes its outputs."""

import mimetypes
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil
import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .harness import results
from .harness.errors import UserError
from .harness.results import Job, Result
from .report.csv_output import encode_csv
from .report.plot import render_plot
from .report.rows import list_measured_rows
from .report.table import format_case, format_setup
from .report.terminal import print_message, print_tables, stderr_console
from .studies import STUDIES, create_result_tables

_PLOT_FORMATS = ("png", "svg", "pdf")


def get_file_format(path: Path, study: str) -> str:
    """Return the format that the suffix of `path` names. An unknown suffix selects JSON."""
    suffix = path.suffix.lower().removeprefix(".")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file.")
    if suffix in _PLOT_FORMATS and STUDIES[study].draw_plot is None:
        raise UserError(f"{study} has no plot to write to {path}.")
    if suffix in ("json", "csv", *_PLOT_FORMATS):
        return suffix
    if any(mimetypes.guess_type(path.name)) or suffix in ("xlsx", "md", "parquet", "yaml"):
        raise UserError(f"Cannot write {path}: end the name in .json, .csv, .png, .svg or .pdf.")
    return "json"


def write_output(path: Path, runs: Sequence[Result]) -> None:
    """Write `runs` to `path`. Only CSV can hold more than one."""
    study = runs[0]["study"]
    file_format, draw_plot = get_file_format(path, study), STUDIES[study].draw_plot
    if file_format != "csv" and len(runs) > 1:
        raise UserError(f"{path} can hold only one result. For a plot of each, use --plots.")
    if file_format in _PLOT_FORMATS and draw_plot:
        if not list_measured_rows(runs[0]):
            raise UserError(f"Nothing was measured, so there is no plot to write to {path}.")
        data = render_plot(runs[0], draw_plot, file_format)
    else:
        data = encode_csv(runs) if file_format == "csv" else results.encode_json(runs[0])
    results.write_atomically(path, data)


def run_study(result: Result, jobs: Sequence[Job], outputs: Sequence[Path], force: bool) -> None:
    """Run `jobs`, saving `result` after each, then print and plot the finished ones."""
    if not jobs:
        raise UserError(f"These options leave nothing to run in {' or '.join(result['devices'])}.")
    is_plot = {path: get_file_format(path, result["study"]) in _PLOT_FORMATS for path in outputs}
    with ExitStack() as stack:
        for path in is_plot:
            stack.enter_context(results.reserve_output(path, force))
        _run_jobs(result, jobs, [path for path in is_plot if not is_plot[path]])
        print_tables(create_result_tables(result), format_setup(result))
        for path in is_plot:
            if list_measured_rows(result) if is_plot[path] else result["rows"]:
                write_output(path, [result])
                print_message(f"Wrote {path}")
    if not result["complete"]:
        raise typer.Exit(130)
    if any("failed" in row for row in result["rows"]):
        raise typer.Exit(1)


def _run_jobs(result: Result, jobs: Sequence[Job], paths: Sequence[Path]) -> None:
    if result["study"] != "accuracy" and (load := psutil.cpu_percent(0.2)) > 25:
        result["warnings"].append(f"The CPU was already {load:.0f}% busy, which distorts timings.")
        print_message(f"Warning: {result['warnings'][-1]}")
    rows, label = result["rows"], TextColumn("{task.description}", markup=False)
    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), label
    is_terminal = stderr_console.is_terminal
    # auto_refresh would start a thread, which would disturb the timing.
    bar = Progress(*columns, console=stderr_console, auto_refresh=False, disable=not is_terminal)
    try:
        with bar, _record_interrupts() as interrupts:
            task = bar.add_task("", total=len(jobs))
            for job in jobs:
                description = format_case(job.row)
                bar.update(task, completed=len(rows), description=description, refresh=True)
                if not is_terminal:
                    print_message(f"{len(rows) + 1}/{len(jobs)} {description}")
                rows.append(results.round_floats(job.run()))
                result["complete"] = len(rows) == len(jobs)
                for path in paths:
                    write_output(path, [result])
                if interrupts:
                    raise KeyboardInterrupt
            bar.update(task, visible=False)
    except KeyboardInterrupt:
        print_message(f"Interrupted after {len(rows)} of {len(jobs)} cases.")


@contextmanager
def _record_interrupts() -> Iterator[list[int]]:
    """Record each SIGINT, since Python discards a KeyboardInterrupt in JAX's `gc` callback."""
    interrupts: list[int] = []

    def handle_signal(signal_number: int, frame: Any) -> None:
        interrupts.append(signal_number)
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGINT, handle_signal)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous_handler)
