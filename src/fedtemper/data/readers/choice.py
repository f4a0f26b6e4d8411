"""Chooses the reader for what `--data` names."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fedtemper.config.recipes import BUILT_IN_DATA
from fedtemper.config.settings import DataSettings
from fedtemper.config.sources import list_idx_files
from fedtemper.config.types import OBJECT, SITES
from fedtemper.data.names import parse_split_names
from fedtemper.data.readers.arrays import read_named_arrays, read_object
from fedtemper.data.readers.builtin import read_built_in
from fedtemper.data.readers.columns import MissingLabelsError
from fedtemper.data.readers.directories import add_directory_metadata, read_image_directory
from fedtemper.data.readers.files import FileFinder, is_image, list_visible_entries, walk_files
from fedtemper.data.readers.idx import read_idx_set
from fedtemper.data.readers.manifest import find_unlisted_images, read_manifest
from fedtemper.data.readers.masks import has_mask_word
from fedtemper.data.readers.npz import read_npz
from fedtemper.data.readers.pixel_tables import is_pixel_table, read_pixel_table
from fedtemper.data.readers.sheets import SPREADSHEET_SUFFIXES, TEXT_SUFFIXES, Row, read_sheets
from fedtemper.data.records import Records, concatenate_records
from fedtemper.errors import UsageError, format_list, suggest_closest_name
from fedtemper.progress import Progress
from fedtemper.storage import exists

_TABLE_SUFFIXES = TEXT_SUFFIXES + SPREADSHEET_SUFFIXES


def read_records(settings: DataSettings, data_object: Any, progress: Progress) -> Records:
    if data_object is not None:
        records = read_object(data_object)
    elif settings.data == OBJECT:
        raise UsageError("This run's data was a Python object. Pass it again as data=.")
    elif settings.data == SITES:
        raise UsageError("This run's data stayed at the sites. Give other data with --data.")
    elif settings.is_built_in:
        records = read_named_arrays(read_built_in(settings.data, settings.data_dir, progress))
    else:
        records = _read_path(Path(settings.data), settings)
    return records


def _read_path(path: Path, settings: DataSettings) -> Records:
    """Return the records at `path`, with the reader that its type or suffix selects."""
    suffix = path.suffix.lower()
    if not exists(path):
        beside = [entry.name for entry in list_visible_entries(path.parent)] if path.parent.is_dir() else []
        raise UsageError(
            f"{path} does not exist, and is no built-in set. "
            f"{suggest_closest_name(path.name, [*BUILT_IN_DATA, *beside])}"
        )
    if path.is_dir():
        return _read_directory(path, settings)
    if suffix == ".npz":
        return read_npz(path)
    if suffix == ".parquet":
        return _read_parquet([path], settings)
    if suffix in _TABLE_SUFFIXES:
        records = _read_tables({path: ""}, path.parent, settings)
        return _add_unlisted_note(records, find_unlisted_images(records.files or [], None))
    raise UsageError(
        f"Cannot read {path}: give a directory of images or of IDX files, or a .csv, .tsv, .xlsx, .parquet "
        "or .npz file. Unpack archives first. Pickles are never opened."
    )


def _read_directory(root: Path, settings: DataSettings) -> Records:
    """Return the records under `root`, from IDX files, Parquet shards, tables or class directories."""
    if idx := list_idx_files(root):
        return read_named_arrays(read_idx_set(idx))
    if shards := _find_parquet_shards(root):
        return _read_parquet(shards, settings)
    # Directories may be sites or batches, and a table knows patients, so it is never passed over unasked.
    tables = {} if settings.layout else _find_tables(root)
    if not tables:
        return read_image_directory(root, settings)
    names = format_list([path.relative_to(root) for path in tables])
    try:
        records = _read_tables(tables, root, settings)
        unlisted = find_unlisted_images(records.files or [], root)
        _validate_table_coverage(records, unlisted, names)
    except UsageError as error:
        raise UsageError(
            f"{error}\nTo take the classes from the directories instead of {names}, give --layout auto."
        ) from None
    return _add_unlisted_note(replace(records, notes=[f"Labels are from {names}.", *records.notes]), unlisted)


def _add_unlisted_note(records: Records, unlisted: list[str]) -> Records:
    if not unlisted:
        return records
    note = f"Not listed, so not read: {len(unlisted):,} images, such as {Path(min(unlisted)).name}."
    return replace(records, notes=[*records.notes, note])


def _validate_table_coverage(records: Records, unlisted: list[str], names: str) -> None:
    """Raise `UsageError` if a table among class directories seems to cover only some
    images, or other labels.
    """
    directories = [file.rpartition(os.sep)[0] for file in records.files or []]
    pairs = set(zip(directories, records.labels, strict=False))
    if len([path for path in unlisted if not has_mask_word(path)]) > len(directories) > 0:
        raise UsageError(
            f"{names} lists {len(directories):,} images, and {len(unlisted):,} others lie here. If only "
            "those are meant, give the table itself as --data."
        )
    is_by_directory = 1 < len(set(directories)) < len(pairs) and not any(records.splits or [])
    if records.guessed_label and is_by_directory:
        raise UsageError(f"If {records.guessed_label} in {names} is the label, say so with --label-column.")


def _find_parquet_shards(root: Path) -> list[Path]:
    """Return the Parquet files under `root`, unless it is a directory of images."""
    shards, images = [], 0
    for path in walk_files(root):
        if path.lower().endswith(".parquet"):
            shards.append(Path(path))
        elif is_image(path) and (images := images + 1) > 20:
            return []
    if shards and images:
        from fedtemper.data.readers.parquet import has_image_column

        return shards if has_image_column(shards[0]) else []
    return shards


def _find_tables(root: Path) -> dict[Path, str]:
    """Return the one table in `root`, or one for each split, with the split of each."""

    def list_tables(directory: Path | str, suffixes: tuple[str, ...]) -> list[Path]:
        return [
            Path(e.path)
            for e in list_visible_entries(directory)
            if e.name.lower().endswith(suffixes) and e.is_file()
        ]

    usual = (".csv", ".tsv", "metadata.jsonl", *SPREADSHEET_SUFFIXES)
    on_top = list_tables(root, usual)
    named = parse_split_names(path.stem for path in on_top)
    by_name = {path: named[path.stem] for path in on_top if path.stem in named}
    if len(on_top) == 1:
        return {on_top[0]: ""}
    if "train" in by_name.values() and len(set(by_name.values())) == len(by_name):
        return by_name
    if on_top:
        raise UsageError(
            f"{root} holds several tables. Pass one as --data: {format_list(on_top)}. "
            "To take the classes from the directories instead, give --layout auto."
        )
    directories = parse_split_names(entry.name for entry in list_visible_entries(root) if entry.is_dir())
    inside = {
        path: split for name, split in sorted(directories.items()) for path in list_tables(root / name, usual)
    }
    if len({path.parent for path in inside}) < len(inside):
        raise UsageError(
            f"A split's directory holds several tables. Keep one in each: {format_list(list(inside))}."
        )
    for name in sorted(directories.keys() - {path.parent.name for path in inside}) if inside else ():
        if any(entry.is_dir() for entry in list_visible_entries(root / name)) or directories[name] == "train":
            raise UsageError(
                f"{root / name} has no table, and other splits do. Add one, or give --layout auto."
            )
    return inside


def _read_tables(tables: dict[Path, str], root: Path, settings: DataSettings) -> Records:
    """Return the concatenated records of `tables`, which maps each path to its split or to ""."""
    finders: dict[Path, FileFinder] = {}
    parts: list[Records] = []
    notes = []
    for path, file_split in sorted(tables.items(), key=lambda table: table[1] != "train"):
        finder = finders.setdefault(path.parent, FileFinder(settings.data_dir or str(path.parent)))
        for sheet_split, rows in read_sheets(path, finder).items():
            split = sheet_split or file_split
            try:
                part = _read_rows(str(path), rows, finder, settings, split)
                if parts and part.guessed_label not in (None, parts[0].guessed_label):
                    raise MissingLabelsError(f"{path} does not have the label column of the training table.")
            except MissingLabelsError:
                if split in ("", "train"):
                    raise
                notes.append(f"Left out the {split} split in {path.relative_to(root)}, which has no labels.")
                continue
            parts.append(replace(part, splits=part.splits or [split] * len(part.labels)) if split else part)
    if not parts:
        raise UsageError(f"There are no labels in {format_list(list(tables))}.")
    records = add_directory_metadata(concatenate_records(parts), root)
    return replace(records, notes=[*records.notes, *notes])


def _read_rows(
    name: str, rows: Iterator[Row], finder: FileFinder, settings: DataSettings, split: str
) -> Records:
    head = list(islice(rows, 200))
    if not head:
        raise UsageError(f"{name} is empty.")
    if is_pixel_table(head, finder, settings):
        return read_pixel_table(name, head, rows, settings, may_lack_labels=split not in ("", "train"))
    return read_manifest(name, [*head, *rows], finder, settings, split)


def _read_parquet(paths: list[Path], settings: DataSettings) -> Records:
    from fedtemper.data.readers.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(paths, settings)
