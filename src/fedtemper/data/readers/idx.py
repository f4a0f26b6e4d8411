"""IDX files, the form of MNIST and its many look-alikes."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from fedtemper.config.sources import normalize_idx_name, read_decompressed
from fedtemper.data.names import parse_split_names
from fedtemper.errors import UsageError, format_list

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: Path) -> np.ndarray:
    content = read_decompressed(path)
    try:
        dimensions = content[3]
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4).tolist()
        return np.frombuffer(content, _TYPES[content[2]], offset=4 + 4 * dimensions).reshape(shape)
    except (IndexError, KeyError, ValueError):
        raise UsageError(f"{path} is cut short, or is not an IDX file. Copy it again.") from None


def read_idx_set(paths: list[Path]) -> dict[str, np.ndarray]:
    """Return the arrays in the IDX files `paths`, with the keys of an .npz file."""
    by_name = {normalize_idx_name(path): path for path in paths}  # a packed and an unpacked copy count once
    splits = parse_split_names(by_name)
    paths_by_key = defaultdict(list)
    for name, path in by_name.items():
        category = "labels" if "label" in name or "idx1" in name else "images"
        paths_by_key[f"{splits.get(name, 'train')}_{category}"].append(path)
    if several := [
        path.name for key_paths in paths_by_key.values() if len(key_paths) > 1 for path in key_paths
    ]:
        raise UsageError(
            f"These IDX files are of several sets: {format_list(several)}. Put one set in a directory."
        )
    return {key: read_idx(path) for key, (path,) in paths_by_key.items()}
