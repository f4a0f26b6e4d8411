"""Builds a dataset from records, with splits that have no leakage between them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from natsort import natsorted

from fedtemper.config.settings import DataSettings
from fedtemper.data.class_names import merge_spellings, raise_if_misspelled
from fedtemper.data.dataset import Dataset, Images, SampleFingerprints, Split, as_tensor
from fedtemper.data.deduplication import find_near_duplicates
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.data.patients import find_patients
from fedtemper.data.pixels import ImageStore
from fedtemper.data.reading_rules import ReadingRules
from fedtemper.data.records import Records
from fedtemper.data.splitting import (
    MIN_REMAINING_IMAGE_COUNT,
    SITE_VALIDATION_FRACTION,
    assign_folds,
    choose_validation_fraction,
    find_connected_groups,
    pair_equal_keys,
    sample_stratified_indices,
    select_holdout_groups,
)
from fedtemper.data.subgroups import build_subgroups
from fedtemper.errors import UsageError, format_list

_LEFT_OUT = "left out"
_NO_PATIENTS = (
    "No patients are known. If one has several images, say whose each is: --patient-column, --layout or "
    "--patient-pattern."
)
_MAX_DUPLICATES_IN_ANY_CLASS = 3
_MIN_CLASS_SIZE = 5


def build_dataset(
    records: Records, pixels: ImageStore, settings: DataSettings, rules: ReadingRules
) -> Dataset:
    """Return the data set with its classes, sites and patients, and the splits that the data provides."""
    names = records.labels
    if not records.classes:
        names = rules.normalize_labels(names, settings.label_case, rules.name_key)
    sites = records.sites and merge_spellings(records.sites, rules.name_key)
    if settings.label_case != "keep" and rules.rejects_typos:
        raise_if_misspelled([] if records.classes else names, "label")
        raise_if_misspelled(sites or [], "site")
    classes = tuple(records.classes or natsorted(set(names)))
    class_to_index = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_to_index[name] for name in names], np.int64)
    patients = find_patients(records, pixels, settings, groups_by_stem=rules.groups_by_stem)
    given_names = np.array(records.splits or ["train"] * len(labels))
    given_split = Split.from_names(given_names, has_own_test="test" in given_names)
    return Dataset(
        classes=classes,
        format=pixels.format,
        images=Images.from_store(as_tensor(pixels.store), as_tensor(labels)),
        identities=SampleFingerprints(
            pixels.hashes, pixels.signatures, patients.keys, patients.only, patients.id_sources, patients.unit
        ),
        split=given_split,
        given_split=given_split,
        sites=np.array(sites, str) if sites else None,
        files=records.files,
        subgroups=build_subgroups(records, settings),
        patients=patients.names,
        notes=[f"Patients are known from {format_list(patients.sources)}."] if patients.sources else [],
        private_notes=[
            *records.notes,
            *([] if patients.sources or not records.files else [_NO_PATIENTS]),
            *_list_label_conflicts(pixels.hashes, labels, records.files),
        ],
    )


def group_duplicates(
    dataset: Dataset, query_mask: np.ndarray, settings: DataSettings
) -> tuple[np.ndarray, int]:
    """Return a group index for each image, shared with its duplicates and its patient's images, and the
    number of near-duplicates.

    Near copies are looked for from the images in the mask `query_mask`.
    """
    identities = dataset.identities
    if not (settings.finds_near_copies and query_mask.any()):
        return identities.compute_groups(), 0
    pairs = find_near_duplicates(identities.signatures, identities.hashes, query_mask)
    is_typical = _is_class_majority(
        find_connected_groups(len(query_mask), pairs), dataset.images.labels.numpy()
    )
    firsts = pairs[0]
    are_copies = ~is_typical[firsts]
    pairs = pairs[:, are_copies]
    return identities.compute_groups(pairs), len(np.unique(pairs))


def _is_class_majority(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the images whose group is most of their class.

    Those are typical images, not duplicates.
    """
    _, cell, sizes = np.unique(groups * (labels.max() + 1) + labels, return_inverse=True, return_counts=True)
    return sizes[cell] > np.maximum(_MAX_DUPLICATES_IN_ANY_CLASS, np.bincount(labels)[labels] / 2)


