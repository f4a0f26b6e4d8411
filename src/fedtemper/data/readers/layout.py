"""What each level of a directory tree stands for: split, site, class or patient."""

from collections import defaultdict
from collections.abc import Collection

from fedtemper.data.names import SPLIT_WORDS, parse_split_names, split_words
from fedtemper.data.readers.files import PathComponents
from fedtemper.errors import UsageError, format_list

_MANY = 5
_MAX_GRADES = 10
_IDS_FOR_EACH_CLASS = 3


def infer_layout(directories: Collection[PathComponents]) -> list[str]:
    """Return the role of each directory level, or `_`. `directories` are the paths of those with images."""
    depth = max(map(len, directories))
    split = find_split_level(directories)
    roles = ["split" if level == split else "_" for level in range(depth)]
    if split is not None:  # a split without labels has fewer levels, and says nothing of the others
        deepest = max(len(parts) for parts in directories)
        directories = [parts for parts in directories if len(parts) > split + 1 or deepest == split + 1]
    levels = [level for level in range(depth) if level != split]
    # A level says nothing if it has one name in each split, as in seg_train/seg_train or train/train_images.
    apart = slice(0) if split is None else slice(split, split + 1)
    names = [
        {(parts[apart], parts[level]) for parts in directories if len(parts) > level} for level in levels
    ]
    varied = [level for level, result in zip(levels, names, strict=True) if len(result) > len(dict(result))]
    if not levels:
        return roles
    # A lone directory is a class, as at a site that has only one, unless it merely wraps the splits.
    is_wrapped = split is not None and any(level > split for level in varied)
    first = varied[0] if is_wrapped else levels[0]
    second = next((level for level in varied if level > first), None)
    if second is None:
        roles[first] = "class"
    else:
        roles[first], roles[second] = _infer_two_roles(directories, first, second, roles)
    return roles


def find_split_level(directories: Collection[PathComponents]) -> int | None:
    """Return the directory level whose names are splits, or None. Raise `UsageError` if only some are."""
    for level in range(max(map(len, directories))):
        names = {parts[level] for parts in directories if len(parts) > level}
        splits = parse_split_names(names)
        plain = {name for name in splits if name.lower() in SPLIT_WORDS}
        deeper = {parts[level] for parts in directories if len(parts) > level + 1}
        is_everywhere = all(len(parts) > level for parts in directories)
        if len(splits) == len(names) and is_everywhere and ("train" in splits.values() or plain & deeper):
            return level
        # A class may be called "valid" or "train", but not both train and test, or with classes below it.
        if {"train", "test"} <= {splits[name] for name in plain | (splits.keys() & deeper)} or (
            plain & deeper and not level
        ):
            others = {
                "/".join(parts[: level + 1])
                for parts in directories
                if not plain & set(parts[level : level + 1])
            }
            raise UsageError(
                f"There are both split directories and others with images ({format_list(sorted(others))}). "
                "Move those under train, val or test, or out of the directory; or give --layout."
            )
    return None


def _infer_two_roles(
    directories: Collection[PathComponents], first: int, second: int, roles: list[str]
) -> tuple[str, str]:
    """Return the roles of levels `first` and `second`, or raise `UsageError` if they are ambiguous."""
    below: dict[str, set[str]] = defaultdict(set)
    for parts in directories:
        below[parts[first]].update(parts[second : second + 1])
    upper, lower = set(below), set().union(*below.values())
    is_repeated = sum(map(len, below.values())) >= 1.5 * len(lower)
    is_complete = all(len(parts) > second for parts in directories)
    if _are_ids(lower):
        # The same few numbers under each upper directory may be the grades at each site.
        could_be_patients = not is_repeated or (len(lower) > _MAX_GRADES and not _are_consecutive(lower))
    else:  # a few names may be subtypes, and repeated ones the classes of each site
        could_be_patients = len(lower) >= _MANY * len(upper) and not is_repeated
    if is_complete and could_be_patients and len(lower) >= 2 * len(upper):
        return "class", "patient"
    are_class_numbers = _are_consecutive(upper) and len(upper) <= _MAX_GRADES
    has_many_ids = (
        _are_ids(upper) and not are_class_numbers and len(upper) >= _IDS_FOR_EACH_CLASS * len(lower)
    )
    if is_complete and is_repeated and has_many_ids:
        return "patient", "class"

    def format_layout_flag(upper_role: str, lower_role: str) -> str:
        chosen = [*roles[: second + 1]]
        chosen[first], chosen[second] = upper_role, lower_role
        return "--layout " + "/".join(chosen)

    raise UsageError(
        f"There are two levels of directories: {format_list(sorted(upper), max_count=4)}, and below them "
        f"{format_list(sorted(lower), max_count=4)}. Say what they are: "
        f"{format_layout_flag('class', 'patient')}, {format_layout_flag('patient', 'class')} or "
        f"{format_layout_flag('site', 'class')}. A level that means nothing is _, as in "
        f"{format_layout_flag('_', 'class')} or {format_layout_flag('class', '_')}; deeper patients are "
        "class/_/_/patient."
    )


def _are_consecutive(names: set[str]) -> bool:
    return names <= {str(index) for index in range(len(names) + 1)}


def _are_ids(names: set[str]) -> bool:
    """Return whether all `names` contain a number and none is a batch, grade or magnification."""
    not_people = {"batch", "part", "fold", "set", "grade", "stage", "type", "class", "level", "x"}
    return all(any(map(str.isdigit, name)) and not not_people & set(split_words(name)) for name in names)
