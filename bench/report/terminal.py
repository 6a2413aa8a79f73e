"""Prints tables and messages."""

import codecs
import io
import sys
from collections.abc import Iterable
from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from .table import Table, sanitize_text

stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)

_ASCII_REPLACEMENTS = {"×": "x", "±": "~", "µ": "u", "–": "-", "∞": "inf", "…": "..."}


def enable_ascii_fallback() -> None:
    """Print ASCII replacements for the characters that the console cannot encode."""

    def replace_character(error: Any) -> tuple[str, int]:
        return _ASCII_REPLACEMENTS.get(error.object[error.start], "?"), error.start + 1

    codecs.register_error("elukit-bench", replace_character)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="elukit-bench")


def print_message(message: str) -> None:
    stderr_console.print(message, soft_wrap=True)


def print_tables(tables: Iterable[Table], *footnotes: str) -> None:
    """Print to stdout. `Text` prevents rich from parsing brackets as markup."""
    for table in tables:
        if not table.is_redundant:
            rich_table = rich.table.Table(
                box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
            )
            for i, name in enumerate(table.header):
                justify: Any = "left" if i < table.text_column_count else "right"
                rich_table.add_column(Text(sanitize_text(name)), justify=justify, overflow="fold")
            for row in table.rows:
                rich_table.add_row(*(Text(sanitize_text(cell)) for cell in row))
            stdout_console.print(Text(sanitize_text(table.title), "bold"), rich_table)
    for note in footnotes:
        stdout_console.print(Text(sanitize_text(note), "dim"))
