"""The split that releases up to 0.2 made, for their runs, which did not store it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from fedtemper.config.settings import DataSettings
from fedtemper.data.assemble import group_duplicates
from fedtemper.data.dataset import Dataset, Split
from fedtemper.data.splitting import find_connected_groups, pair_equal_keys, sample_stratified_indices
from fedtemper.errors import UsageError


def recover_legacy_split(
    read: Callable[[DataSettings], Dataset], settings: DataSettings, fingerprint: str
) -> Dataset | None:
    """Return the data with the split that has this `fingerprint`, or None if the data differs.

    `read` is tried with each variant of `settings` that can reproduce format 2, in which the first directory
    level was always the class.
    """
    lenient = settings.model_copy(update={"blank_patients": "separate", "keep_masks": True})
    variants, errors = [lenient, lenient.model_copy(update={"layout": "class"})], []
    for variant in variants:
        try:
            dataset = read(variant)
        except UsageError as error:
            errors.append(error)
            continue
        if result := _match_split(dataset, variant, fingerprint):
            return result
    if len(errors) == len(variants):
        raise errors[0]
    return None


def _match_split(dataset: Dataset, settings: DataSettings, fingerprint: str) -> Dataset | None:
    """Return `dataset` with the split that has this `fingerprint`, or None if the data differs."""
    overrides = dataset.split.to_names(len(dataset.images))
    # Fewer headings were known, so each of these may have been missed.
    splits = (overrides, np.full_like(overrides, "train")) if (overrides != "train").any() else (overrides,)
    patients = (dataset.patients, None) if dataset.patients else (None,)
    for names, ids in product(splits, patients):
        split = _make_split(dataset, names.copy(), ids, settings)
        for sites in (dataset.sites, None):
            if (result := replace(dataset, split=split, sites=sites)).compute_fingerprint() == fingerprint:
                return _mark_leaked_rows(result, settings).with_patient_groups()
    return None


def _mark_leaked_rows(dataset: Dataset, settings: DataSettings) -> Dataset:
    """Return `dataset` with the test rows whose duplicates or patients are in its training split."""
    if settings.is_built_in:
        return dataset
    split = dataset.split
    groups, _ = group_duplicates(dataset, split.to_names(len(dataset.images)) == "test", settings)
    leaked_rows = split.test[np.isin(groups[split.test], groups[split.train])]
    return replace(dataset, split=replace(split, leaked_rows=tuple(leaked_rows.tolist())))


def _make_split(
    dataset: Dataset, split: np.ndarray, patients: Sequence[str] | None, settings: DataSettings
) -> Split:
    labels = dataset.images.labels.numpy()
    groups = _compute_groups(dataset.identities.hashes, patients)
    has_own_test = "test" in split
    for name, fraction in (("test", settings.test_fraction), ("validation", settings.validation or 0)):
        if fraction and name not in split:
            is_apart = ~np.isin(groups, groups[split != "train"])
            pool = np.flatnonzero(is_apart | (has_own_test & (split == "train")))
            split[pool[_hold_out(labels[pool], groups[pool], fraction)]] = name
    created = Split.from_names(split, has_own_test=has_own_test)
    if not settings.train_samples:
        return created
    sample = sample_stratified_indices(labels[created.train], settings.train_samples, 0)
    return replace(created, train=created.train[np.sort(sample)])


def _compute_groups(hashes: np.ndarray, patients: Sequence[str] | None) -> np.ndarray:
    """Return a group index for each image, numbered in the order of the groups' lowest hashes."""
    images = np.unique(hashes, return_inverse=True)[1]
    if patients is None:
        return images
    ids = np.char.lower(np.array(patients, str))
    return find_connected_groups(len(hashes), images[pair_equal_keys(ids, ids != "")])[images]


def _hold_out(labels: np.ndarray, groups: np.ndarray, fraction: float) -> np.ndarray:
    classes = labels.max(initial=0) + 1
    left = np.bincount(labels, minlength=classes)
    target = np.maximum(np.round(left * fraction), 1)
    held, taken = np.zeros(len(labels), bool), np.zeros(classes)
    order = groups.argsort(kind="stable")
    every_group = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    # First the groups that bring the counts closer; then any group that brings a missing class.
    for is_second_pass in (False, True):
        for members in every_group:
            if not len(members) or held[members[0]]:
                continue
            counts = np.bincount(labels[members], minlength=classes)
            if is_second_pass:
                helps = (taken[labels[members]] == 0).any()
            else:
                helps = counts @ (2 * (target - taken) - counts) > 0
            if helps and (left - counts)[labels[members]].all():
                held[members] = True
                taken += counts
                left -= counts
    return held
