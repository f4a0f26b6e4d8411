"""The rules by which records become a data set. A stored run reloads its data by the rules it began with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedtemper.config.settings import DataSettings
from fedtemper.data.class_names import NameKey, get_comparison_key, normalize_labels
from fedtemper.data.dataset import Dataset


@dataclass(frozen=True)
class ReadingRules:
    """The defaults are the current rules.

    Attributes:
        name_key: Is equal for two spellings of a class or site.
        normalize_labels: Takes the labels, `--label-case` and `name_key`.
        rejects_typos: Whether a rare name that resembles a frequent one is an error.
        merges_repeated_rows: Whether a file that a table lists several times is one sample.
        groups_by_stem: Whether files with a common stem stay in one split.
        recover_split: For a run that stored no split. Takes a function that reads the data, the settings and
            the fingerprint, and returns the split data or None.
    """

    name_key: NameKey = get_comparison_key
    normalize_labels: Callable[[Sequence[str], str, NameKey], Sequence[str]] = normalize_labels
    rejects_typos: bool = True
    merges_repeated_rows: bool = True
    groups_by_stem: bool = True
    recover_split: Callable[[Callable[[DataSettings], Dataset], DataSettings, str], Dataset | None] | None = (
        None
    )


CURRENT_RULES = ReadingRules()
