"""Tables with a row for each image and a column for each pixel."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from fedtemper.config.settings import DataSettings
from fedtemper.data.readers.arrays import unflatten
from fedtemper.data.readers.columns import MissingLabelsError, find_columns, normalize_header
from fedtemper.data.readers.files import FileFinder, has_image_suffix
from fedtemper.data.readers.sheets import Row
from fedtemper.data.readers.table import Table, build_records
from fedtemper.data.records import Records, as_text
from fedtemper.errors import UsageError

_PIXEL_HEADING = re.compile(r"(pixel|pix|px|p|x|v|r|g|b|f|c|col)?\d*(x\d+)?")
MIN_PIXELS = 64
_ROW_NUMBERS = ("id", "index", "unnamed0", "indexlevel0", "rowid")


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell.strip()) is not None


def _is_pixel_row(cells: Sequence[str]) -> bool:
    return len(cells) > MIN_PIXELS and sum(map(_is_number, cells)) >= MIN_PIXELS / 2


def is_pixel_table(head: list[Row], finder: FileFinder, settings: DataSettings) -> bool:
    numeric = [n for n, (_, cells) in enumerate(head[:30]) if _is_pixel_row(cells)]
    if len(numeric) < 2:
        return False
    header = head[numeric[0] - 1][1] if numeric[0] else []
    return not is_manifest_row(header, [as_text(cell) for cell in head[numeric[-1]][1]], finder, settings)


def is_manifest_row(
    header: Sequence[str], row: Sequence[str], finder: FileFinder, settings: DataSettings
) -> bool:
    """Return whether `row` names an image file, so that its numbers are measurements and not pixels."""
    if settings.file_column:
        return True
    named = find_columns(header, settings).get("file") if header else None
    files = [cell for n, cell in enumerate(row) if cell and (n == named or has_image_suffix(cell))]
    if not files:
        return False
    pixel_headings = sum(bool(_PIXEL_HEADING.fullmatch(normalize_header(name))) for name in header)
    return any(map(finder.find_matches, files)) or (bool(header) and pixel_headings < MIN_PIXELS)


def list_pixel_columns(header: Sequence[str], roles: dict[str, int]) -> list[int]:
    skipped = set(roles.values())
    if any(header):
        skipped |= {
            n
            for n, name in enumerate(header)
            if not normalize_header(name) or normalize_header(name) in _ROW_NUMBERS
        }
    return [n for n in range(len(header)) if n not in skipped]


def read_pixel_table(
    name: str, head: list[Row], rest: Iterator[Row], settings: DataSettings, *, may_lack_labels: bool
) -> Records:
    """Return the images in a table. `head` has its first rows, and `rest` the others."""
    first = next(n for n, (_, cells) in enumerate(head) if _is_pixel_row(cells) and not _is_heading(cells))
    body = head[first:]
    width = max(n for _, cells in body for n, cell in enumerate(cells) if cell.strip()) + 1
    # The header is the first full row; anything between it and the pixels is then refused as a row.
    start = next((n for n in range(first) if sum(map(bool, head[n][1])) >= MIN_PIXELS), None)
    above = [] if start is None else head[start][1]
    header = (above + [""] * width)[:width]
    roles = find_columns(header, settings)
    if "label" not in roles and may_lack_labels and _is_square(len(list_pixel_columns(header, roles))):
        raise MissingLabelsError(f"{name} has no column of labels.")
    if "label" not in roles:
        roles["label"] = _find_label_column(body, list_pixel_columns(header, roles))
    remarks = [
        n
        for n in range(width)
        if header[n] and not any(_is_number("".join(row[n : n + 1])) for _, row in body)
    ]
    columns = [n for n in list_pixel_columns(header, roles) if n not in remarks]
    values, lines = [], []
    cells: dict[int, list[str]] = {n: [] for n in (*roles.values(), *remarks)}
    for line, row in chain(body if start is None else head[start + 1 :], rest):
        if row == above:
            continue
        if len(row) < width or any(cell.strip() for cell in row[width:]):
            raise UsageError(f"Row {line} has {len(row)} cells, and the others {width}. Fix or remove it.")
        values.append(_parse_pixels([row[n] for n in columns], line))
        lines.append(line)
        for column, column_cells in cells.items():
            column_cells.append(as_text(row[column]))
    spare = [n for n in remarks if n not in roles.values()]
    records = build_records(Table(name, header, lines, cells.__getitem__), roles, spare, settings)
    return replace(records, arrays=[unflatten(np.stack(values), settings.image_size)], owns_arrays=True)


def _is_square(pixels: int) -> bool:
    return any(math.isqrt(pixels // channels) ** 2 * channels == pixels for channels in (1, 3))


def _is_heading(cells: list[str]) -> bool:
    """Return whether `cells` are consecutive numbers, as the headings of unnamed columns are."""
    numbers = [cell.strip() for cell in cells if _is_number(cell)]
    return any(numbers == [str(n + start) for n in range(len(numbers))] for start in (0, 1))


def _parse_pixels(cells: list[str], line: int) -> np.ndarray:
    try:
        return np.array(cells, np.float32)
    except ValueError:
        if wrong := [cell for cell in cells if not _is_number(cell)]:
            raise UsageError(f"Row {line} has {wrong[0]!r} for a pixel. Fix or remove the row.") from None
        return np.array([cell.replace(",", ".") for cell in cells], np.float32)


def _find_label_column(rows: list[Row], columns: list[int]) -> int:
    """Return whichever of the first and last of `columns` holds labels, or raise `UsageError`."""

    def is_possible_label(column: int) -> bool:
        cells = [as_text(row[column]) for _, row in rows if column < len(row)]
        # A corner pixel is nearly always blank, or takes very many values.
        commonest = max(map(cells.count, set(cells)))
        return (
            all(map(str.isdigit, cells)) and commonest < 0.8 * len(cells) and len(set(cells)) < len(cells) / 3
        )

    ends = [columns[0], columns[-1]]
    words = [end for end in ends if not all(_is_number(row[end]) for _, row in rows if end < len(row))]
    result = words or [end for end in ends if is_possible_label(end)]
    if len(result) != 1:
        raise UsageError(
            f"Is the label the first column or the last? Give --label-column {ends[0] + 1} or {ends[1] + 1}."
        )
    return result[0]