def make_splits(
    dataset: Dataset, settings: DataSettings, history: TrainingFingerprints | None = None
) -> Dataset:
    """Return `dataset` without held-out images that overlap training, and with the splits that it lacked.

    `history` is of the model that training will start from.
    """
    labels, hashes = dataset.images.labels.numpy(), dataset.identities.hashes
    split = dataset.split.to_names(len(labels))
    fractions = {"test": 0 if settings.folds else settings.test_fraction, "validation": settings.validation}
    if settings.folds:
        split[:] = "train"
    makes_one = bool(settings.folds) or any(
        fraction != 0 and name not in split for name, fraction in fractions.items()
    )
    query_mask = (split != "train") | makes_one
    groups, near_duplicate_count = group_duplicates(dataset, query_mask, settings)
    is_seen = find_seen_images(history, dataset, groups, settings)
    is_used = is_seen | find_seen_images(history and history.calibrated_on, dataset, groups, settings)
    notes = _format_duplicate_notes(int((np.diff(np.sort(hashes)) == 0).sum()), near_duplicate_count)

    if history and (warning := history.describe_limitation(dataset, settings.finds_near_copies)):
        notes.append(warning)
    is_in_training = np.isin(groups, groups[split == "train"])
    overlaps = (split != "train") & (is_seen | is_in_training)
    if settings.is_built_in:  # a published test set stays whole, so that metrics compare
        overlaps &= is_seen
    # Validation images choose the model's round and threshold, so a test image must not duplicate one.
    is_in_validation = np.isin(groups, groups[split == "validation"])
    overlaps |= (split == "test") & (is_used | is_in_validation)
    left_out = {name: count for name in fractions if (count := int((overlaps & (split == name)).sum()))}
    split[overlaps] = _LEFT_OUT
    for name, count in left_out.items():
        notes.append(
            f"Overlap: left out {count:,} {name} images, since they, a copy or their patient are in an "
            "earlier split."
        )
    if left_out and dataset.identities.knows_patients:
        notes.append("If each split numbers its patients anew, give --no-patients.")
    has_own_test = "test" in split
    if settings.folds and settings.fold:
        split[(assign_folds(labels, groups, hashes, settings.folds) == settings.fold) & ~is_used] = "test"
    for name, fraction in fractions.items():
        if fraction == 0 or name in split:
            continue
        pool = np.flatnonzero(split == "train")
        if fraction:
            is_barred = is_used if name == "test" else is_seen
            held = pool[
                select_holdout_groups(labels[pool], groups[pool], hashes[pool], fraction, ~is_barred[pool])
            ]
        else:
            held = _select_validation_rows(dataset, pool, groups, is_seen, settings)
        split[held] = name
        if len(held):
            notes.append(
                _format_split_note(name, groups[held], dataset.identities.knows_patients, bool(is_seen.any()))
            )
    created = Split.from_names(split, has_own_test=has_own_test, left_out=left_out)
    if settings.train_samples:
        sample = sample_stratified_indices(labels[created.train], settings.train_samples, 0)
        created = replace(created, train=created.train[np.sort(sample)])
    return replace(dataset.with_patient_groups(), split=created, notes=dataset.notes + notes)


