"""Atomic file writes, and checksummed reads."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
import safetensors

if TYPE_CHECKING:
    import numpy as np

_CHECKSUM_KEY = "fedtemper-crc32"


def get_cache_directory(purpose: str) -> Path:
    """Return the cache directory for `purpose`. Only its owner can read it, since it holds private data."""
    root = Path(os.environ.get("FEDTEMPER_CACHE") or platformdirs.user_cache_dir("fedtemper"))
    (root / purpose).mkdir(mode=0o700, parents=True, exist_ok=True)
    return root / purpose


def exists(path: Path) -> bool:
    """Return whether `path` exists. Unlike `Path.exists`, raise on I/O and permission errors."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):  # the last for a name that no file can have
        return False
    return True


def compute_digest(*parts: object) -> str:
    """Return a 32-character hash of the `repr` of `parts`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is synced to disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_secret(path: Path, text: str) -> None:
    """Write `text` atomically to a file that only its owner can read."""
    with write_atomically(path) as partial:
        partial.touch(mode=0o600)
        partial.write_bytes(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise create_corruption_error(path, error) from None


def build_checksum_header(arrays: Mapping[str, "np.ndarray"], metadata: Any) -> dict[str, str]:
    """Return a safetensors header with `metadata` and a checksum.

    Its single key keeps files deterministic.
    """
    text = json.dumps(metadata)
    checksum = zlib.crc32(text.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(repr((name, array.shape, array.dtype.str)).encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return {_CHECKSUM_KEY: f"{checksum:08x}{text}"}


def read_arrays(path: Path) -> tuple[dict[str, "np.ndarray"], Any]:
    """Return the arrays and metadata of a safetensors file, without importing torch."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            header = file.metadata()
        if _CHECKSUM_KEY not in header:  # written before there were checksums
            return arrays, json.loads(header["fedtemper"])
        metadata = json.loads(header[_CHECKSUM_KEY][8:])
        if build_checksum_header(arrays, metadata) != header:
            raise ValueError("it fails its checksum")
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise create_corruption_error(path, error) from None
    return arrays, metadata


class CorruptFileError(OSError):
    """A file that fedtemper wrote cannot be parsed or fails its checksum."""


def create_corruption_error(path: Path, cause: object) -> CorruptFileError:
    return CorruptFileError(f"{path} is damaged ({cause}). Restore it from a copy.")
