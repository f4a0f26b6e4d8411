"""Segmentation masks that lie among the scans, and are not samples."""

import os
import re
from collections import defaultdict
from contextlib import suppress

import numpy as np

from fedtemper.data.decode import ImageFile, decode_pixels
from fedtemper.data.names import split_words

_MASK_WORD = re.compile(
    r"(mask|seg|segmentation|gt|groundtruth|annotation|anno|outline|contour|label|roi|superpixel)s?"
)
_SAMPLES = 8
_LEVELS = 4
_FLAT_FRACTION = 0.97


def find_masks(root: str, paths: list[str]) -> set[str]:
    """Return the `paths` with two of three signs of a mask: a mask word, a scan's name, and
    few gray levels.
    """
    stems: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        directory, _, name = path.rpartition(os.sep)
        stems[directory][name.rpartition(".")[0] or name].append(path)
    masks, sampled = _find_masks_by_name(stems), paths[:: max(1, len(paths) // 99) | 1]
    for directory, local_stems in stems.items():
        files = [path for namesakes in local_stems.values() for path in namesakes]
        parts = directory[len(root) :].split(os.sep)  # noqa: PTH206
        depth = next(
            (n for n, part in enumerate(parts) if has_mask_word(part) or _is_only_mask_words(part)), None
        )
        if depth is None:
            continue
        # Beside a directory of the scans, or else a class that happens to be called "mask".
        beside = root + os.sep.join(parts[:depth]) + os.sep  # noqa: PTH118
        has_scans = any(
            (other + os.sep).startswith(beside) and other != directory and local_stems.keys() & names.keys()
            for other, names in stems.items()
        )
        is_below_a_class = any(_is_named_for_scans(other[len(beside) :]) for other in stems)
        others = [path for path in sampled if not has_mask_word(path[len(root) :])]
        if (has_scans and is_below_a_class) or (others and _are_flat(files) and not _are_flat(others)):
            masks.update(files)
    return masks


def _find_masks_by_name(stems: dict[str, dict[str, list[str]]]) -> set[str]:
    """Return the masks among `stems`, grouping files by their affix to a scan's name or by
    their mask word.
    """
    files_by_affix: dict[str, list[str]] = defaultdict(list)
    scans: dict[str, list[str]] = defaultdict(list)
    for local_stems in stems.values():
        for stem, files in local_stems.items():
            if stem.isdigit():
                continue
            affix, scan = _find_sibling_affix(stem, local_stems)
            if scan:
                files_by_affix[affix] += files
                scans[affix] += local_stems[scan]
            elif _MASK_WORD.search(stem.lower()) and has_mask_word(stem):
                files_by_affix[""] += files
    every = sum(map(len, stems.values()))
    masks = set()
    for affix, files in files_by_affix.items():
        is_drawn = len(files) < every and _are_flat(files) and not (affix and _are_flat(scans[affix]))
        if is_drawn or (has_mask_word(affix) and "roi" not in split_words(affix)):  # that may be a crop
            masks.update(files)
    return masks


def _find_sibling_affix(stem: str, siblings: dict[str, list[str]]) -> tuple[str, str | None]:
    """Return the affix and the sibling of `stem`, such as `_mask_0` and `scan7` for `scan7_mask_2`."""
    for separator in re.finditer(r"[-_. ]", stem):
        before, after = stem[: separator.start()], stem[separator.end() :]
        if before in siblings:
            return re.sub(r"\d+", "0", stem[separator.start() :]), before
        if after in siblings:
            return re.sub(r"\d+", "0", stem[: separator.end()]), after
    return "", None


def has_mask_word(name: str) -> bool:
    return any(map(_MASK_WORD.fullmatch, split_words(name)))


def _is_only_mask_words(name: str) -> bool:
    return _MASK_WORD.fullmatch("".join(split_words(name))) is not None


def _is_named_for_scans(directory: str) -> bool:
    return re.match(r"(?i)(images?|imgs?|scans?|originals?|raw)\b", directory) is not None


def _are_flat(paths: list[str]) -> bool:
    def is_flat(path: str) -> bool:
        with suppress(Exception):  # a file that cannot be read is reported when the images are
            image = decode_pixels(ImageFile(path)).mean(2, dtype=np.float32)
            counts = np.sort(np.histogram(image, 32)[0])
            return bool(counts[-_LEVELS:].sum() >= _FLAT_FRACTION * image.size)
        return False

    return all(map(is_flat, paths[:: max(1, len(paths) // _SAMPLES)]))
