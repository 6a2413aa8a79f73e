"""Fills the generated blocks of a Markdown page."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from ..harness.errors import UserError
from ..harness.results import Result, write_atomically
from .table import Table, format_setup, sanitize_text

#: The content of a block that names no parts.
_DEFAULT_PARTS = ("setup", "plot", "summary", "cases", "notes")
_PARTS = (*_DEFAULT_PARTS, "details")
_START, _END = "<!-- elukit-bench:", "<!-- /elukit-bench -->"
_BLOCK = re.compile(rf"^({_START}([^\n]*?)-->)((?:(?!^{_START}).)*?)^{_END}", re.M | re.S)
_BYTE_ORDER_MARK = "\ufeff"

#: A result and its tables, by its file's stem.
Reports = Mapping[str, tuple[Result, Sequence[Table]]]


def update_page(page: Path, reports: Reports, plots: Mapping[str, Path]) -> list[str]:
    """Fill the blocks of `page`, or create it. Return the names of blocks without a result."""
    if page.exists():
        try:
            text = page.read_bytes().decode()
        except UnicodeDecodeError as error:
            raise UserError(f"{page} is not UTF-8: {error}") from error
    else:
        text = "\n".join(f"## {_escape_text(n)}\n\n{_START} {n} -->\n{_END}\n" for n in reports)
    bom = _BYTE_ORDER_MARK * text.startswith(_BYTE_ORDER_MARK)
    text = text.removeprefix(bom)
    marker_count = len(re.findall(f"^{_START}", text, re.M))
    if not marker_count or marker_count != len(_BLOCK.findall(text)):
        raise UserError(f"{page} needs blocks: a line '{_START} NAME -->', then a line '{_END}'.")
    unmatched = []

    def fill_block(block: re.Match[str]) -> str:
        name, _, parts = map(str.strip, block[2].partition(":"))
        if unknown := set(parts.split()) - set(_PARTS):
            raise UserError(f"{page}: {min(unknown)!r} is not one of {', '.join(_PARTS)}.")
        if name not in reports:
            unmatched.append(name)
            return block[0]
        link = "".join(re.findall(r"^!\[.*\]\((.*)\)", block[3], re.M)[:1])  # The existing plot.
        if name in plots:
            link = quote(Path(os.path.relpath(plots[name], page.parent)).as_posix())
        paragraphs = _render_block(*reports[name], parts.split(), link)
        newline = "\r\n" if block[3].endswith("\r\n") else "\n"
        return "\n\n".join([block[1], *paragraphs, _END]).replace("\n", newline)

    write_atomically(page, (bom + _BLOCK.sub(fill_block, text)).encode())
    return unmatched


def _render_block(
    result: Result, tables: Sequence[Table], parts: Sequence[str], plot_link: str
) -> list[str]:
    paragraphs = []
    for part in parts or _DEFAULT_PARTS:
        if part == "setup":
            command = sanitize_text(result["command"])
            backticks = "`" * (1 + max(map(len, re.findall("`+", command)), default=0))
            padding = " " * (len(backticks) > 1)
            code_span = backticks + padding + command + padding + backticks
            paragraphs.append(f"{code_span} on {_escape_text(format_setup(result))}")
        elif part == "plot" and plot_link:
            paragraphs.append(f"![Plot of the {_escape_text(result['name'])} results]({plot_link})")
        paragraphs += [_render_table(table) for table in tables if table.part == part]
    return paragraphs


def _render_table(table: Table) -> str:
    header, *rows = (map(_escape_text, row) for row in (table.header, *table.rows))
    alignments = ("---" if i < table.text_column_count else "--:" for i in range(len(table.header)))
    lines = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignments, *rows))
    return f"**{_escape_text(table.title)}**\n\n{lines}"


def _escape_text(text: str) -> str:
    # Markdown gives no meaning to an underscore inside a word.
    pattern = r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(pattern, r"\\\g<0>", sanitize_text(text))