def _select_validation_rows(
    dataset: Dataset, pool: np.ndarray, groups: np.ndarray, is_seen: np.ndarray, settings: DataSettings
) -> np.ndarray:
    """Return the rows of `pool` to validate on. Each site's are drawn separately, as in a deployment."""
    labels, hashes = dataset.images.labels.numpy(), dataset.identities.hashes
    sites = np.zeros(len(pool)) if dataset.sites is None else dataset.sites[pool]
    held = [pool[:0]]
    for rows in (pool[sites == site] for site in np.unique(sites)):
        site_labels = labels[rows]
        can_spare = np.bincount(site_labels)[site_labels] >= _MIN_CLASS_SIZE
        is_site = settings.is_site or dataset.sites is not None
        fraction = SITE_VALIDATION_FRACTION if is_site else choose_validation_fraction(site_labels)
        drawn = rows[
            select_holdout_groups(
                site_labels, groups[rows], hashes[rows], fraction, can_spare & ~is_seen[rows]
            )
        ]
        if len(rows) - len(drawn) >= MIN_REMAINING_IMAGE_COUNT and len(drawn) < len(rows) / 2:
            held.append(drawn)
    held_groups = groups[np.concatenate(held)]
    is_held = np.isin(groups[pool], held_groups)
    return pool[is_held]


def find_seen_images(
    history: TrainingFingerprints | None, dataset: Dataset, groups: np.ndarray, settings: DataSettings
) -> np.ndarray:
    """Return a mask of the images whose group contains an image or a patient in `history`."""
    if history is None:
        return np.zeros(len(groups), bool)
    identities = dataset.identities
    if identities.only_patient in history.patients:
        return np.ones(len(groups), bool)
    signatures = identities.signatures if settings.finds_near_copies else None
    return np.isin(groups, groups[history.match_images(identities.hashes, identities.patients, signatures)])


def check_trainable(dataset: Dataset, has_history: bool = False, needs_test: bool = True) -> None:
    """Raise `UsageError` unless all classes have training images, and a test split exists if `needs_test`."""
    trained = set(dataset.train.labels.tolist())
    if not trained:
        raise UsageError("The data has no training images. Mark some as train, or give no splits at all.")
    if untrained := set(dataset.get_all_images().labels.tolist()) - trained:
        raise UsageError(
            "No training image has the class "
            f"{format_list([dataset.classes[n] for n in sorted(untrained)])}, which the test or validation "
            "split has. Move some to train, or fix their labels."
        )
    if len(trained) < 2:
        raise UsageError(
            f"Every image has the class {dataset.classes[min(trained)]}; a classifier needs two or more. "
            "Point --data at the directory above the class directories, or check --label-column."
        )
    if needs_test and not len(dataset.test):
        cause = "the --init run trained on all of them, " if has_history else ""
        raise UsageError(
            f"No image can be held out for testing: {cause}--test-fraction is 0, or each class has only one "
            "distinct image or patient. Add images, or check --label-column, --patient-column and --layout; "
            "--no-patients ignores IDs that are not patients'."
        )


def _format_split_note(name: str, groups: np.ndarray, knows_patients: bool, has_seen: bool) -> str:
    size = f"{len(groups):,} images" + (f" of {len(set(groups)):,} patients" if knows_patients else "")
    together = "copies and each patient's images" if knows_patients else "copies of an image"
    unseen = " It holds none that the earlier run trained on." if has_seen else ""
    return f"Made a stratified {name} split of {size}; {together} stay together.{unseen}"


def _format_duplicate_notes(duplicates: int, near_duplicate_count: int) -> list[str]:
    counts = {
        "Exact duplicates of other images": duplicates,
        "Images with a near-duplicate": near_duplicate_count,
    }
    return [f"{category}: {count:,}." for category, count in counts.items() if count]


def _list_label_conflicts(hashes: np.ndarray, labels: np.ndarray, files: Sequence[str] | None) -> list[str]:
    duplicate_pairs = pair_equal_keys(hashes, np.ones(len(hashes), bool))
    first_labels, second_labels = labels[duplicate_pairs]
    differ = first_labels != second_labels
    pairs = [
        " and ".join(Path(files[n]).name if files else f"image {n + 1}" for n in pair)
        for pair in duplicate_pairs[:, differ].T.tolist()
    ]
    return [f"Identical, but labelled differently: {format_list(pairs, separator='; ')}."] if pairs else []
