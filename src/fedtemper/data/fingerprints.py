"""Fingerprints of a model's training data, which keep that data out of its evaluations."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from filelock import FileLock

from fedtemper.data.dataset import NO_PATIENT, Dataset, SampleFingerprints
from fedtemper.data.deduplication import find_near_duplicates
from fedtemper.data.signatures import SIGNATURE_VERSION
from fedtemper.tensors import get_cache_path, read_tensors, write_tensors


@dataclass(frozen=True)
class TrainingFingerprints:
    """The sorted hashes of the training images, and the hashes of their patients' IDs."""

    hashes: np.ndarray
    patients: np.ndarray
    # A signature is as good as a thumbnail, so these stay in the private cache and may be missing:
    # None for all of them, or NaN for some.
    signatures: np.ndarray | None = None
    calibrated_on: "TrainingFingerprints | None" = (
        None  # they may be validation images again, and never test images
    )

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, parent_history: "TrainingFingerprints | None" = None, split: str = "train"
    ) -> Self:
        """Return the fingerprints of `split` in `dataset`, joined with `parent_history`."""
        rows, identities = dataset.splits[split].rows.numpy(), dataset.identities
        local = cls(
            identities.hashes[rows], identities.patients[:, rows].ravel(), identities.signatures[rows]
        )
        return local.join(parent_history)

    def join(self, other: "TrainingFingerprints | None") -> Self:
        parts: list[TrainingFingerprints] = [self, other] if other else [self]
        hashes, first = np.unique(np.concatenate([part.hashes for part in parts]), return_index=True)
        patients = np.setdiff1d(np.concatenate([part.patients for part in parts]), [NO_PATIENT])
        known = [part.signatures for part in parts if part.signatures is not None]
        if not known:
            return type(self)(hashes, patients)
        signatures = [
            np.full((len(part.hashes), known[0].shape[1]), np.nan, np.float32)
            if part.signatures is None
            else part.signatures
            for part in parts
        ]
        return type(self)(hashes, patients, np.concatenate(signatures)[first])

    @property
    def has_all_signatures(self) -> bool:
        return self.signatures is not None and not np.isnan(self.signatures[:, 0]).any()

    def restore_signatures(self, identities: SampleFingerprints) -> Self:
        """Return this history with its missing signatures filled in from the same images in `identities`."""
        signatures = np.full((len(self.hashes), identities.signatures.shape[1]), np.nan, np.float32)
        if self.signatures is not None:
            signatures[:] = self.signatures
        _, local_rows, rows = np.intersect1d(self.hashes, identities.hashes, return_indices=True)
        signatures[local_rows] = identities.signatures[rows]
        validation = self.calibrated_on and self.calibrated_on.restore_signatures(identities)
        return replace(self, signatures=signatures, calibrated_on=validation)

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = {name: tensor.numpy() for name, tensor in read_tensors(path)[0].items()}
        signatures = None
        with suppress(OSError):
            cached_file = get_cache_path("signatures", _get_cache_key(saved["hashes"]))
            signatures = read_tensors(cached_file)[0]["signatures"].float().numpy()
        return cls(saved["hashes"], saved.get("patients", np.empty(0, np.int64)), signatures)

    def save(self, path: Path) -> None:
        write_tensors(path, {"hashes": torch.tensor(self.hashes), "patients": torch.tensor(self.patients)})
        signatures = torch.tensor(self.signatures, dtype=torch.float16)
        cache_path = get_cache_path("signatures", _get_cache_key(self.hashes))
        with FileLock(cache_path.with_suffix(".lock")):
            write_tensors(cache_path, {"signatures": signatures})

    def describe_limitation(self, dataset: Dataset, checks_near_duplicates: bool) -> str | None:
        """Return why this history may miss near-duplicates or known patients in `dataset`, or None."""
        identities = dataset.identities
        if checks_near_duplicates and not self.has_all_signatures:
            return (
                "Neither the model's training data nor its cached signatures are available, so only exact "
                "duplicates of the training images are recognised. Restore that data at its original path."
            )
        if identities.knows_patients and not len(self.patients):
            return "The model has no record of its patients, so new images of them are not recognised."
        if len(self.patients) and not identities.knows_patients and identities.only_patient == NO_PATIENT:
            return "This data names no patients, so new images of the model's own are not recognised."
        return None

    def match_images(
        self, hashes: np.ndarray, patients: np.ndarray, signatures: np.ndarray | None
    ) -> np.ndarray:
        """Return a mask of the images that match by hash, by patient or, given `signatures`, as
        near-duplicates.
        """
        seen = np.isin(hashes, self.hashes) | np.isin(patients, self.patients).any(0)
        if signatures is None or self.signatures is None or seen.all():
            return seen
        query_mask = np.concatenate([~seen, np.zeros(len(self.hashes), bool)])
        image, copy = find_near_duplicates(
            np.concatenate([signatures, np.nan_to_num(self.signatures)]),
            np.concatenate([hashes, self.hashes]),
            query_mask,
        )
        seen[image[(image < len(hashes)) & (copy >= len(hashes))]] = True
        return seen


def _get_cache_key(hashes: np.ndarray) -> str:
    return f"{hashlib.sha256(hashes.tobytes()).hexdigest()[:32]}-{SIGNATURE_VERSION}"
