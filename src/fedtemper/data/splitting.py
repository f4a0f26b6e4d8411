"""Stratified samples, and splits that keep duplicates and each patient's images together."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fedtemper.seeding import derive_seed

MIN_REMAINING_IMAGE_COUNT = 40  # for training, after an automatic validation split
# Constant, or it would reveal a site's class counts, directly or through differently weighted sums.
SITE_VALIDATION_FRACTION = 0.1


def sample_stratified_indices(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return `count` shuffled indices, with every class present and in proportion where possible."""
    order = np.random.default_rng(derive_seed(seed, "sample")).permutation(len(labels))
    position = np.empty(len(labels))
    for label in np.unique(labels):
        members = np.flatnonzero(labels[order] == label)
        position[members] = (np.arange(len(members)) + 0.5) / len(members)
        position[members[0]] = 0
    return order[np.sort(position.argsort(kind="stable")[:count])]


def pair_equal_keys(keys: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return a 2 x N array of row pairs that connects all rows in `mask` with equal `keys`."""
    rows = np.flatnonzero(mask)
    rows = rows[keys[rows].argsort()]
    is_repeat = keys[rows[1:]] == keys[rows[:-1]]
    return np.sort([rows[:-1][is_repeat], rows[1:][is_repeat]], axis=0)


def find_connected_groups(count: int, *links: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `count` rows, where `links` are 2 x N arrays of edges."""
    pairs = np.concatenate(links, axis=1)
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def select_holdout_groups(
    labels: np.ndarray, groups: np.ndarray, hashes: np.ndarray, fraction: float, is_free: np.ndarray
) -> np.ndarray:
    """Return a mask of about `fraction` of each class's groups, leaving every class some images.

    Groups are drawn in an order that their images' content decides, so each is as likely as another,
    whatever its size, the files' order or the run's seed. Only those in the mask `is_free` can be.
    """
    if not len(labels):
        return np.zeros(0, bool)
    group_of, group_hashes, strata, (holder, held_class, by_rarity) = _order_groups_by_hash(
        labels, groups, hashes
    )
    can_be_drawn, drawn = np.bincount(group_of, ~is_free) == 0, np.zeros(len(group_hashes), bool)
    for members in strata:
        drawn[members[can_be_drawn[members]][: max(1, round(fraction * len(members)))]] = True
    for label in by_rarity:
        holders = holder[held_class == label]
        if len(holders) and drawn[holders].all():
            drawn[holders[group_hashes[holders].argmax()]] = False
    return drawn[group_of]


def assign_folds(labels: np.ndarray, groups: np.ndarray, hashes: np.ndarray, fold_count: int) -> np.ndarray:
    """Return each image's fold, from 1. The groups of each class are assigned round-robin."""
    group_of, group_hashes, strata, _ = _order_groups_by_hash(labels, groups, hashes)
    fold_of = np.empty(len(group_hashes), np.int64)
    fold_of[np.concatenate(strata)] = 1 + np.arange(len(group_hashes)) % fold_count
    return fold_of[group_of]


def choose_validation_fraction(labels: np.ndarray) -> float:
    """Return the smallest fraction that calibrates well: 15% of 250 images, 7% of 5,000 and 4% of 50,000.

    With two classes in `labels`, it grows for a rare one, since a threshold needs cases to be set on.
    """
    fraction = min(0.15, round(0.6 / len(labels) ** 0.25, 2))
    class_sizes = np.unique(labels, return_counts=True)[1]
    return max(fraction, min(0.2, 20 / class_sizes.min())) if len(class_sizes) == 2 else fraction


def _order_groups_by_hash(
    labels: np.ndarray, groups: np.ndarray, hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return each image's group, each group's hash, each class's groups in hash order, and the groups'
    classes.
    """
    _, group_of = np.unique(groups, return_inverse=True)
    count, classes = group_of.max() + 1, labels.max() + 1
    group_hashes = np.zeros(count, np.int64)
    distinct = np.unique(hashes, return_index=True)[1]
    np.add.at(group_hashes, group_of[distinct], hashes[distinct])  # wraps around, and so stays uniform

    # A group with several classes stands for the rarest of them.
    holder, held_class = np.divmod(np.unique(group_of * classes + labels), classes)
    by_rarity = np.bincount(held_class, minlength=classes).argsort(kind="stable")
    stratum = np.full(count, classes)
    np.minimum.at(stratum, holder, by_rarity.argsort()[held_class])
    in_order = group_hashes.argsort(kind="stable")
    strata = [in_order[stratum[in_order] == rank] for rank in np.unique(stratum)]
    return group_of, group_hashes, strata, (holder, held_class, by_rarity)
