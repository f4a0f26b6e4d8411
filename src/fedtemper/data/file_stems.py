"""Groups of files whose names begin with a common ID, such as the eyes of a patient or an image's crops."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

_MIN_GROUP_COUNT = 8
_MIN_GROUPED_FRACTION = 0.1
_MAX_SIZE_WITHOUT_DIGITS = 8  # a larger group that has no number is more likely a subtype than a subject
_VIEW = "left|right|od|os|l|r"
_AUGMENTATION = (
    r"(?:aug(?:mented)?|[hv]?flip(?:ped)?|mirror(?:ed)?|rot(?:ated?)?|crop(?:ped)?|zoom(?:ed)?)\d*"
)
# These patterns apply to all names at once, with one name on each line.
_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{1,4}$", re.MULTILINE)
_TIMESTAMP = re.compile(r"(?:19|20)\d\d(?:[-_.]?\d\d){2}(?:[-_ t]| at )\d\d?(?:[-_.]?\d\d){2}")
_SEPARATOR = re.compile(rf"[-_.() ]+|(?<=\d)(?=(?:{_VIEW})$)", re.MULTILINE)
_LEADING_MARKERS = re.compile(
    rf"^ ?(?:(?:{_VIEW}|{_AUGMENTATION}|orig(?:inal)?|copy(?: of)?) )*", re.MULTILINE
)
_NOT_A_SUBJECT = re.compile(r"(?:site|hospital|cent(?:er|re)|scanner|batch|part|fold|class|grade|type) ?\d+$")


def find_common_stems(files: Sequence[str], strata: Sequence[Sequence[str]]) -> list[str] | None:
    """Return the stem of each of `files`, or None unless the stems form many small groups.

    A stem is the shortest run of a name's leading tokens that few files share.

    Args:
        files: The paths of the images.
        strata: Columns such as labels and sites. A prefix that covers most of one of their values is no stem.
    """
    names = [path.rpartition(os.sep)[2] for path in files]
    tokens = _tokenize(names)
    if len(tokens) != len(files):  # a name contains a line break
        tokens = _tokenize([name.replace("\n", " ") for name in names])
    # Names that repeat across directories are counters, which say nothing of files elsewhere.
    is_local = len(set(names)) < 0.9 * len(names)
    scopes = [path.rpartition(os.sep)[0] for path in files] if is_local else [""] * len(files)
    stratum_sizes = [Counter(column) for column in strata]

    def is_small(prefix: str, rows: list[int]) -> bool:
        max_size = len(files) / _MIN_GROUP_COUNT if re.search(r"\d", prefix) else _MAX_SIZE_WITHOUT_DIGITS
        if len(rows) > max_size or _NOT_A_SUBJECT.search(prefix):
            return False
        modes = (Counter(column[row] for row in rows).most_common(1)[0] for column in strata)
        return all(
            2 * count <= sizes[value] for (value, count), sizes in zip(modes, stratum_sizes, strict=True)
        )

    groups: dict[tuple[str, str], list[int]] = {}
    pending, depth = list(range(len(files))), 0
    while pending:
        depth += 1
        by_prefix = defaultdict(list)
        for row in pending:
            by_prefix[scopes[row], " ".join(tokens[row][:depth])].append(row)
        pending = []
        for key, rows in by_prefix.items():
            if len(rows) > 1 and is_small(key[1], rows):
                groups[key] = rows
            elif len(rows) > 1:
                pending += [row for row in rows if len(tokens[row]) > depth]
    if not _are_many(groups, len(files)):
        return None
    stems = [f"{scope}/{' '.join(name)}" for scope, name in zip(scopes, tokens, strict=True)]
    for key, rows in groups.items():
        for row in rows:
            stems[row] = "/".join(key)
    return stems


def _tokenize(names: Sequence[str]) -> list[list[str]]:
    """Split each file name at separators, without its suffix and leading view or augmentation markers."""
    text = _SUFFIX.sub("", "\n".join(names).casefold())
    text = _TIMESTAMP.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    return [line.split() for line in _LEADING_MARKERS.sub("", _SEPARATOR.sub(" ", text)).split("\n")]


def _are_many(groups: dict[tuple[str, str], list[int]], file_count: int) -> bool:
    numbered = [len(rows) for (_, prefix), rows in groups.items() if re.search(r"\d", prefix)]
    if len(numbered) >= _MIN_GROUP_COUNT and sum(numbered) >= _MIN_GROUPED_FRACTION * file_count:
        return True
    return len(groups) >= _MIN_GROUP_COUNT and 2 * sum(map(len, groups.values())) > file_count
