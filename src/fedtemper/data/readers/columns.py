"""Which column of a table is the file, the label, the site, the patient and the split."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from fedtemper.config.settings import DataSettings
from fedtemper.data.names import is_placeholder, parse_split_names
from fedtemper.errors import UsageError, format_list, suggest_closest_name

_PERSON = (
    "patient(en|e)?|paciente|pat|pt|subject|u?subj|sub|participant|person|individual|donor|volunteer|proband"
)
_NUMBER = "ids?|no|nr|num|number|code|identifier|uu?id|key|ref|hash|pseudonym|index|barcode|mrn"
_MASKED = "anon|anonymi[sz]ed|anonymous|deid|deidentified|hashed|pseudo|unique|study|submitter|local"
_ID = f"({_NUMBER}|{_MASKED}|of)*"
# For each role, patterns of whole headings without their punctuation. A later one counts only when no
# column fits an earlier one.
_HEADINGS = {
    "file": (
        "file|(file|image|img)?path|filename|imagefile(name|path)?|fname",
        "(image|img)(name|id|index)?|scan",
    ),
    "label": (
        "labels?|class(name|label)?|target|diagnosis|dx",
        "findings?(labels?)?|category|classid|groundtruth|(fine|true|diagnosis)labels?|y",
    ),
    "patient": (
        f"{_ID}({_PERSON})s?{_ID}",
        f"{_ID}(mrn|empi|pid|pseudonym){_ID}|(medicalrecord|nhs|hospital|chart)(no|number)|({_PERSON})s?name",
        f"{_ID}case{_ID}|record({_NUMBER})",
    ),
    "case": (
        f"(lesion|slide|specimen|exam|examination|study|accession|visit|series)(instance)?({_NUMBER})"
        "|accession|slide(name)?",
    ),
    "site": (
        f"site(name|{_NUMBER})?|hospital(id)?|center|centre|institution|clinic",
        f"(hospital|center|centre|institution|clinic)(name|{_NUMBER})|client|lab",
    ),
    "split": (
        "split",
        "set|subset|usage|partition|(data|dataset)split|train(ing)?(val|valid|validation)?(or)?test(ing)?",
    ),
}
_NO_COLUMN = "none"
_PATTERNS = {role: [re.compile(tier) for tier in tiers] for role, tiers in _HEADINGS.items()}


class MissingLabelsError(UsageError):
    """The table has no column that is plainly the label, as a competition's list of test images has none."""


def normalize_header(heading: str) -> str:
    """Return `heading` in lowercase, without punctuation and spaces."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading)).casefold()


def _has_balanced_brackets(heading: str) -> bool:
    """Return False for a fragment of a heading that an unquoted separator cut, such as `y]` of
    `Spacing[x,y]`.
    """
    return all(heading.count(opening) == heading.count(closing) for opening, closing in ("()", "[]", "{}"))


def is_header(cells: Sequence[str], settings: DataSettings) -> bool:
    requested = (settings.label_column, settings.file_column, settings.positive_label)
    named = {normalize_header(name) for name in requested if name and not name.isdigit()}
    patterns = [pattern for tiers in _PATTERNS.values() for pattern in tiers]
    return any(
        heading in named or any(pattern.fullmatch(heading) for pattern in patterns)
        for heading in map(normalize_header, cells)
    )


def has_role(heading: str, role: str) -> bool:
    """Return whether `heading` is a usual one for `role`, such as "file" or "patient"."""
    return any(pattern.fullmatch(normalize_header(heading)) for pattern in _PATTERNS[role])


def find_column(name: str, header: Sequence[str]) -> int | None:
    """Return the index of the column whose heading or 1-based number is `name`, or None."""
    if name.isdigit():
        return int(name) - 1 if 1 <= int(name) <= len(header) else None
    if name in header:
        return header.index(name)
    return next(
        (n for n, heading in enumerate(header) if normalize_header(heading) == normalize_header(name) != ""),
        None,
    )


def find_columns(header: Sequence[str], settings: DataSettings) -> dict[str, int]:
    """Return the column index of each role, from `settings` or else from the usual headings in `header`."""
    columns, settled = {}, set()
    for role in _PATTERNS:
        if (requested := getattr(settings, f"{role}_column", None)) is None:
            continue
        settled.add(role)
        if (column_index := find_column(requested, header)) is not None:
            columns[role] = column_index
        elif requested != _NO_COLUMN and not (
            role == "label" and "," in requested
        ):  # several are one-hot columns
            hint = (
                suggest_closest_name(requested, header)
                if any(header)
                else f"Give a number from 1 to {len(header)}."
            )
            error_type = MissingLabelsError if role == "label" else UsageError
            raise error_type(f"--{role}-column: the table has no column {requested}. {hint}")
    if settings.patients is False or settings.patient_column == _NO_COLUMN:
        settled |= {"patient", "case"}
    # Without a heading of its own, "(optional)" or a unit in brackets changes nothing.
    headings = [
        normalize_header(re.sub(r"(?<=.)\(.*\)\s*$", "", cell)) if _has_balanced_brackets(cell) else ""
        for cell in header
    ]
    if "x" in headings:  # then y is a coordinate
        headings = ["" if heading == "y" else heading for heading in headings]
    for role, tiers in _PATTERNS.items():
        for pattern in tiers if role not in settled else ():
            fitting = [
                n for n, name in enumerate(headings) if pattern.fullmatch(name) and n not in columns.values()
            ]
            if len(fitting) > 1 and role != "case":
                raise UsageError(
                    f"Any of the columns {format_list([header[n] for n in fitting])} could be the {role}. "
                    f"Choose one with --{role}-column."
                )
            if fitting:
                columns[role] = fitting[0]
                break
    if "case" in columns and "patient" not in columns:
        columns["patient"] = columns.pop("case")
    return columns


def find_split_column(candidates: Sequence[int], cells_of: Callable[[int], Sequence[str]]) -> int | None:
    """Return the first of `candidates` whose cells are only split names, or None."""
    for column in candidates:
        values = set(cells_of(column)) - {""}
        if 1 < len(values) <= 6:
            named = parse_split_names(values)
            if len(named) == len(values) and "train" in named.values() and len(set(named.values())) > 1:
                return column
    return None


def parse_split_column(cells: Sequence[str]) -> list[str]:
    named = parse_split_names(cells)
    if unknown := sorted(set(cells) - named.keys()):
        raise UsageError(
            f"The split column should say train, val or test, not {format_list([repr(c) for c in unknown])}. "
            "Fix those rows, or give --split-column with another column, or with none."
        )
    return [named[cell] for cell in cells]


def validate_no_blanks(role: str, cells: Sequence[str], lines: Sequence[int]) -> None:
    missing = {cell for cell in set(cells) if not cell or (cell.startswith("#") and is_placeholder(cell))}
    if role == "site":
        missing |= {cell for cell in set(cells) if is_placeholder(cell) or cell == "-"}
    if rows := [line for line, cell in zip(lines, cells, strict=True) if cell in missing]:
        what = " or ".join(sorted(cell or "empty" for cell in missing))
        unless = " If that column is not the sites, give --site-column none." if role == "site" else ""
        raise UsageError(
            f"The {role} is {what} in row {format_list(rows)}. Fill it in or remove the row.{unless}"
        )
