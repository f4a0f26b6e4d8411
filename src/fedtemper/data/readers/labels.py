"""One label for each row: from a column, from one-hot columns, or as one finding against the rest."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fedtemper.config.settings import DataSettings
from fedtemper.data.class_names import NameKey, normalize_labels, raise_if_misspelled
from fedtemper.data.records import Records
from fedtemper.errors import UsageError, format_list, suggest_closest_name

_MARKS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}
_WRAPPING = " []'\""
_NEGATIONS = {
    "no",
    "not",
    "non",
    "without",
    "negative",
    "absent",
    "free",
    "excluded",
    "possible",
    "suspected",
}


def join_findings(findings: Iterable[str]) -> str:
    """Return the label of an image that has any number of `findings`."""
    names = list(findings)
    return names[0] if len(names) == 1 else "|".join(names) or "|"


def parse_binary_column(cells: Sequence[str]) -> list[bool] | None:
    """Return `cells` such as 1/0 or yes/no as booleans, or None. Blank is False only if no other cell is."""
    spelling = {cell: _normalize_mark(cell) for cell in set(cells)}
    values = set(spelling.values())
    if not values <= _MARKS.keys() or ("" in values and any(v and not _MARKS[v] for v in values)):
        return None
    return [_MARKS[spelling[cell]] for cell in cells]


def _normalize_mark(cell: str) -> str:
    try:
        return f"{float(cell.replace(',', '.')):g}"
    except ValueError:
        return cell.casefold()


def decode_one_hot(columns: dict[str, list[bool]]) -> list[str]:
    rows = zip(*columns.values(), strict=True)
    return [join_findings(name for name, is_set in zip(columns, row, strict=True) if is_set) for row in rows]


def parse_finding_column(name: str, cells: Sequence[str], lines: Sequence[int]) -> list[str]:
    if (marked := parse_binary_column(cells)) is None:
        unclear = [line for line, cell in zip(lines, cells, strict=True) if cell not in ("0", "1")]
        raise UsageError(
            f"The column {name} should say 1 or 0, and does not in row {format_list(unclear)}. "
            "Decide what a blank or uncertain cell is, or remove those rows."
        )
    return [name if is_set else join_findings([]) for is_set in marked]


def to_single_labels(records: Records, settings: DataSettings, key: NameKey) -> Records:
    """Return `records` as `--positive-label` against the rest. Without that flag, reject multi-label data."""
    labels, positive = set(records.labels), settings.positive_label
    if positive is None:
        _validate_single_label(labels)
        return records
    uses = Counter(tag for label in labels for tag in set(label.split()))
    findings = {
        label: {label} | _split_findings(label, "[|;,/]") | _split_spaced_tags(label, uses)
        for label in labels
    }
    if not records.classes and settings.label_case != "keep":  # or a slip would pass for a negative
        single_labels = [label for label in records.labels if "|" not in label]
        raise_if_misspelled(normalize_labels(single_labels, "merge", key), "label")
    known = sorted(
        {*(records.classes or ()), *(name for names in findings.values() for name in names)} - {""}
    )
    fitting = [name for name in known if name == positive] or [n for n in known if key(n) == key(positive)]
    if not fitting and not settings.may_lack_classes:
        simple = [name for name in known if "|" not in name]
        raise UsageError(
            f"--positive-label: no image has the finding {positive}. {suggest_closest_name(positive, simple)}"
        )
    name = fitting[0] if fitting else positive
    has_it = {label: key(name) in map(key, names) for label, names in findings.items()}
    classes = (f"not {name}", name)
    return replace(records, labels=[classes[has_it[label]] for label in records.labels], classes=classes)


def _validate_single_label(labels: set[str]) -> None:
    alone = {label.strip(_WRAPPING) for label in labels}
    for label in sorted(labels):
        parts = _split_findings(label, " " if label.replace(" ", "").isdigit() else "[|;,]")
        if "|" in label or (len(parts) > 1 and parts <= alone):
            what = "no class" if label == "|" else f"several classes ({label!r})"
            raise UsageError(
                f"An image has {what}, so this is multi-label data, and each image needs exactly one. "
                "Give --positive-label NAME for one finding against the rest, or choose another "
                "--label-column."
            )


def _split_findings(label: str, separators: str) -> set[str]:
    return {part.strip(_WRAPPING) for part in re.split(separators, label)}


def _split_spaced_tags(label: str, uses: Counter[str]) -> set[str]:
    """Return the words of `label` as findings, if each occurs in other labels and none is a negation."""
    tags = set(label.split())
    are_tags = all(uses[tag] > 1 and tag.casefold() not in _NEGATIONS for tag in tags)
    return tags if are_tags else set()
