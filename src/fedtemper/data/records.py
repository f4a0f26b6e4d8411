"""The output of every reader: the locations and metadata of images, before any is decoded."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from fedtemper.data.decode import ImageFile
from fedtemper.errors import UsageError

_BY_IMAGE = ("labels", "splits", "sites", "patients", "cases", "files", "subgroups")


@dataclass(frozen=True)
class Embedded:
    """Image files that lie inside other files."""

    containers: list[str]
    images: Callable[[], Iterable[ImageFile]]


@dataclass(frozen=True)
class Records:
    """The images are `arrays`, `embedded`, or else the `files`."""

    labels: Sequence[str]
    splits: Sequence[str] | None = None  # train, validation or test
    sites: Sequence[str] | None = None
    patients: Sequence[str] | None = None
    cases: Sequence[str] | None = None  # a finer ID beside the patient's, such as the lesion's
    files: Sequence[str] | None = None
    subgroups: Sequence[tuple[str, ...]] | None = None  # the cells of the columns in `--subgroups`
    classes: Sequence[str] | None = None  # where the data declares their order
    arrays: list[np.ndarray] | None = None  # N,H,W,C stacks
    owns_arrays: bool = False  # and so may write over them
    embedded: Embedded | None = None
    has_case_ids: bool = (
        False  # `patients` is a column of lesions, slides or studies, for want of a better one
    )
    is_listed: bool = False  # a table names each file, so none may be passed over
    guessed_label: str | None = None  # the column that was taken for the label only because no other was left
    notes: list[str] = field(default_factory=list)  # may name files, so they stay out of reports

    def drop_rows(self, rows: Iterable[int]) -> Self:
        retained = sorted(set(range(len(self.labels))).difference(rows))
        columns = {name: getattr(self, name) for name in _BY_IMAGE}
        changes: dict[str, Any] = {
            name: [cells[n] for n in retained] for name, cells in columns.items() if cells
        }
        return replace(self, **changes)

    def drop_repeated_files(self) -> Self:
        """Return the records with one row for a file that has several, such as one per bounding box."""
        if self.embedded or not self.files or len(set(self.files)) == len(self.files):
            return self
        columns = filter(None, (self.files, self.labels, self.splits, self.sites, self.patients))
        first_rows: dict[tuple[str, ...], int] = {}
        repeated_rows = [
            row
            for row, key in enumerate(zip(*columns, strict=True))
            if first_rows.setdefault(key, row) != row
        ]
        note = f"Merged {len(repeated_rows):,} rows that list a file again with the same label."
        return replace(self.drop_rows(repeated_rows), notes=[*self.notes, note]) if repeated_rows else self


def concatenate_records(parts: Sequence[Records]) -> Records:
    """Concatenate the records of several tables. A column that only some have is blank for the others."""
    columns: dict[str, Any] = {
        name: [cell for part in parts for cell in getattr(part, name) or [""] * len(part.labels)]
        for name in _BY_IMAGE
        if any(getattr(part, name) for part in parts)
    }
    arrays = [stack for part in parts for stack in part.arrays or []]
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    return replace(parts[0], **columns, arrays=arrays or None, notes=notes)


def as_text(value: Any) -> str:
    """Return a cell or label as text. A whole number that became a float, such as 1.0, is restored."""
    if value is None or value != value:
        return ""
    try:
        text = value.decode() if isinstance(value, bytes) else str(value)
    except UnicodeDecodeError:
        raise UsageError(f"{bytes(value)!r} is not UTF-8. Save it as text, and not as bytes.") from None
    text = unicodedata.normalize("NFC", text).replace("\0", "").strip()  # macOS stores accents apart
    return text.partition(".")[0] if "." in text and re.fullmatch(r"-?\d+\.0+", text) else text
