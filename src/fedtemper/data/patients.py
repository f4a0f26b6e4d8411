"""Finds each image's patient, from a table, file headers, directories and file names."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fedtemper.config.settings import DataSettings
from fedtemper.data.dataset import NO_PATIENT
from fedtemper.data.file_stems import find_common_stems
from fedtemper.data.names import is_placeholder, normalize_name
from fedtemper.data.pixels import ImageStore
from fedtemper.data.records import Records
from fedtemper.errors import UsageError, format_list

_NO_ID = re.compile(r"|-|na|none|unknown|missing|anon(ym\w*)?|de-?identified|same|ditto|[\"'\u201d\u3003]+")
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d\d", re.IGNORECASE)
_FORMULA = re.compile(r"=.*[(&!]")
_IN_A_PATH = re.compile(
    r"(?<![a-z])(?:patient|participant|person|subject|sub|case)[-_ ]?(?:id)?[-_ ]?\d+", re.IGNORECASE
)


@dataclass(frozen=True)
class Patients:
    """Each source of evidence has a row of `keys`: a hash of the ID for each image, or NO_PATIENT."""

    keys: np.ndarray
    names: Sequence[str] | None = None  # by the first source that knows them
    sources: tuple[str, ...] = ()
    only: int = NO_PATIENT  # the ID that every image has, which groups nothing but may be a known patient's
    id_sources: tuple[int, ...] = ()  # the rows of `keys` that identify persons
    unit: str = "image"  # the largest kind of group that is known for every image

    @classmethod
    def create_empty(cls, image_count: int) -> Self:
        return cls(np.empty((0, image_count), np.int64))


class _Source(NamedTuple):
    description: str
    unit: str
    ids: Sequence[str]
    is_complete: bool  # every image has an ID


def find_patients(
    records: Records, pixels: ImageStore, settings: DataSettings, *, groups_by_stem: bool
) -> Patients:
    """Return the patient keys of each image, with a row for each source of IDs."""
    count = len(records.labels)
    if settings.patients is False:
        return Patients.create_empty(count)
    sources: list[_Source] = []
    only = NO_PATIENT
    names: Sequence[str] | None = None
    for description, cells in _collect_id_sources(records, pixels, settings).items():
        ids = _normalize_ids(cells)
        distinct = set(ids) - {""}
        # An anonymiser leaves one ID for all, or for each class's export.
        if len(distinct) <= (1 if names is None else len(set(records.labels))):
            only = _hash_ids(list(distinct))[0] if len(distinct) == 1 and names is None else only
            continue
        is_complete = names is None or all(ids)  # the user accounts for the first source's blanks
        if names is None:
            names, ids = _resolve_blank_ids(cells, ids, records, description, settings.blank_patients)
        unit = "case" if description == "the table" and records.has_case_ids else "patient"
        sources.append(_Source(description, unit, ids, is_complete))
    if names is None and records.files and (names := _find_ids_in_paths(records.files)):
        sources.append(_Source("file names", "patient", _normalize_ids(names), all(names)))
    for description, unit, cases in (
        ("DICOM's StudyInstanceUID", "study", pixels.studies),
        ("the table's cases", "case", records.cases),
    ):
        if cases and len(set(records.labels)) < len(set(cases) - {""}) < count:
            ids = [item and f"case {item}" for item in _normalize_ids(cases)]
            sources.append(_Source(description, unit, ids, all(ids)))
    strata = [records.labels, *([records.sites] if records.sites else [])]
    if groups_by_stem and names is None and (stems := find_common_stems(records.files or [], strata)):
        ids = [f"stem {stem}" for stem in stems]
        sources.append(_Source("the common stems of file names", "file group", ids, is_complete=True))
    if not sources:
        return replace(Patients.create_empty(count), only=only)
    complete_units = {source.unit for source in sources if source.is_complete}
    return Patients(
        keys=np.stack([_hash_ids(source.ids) for source in sources]),
        names=names,
        sources=tuple(source.description for source in sources),
        only=only,
        id_sources=tuple(row for row, source in enumerate(sources) if source.unit == "patient"),
        unit=next((unit for unit in ("patient", "study", "case") if unit in complete_units), "file group"),
    )


def validate_patient_column(records: Records, settings: DataSettings, *, knows_patients: bool) -> None:
    """Raise `UsageError` if the data has a patient column that cannot keep a patient's images together.

    Args:
        records: The data, with the cells of that column.
        settings: `patients=False` skips the check.
        knows_patients: Whether any source, such as DICOM headers, distinguishes patients.
    """
    cells = set(records.patients or ())
    if settings.patients is False or not cells or (records.files and not records.is_listed):
        return
    remedy = "or give --no-patients if each image is of another person."
    if formula := next(filter(_FORMULA.match, sorted(cells)), None):
        raise UsageError(
            f"The patient column holds formulas as text, such as {formula}. Export their values, {remedy}"
        )
    if knows_patients:
        return
    if rounded := next(filter(_ROUNDED.fullmatch, cells), None):
        raise UsageError(
            f"A spreadsheet has rounded the patients' IDs to {rounded}, so they cannot be told apart. Export "
            f"that column again as text, {remedy}"
        )
    has_an_id = any(_normalize_ids(list(cells)))
    if (has_an_id and settings.may_have_one_patient) or (
        not has_an_id and settings.blank_patients == "separate"
    ):
        return
    raise UsageError(
        f"The patient column {'has the same ID in every row' if has_an_id else 'has no IDs'}, so one "
        "patient's images could be both trained and tested on. If it holds formulas, save the file from a "
        f"spreadsheet program, which stores their values. Otherwise fill it in, {remedy}"
    )


def _collect_id_sources(
    records: Records, pixels: ImageStore, settings: DataSettings
) -> dict[str, Sequence[str]]:
    """Return the IDs from each source that has any, the most reliable first."""
    by_pattern = None
    if settings.patient_pattern:
        matches = [re.search(settings.patient_pattern, Path(file).name) for file in records.files or []]
        if not any(matches):
            raise UsageError(f"--patient-pattern {settings.patient_pattern} fits no file's name.")
        by_pattern = [match[bool(match.lastindex)] or "" if match else "" for match in matches]
    is_from_directories = bool(records.files) and not records.is_listed
    sources = {
        "--patient-pattern": by_pattern,
        "the table": None if is_from_directories else records.patients,
        "DICOM's PatientID": pixels.patients,
        "directory names": records.patients if is_from_directories else None,
    }
    return {source: cells for source, cells in sources.items() if cells}


def _normalize_ids(cells: Sequence[str]) -> list[str]:
    """Return `cells` without case, spacing and leading zeros.

    Merging two patients is safer than splitting one.
    """

    def normalize_id(cell: str) -> str:
        text = normalize_name(cell).casefold()
        if _NO_ID.fullmatch(text) or is_placeholder(text):
            return ""
        return re.sub(r"(?<!\d)0+(?=\d)|\s|(?<=[^\W\d_])[-_](?=\d)", "", text)

    ids = {cell: normalize_id(cell) for cell in set(cells)}
    return [ids[cell] for cell in cells]


def _hash_ids(ids: Sequence[str]) -> np.ndarray:
    keys = {
        item: int.from_bytes(hashlib.sha256(item.encode()).digest()[:8], signed=True) for item in set(ids)
    }
    keys[""] = NO_PATIENT
    return np.array([keys[item] for item in ids], np.int64)


def _resolve_blank_ids(
    cells: Sequence[str], ids: list[str], records: Records, source: str, rule: str | None
) -> tuple[list[str], list[str]]:
    """Return the names and IDs with blanks filled by `rule`. Without a rule, a blank raises `UsageError`."""
    blanks = [row for row, item in enumerate(ids) if not item]
    if blanks and rule is None:
        where = [records.files[row] if records.files else f"image {row + 1}" for row in blanks]
        raise UsageError(
            f"By {source}, {len(blanks):,} of {len(ids):,} images have no patient: "
            f"{format_list(where, max_count=3)}. Fill those in, or give --blank-patients above if a blank "
            "means the patient of the row above, or --blank-patients separate if each is of another person."
        )
    names = list(cells)
    for row in blanks:
        names[row], ids[row] = (names[row - 1], ids[row - 1]) if rule == "above" and row else ("", "")
    return names, ids


def _find_ids_in_paths(files: Sequence[str]) -> list[str] | None:
    """Return IDs from paths such as `patient00017/study1/view1.jpg`, or None if there are none."""
    if not _IN_A_PATH.search("\n".join(files)):
        return None
    result = [(_IN_A_PATH.findall(file) or [""])[-1] for file in files]
    return result if len(set(result) - {""}) > 1 else None
