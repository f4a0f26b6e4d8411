"""Per-image results of an evaluation, and their reduction to counts."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.data.dataset import Images
from fedtemper.evaluation.result import is_above_chance
from fedtemper.metrics.counts import (
    CLEAN,
    WORST,
    EvalCounts,
    GroupCounts,
    PerSampleScores,
    WeightedAccuracy,
)
from fedtemper.tasks import MULTICLASS, Task


@dataclass(frozen=True)
class PerSampleResults:
    images: Images
    logits: Tensor
    sample: Tensor  # which images were attacked
    robust_masks: dict[str, Tensor]  # masks of the sample, by attack, and for all of them together
    attacked_logits: Tensor | None = None  # of the sample, for two classes
    offset: Tensor | float = 0  # what the operating point adds to the probabilities' logits
    task: Task = MULTICLASS

    @property
    def predictions(self) -> Tensor:
        return self.task.predict_labels(self.logits)

    @property
    def calibrated(self) -> Tensor:
        return self.logits - self.offset

    @property
    def robust_flags(self) -> Tensor:
        """For each image, 1 if it is robust, 0 if it is not, and NaN if it was not attacked."""
        return torch.full((len(self.images),), torch.nan).index_put(
            (self.sample,), self.robust_masks[WORST].float()
        )

    def to_counts(self, *, is_final: bool = True) -> EvalCounts:
        """Return the additive counts.

        `is_final` selects the tables of the report instead of those for calibration.
        """
        labels, classes = self.images.labels, range(self.logits.shape[1])
        correct_mask, predictions = self.task.is_correct(self.logits, labels), self.predictions
        attacked = self.images.take(self.sample)
        natural_by_class = [count_correct(self.images, correct_mask, labels == label) for label in classes]
        patients = self.images.patients
        return EvalCounts(
            natural=count_correct(self.images, correct_mask),
            natural_by_class=[*natural_by_class],
            attacked={
                name: count_correct(attacked, mask)
                for name, mask in {CLEAN: correct_mask[self.sample], **self.robust_masks}.items()
            },
            robust_by_class=[
                count_correct(attacked, self.robust_masks[WORST], attacked.labels == n) for n in classes
            ],
            loss=float(self.task.compute_loss(self.calibrated, labels).double().sum()),
            patients=0 if patients is None else len(patients.unique()),
            answers=dict(Counter(predictions.tolist())),
            parts_above_chance=int(is_above_chance(natural_by_class)),
            tables=self.task.create_metrics(self.calibrated, labels, predictions, is_final=is_final),
            details=PerSampleScores(
                specificity=[
                    count_correct(self.images, predictions != label, labels != label) for label in classes
                ],
                labels=labels,
                logits=self.calibrated,
                attacked_labels=attacked.labels,
                attacked_logits=None if self.attacked_logits is None else self.attacked_logits - self.offset,
            ),
        )

    def count_subgroup(self, members: Tensor) -> GroupCounts:
        """Return the accuracies of the images in the mask `members`."""
        labels, attacked = self.images.labels, self.images.take(self.sample)
        correct_mask = self.task.is_correct(self.logits, labels)
        classes = range(2 if self.logits.shape[1] == 2 else 0)
        return [
            count_correct(self.images, correct_mask, members),
            count_correct(attacked, self.robust_masks[WORST], members[self.sample]),
            *(count_correct(self.images, correct_mask, members & (labels == label)) for label in classes),
        ]


def count_correct(images: Images, hits: Tensor, among: Tensor | slice = slice(None)) -> WeightedAccuracy:
    """Return the accuracy of the mask `hits` over the `images` that `among` selects."""
    patients = images.patients
    return WeightedAccuracy.from_mask(hits[among], None if patients is None else patients[among])
