""".npz files, read in little more memory than their arrays take."""

import math
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from fedtemper.data.readers.arrays import as_stacks, find_array_keys, read_named_arrays
from fedtemper.data.records import Records
from fedtemper.errors import UsageError
from fedtemper.limits import require_memory

_BYTES_PER_READ = 2**18


def read_npz(path: Path) -> Records:
    """Return the records in the .npz file `path`, without unpickling anything."""
    try:
        with np.load(path, allow_pickle=False) as file:
            _validate_sizes(file.zip, path)
            image_keys = [images for images, _ in find_array_keys(list(file)).values()]
            together, images = _read_contiguous(file.zip, image_keys)
            arrays = {key: images[key] if key in images else file[key] for key in file}
    except UsageError:
        raise
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(
            f"{path} is damaged or holds Python objects, which are never unpickled "
            f"({str(error).partition('. ')[0]}). Save plain arrays with numpy.savez."
        ) from None
    records = read_named_arrays(arrays)
    return replace(
        records, arrays=records.arrays if together is None else as_stacks(together), owns_arrays=True
    )


def _validate_sizes(archive: zipfile.ZipFile, path: Path) -> None:
    """Raise `UsageError` if an array's header declares more than the file holds, or than fits in memory."""
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    for member in members:
        with archive.open(member) as content:
            shape, _, dtype = _read_header(content)
        if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
            raise UsageError(
                f"{path} is damaged: {member.filename} declares the shape {shape} but holds only "
                f"{member.file_size:,} bytes. Copy or save it again."
            )
    require_memory(sum(member.file_size for member in members), f"The arrays in {path}")


def _read_contiguous(
    archive: zipfile.ZipFile, keys: list[str]
) -> tuple[np.ndarray | None, dict[str, np.ndarray]]:
    """Return one array with the images of all `keys` and a view for each, or None if their formats differ."""
    members = {key: archive.open(f"{key}.npy") for key in keys}
    try:
        headers = {key: _read_header(member) for key, member in members.items()}
        formats = {(shape[1:], is_fortran, dtype) for shape, is_fortran, dtype in headers.values()}
        shape, is_fortran, dtype = formats.pop()
        if formats or is_fortran or dtype.hasobject or len(shape) < 2:
            return None, {}
        counts = [header[0][0] for header in headers.values()]
        together = np.empty((sum(counts), *shape), dtype)
        views = dict(zip(keys, np.split(together, np.cumsum(counts)[:-1]), strict=True))
        for key, view in views.items():
            _fill(view, members[key])
        return together, views
    finally:
        for member in members.values():
            member.close()


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


def _fill(array: np.ndarray, member: IO[bytes]) -> None:
    content = array.reshape(-1).view(np.uint8)
    for start in range(0, len(content), _BYTES_PER_READ):
        chunk = content[start : start + _BYTES_PER_READ]
        chunk[:] = np.frombuffer(member.read(len(chunk)), np.uint8).reshape(len(chunk))
