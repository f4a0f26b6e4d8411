"""CSV, TSV and spreadsheet files as rows of text, whatever program saved them."""

import csv
import json
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from fedtemper.data.names import parse_split_names
from fedtemper.data.readers.columns import has_role
from fedtemper.data.readers.files import FileFinder, has_image_suffix, is_image
from fedtemper.data.readers.labels import join_findings
from fedtemper.data.readers.sparse_xlsx import remove_gaps
from fedtemper.data.records import as_text
from fedtemper.errors import UsageError, format_list

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_COLUMNS = 1_000_000
_MAX_LINE_LENGTH = 32 * MAX_COLUMNS
_MAX_LINES_PER_ROW = 100

Row = tuple[int, list[str]]  # its line number, and its cells


def read_sheets(path: Path, finder: FileFinder) -> dict[str, Iterator[Row]]:
    """Return the non-empty rows of each sheet in `path`, keyed by the split that its name
    mentions, or by "".
    """
    if path.suffix.lower() == ".jsonl":
        return {"": _skip_empty_rows(_read_json_lines(path))}
    if path.suffix.lower() not in SPREADSHEET_SUFFIXES:
        return {"": _skip_empty_rows(_read_text_rows(path))}
    sheets, row_numbers = _read_visible_sheets(path)
    sheets = [sheet for sheet in sheets if sheet.height > 1 and sheet.width > 1] or sheets
    if len(sheets) > 1:
        sheets = [sheet for sheet in sheets if _has_image_names(sheet, finder)] or sheets
    splits = parse_split_names(sheet.name for sheet in sheets)
    if len(sheets) == 1:
        return {"": _skip_empty_rows(_read_sheet_rows(sheets[0], row_numbers))}
    if len(set(splits.values())) < len(sheets):
        names = format_list([sheet.name for sheet in sheets])
        raise UsageError(f"{path} has several tables ({names}). Hide the sheets that do not list the images.")
    return {
        splits[sheet.name]: _skip_empty_rows(_read_sheet_rows(sheet, row_numbers)) for sheet in sheets
    } or {"": iter(())}


def check_width(column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise UsageError(f"The table is over the limit of {MAX_COLUMNS:,} columns. Save the images as files.")


def _skip_empty_rows(rows: Iterable[Row]) -> Iterator[Row]:
    for line, cells in rows:
        check_width(len(cells))
        if any(cell.strip() for cell in cells):
            yield line, cells


def _read_visible_sheets(path: Path) -> tuple[list[Any], Sequence[int]]:
    """Return the visible sheets that are not empty, and the user's number of each of their rows."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        source, row_numbers = remove_gaps(path)
        book = CalamineWorkbook.from_object(source)
        shown = [item.name for item in book.sheets_metadata if item.visible == SheetVisibleEnum.Visible]
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods") for name in shown
        ]
    except (CalamineError, BadZipFile, zlib.error) as error:
        raise UsageError(f"Cannot read {path} as a spreadsheet ({error}). Save it again.") from None
    return [sheet for sheet in sheets if sheet.height], row_numbers


def _has_image_names(sheet: Any, finder: FileFinder) -> bool:
    """Return whether `sheet` lists images, unlike a legend or a page of notes."""
    cells = {as_text(cell) for row in sheet.to_python(nrows=30) for cell in row} - {""}
    if any(map(has_image_suffix, cells)):
        return True
    if not any(
        has_role(cell, "file") for cell in cells
    ):  # a legend's codes may happen to be files' names too
        cells = {cell for cell in cells if not cell.isdecimal()}
    return any(is_image(file) for cell in cells for file in finder.find_matches(cell))


def _read_json_lines(path: Path) -> Iterator[Row]:
    """Yield the header and the rows of a JSON Lines file, such as Hugging Face's metadata.jsonl."""
    try:
        objects = [dict(json.loads(line)) for line in path.read_bytes().splitlines() if line.strip()]
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"Each line of {path} should be a JSON object ({error}).") from None
    header = list(dict.fromkeys(key for item in objects for key in item))
    rows = ([item.get(key) for key in header] for item in objects)
    texts = (
        [join_findings(map(as_text, v)) if isinstance(v, list) else as_text(v) for v in row] for row in rows
    )
    return enumerate([header, *texts])


