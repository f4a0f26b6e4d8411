"""Subgroup columns, binned into a few named groups each."""

import re
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from fedtemper.config.settings import DataSettings
from fedtemper.data.class_names import get_comparison_key, merge_spellings
from fedtemper.data.names import is_placeholder
from fedtemper.data.records import Records, as_text
from fedtemper.errors import UsageError

_UNKNOWN = "(unknown)"
_MAX_NUMBERS, _MAX_GROUPS = 12, 50
_NUMBER = re.compile(r"(\d{1,20}(?:[.,]\d+)?(?:e[+-]?\d\d?)?) ?(?:y|yo|yrs?|years?)?", re.IGNORECASE)
_INFANTS_AGE = re.compile(r"(\d{3})([DWM])")  # as DICOM writes it; others have 047Y
_IN_A_YEAR = {"D": 365, "W": 52, "M": 12}


def build_subgroups(records: Records, settings: DataSettings) -> dict[str, np.ndarray]:
    """Return each image's group for each `--subgroups` column."""
    if not settings.subgroups:
        return {}
    if not records.subgroups:
        raise UsageError("--subgroups names columns, and this data has no table. Give a manifest as --data.")
    columns = zip(settings.subgroups, zip(*records.subgroups, strict=True), strict=True)
    return {name: np.array(_bin_cells(name, cells)) for name, cells in columns}


def _bin_cells(column: str, cells: Sequence[str]) -> Sequence[str]:
    names = {cell: _UNKNOWN if not cell or is_placeholder(cell) else cell for cell in set(cells)}
    numbers = {cell: number for cell in names if (number := _parse_whole_number(cell)) is not None}
    if len(numbers) > _MAX_NUMBERS:
        _validate_no_thousands_marks(column, numbers)
        names |= _bin_numbers(numbers)
    groups = merge_spellings([names[cell] for cell in cells], _get_spelling_key)
    if len(set(groups)) > min(_MAX_GROUPS, max(_MAX_NUMBERS, len(cells) / 4)):
        raise UsageError(
            f"--subgroups: {column} has {len(set(groups)):,} different values, which would name single "
            "patients. Add a column with a few groups."
        )
    return groups


def _get_spelling_key(name: str) -> str:
    """Return the comparison key of `name`, which is also equal for 3 and 3,0."""
    return get_comparison_key(as_text(name.replace(",", ".")) if _NUMBER.fullmatch(name) else name)


def _validate_no_thousands_marks(column: str, numbers: dict[str, int]) -> None:
    """Raise `UsageError` if a value such as 1,250 could be either a decimal or in thousands."""
    marked = {cell for cell in numbers if re.search("[.,]", cell)}
    could_be_thousands = marked and all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell) for cell in marked)
    if could_be_thousands and any(numbers[cell] >= 100 for cell in numbers.keys() - marked):
        raise UsageError(
            f"--subgroups: in {column}, is {min(marked)} in thousands? Save the column without a thousands "
            "separator, or with another number of decimals."
        )


def _bin_numbers(numbers: dict[str, int]) -> dict[str, str]:
    ranges = {cell: _format_range(number) for cell, number in numbers.items()}
    if len(set(ranges.values())) > 1:  # as it is not for years, or for small sizes
        return ranges
    has_fractions = len(set(numbers.values())) < len(numbers)
    return {cell: f"{n} to {n}.9" if has_fractions else str(n) for cell, n in numbers.items()}


def _parse_whole_number(cell: str) -> int | None:
    """Return `cell` rounded down, in years if it is an age, or None if it is not a number."""
    if age := _INFANTS_AGE.fullmatch(cell):
        return int(age[1]) // _IN_A_YEAR[age[2]]
    number = _NUMBER.fullmatch(cell)
    return int(Decimal(number[1].replace(",", "."))) if number else None


def _format_range(number: int) -> str:
    """Return the range that contains `number`, by its first digit, so that all sites use the same ranges."""
    width = 10 ** max(1, len(str(number)) - 1)
    return f"{number // width * width} to {number // width * width + width - 1}"
