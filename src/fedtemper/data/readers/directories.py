"""Images whose directories say their class, and perhaps their split, site and patient."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from natsort import natsorted

from fedtemper.config.settings import DataSettings
from fedtemper.data.decode import ImageFile, read_metadata
from fedtemper.data.decoded_image import NotAnImageError
from fedtemper.data.names import parse_split_names
from fedtemper.data.readers.files import PathComponents, is_image, list_visible_entries, walk_files
from fedtemper.data.readers.layout import find_split_level, infer_layout
from fedtemper.data.readers.masks import find_masks
from fedtemper.data.records import Records, as_text
from fedtemper.errors import UsageError, format_list

ImagesByDirectory = dict[PathComponents, list[str]]  # the images in each directory, by its names from the top
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".jsonl", ".parquet")


def read_image_directory(root: Path, settings: DataSettings) -> Records:
    """Return the records of the images under `root`, with class, split, site and patient from their paths."""
    directories, notes = _group_images_by_directory(root, settings)
    if not directories:
        raise _create_no_classes_error(root, [])
    roles = _get_level_roles(directories, settings.layout)
    if "class" not in roles:
        raise _create_no_classes_error(root, [path for paths in directories.values() for path in paths])
    level = {role: n for n, role in enumerate(roles) if role != "_"}
    splits = _assign_splits(directories, level.get("split"))
    notes += _drop_unlabelled_splits(directories, splits, level["class"])
    if loose := [
        path for parts, paths in directories.items() if len(parts) <= level["class"] for path in paths
    ]:
        raise _create_no_classes_error(root, loose)

    def expand_to_images(cells: dict[PathComponents, str]) -> list[str]:
        return [cell for parts, paths in directories.items() for cell in [cells[parts]] * len(paths)]

    def get_level_names(role: str) -> list[str] | None:
        if role not in level:
            return None
        return expand_to_images(
            {parts: as_text("".join(parts[level[role] : level[role] + 1])) for parts in directories}
        )

    if len(level) > 1:
        notes.insert(
            0, f"The directories were read as {'/'.join(roles).rstrip('/_')}; --layout changes that."
        )
    return Records(
        labels=get_level_names("class") or [],
        splits=expand_to_images(splits),
        sites=get_level_names("site"),
        patients=get_level_names("patient"),
        files=[path for paths in directories.values() for path in paths],
        notes=notes,
    )


def add_directory_metadata(records: Records, root: Path) -> Records:
    """Return `records` with the splits and patients that their directories show, if the table has none."""
    paths = [file.rpartition(os.sep)[0] for file in records.files or []]
    directories = {path: Path(os.path.relpath(path, root)).parts for path in set(paths)}
    if len(directories) < 2 or not all(directories.values()):
        return records
    shared = len(Path(os.path.commonpath(directories)).parts) - len(root.parts)
    directories = {path: parts[max(0, shared) :] for path, parts in directories.items()}
    with suppress(UsageError):
        level = find_split_level(set(directories.values()))
        if level is not None and not records.splits:
            named = parse_split_names(parts[level] for parts in directories.values())
            records = replace(records, splits=[named[directories[path][level]] for path in paths])
    with suppress(UsageError, ValueError):
        if not records.patients and all(directories.values()):
            level = infer_layout(set(directories.values())).index("patient")
            records = replace(records, patients=[as_text(directories[path][level]) for path in paths])
    return records


def _group_images_by_directory(root: Path, settings: DataSettings) -> tuple[ImagesByDirectory, list[str]]:
    """Return the image paths under `root` by directory, without masks, and notes on what was skipped."""
    paths: list[str] = []
    others: list[str] = []
    for path in walk_files(root):
        (paths if is_image(path) else others).append(path)
    masks = set() if settings.keep_masks else find_masks(str(root), paths)
    by_path = defaultdict(list)
    for path in paths:
        if path not in masks:
            by_path[path.rpartition(os.sep)[0]].append(path)
    directories = {Path(directory).relative_to(root).parts: images for directory, images in by_path.items()}
    if () in directories and not any(map(_has_pixels, directories[()])):
        others += directories.pop(())

    tops = {parts[0] for parts in directories if parts}
    if not settings.layout:
        _validate_no_nested_tables(others, root, tops)
    notes = [
        f"The directory {e.name} holds no images."
        for e in list_visible_entries(root)
        if e.is_dir() and e.name not in tops
    ]
    if masks:
        notes.append(
            f"Left out {len(masks):,} segmentation masks, such as {Path(min(masks)).name}; "
            "--keep-masks takes them for samples."
        )
    if others:
        suffix_counts = Counter(Path(path).suffix.lower() or "no suffix" for path in others)
        notes.append(
            "Not images, so not read: "
            f"{format_list([f'{n} x {suffix}' for suffix, n in suffix_counts.items()])}."
        )
    return directories, notes


def _validate_no_nested_tables(others: list[str], root: Path, tops: set[str]) -> None:
    """Raise `UsageError` if tables below `root` suggest that its directories are sites or batches."""
    tables = [Path(path).relative_to(root) for path in others if path.lower().endswith(_TABLES)]
    homes = {table.parts[0] for table in tables}
    if tables and (homes >= tops or homes - tops):
        raise UsageError(
            f"{format_list(tables, max_count=3)} may hold the labels. If so, give one table as --data, with "
            f"--data-dir {root}. If the directories are the classes, give --layout auto."
        )


def _has_pixels(path: str) -> bool:
    with suppress(Exception):  # it may be a damaged one
        try:
            read_metadata(ImageFile(path))
        except NotAnImageError:
            return False
    return True


def _get_level_roles(directories: ImagesByDirectory, layout: str | None) -> list[str]:
    labelled = [parts for parts in directories if parts]
    if layout in (None, "auto"):
        return infer_layout(labelled) if labelled else []
    roles = str(layout).split("/")
    tops = {parts[0] for parts in labelled}
    has_splits_on_top = (
        len(parse_split_names(tops)) == len(tops) and max(map(len, directories)) > roles.index("class") + 1
    )
    return ["split", *roles] if "split" not in roles and has_splits_on_top else roles


def _assign_splits(directories: ImagesByDirectory, level: int | None) -> dict[PathComponents, str]:
    if level is None:
        return dict.fromkeys(directories, "train")
    names = {parts: parts[level] for parts in directories if len(parts) > level}
    named = parse_split_names(names.values())
    if unknown := sorted(set(names.values()) - named.keys()):
        raise UsageError(
            f"By --layout, {format_list(unknown)} should be train, val or test. Rename or move them."
        )
    return {parts: named[names[parts]] if parts in names else "train" for parts in directories}


def _drop_unlabelled_splits(
    directories: ImagesByDirectory, splits: dict[PathComponents, str], class_level: int
) -> list[str]:
    """Remove the held-out splits whose images are in no class directory, and return notes on them."""
    notes = []
    known = {parts[class_level : class_level + 1] for parts in directories if splits[parts] == "train"} - {()}
    for split in ("validation", "test") if known else ():
        local = [parts for parts in directories if splits[parts] == split]
        classes = {parts[class_level : class_level + 1] for parts in local}
        if len(classes) == 1 and not classes & known:
            count = sum(len(directories.pop(parts)) for parts in local)
            notes.append(f"Left out {'/'.join(local[0])}: its {count:,} {split} images have no labels.")
    return notes


def _create_no_classes_error(root: Path, loose: list[str]) -> UsageError:
    which = f" These are in none: {format_list(natsorted(loose), max_count=5)}." if loose else ""
    return UsageError(
        f"Expected images in a directory for each class under {root}.{which} "
        "If a spreadsheet has the labels, give its path instead."
    )
