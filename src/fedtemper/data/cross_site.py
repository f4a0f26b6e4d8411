"""Held-out images whose duplicates or patients are in the training data of other sites."""

from collections.abc import Callable

import numpy as np

from fedtemper.config.settings import DataSettings
from fedtemper.data.assemble import group_duplicates
from fedtemper.data.dataset import NO_PATIENT, Dataset, Split
from fedtemper.data.deduplication import estimate_duplicate_radii
from fedtemper.data.duplicate_filter import DuplicateFilter
from fedtemper.data.splitting import select_holdout_groups


def find_external_duplicates(
    dataset: Dataset,
    rows: np.ndarray,
    others: DuplicateFilter,
    settings: DataSettings,
    *,
    matches_patients: bool,
) -> np.ndarray:
    """Return the group number of each image, negative if any of its group among `rows` is in `others`.

    A group is an image with its local duplicates and its patient's other images.
    """
    identities, is_queried = dataset.identities, np.isin(np.arange(len(dataset.images)), rows)
    groups, _ = group_duplicates(dataset, is_queried, settings)
    is_match = others.contains(identities.hashes[rows]) & identities.is_distinctive[rows]
    if matches_patients:
        keys = identities.patients[list(identities.patient_id_sources)][:, rows]
        is_match |= (others.contains(keys) & (keys != NO_PATIENT)).any(0)
    if settings.finds_near_copies:
        radii = estimate_duplicate_radii(identities.signatures, groups, rows, others.layout.image_count)
        is_match |= others.contains_near(identities.signatures[rows], radii)
    return np.where(np.isin(groups, groups[rows[is_match]]), -1, groups)


def remove_external_duplicates(
    dataset: Dataset, find_duplicates: Callable[[np.ndarray], np.ndarray], test_fraction: float
) -> Split:
    """Return the split of `dataset` without the held-out images for which `find_duplicates` is negative.

    If that leaves no test image, `test_fraction` of the training images that are unique to this site are held
    out instead, as in a simulation. The validation split is never emptied, since the site has announced it.
    """
    split = dataset.split
    names, left_out = split.to_names(len(dataset.images)), dict(split.left_out)
    is_duplicate = find_duplicates(np.concatenate([split.validation, split.test])) < 0
    for name, rows in (("validation", split.validation), ("test", split.test)):
        duplicates = rows[is_duplicate[rows]]
        if len(duplicates) and (name == "test" or len(duplicates) < len(rows)):
            names[duplicates] = "left out"
            left_out[name] = left_out.get(name, 0) + len(duplicates)
    if len(split.test) and "test" not in names and len(rows := split.train):
        groups = find_duplicates(rows)[rows]
        labels, hashes = dataset.train.labels.numpy(), dataset.identities.hashes[rows]
        names[rows[select_holdout_groups(labels, groups, hashes, test_fraction, groups >= 0)]] = "test"
    return Split.from_names(names, has_own_test=split.has_own_test, left_out=left_out)
