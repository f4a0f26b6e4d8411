"""Rows as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fedtemper.terminal_text import escape_controls


def format_csv(rows: Iterable[Sequence[Any]]) -> str:
    """Return `rows` as CSV.

    A cell that a spreadsheet would run as a formula is prefixed with an apostrophe.
    """

    def escape_cell(cell: Any) -> Any:
        is_formula = (
            isinstance(cell, str) and re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"[-+]\d+", cell)
        )
        cell = escape_controls(cell) if isinstance(cell, str) else cell
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([escape_cell(cell) for cell in row] for row in rows)
    return text.getvalue()
