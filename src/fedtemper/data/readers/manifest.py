"""A table that lists image files with their labels."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fedtemper.config.settings import DataSettings
from fedtemper.data.names import parse_split_names
from fedtemper.data.readers.columns import find_columns, has_role, is_header
from fedtemper.data.readers.files import FileFinder, has_image_suffix, list_visible_entries, walk_files
from fedtemper.data.readers.labels import join_findings
from fedtemper.data.readers.masks import has_mask_word
from fedtemper.data.readers.sheets import Row
from fedtemper.data.readers.table import Table, build_records
from fedtemper.data.records import Records, as_text
from fedtemper.errors import UsageError, format_list

_ROWS_SEARCHED = 50


def read_manifest(
    name: str, rows: list[Row], finder: FileFinder, settings: DataSettings, split: str = ""
) -> Records:
    """Return the records in the table `rows`. `split` applies to all rows, if the table is one of several."""
    header, body = _split_header(rows, finder, settings)
    table = Table(name, header, [line for line, _ in body], cache(lambda n: [row[n] for _, row in body]))
    roles = find_columns(header, settings)
    if "file" not in roles:
        roles["file"] = _find_file_column(body, table, finder)
    records = build_records(
        table, roles, [n for n in range(len(header)) if n not in roles.values()], settings
    )
    splits = records.splits or [split] * len(body)
    files = _locate_files(table.cells(roles["file"]), table.lines, splits, finder)
    return _merge_finding_rows(replace(records, files=files), settings)


def list_table_files(name: str, rows: list[Row], finder: FileFinder, file_column: str | None) -> list[str]:
    """Return the files that a table lists. A file that is not found keeps the text of its cell."""
    settings = DataSettings(
        file_column=file_column,
        label_column="none",
        site_column="none",
        patient_column="none",
        split_column="none",
    )
    header, body = _split_header(rows, finder, DataSettings(file_column=file_column))
    table = Table(name, header, [line for line, _ in body], lambda n: [row[n] for _, row in body])
    column = find_columns(header, settings).get("file")
    cells = table.cells(_find_file_column(body, table, finder) if column is None else column)
    matches = _match_cells(cells, finder)
    if twice := [cell for cell, result in zip(cells, matches, strict=True) if cell and len(result) > 1]:
        raise UsageError(
            f"In {name}, {format_list(twice)} could each be several files. Give their directories too."
        )
    return [
        result[0] if result else str(Path(finder.root, cell))
        for cell, result in zip(cells, matches, strict=True)
        if cell
    ]


def find_unlisted_images(files: Sequence[str], root: Path | None) -> list[str]:
    """Return the images that are not in `files`, under `root` or else beside those files."""
    listed = set(files)
    directories = {file.rpartition(os.sep)[0] for file in listed}
    paths = (
        walk_files(root)
        if root
        else (entry.path for directory in directories for entry in list_visible_entries(directory))
    )
    return [path for path in paths if has_image_suffix(path) and path not in listed]


def _split_header(rows: list[Row], finder: FileFinder, settings: DataSettings) -> tuple[list[str], list[Row]]:
    """Return the header of `rows`, which is blank if there is none, and the data rows."""
    width = max(len(cells) for _, cells in rows)
    rows = [(line, [as_text(cell) for cell in cells] + [""] * (width - len(cells))) for line, cells in rows]

    def has_file_cell(cells: list[str]) -> bool:
        return any(map(has_image_suffix, cells)) or any(finder.find_matches(cell) for cell in cells if cell)

    def is_certain_header(cells: list[str]) -> bool:
        return sum(is_header([cell], settings) for cell in cells) > 1 and not any(
            map(has_image_suffix, cells)
        )

    searched = enumerate(rows[:_ROWS_SEARCHED])
    first = next(
        (n for n, (_, cells) in searched if not is_certain_header(cells) and has_file_cell(cells)), None
    )
    while first and not is_certain_header(rows[first - 1][1]) and _is_data_row(rows[first - 1 :], finder):
        first -= 1
    # Only above the first image: lower down, a label such as "Y" or "case" would pass for a heading.
    above = [
        n for n in range(min(len(rows), 5) if first is None else first) if is_header(rows[n][1], settings)
    ]
    if above:
        start = max(above, key=lambda n: (sum(map(bool, rows[n][1])), n))
    elif first and sum(map(bool, rows[first - 1][1])) > 1:
        start = first - 1
    else:
        return [""] * width, [
            row for n, row in enumerate(rows) if n >= (first or 0) or sum(map(bool, row[1])) > 1
        ]
    header = rows[start][1]
    # Tables that were pasted together repeat their header.
    body = [(line, cells) for line, cells in rows[start + 1 :] if cells != header]
    if not body:
        raise UsageError("The table has a header and no rows.")
    last = max(n for n, heading in enumerate(header) if heading)
    if spilt := [line for line, cells in body if any(cells[last + 1 :])]:
        raise UsageError(
            f"Row {format_list(spilt)} has more cells than the header. Name that column, or put quotes "
            "around cells that hold the separator."
        )
    return header, body


def _is_data_row(rows: list[Row], finder: FileFinder) -> bool:
    """Return whether the first of `rows` is a data row whose file is missing, and not a title or header."""
    top = rows[0][1]
    below = [cells for _, cells in rows[1:_ROWS_SEARCHED] if cells != top]
    columns = list(zip(top, zip(*below, strict=True), strict=False))
    has_a_label = any(cell in column and any(map(str.isalpha, cell)) for cell, column in columns)

    def is_alike(cell: str, file: str) -> bool:
        local, other = (re.sub(r"\d+", "#", name) for name in (cell, file))
        return local == other or (
            has_a_label and ("#" in local) == ("#" in other) and not has_role(cell, "file")
        )

    return any(
        cell and is_alike(cell, file) and finder.find_matches(file)
        for cell, column in columns
        for file in column
    )


def _find_file_column(body: list[Row], table: Table, finder: FileFinder) -> int:
    """Return the index of the only column whose cells name files, or raise `UsageError`."""

    def count_files(row: Row) -> int:
        return sum(bool(cell and finder.find_matches(cell)) for cell in row[1])

    row = next(filter(count_files, body[:_ROWS_SEARCHED]), body[0])
    result = [n for n, cell in enumerate(row[1]) if cell and finder.find_matches(cell)]
    result = [n for n in result if Path(row[1][n]).suffix] or result
    if len(result) > 1:  # a label such as 0 may happen to be a file's name too
        result = [n for n in result if 2 * len(set(table.cells(n))) > len(table.lines)]
    if len(result) != 1:
        raise UsageError(
            f"Row {row[0]} of {table.name} names {len(result)} files under {finder.root}, and should name "
            "one. Give the images' directory as --data-dir, or the column as --file-column."
        )
    return result[0]


def _match_cells(cells: list[str], finder: FileFinder) -> list[list[str]]:
    """Return the files that fit each of `cells`. A file found in other directories may fit only one name."""
    matches = {cell: finder.find_matches(cell) for cell in cells}
    cell_counts = Counter(paths[0] for paths in matches.values() if len(paths) == 1)
    for cell, paths in matches.items():
        if len(paths) == 1 and cell_counts[paths[0]] > 1 and finder.is_relocated(cell, paths[0]):
            matches[cell] = []
    return [matches[cell] for cell in cells]


def _locate_files(
    cells: list[str], lines: Sequence[int], splits: Sequence[str], finder: FileFinder
) -> list[str]:
    """Return the one file for each of `cells`, or raise `UsageError` with the rows that match none or
    several.
    """

    @cache
    def get_path_splits(directory: str) -> set[str]:
        return set(parse_split_names(Path(directory[len(finder.root) :]).parts).values())

    files, problems = [], []
    for line, cell, split, result in zip(lines, cells, splits, _match_cells(cells, finder), strict=True):
        if split and 1 < len(result) <= 3:  # namesakes, one in each split's directory
            result = [
                path for path in result if split in get_path_splits(path.rpartition(os.sep)[0])
            ] or result
        if 1 < len(result) <= 3:  # or a scan and its mask
            result = [path for path in result if not has_mask_word(Path(path).parent.name)] or result
        files += result[:1]
        if len(result) != 1:
            cause = f"could be {format_list(result, max_count=3)}" if result else "is missing"
            problems.append(f"row {line}: {cell or '(empty)'} {cause}")
    if problems:
        raise UsageError(
            f"These rows do not name one file under {finder.root}. Fix them, or give the "
            "images' directory as --data-dir:\n  " + format_list(problems, max_count=20, separator="\n  ")
        )
    return files


def _merge_finding_rows(records: Records, settings: DataSettings) -> Records:
    """Return `records` with one row for a file that has a row for each finding."""
    files = records.files or []
    findings: dict[str, dict[str, int]] = defaultdict(dict)
    for row, (file, label) in enumerate(zip(files, records.labels, strict=True)):
        findings[file].setdefault(label, row)
    twice = {file: rows for file, rows in findings.items() if len(rows) > 1}
    if not twice:
        return records
    if not settings.positive_label:
        raise UsageError(
            f"Listed with more than one label: {format_list(list(twice), max_count=5)}. Keep one row for "
            "each image, or give --positive-label NAME for one finding against the rest."
        )
    merged = replace(records, labels=[join_findings(findings[file]) for file in files])
    return merged.drop_rows(
        row for row, file in enumerate(files) if file in twice and row != min(twice[file].values())
    )
