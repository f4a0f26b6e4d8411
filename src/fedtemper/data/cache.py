"""Image files decoded once, in parallel, into a memory-mapped file."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from fedtemper.config.image_format import ImageFormat
from fedtemper.config.settings import DataSettings
from fedtemper.data.decode import ImageFile, read_image, read_metadata
from fedtemper.data.decoded_image import DecodedImage, NotAnImageError
from fedtemper.data.deduplication import compute_image_hashes
from fedtemper.data.pixels import (
    ImageMetadata,
    ImageStore,
    choose_format,
    convert_decoded_image,
    get_stored_dtype,
)
from fedtemper.data.records import Records
from fedtemper.data.signatures import compute_harmonics, compute_signatures
from fedtemper.errors import UsageError, format_list
from fedtemper.hardware import count_available_cores, open_thread_pool
from fedtemper.progress import Advance, Progress
from fedtemper.storage import compute_digest, get_cache_directory, read_json, write_atomically, write_json

_CACHE_VERSION = 4
_FILES_PER_TASK = 32
_PARTS = ("pixels.npy", "hashes.npy", "signatures.npy", "facts.json")


class Failure(NamedTuple):
    file: str
    reason: str

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


def compute_file_signature(paths: Iterable[str | Path]) -> str:
    """Return a hash of the size, mtime and ctime of `paths`. A copy can preserve the first two."""
    stats = ((path, os.stat(path)) for path in paths)  # noqa: PTH116 (Path is several times slower)
    return compute_digest([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats])


def load_files(
    records: Records, settings: DataSettings, model_format: ImageFormat | None, progress: Progress
) -> ImageStore:
    """Return the decoded images of `records` from the cache, after rebuilding the entry if
    its files changed.
    """
    format_key = (settings.image_size or settings.max_side, settings.channels, settings.window, model_format)
    entry = get_cache_directory("images") / compute_digest(settings.data, format_key, _CACHE_VERSION)
    entry.mkdir(exist_ok=True)
    sources = records.embedded.containers if records.embedded else records.files or []
    source_signature = compute_digest(compute_file_signature(sources), len(records.labels), records.is_listed)
    index = entry / "index.json"

    def compute_signatures_of_entry() -> list[str]:
        return [source_signature, compute_file_signature(entry / name for name in _PARTS)]

    with FileLock(entry / "lock"):
        with suppress(OSError):
            if read_json(index) == compute_signatures_of_entry():
                return _open_entry(entry)
        with progress.track_task("reading images", 2 * len(records.labels)) as advance:
            _decode_into(entry, records, settings, model_format, advance)
        write_json(index, compute_signatures_of_entry())
        return _open_entry(entry)


def _open_entry(entry: Path) -> ImageStore:
    metadata = read_json(entry / "facts.json")
    return ImageStore(
        # Read-only, since the system reserves memory for the whole of a copy-on-write mapping.
        np.load(entry / "pixels.npy", mmap_mode="r"),
        ImageFormat(**metadata["format"]),
        np.load(entry / "hashes.npy"),
        np.load(entry / "signatures.npy"),
        metadata["patients"],
        metadata["studies"],
        tuple(metadata["skipped"]),
    )


class _Decoded(NamedTuple):
    stored: np.ndarray
    identity: int
    harmonics: np.ndarray | None  # None if it is stored as it was read: those are done many at once
    patient: str | None
    study: str


def _decode(source: ImageFile, target: ImageFormat) -> _Decoded:
    scan = read_image(source)
    stored = convert_decoded_image(scan, target)
    harmonics = None if np.may_share_memory(stored, scan.pixels) else compute_harmonics(scan.pixels[None])[0]
    return _Decoded(stored, _hash_pixels(scan), harmonics, scan.patient, scan.study)


def _decode_into(
    entry: Path, records: Records, settings: DataSettings, model_format: ImageFormat | None, advance: Advance
) -> None:
    """Decode the images of `records`, and write their pixels, hashes and signatures to the
    directory `entry`.
    """
    sources = records.embedded.images if records.embedded else lambda: map(ImageFile, records.files or [])
    failures: list[Failure] = []
    surveys = read_all_metadata(sources(), model_format, advance, failures, may_skip=not records.is_listed)
    valid_metadata = [item for item in surveys if item]
    if not valid_metadata:
        raise_if_unreadable(failures)
        raise UsageError("None of these files holds an image.")
    target = choose_format(valid_metadata, settings, model_format)
    header = {
        "descr": np.dtype(get_stored_dtype(target)).str,
        "fortran_order": False,
        "shape": (len(valid_metadata), target.height, target.width, target.channels),
    }
    images = (source for source, item in zip(sources(), surveys, strict=True) if item)
    decoded = filter(None, map_files(lambda source: _decode(source, target), images, advance, failures))
    hashes, harmonics, patients, studies = [], [], [], []
    with write_atomically(entry / "pixels.npy") as path, path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for batch in batched(decoded, _FILES_PER_TASK):
            stored = np.stack([image.stored for image in batch])
            file.write(stored.tobytes())
            is_required = any(image.harmonics is None for image in batch)
            of_stored = compute_harmonics(stored) if is_required else np.empty(0)
            for row, image in enumerate(batch):
                hashes.append(image.identity)
                harmonics.append(of_stored[row] if image.harmonics is None else image.harmonics)
                patients.append(image.patient)
                studies.append(image.study)
        raise_if_unreadable(failures)
    np.save(entry / "hashes.npy", np.array(hashes, np.int64))
    np.save(entry / "signatures.npy", compute_signatures(np.stack(harmonics)))
    has_headers = any(patient is not None for patient in patients)
    metadata: dict[str, Any] = {
        "format": target.model_dump(),
        "patients": [patient or "" for patient in patients] if has_headers else None,
        "studies": studies if has_headers else None,
        "skipped": [n for n, item in enumerate(surveys) if not item],
    }
    write_json(entry / "facts.json", metadata)


def _hash_pixels(scan: DecodedImage) -> int:
    """Return the hash of the pixels of `scan`. A gray image has the same hash when it is saved as RGB."""
    image = scan.get_pixels(corrected=False)
    center = image[len(image) // 2, image.shape[1] // 2].tolist()  # settles most at once
    is_gray = len(center) == 3 and len(set(center)) == 1 and np.array_equal(image[..., :-1], image[..., 1:])
    return compute_image_hashes((image[..., :1] if is_gray else image)[None])[0]


def read_all_metadata(
    sources: Iterable[ImageFile],
    model_format: ImageFormat | None,
    advance: Advance,
    failures: list[Failure],
    *,
    may_skip: bool,
) -> list[ImageMetadata | None]:
    """Return each file's metadata, or None for one that fails or, with `may_skip`, holds no image."""

    def read_source(source: ImageFile) -> ImageMetadata | None:
        try:
            return read_metadata(source, not model_format or model_format.applies_corrections)
        except NotAnImageError:
            if may_skip:
                return None
            raise

    return list(map_files(read_source, sources, advance, failures))


def map_files[T](
    read: Callable[[ImageFile], T], sources: Iterable[ImageFile], advance: Advance, failures: list[Failure]
) -> Iterator[T | None]:
    """Yield `read(source)` in order, computed in parallel.

    A failed file yields None and is added to `failures`.
    """

    def attempt(source: ImageFile) -> tuple[T | None, Failure | None]:
        try:
            return read(source), None
        except Exception as error:  # decoders raise all kinds on a damaged file
            return None, Failure(source.name, str(error))

    cores = count_available_cores()
    with open_thread_pool(cores) as pool:
        for window in batched(batched(sources, _FILES_PER_TASK), 4 * cores):
            for outcomes in pool.map(lambda group: list(map(attempt, group)), window):
                advance(len(outcomes))
                failures += [failure for _, failure in outcomes if failure]
                yield from (result for result, _ in outcomes)


def raise_if_unreadable(failures: list[Failure]) -> None:
    if failures:
        names = format_list(failures, max_count=50, separator="\n  ")
        raise UsageError(f"Cannot read {len(failures):,} of the images. Fix or remove them:\n  {names}")