def _read_sheet_rows(sheet: Any, row_numbers: Sequence[int]) -> Iterator[Row]:
    rows = {
        index: list(map(as_text, cells))
        for index, cells in enumerate(sheet.to_python(skip_empty_area=False))
        if cells.count("") < len(cells)
    }
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:
        for index in range(top + 1, bottom + 1):  # a cell that spans rows applies to each of them
            if left < len(row := rows.get(index, [])) and any(row):
                row[left] = rows[top][left] if top in rows else ""
    return ((row_numbers[index], cells) for index, cells in rows.items())


def _read_text_rows(path: Path) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = list(islice(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 30))
            delimiter, width = _choose_delimiter(head)
            rows = _parse(chain(head, file), delimiter, width)
            yield from _validate_row_widths(rows, width) if delimiter == " " else rows
    except (UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"Cannot read {path} ({error}). Save it as CSV UTF-8, or as xlsx.") from None


def _choose_delimiter(lines: list[str]) -> tuple[str, int]:
    """Return the delimiter that splits the most `lines` into equally many cells, and that cell count."""
    regularity = {delimiter: _measure_regularity(lines, delimiter) for delimiter in "\t;,| "}
    best = max("\t;,|", key=regularity.__getitem__)
    if regularity[" "][0] > max(2, 2 * regularity[best][0]):
        best = " "
    return best, regularity[best][1]


def _measure_regularity(lines: list[str], delimiter: str) -> tuple[int, int]:
    check_width(max((line.count(delimiter) for line in lines), default=0))
    try:
        widths = Counter(len(_split_cells(line, delimiter)) for line in lines)
    except csv.Error:  # the wrong delimiter leaves one overlong cell
        return 0, 0
    return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))


def _split_cells(text: str, delimiter: str, **dialect: Any) -> list[str]:
    text = text.strip() if delimiter == " " else text
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, **dialect), [])


def _parse(source: Iterable[str], delimiter: str, width: int) -> Iterator[Row]:
    """Yield the rows of `source`.

    A quote opens a multi-line cell only if the following lines are not rows.
    """
    lines = enumerate(source, 1)
    ahead: deque[tuple[int, str]] = deque()

    def is_a_row(text: str) -> bool:
        return len(_split_cells(text, delimiter, quoting=csv.QUOTE_NONE)) >= width

    def parse_record(*texts: str) -> tuple[list[str], int]:
        """Return the first record's cells, and how many more lines it spans.

        An unclosed quote spans too many.
        """
        reader = csv.reader([*texts, ""], delimiter=delimiter, skipinitialspace=True)
        return next(reader), reader.line_num - 1

    while current := (ahead.popleft() if ahead else next(lines, None)):
        line_number, text = current
        cells, taken = (_split_cells(text, delimiter), 0) if delimiter == " " else parse_record(text)
        if taken:
            ahead.extend(islice(lines, _MAX_LINES_PER_ROW - len(ahead)))
            following = [line for _, line in ahead]
            cells, taken = parse_record(text, *following)
            inner = [line for line in following[:taken] if line.strip()]
            if taken > len(following) or (is_a_row(text) and 2 * sum(map(is_a_row, inner)) > len(inner)):
                cells, taken = (
                    [cell.strip('"') for cell in _split_cells(text, delimiter, quoting=csv.QUOTE_NONE)],
                    0,
                )
        for _ in range(taken):
            ahead.popleft()
        yield line_number, cells


def _validate_row_widths(rows: Iterator[Row], width: int) -> Iterator[Row]:
    """Yield `rows`, and raise `UsageError` for one whose width differs, as a name with a space causes."""
    has_begun = False
    for line, cells in rows:
        if has_begun and cells and len(cells) != width:
            raise UsageError(
                f"Row {line} has {len(cells)} cells between spaces, and most have {width}. Put quotes around "
                "names with spaces, or separate the cells with commas."
            )
        has_begun |= len(cells) == width
        yield line, cells
