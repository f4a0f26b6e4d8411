"""Exact duplicates by their hashes, and near-duplicates by their signatures.

Two images are near-duplicates if their signatures are close, and much closer than the next neighbors are.
The second condition distinguishes a recompressed digit from another person's very similar one.
"""

import hashlib

import numpy as np
import torch
from scipy.spatial import KDTree

from fedtemper.data.signatures import SIGNATURE_VERSION
from fedtemper.hardware import count_available_cores
from fedtemper.storage import compute_digest
from fedtemper.tensors import load_or_compute

_INDEXED_DIMENSIONS = 16  # of a signature's numbers; a k-d tree is slow with more
_SEARCH_RADIUS = 0.12
_MAX_DISTANCE = 0.25
_MIN_GAP_RATIO = 2.5
# Copies of unequal quality leave no single gap. A wider one over three ranks is about as rare by chance.
_WIDE_GAP_RATIO, _WIDE_GAP_RANKS = 3, 3
_NEIGHBORS = 16
_MIN_CACHED_IMAGE_COUNT = 5000
_MAX_DENSITY_SAMPLE = 10_000
_INTRINSIC_DIMENSION = 16  # of signatures, by which neighbors come closer as a set grows


def compute_image_hashes(images: np.ndarray) -> np.ndarray:
    """Return the first 64 bits of the SHA-256 of each of `images`."""
    content = np.ascontiguousarray(images).reshape(-1).view(np.uint8).data
    size = len(content) // len(images)
    digests = b"".join(
        [hashlib.sha256(content[at : at + size]).digest() for at in range(0, len(content), size)]
    )
    return np.frombuffer(digests, "<i8")[::4].copy()


def find_near_duplicates(signatures: np.ndarray, hashes: np.ndarray, query_mask: np.ndarray) -> np.ndarray:
    """Return a 2 x N array that pairs each row in `query_mask` with each of its near-duplicates."""
    if len(hashes) < _MIN_CACHED_IMAGE_COUNT:
        return _search_kd_tree(signatures, hashes, query_mask)
    key = compute_digest(
        hashlib.sha256(hashes.tobytes() + query_mask.tobytes()).hexdigest(),
        _MAX_DISTANCE,
        _MIN_GAP_RATIO,
        _WIDE_GAP_RATIO,
        SIGNATURE_VERSION,
    )
    result = load_or_compute(
        "copies", key, lambda: {"pairs": torch.from_numpy(_search_kd_tree(signatures, hashes, query_mask))}
    )
    return result["pairs"].numpy()


def estimate_duplicate_radii(
    signatures: np.ndarray, groups: np.ndarray, rows: np.ndarray, population_size: int
) -> np.ndarray:
    """Return how close to each of `rows` an image of a larger population must be to count as its duplicate.

    This is the rule of `find_near_duplicates`, with the distance to the next neighbor estimated from the
    local images.

    Args:
        signatures: Of all local images.
        groups: Images of one group are not each other's neighbors.
        rows: The images to estimate for.
        population_size: The number of images at all sites.
    """
    sample = np.arange(0, len(signatures), 1 + len(signatures) // _MAX_DENSITY_SAMPLE)
    references, reference_groups = torch.tensor(signatures[sample]).T, torch.tensor(groups[sample])
    similarities = [torch.zeros(0)]
    for block in np.array_split(rows, 1 + len(rows) // 512):
        products = torch.tensor(signatures[block]) @ references
        similarities.append(
            products.masked_fill_(torch.tensor(groups[block, None]) == reference_groups, -1).amax(1)
        )
    distances = (2 - 2 * torch.cat(similarities)).clamp(min=0).sqrt().numpy()
    return (
        distances
        * min(1, 1.1 * (len(sample) / max(1, population_size)) ** (1 / _INTRINSIC_DIMENSION))
        / _MIN_GAP_RATIO
    )


def _search_kd_tree(signatures: np.ndarray, hashes: np.ndarray, query_mask: np.ndarray) -> np.ndarray:
    """Compute the pairs for `find_near_duplicates`, with a k-d tree on the lowest frequencies."""
    _, distinct, distinct_index = np.unique(hashes, return_index=True, return_inverse=True)
    has_pattern = signatures[distinct, :_INDEXED_DIMENSIONS].any(axis=1)
    is_queried = np.isin(np.flatnonzero(has_pattern), distinct_index[query_mask])
    rows = distinct[has_pattern]  # in the order of their hashes, so that the files' order changes nothing
    if len(rows) < 2:
        return np.empty((2, 0), np.int64)
    tree = KDTree(
        signatures[rows, :_INDEXED_DIMENSIONS], leafsize=32, balanced_tree=False, compact_nodes=False
    )

    def find_neighbors(points: np.ndarray, count: int, radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of the `count` nearest neighbors of `points`, and their full
        signature distances.
        """
        result = tree.query(
            tree.data[points], count + 1, eps=2, distance_upper_bound=radius, workers=count_available_cores()
        )[1]
        is_other = (result < len(rows)) & (result != points[:, None])
        distances = np.full(result.shape, np.inf, np.float32)
        for column in range(count + 1):
            has = is_other[:, column]
            differences = signatures[rows[points[has]]] - signatures[rows[result[has, column]]]
            distances[has, column] = np.sqrt(np.einsum("ij,ij->i", differences, differences))
        order = distances.argsort(1)[:, :count]
        return rows[np.take_along_axis(result, order, 1) % len(rows)], np.take_along_axis(distances, order, 1)

    points = tree.indices[is_queried[tree.indices]]  # the tree's own order is kinder to the cache
    suspects = points[find_neighbors(points, 1, 2 * _SEARCH_RADIUS)[1][:, 0] <= _MAX_DISTANCE]
    others, distances = find_neighbors(suspects, _NEIGHBORS, 2 * _MIN_GAP_RATIO * _MAX_DISTANCE)
    precedes_gap = distances[:, 1:] > _MIN_GAP_RATIO * distances[:, :-1]
    precedes_gap[:, : 1 - _WIDE_GAP_RANKS] |= (
        distances[:, _WIDE_GAP_RANKS:] > _WIDE_GAP_RATIO * distances[:, :-_WIDE_GAP_RANKS]
    )
    is_last_copy = precedes_gap & (distances[:, :-1] <= _MAX_DISTANCE)
    is_copy = np.logical_or.accumulate(is_last_copy[:, ::-1], axis=1)[:, ::-1]
    suspect, rank = is_copy.nonzero()
    return np.stack([rows[suspects[suspect]], others[suspect, rank]])
