"""A counting Bloom filter of image fingerprints. Sites add theirs up, and each then queries the sum.

An image is inserted under its exact hash, and under locality-sensitive hashes of its signature (Datar et al.,
2004) at several radii, with several independent bands for each. A query also probes the neighboring cells
that a near-duplicate would most likely fall into (Lv et al., 2007).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from fedtemper.seeding import derive_seed

_RADII = (0.25, 0.17, 0.115, 0.075, 0.05, 0.03)  # the signature distance that each scale tolerates
_ISOLATED_DISTANCE = 0.23  # an image with at least this limit is queried at the largest radius
_PROJECTION_COUNT = 64  # in one band
_CELL_WIDTH = 13  # of the grid on each projection, as a multiple of the radius
_PROBED_PROJECTION_COUNT = 8
_MIN_BAND_COUNT, _PREFERRED_BAND_COUNT, _MAX_BAND_COUNT = 3, 5, 16
_MAX_TAG_COUNT = 1_000_000  # over all sites, unless that leaves fewer than _MIN_BAND_COUNT for an image
_CELLS_PER_TAG, _HASH_COUNT = 24, 10  # a false-positive rate of 2e-5 for each lookup
_MIN_MATCHING_FRACTION = 0.45  # of a radius's bands
_ROWS_PER_BLOCK = 2048


@dataclass(frozen=True)
class FilterLayout:
    """The shape of the filter, which follows from public sizes alone.

    Attributes:
        image_count: About how many images all sites together insert.
        site_count: How many filters are added up.
    """

    image_count: int
    site_count: int

    @property
    def radii(self) -> tuple[float, ...]:
        """A larger federation gets only the smaller radii, since its distinct images lie closer together."""
        return _RADII[-max(1, min(len(_RADII), self._tags_per_image // _PREFERRED_BAND_COUNT)) :]

    @property
    def band_count(self) -> int:
        return max(_MIN_BAND_COUNT, min(_MAX_BAND_COUNT, self._tags_per_image // len(self.radii)))

    @property
    def cell_bits(self) -> int:
        """Each site adds 0 or 1 to a cell, and no sum may carry into the next cell."""
        return next(bits for bits in (2, 4, 8, 16) if self.site_count < 2**bits)

    @property
    def word_count(self) -> int:
        tag_count = max(1, self.image_count) * (1 + len(self.radii) * self.band_count)
        return -(-tag_count * _CELLS_PER_TAG * self.cell_bits // 32)

    @property
    def _tags_per_image(self) -> int:
        return _MAX_TAG_COUNT // max(1, self.image_count)


@dataclass(frozen=True)
class DuplicateFilter:
    """The cells of a filter, packed into uint32 `words` that add up."""

    layout: FilterLayout
    words: np.ndarray

    @classmethod
    def build(cls, layout: FilterLayout, hashes: np.ndarray, signatures: np.ndarray) -> "DuplicateFilter":
        """Return the filter that holds these exact `hashes` (of images or patients) and `signatures`."""
        result = cls(layout, np.zeros(layout.word_count, np.uint32))
        signatures = signatures[np.nan_to_num(signatures).any(1)]
        tags = [hashes.view(np.uint64)] + [
            _locate(signatures, radius, band)[0]
            for radius in layout.radii
            for band in range(layout.band_count)
        ]
        for band_tags in tags:
            for hash_index in range(_HASH_COUNT):
                word_indices, shifts = result._find_cells(band_tags, hash_index)
                np.bitwise_or.at(result.words, word_indices, np.uint32(1) << shifts)
        return result

    @property
    def fill(self) -> float:
        """The fraction of cells that are not zero."""
        bits = self.layout.cell_bits
        return float(
            np.mean([np.count_nonzero(self.words & ((2**bits - 1) << shift)) for shift in range(0, 32, bits)])
        ) / len(self.words)

    def contains(self, hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the 64-bit `hashes` that were inserted, with rare false positives."""
        tags = hashes.view(np.uint64).ravel()
        candidates = np.arange(len(tags))
        for hash_index in range(_HASH_COUNT):
            word_indices, shifts = self._find_cells(tags[candidates], hash_index)
            candidates = candidates[
                (self.words[word_indices] >> shifts) & (2**self.layout.cell_bits - 1) != 0
            ]
        mask = np.zeros(len(tags), bool)
        mask[candidates] = True
        return mask.reshape(hashes.shape)

    def contains_near(self, signatures: np.ndarray, max_distances: np.ndarray) -> np.ndarray:
        """Return a mask of the `signatures` that likely have an inserted one within their `max_distances`."""
        mask, is_pending = np.zeros(len(signatures), bool), signatures.any(1)
        for radius in self.layout.radii:
            rows = np.flatnonzero(is_pending & (max_distances >= min(radius, _ISOLATED_DISTANCE)))
            is_pending[rows] = False
            for start in range(0, len(rows), _ROWS_PER_BLOCK):
                block = rows[start : start + _ROWS_PER_BLOCK]
                match_counts = sum(
                    self.contains(_list_probes(signatures[block], radius, band)).any(1)
                    for band in range(self.layout.band_count)
                )
                mask[block] = match_counts >= _MIN_MATCHING_FRACTION * self.layout.band_count
        return mask

    def _find_cells(self, tags: np.ndarray, hash_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the word index and the bit offset of each tag's cell, by multiply-shift hashing."""
        mixed = (tags ^ (tags >> 32)) * np.uint64(2 * derive_seed("duplicate filter", hash_index) + 1)
        word_indices = ((mixed >> 32) * np.uint64(len(self.words))) >> 32
        shifts = (mixed >> 27).astype(np.uint32) & np.uint32(32 - self.layout.cell_bits)
        return word_indices.view(np.int64), shifts


@cache
def _get_band(radius: float, band: int, dimension: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the band's projection matrix, grid offsets, and the multipliers that hash a cell."""
    rng = np.random.default_rng(derive_seed("duplicate band", str(radius), band))
    projection = rng.standard_normal((dimension, _PROJECTION_COUNT), np.float32) / (_CELL_WIDTH * radius)
    offsets = 1 + rng.random(_PROJECTION_COUNT, np.float32)
    return projection, offsets, rng.integers(2**64, size=_PROJECTION_COUNT, dtype=np.uint64)


def _locate(signatures: np.ndarray, radius: float, band: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the tag of each signature's grid cell, and its position in that cell, from 0 to 1."""
    projection, offsets, multipliers = _get_band(radius, band, signatures.shape[1])
    positions = signatures @ projection + offsets
    cells = np.floor(positions)
    return cells.astype(np.int64).view(np.uint64) @ multipliers, positions - cells


def _list_probes(signatures: np.ndarray, radius: float, band: int) -> np.ndarray:
    """Return a row of tags for each signature: its cell, and those across its nearest cell boundaries."""
    tags, positions = _locate(signatures, radius, band)
    multipliers = _get_band(radius, band, signatures.shape[1])[2]
    steps = np.where(positions < 0.5, -multipliers, multipliers)
    nearest = np.argpartition(-np.abs(positions - 0.5), _PROBED_PROJECTION_COUNT)[
        :, :_PROBED_PROJECTION_COUNT
    ]
    probes = tags[:, None]
    for step in np.take_along_axis(steps, nearest, 1).T:
        probes = np.hstack([probes, probes + step[:, None]])
    return probes
