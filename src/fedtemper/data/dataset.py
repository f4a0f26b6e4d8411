"""Labelled images, kept in their compact type and turned into floats a batch at a time."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedtemper.config.image_format import ImageFormat
from fedtemper.data.splitting import find_connected_groups, pair_equal_keys
from fedtemper.storage import compute_digest
from fedtemper.tensors import read_tensors, write_tensors

SPLITS = ("train", "validation", "test")
NO_PATIENT = 0  # among the hashes of patients' IDs


def as_tensor(array: np.ndarray) -> Tensor:
    """Return `array` as a tensor without copying it.

    It may be read-only, since stores are never written to.
    """
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def to_pixels(stored: Tensor) -> Tensor:
    """Convert stored N,H,W,C images to float32 N,C,H,W in [0, 1], with channels-last memory."""
    pixels = stored.float().div_(255) if stored.dtype == torch.uint8 else stored.float()
    return pixels.permute(0, 3, 1, 2)


def to_stored(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    stored = pixels.permute(0, 2, 3, 1)
    return (stored.mul(255).round() if dtype == torch.uint8 else stored).to(dtype).contiguous()


@dataclass(frozen=True)
class Images:
    """A subset of the rows of an image store, with their labels. Splits and clients share one store."""

    store: Tensor  # N,H,W,C; uint8, or float16 in [0, 1]
    rows: Tensor
    labels: Tensor
    patient_of_row: Tensor | None = None  # a number for each row of the store, where patients are known

    @classmethod
    def from_store(cls, store: Tensor, labels: Tensor) -> Self:
        return cls(store, torch.arange(len(store)), labels)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def patients(self) -> Tensor | None:
        return None if self.patient_of_row is None else self.patient_of_row[self.rows]

    def take(self, index: Tensor | np.ndarray) -> Self:
        return replace(self, rows=self.rows[index], labels=self.labels[index])

    def copy_to(self, device: torch.device) -> "Images":
        """Return a copy whose pixels, labels and row indices are all on `device`."""
        rows = torch.arange(len(self), device=device)
        return Images(self.get_stored().to(device), rows, self.labels.to(device))

    def get_stored(self, index: Tensor | slice = slice(None)) -> Tensor:
        return self.store.index_select(0, self.rows[index].to(self.store.device, non_blocking=True))

    def get_pixels(self, index: Tensor | slice = slice(None)) -> Tensor:
        return to_pixels(self.get_stored(index))

    def count_classes(self, class_count: int) -> Tensor:
        return torch.bincount(self.labels, minlength=class_count)


@dataclass(frozen=True)
class SampleFingerprints:
    """The hashes, signatures and patient IDs by which each image can be recognized."""

    hashes: np.ndarray
    signatures: np.ndarray  # alike for near-duplicates
    patients: np.ndarray  # hashes of IDs, a row for each source of them
    only_patient: int = NO_PATIENT  # where every image has one ID
    patient_id_sources: tuple[
        int, ...
    ] = ()  # the rows of `patients` that identify persons, not studies or files
    unit: str = "image"  # what a group of images is known to contain whole, for differential privacy

    @property
    def knows_patients(self) -> bool:
        return len(self.patients) > 0

    @property
    def is_distinctive(self) -> np.ndarray:
        """A mask of the images whose exact duplicates count. Blank slices are identical by chance."""
        return self.signatures.any(1) | (self.patients == NO_PATIENT).all(0)

    def count_units(self) -> int:
        return int(self.compute_units().max()) + 1

    def compute_units(self) -> np.ndarray:
        """Return each image's group by its IDs alone. One patient's pixels cannot merge other patients."""
        index_pairs = (pair_equal_keys(keys, keys != NO_PATIENT) for keys in self.patients)
        return find_connected_groups(len(self.hashes), np.empty((2, 0), np.int64), *index_pairs)

    def compute_groups(self, *index_pairs: np.ndarray) -> np.ndarray:
        """Return each image's connected component.

        Edges join exact duplicates, images of one patient, and the 2 x N arrays `index_pairs`.
        """
        same_patient = (pair_equal_keys(keys, keys != NO_PATIENT) for keys in self.patients)
        return find_connected_groups(
            len(self.hashes), pair_equal_keys(self.hashes, self.is_distinctive), *same_patient, *index_pairs
        )


@dataclass(frozen=True)
class Split:
    """The rows of each split. Those in none were not sampled, or overlap training."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    has_own_test: bool  # the data came with one
    left_out: dict[str, int] = field(default_factory=dict)  # of each split, for overlapping training
    leaked_rows: tuple[int, ...] = ()  # of `test`, which overlap training in a split that was recovered

    @classmethod
    def from_names(
        cls, names: np.ndarray, *, has_own_test: bool, left_out: dict[str, int] | None = None
    ) -> Self:
        train, validation, test = (np.flatnonzero(names == name) for name in SPLITS)
        return cls(train, validation, test, has_own_test, left_out or {})

    def to_names(self, image_count: int) -> np.ndarray:
        """Return the split name of each of `image_count` rows."""
        names = np.full(image_count, "left out", "U10")
        for name in SPLITS:
            names[getattr(self, name)] = name
        return names

    def is_within(self, image_count: int) -> bool:
        return all(getattr(self, name).max(initial=0) < image_count for name in SPLITS)

    def save(self, path: Path) -> None:
        rows = {name: torch.from_numpy(getattr(self, name)) for name in SPLITS}
        write_tensors(
            path,
            rows,
            {"has_own_test": self.has_own_test, "left_out": self.left_out, "leaked_rows": self.leaked_rows},
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        rows, metadata = read_tensors(path)
        train, validation, test = (rows[name].numpy() for name in SPLITS)
        leaked_rows = tuple(metadata.get("leaked_rows", ()))
        return cls(train, validation, test, metadata["has_own_test"], metadata["left_out"], leaked_rows)


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    format: ImageFormat
    images: Images  # all that were read
    identities: SampleFingerprints
    split: Split
    given_split: Split  # as the data provides it
    # One for each image:
    sites: np.ndarray | None = None
    files: Sequence[str] | None = None
    patients: Sequence[str] | None = None
    subgroups: dict[str, np.ndarray] = field(default_factory=dict)  # by column
    notes: list[str] = field(default_factory=list)
    private_notes: list[str] = field(default_factory=list)  # may name a file, so they are never stored

    @cached_property
    def splits(self) -> dict[str, Images]:
        return {name: self.images.take(getattr(self.split, name)) for name in SPLITS}

    @property
    def train(self) -> Images:
        return self.splits["train"]

    @property
    def validation(self) -> Images:
        return self.splits["validation"]

    @property
    def test(self) -> Images:
        return self.splits["test"]

    @property
    def monitored_split(self) -> str:
        """The split on which accuracy is shown during training.

        Nothing is ever selected on the test split.
        """
        return "validation" if len(self.validation) else "test"

    def get_all_images(self) -> Images:
        """Return the images of all three splits."""
        return self.images.take(torch.cat([part.rows for part in self.splits.values()]))

    def with_patient_groups(self) -> Self:
        """Return the dataset with each image's patient group, if patients are known."""
        if not self.identities.knows_patients:
            return self
        groups = torch.from_numpy(self.identities.compute_units()).long()
        return replace(self, images=replace(self.images, patient_of_row=groups))

    def drop_leaked_images(self) -> Self:
        """Return the dataset without the split's `leaked_rows`, which then count as left out."""
        split = self.split
        if not split.leaked_rows:
            return self
        left_out = split.left_out | {"test": split.left_out.get("test", 0) + len(split.leaked_rows)}
        test = np.setdiff1d(split.test, split.leaked_rows)
        return replace(self, split=replace(split, test=test, left_out=left_out, leaked_rows=()))

    def compute_fingerprint(self) -> str:
        """Return a hash of the images, labels, sites and splits."""
        return compute_digest(
            self.classes,
            None if self.sites is None else self.sites.tolist(),
            *(
                (self.identities.hashes[part.rows.numpy()].tobytes(), part.labels.numpy().tobytes())
                for part in self.splits.values()
            ),
        )

    def compute_task_fingerprint(self) -> str:
        """Return a fingerprint that does not depend on the division between training and validation."""
        rest = torch.cat([self.train.rows, self.validation.rows]).sort().values
        return replace(
            self, split=replace(self.split, train=rest.numpy(), validation=rest.numpy()[:0])
        ).compute_fingerprint()
