"""Tokenization and normalization of user-supplied names, and recognition of split names."""

import re
import unicodedata
from collections.abc import Iterable

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "tuning"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "either"),
}
_SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_WORDS)})(set|data|dataset|images|split)?")
_PLACEHOLDER = re.compile(
    r"#(n/a|nv|\w+(/0)?[!?])|n/a|<na>|nan|null|\?+|\.+|-{2,}|[\u2013\u2014]", re.IGNORECASE
)


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`. `PatientID`, `patient_id` and `Patient ID` give the same."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def parse_split_names(names: Iterable[str]) -> dict[str, str]:
    """Return the split for each of `names` that mentions one, such as `seg_train` or `TestSet`."""
    result = {}
    for name in set(names):
        parts = split_words(re.sub(r"(?i)(hold|held)[\W_]out", r"\1out", name).replace("t10k", "test"))
        matches = filter(None, map(_SPLIT_WORD.fullmatch, parts))
        if match := next(matches, None):
            result[name] = SPLIT_WORDS[match[1]]
    evaluation = "validation" if "test" in result.values() else "test"
    return {name: evaluation if split == "either" else split for name, split in result.items()}


def normalize_name(name: str) -> str:
    """Return `name` in NFKC, without extra whitespace, invisible characters, quotes and
    trailing punctuation.
    """
    visible = "".join(c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf")
    return " ".join(visible.split()).strip("'\"\u2018\u2019\u201c\u201d").rstrip(".,;: ") or name


def is_placeholder(cell: str) -> bool:
    """Return whether `cell` is a spreadsheet error or a usual marker for a missing value."""
    return _PLACEHOLDER.fullmatch(cell) is not None
