"""The sum before round one, which only the sites can read: their class counts and their duplicate filters."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedtemper.config.settings import SiteSettings
from fedtemper.data.cross_site import find_external_duplicates, remove_external_duplicates
from fedtemper.data.dataset import SPLITS, Dataset, Split
from fedtemper.data.duplicate_filter import DuplicateFilter
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.deploy.protocol import Done, Message, Pool, Pooled, RequestRejectedError, RunAgreement
from fedtemper.deploy.site.data import SiteData
from fedtemper.deploy.site.terms import AcceptedTerms
from fedtemper.privacy.group_cipher import count_encrypted_words
from fedtemper.privacy.response_cache import RequestKey
from fedtemper.privacy.summand import Summand
from fedtemper.progress import Progress
from fedtemper.runs.provenance import with_validation
from fedtemper.storage import compute_digest, exists
from fedtemper.tensors import Tensors, read_tensors, write_tensors
from fedtemper.workflows.held_out import with_logit_labels

_FILE_NAME = "pooled.safetensors"
_MAX_FILL = 0.45  # of a filter's cells; a fuller one is overloaded or forged, and matches too much


@dataclass(frozen=True)
class PooledState:
    """What a site keeps of the sum.

    Attributes:
        split: The site's split, without the held-out images that have duplicates at other sites.
        class_counts: Of all sites' training images.
        is_checked: Whether the held-out images were compared with the training images of every site.
    """

    split: Split
    class_counts: Tensor
    is_checked: bool

    def save(self, state_directory: Path) -> None:
        rows = {name: torch.from_numpy(getattr(self.split, name)) for name in SPLITS}
        metadata = {"left_out": self.split.left_out, "has_own_test": self.split.has_own_test}
        tensors = rows | {"class_counts": self.class_counts}
        write_tensors(state_directory / _FILE_NAME, tensors, metadata | {"is_checked": self.is_checked})

    @classmethod
    def load(cls, state_directory: Path) -> Self | None:
        """Return None if the sum has not taken place."""
        if not exists(state_directory / _FILE_NAME):
            return None
        tensors, metadata = read_tensors(state_directory / _FILE_NAME)
        is_checked = metadata.pop("is_checked")
        split = Split(**({name: tensors[name].numpy() for name in SPLITS} | metadata))
        return cls(split, tensors["class_counts"], is_checked)


class PoolingSite:
    """Builds a site's summand, and applies the sum to its data.

    Args:
        agreement: Has the filter's layout and the classes.
        dataset: The site's data, with the split that it made by itself.
        history: What the model was trained or calibrated on at this site before this run.
        settings: The operator's rules.
    """

    def __init__(
        self,
        agreement: RunAgreement,
        dataset: Dataset,
        history: TrainingFingerprints | None,
        settings: SiteSettings,
    ) -> None:
        self._agreement, self._dataset, self._settings = agreement, dataset, settings
        self._matches_patients = agreement.matches_patients and settings.share_patient_ids
        self._history = TrainingFingerprints.from_dataset(
            dataset, TrainingFingerprints.from_dataset(dataset, history, split="validation")
        )
        assert self._history.signatures is not None
        hashes = (
            np.concatenate([self._history.hashes, self._history.patients])
            if self._matches_patients
            else self._history.hashes
        )
        inserted = slice(None if settings.duplicate_check else 0)
        self._filter = DuplicateFilter.build(
            agreement.filter_layout, hashes[inserted], self._history.signatures[inserted]
        )

    def build_words(self) -> np.ndarray:
        """Return whether the filter is complete, the class counts and the filter, as uint32 words."""
        classes = self._agreement.spec.classes
        train = with_logit_labels(self._dataset.train, self._dataset.classes, classes)
        is_complete = self._settings.duplicate_check and self._history.has_all_signatures
        header = np.array([is_complete, *train.count_classes(len(classes)).tolist()], np.uint32)
        return np.concatenate([header, self._filter.words])

    def apply_sum(self, total: np.ndarray, *, keeps_split: bool) -> PooledState:
        """Return the state that follows from the sum of all sites' words.

        Args:
            total: The decrypted sum.
            keeps_split: Whether the split was checked in an earlier run, and must stay as it is.
        """
        (complete_count,), class_counts, words = np.split(total, [1, 1 + len(self._agreement.spec.classes)])
        others = replace(self._filter, words=words - self._filter.words)
        split, is_usable = self._dataset.split, self._settings.duplicate_check and others.fill <= _MAX_FILL
        if is_usable and not keeps_split:

            def find_duplicates(rows: np.ndarray) -> np.ndarray:
                return find_external_duplicates(
                    self._dataset, rows, others, self._settings, matches_patients=self._matches_patients
                )

            split = remove_external_duplicates(self._dataset, find_duplicates, self._settings.test_fraction)
        is_checked = is_usable and complete_count == len(self._agreement.members)
        return PooledState(split, torch.from_numpy(class_counts.astype(np.int64)), bool(is_checked))


def answer_pooling(
    request: Pool | Pooled,
    tensors: Tensors,
    terms: AcceptedTerms,
    data: SiteData,
    settings: SiteSettings,
    progress: Progress,
) -> Message:
    """Return the site's masked summand for `Pool`, or apply the sum in `tensors` for `Pooled`."""
    agreement, secure = terms.agreement, terms.secure
    if not (agreement.allows_pooling and secure):
        raise RequestRejectedError(
            "budget", "The coordinator asks for exact counts in a run that allows none."
        )
    secure.validate_group(request.group)
    request_key = RequestKey(
        "pool", request.round, sorted(request.group), "", compute_digest(agreement.serialize_common_fields())
    )
    cipher = secure.create_cipher(request_key)
    site = PoolingSite(
        agreement,
        terms.dataset,
        with_validation(data.load_parent_fingerprints(settings, agreement.earlier_run)),
        settings,
    )
    if isinstance(request, Pool):
        return secure.respond(
            request_key, lambda _: Summand.from_numbers([], cipher.encrypt(site.build_words()))
        )
    if any(map(secure.response_cache.has_answered, ("head0", "update", "assess"))):
        return Done().to_message()  # the split must not change once it is in use
    try:
        word_count = count_encrypted_words(agreement.pooled_word_count, len(request.group))
        total = cipher.decrypt(Summand.from_tensors(tensors, word_count, 0).words)
    except ValueError as error:
        raise RequestRejectedError(
            "unreadable", f"The sum that the coordinator returned is unusable: {error}."
        ) from None
    pooled = site.apply_sum(
        total, keeps_split=agreement.is_evaluation and data.is_checked(terms.dataset, agreement)
    )
    pooled.save(terms.state_directory)
    if count := sum(pooled.split.left_out.values()) - sum(terms.dataset.split.left_out.values()):
        progress.print_note(
            f"Left out {count:,} held-out images, since another site trains on a copy or on their patient."
        )
    return Done().to_message()
