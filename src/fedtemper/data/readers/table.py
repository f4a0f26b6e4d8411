"""Reads labels, splits, sites and patients from a table's columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedtemper.config.settings import DataSettings
from fedtemper.data.readers.columns import (
    MissingLabelsError,
    find_column,
    find_split_column,
    has_role,
    normalize_header,
    parse_split_column,
    validate_no_blanks,
)
from fedtemper.data.readers.labels import decode_one_hot, parse_binary_column, parse_finding_column
from fedtemper.data.records import Records
from fedtemper.errors import UsageError, format_list, suggest_closest_name

_MAX_CLASSES_SUSPECTED = 20


@dataclass(frozen=True)
class Table:
    name: str
    header: Sequence[str]  # empty headings if it has none
    lines: Sequence[int]
    cells: Callable[[int], list[str]]  # of one column

    def get_heading(self, column: int) -> str:
        return self.header[column] or f"column {column + 1}"


def build_records(
    table: Table, roles: dict[str, int], spare: Sequence[int], settings: DataSettings
) -> Records:
    """Return the records in `table`.

    `roles` maps known roles to columns, and `spare` may hold the label or split.
    """
    roles = dict(roles)
    if (
        "split" not in roles
        and not settings.split_column
        and (split := find_split_column(spare, table.cells)) is not None
    ):
        roles["split"] = split
    spare = [column for column in spare if column not in roles.values() and any(table.cells(column))]
    labels, label_columns = _read_labels(table, roles, spare, settings)
    if not any(labels):
        raise MissingLabelsError(f"The labels in {table.name} are all empty. Fill them in.")
    validate_no_blanks("label", labels, table.lines)
    sites = table.cells(roles["site"]) if "site" in roles else None
    if sites:
        validate_no_blanks("site", sites, table.lines)

    is_guess = "label" not in roles and len(label_columns) == 1 and not settings.positive_label
    used = {role: table.get_heading(column) for role, column in roles.items()}
    used["label"] = format_list([table.get_heading(column) for column in label_columns])
    grouping = [find_column(name, table.header) for name in settings.subgroups or ()]
    unused = [table.get_heading(column) for column in spare if column not in (*label_columns, *grouping)]
    note = f"Columns: {', '.join(f'{role} = {heading}' for role, heading in used.items())}."
    return Records(
        labels=labels,
        splits=parse_split_column(table.cells(roles["split"])) if "split" in roles else None,
        sites=sites,
        patients=table.cells(roles["patient"]) if "patient" in roles else None,
        cases=table.cells(roles["case"]) if "case" in roles else None,
        subgroups=list(
            zip(*(_read_subgroup_cells(table, name) for name in settings.subgroups or ()), strict=True)
        ),
        has_case_ids=not settings.patient_column
        and has_role(used.get("patient", "").partition("(")[0], "case"),
        is_listed=True,
        guessed_label=used["label"] if is_guess else None,
        notes=[f"{note} Not used: {format_list(unused)}." if unused else note],
    )


def _read_subgroup_cells(table: Table, name: str) -> list[str]:
    if (column := find_column(name, table.header)) is None:
        raise UsageError(
            f"--subgroups: {table.name} has no column {name}. {suggest_closest_name(name, table.header)}"
        )
    try:
        return table.cells(column)
    except KeyError:
        raise UsageError(f"--subgroups: the column {name} of {table.name} is read as pixels.") from None


def _read_labels(
    table: Table, roles: dict[str, int], spare: list[int], settings: DataSettings
) -> tuple[list[str], list[int]]:
    """Return the labels, and the indices of the columns that they come from."""
    finding = normalize_header(settings.positive_label or "")
    for column in spare if finding and not settings.label_column else ():
        if normalize_header(table.header[column]) == finding:
            return parse_finding_column(table.header[column], table.cells(column), table.lines), [column]
    if "label" in roles:
        return table.cells(roles["label"]), [roles["label"]]
    if settings.label_column:
        return _read_one_hot_columns(table, settings.label_column)
    if not spare:
        raise MissingLabelsError(f"{table.name} has no column of labels. Add one, or give --label-column.")
    if len(spare) == 1:
        return table.cells(spare[0]), spare
    marked = {
        n: ticks
        for n in spare
        if table.header[n] and (ticks := parse_binary_column(table.cells(n))) is not None
    }
    is_one_hot = len(marked) > 1 and all(sum(row) == 1 for row in zip(*marked.values(), strict=True))
    # Beside a column that could hold classes, these may be a coding of something else, such as sex.
    if is_one_hot and not any(_is_categorical(table.cells(n)) for n in spare if n not in marked):
        return decode_one_hot({table.header[n]: column for n, column in marked.items()}), list(marked)
    other_options = ", --label-column A,B,C for one-hot columns, or --positive-label NAME for one finding"
    _validate_binary_columns(table, [n for n in spare if n not in marked] if marked else [])
    raise MissingLabelsError(
        f"Which column of {table.name} is the label? Give --label-column{other_options if marked else ''} "
        f"(others: {format_list([table.get_heading(n) for n in spare])})."
    )


def _read_one_hot_columns(table: Table, names: str) -> tuple[list[str], list[int]]:
    marked = {}
    for name in names.split(","):
        column = find_column(name.strip(), table.header)
        if column is None or (values := parse_binary_column(table.cells(column))) is None:
            raise UsageError(f"--label-column: {table.name} has no column {name} of ones and zeros.")
        marked[column] = values
    return decode_one_hot({table.get_heading(n): values for n, values in marked.items()}), list(marked)


def _validate_binary_columns(table: Table, columns: list[int]) -> None:
    """Raise `UsageError` for one of `columns` that is binary except for a few cells."""
    for column in columns:
        cells = table.cells(column)
        odd = [line for line, cell in zip(table.lines, cells, strict=True) if cell not in ("0", "1")]
        if 0 < len(odd) <= len(cells) / 10:
            raise UsageError(
                f"The column {table.get_heading(column)} says 1 or 0, but not in row {format_list(odd)}. "
                "Fix that, or give --label-column."
            )


def _is_categorical(cells: list[str]) -> bool:
    return 1 < len(set(cells)) <= min(_MAX_CLASSES_SUSPECTED, len(cells) / 3)
