"""Walking directories, and finding the file that a table names."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from fedtemper.data.decode import IMAGE_SUFFIXES
from fedtemper.data.dicom import is_dicom
from fedtemper.errors import UsageError

_SYSTEM_FILE_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "@eadir", "icon\r", "dicomdir"}
_MAX_DEPTH = 100
PathComponents = tuple[str, ...]


def list_visible_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """Return the sorted entries of `directory`, without hidden files and operating system metadata."""
    with os.scandir(directory) as entries:
        retained = [
            e
            for e in entries
            if not e.name.startswith((".", "~$")) and e.name.lower() not in _SYSTEM_FILE_NAMES
        ]
    return sorted(retained, key=lambda entry: entry.name)


def walk_files(directory: Path | str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield the path of every visible file under `directory`, following links but not cycles."""
    real = os.path.realpath(directory)
    if real in ancestors:  # a link back to a parent
        return
    if len(ancestors) > _MAX_DEPTH:
        raise UsageError(f"{directory} is more than {_MAX_DEPTH} directories deep. Move or remove it.")
    for entry in list_visible_entries(directory):
        if entry.is_dir():
            yield from walk_files(entry.path, ancestors | {real})
        else:
            yield entry.path


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_image(path: str) -> bool:
    if has_image_suffix(path):
        return True
    with Path(path).open("rb") as file:  # DICOM files often have no suffix
        return is_dicom(file)


class FileFinder:
    """Finds a listed file although the list was written on another machine, or without suffixes."""

    def __init__(self, root: str) -> None:
        self.root = root

    @staticmethod
    def _split_path(path: str) -> PathComponents:
        parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
        return tuple(part for part in parts if part not in ("", "."))

    @cached_property
    def _index(self) -> tuple[dict[PathComponents, list[str]], dict[PathComponents, list[str]], set[str]]:
        """The files by their whole path under the root and by each ending of it, and all directory names."""
        whole, endings = defaultdict(list), defaultdict(list)
        directory_names: set[str] = set()
        for path in walk_files(self.root):
            *directories, name = self._split_path(path[len(self.root) :])
            directory_names.update(directories)
            stem = name.rpartition(".")[0] if has_image_suffix(name) else name
            as_a_number = str(int(stem)) if stem.isdecimal() else stem  # as a spreadsheet keeps 0007
            for spelling in {name, stem, as_a_number}:
                parts = (*directories, spelling)
                whole[parts].append(path)
                for start in range(len(parts)):
                    endings[parts[start:]].append(path)
        return whole, endings, directory_names

    def find_matches(self, cell: str) -> list[str]:
        """Return the files under the root that the table cell `cell` may refer to."""
        direct = os.path.join(self.root, cell.replace("\\", "/"))  # noqa: PTH118 (Path is several times slower)
        if os.path.isfile(direct):  # noqa: PTH113
            return [os.path.normpath(direct)]
        parts = self._split_path(cell)
        return self._match_parts(parts) or self._match_parts(self._remove_suffix(parts))

    def is_relocated(self, cell: str, path: str) -> bool:
        """Return whether `path` lies in other directories than those that `cell` names."""
        directories = (self._split_path(item)[-2::-1] for item in (cell, path[len(self.root) :]))
        return any(listed != actual for listed, actual in zip(*directories, strict=False))

    @staticmethod
    def _remove_suffix(parts: PathComponents) -> PathComponents:
        """Return `parts` without an image suffix, since images may be converted after their table was
        written.
        """
        return (*parts[:-1], parts[-1].rpartition(".")[0]) if parts and has_image_suffix(parts[-1]) else ()

    def _match_parts(self, parts: PathComponents) -> list[str]:
        """Return the files that share the longest possible ending with `parts`."""
        whole, endings, directory_names = self._index
        for start in range(len(parts)):
            # A file that is missing from an existing directory is not its namesake in another.
            may_have_moved = not start or parts[start - 1] not in directory_names
            if matches := (endings if may_have_moved else whole).get(parts[start:]):
                return matches
        return []
