"""The additive statistics from which a result is computed. A deployment sums one instance for each site."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from fedtemper.metrics.state import MetricState

CLEAN, WORST = "clean", "worst"  # among the attacks: none of them, and all


@dataclass(frozen=True)
class WeightedAccuracy:
    """The weighted count of correct images in a sample, with what its confidence interval needs."""

    hits: float = 0
    weight: float = 0
    patient_squares: float = 0  # the sum of each patient's squared weight
    images: int = 0

    @classmethod
    def from_mask(cls, hits: Tensor, patients: Tensor | None = None) -> Self:
        """Return the accuracy of the mask `hits`.

        Without `patients`, each image is of a different patient.
        """
        sizes = torch.ones(len(hits)) if patients is None else patients.unique(return_counts=True)[1]
        return cls(int(hits.sum()), len(hits), int(sizes.square().sum()), len(hits))

    def __add__(self, other: "WeightedAccuracy") -> "WeightedAccuracy":
        return WeightedAccuracy(
            self.hits + other.hits,
            self.weight + other.weight,
            self.patient_squares + other.patient_squares,
            self.images + other.images,
        )

    def scale(self, factor: float) -> "WeightedAccuracy":
        return WeightedAccuracy(
            self.hits * factor, self.weight * factor, self.patient_squares * factor**2, self.images
        )

    @property
    def accuracy(self) -> float:
        return self.hits / self.weight

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size, which equals the patient count if all patients have equal weight."""
        return self.weight**2 / self.patient_squares


ByClass = list[WeightedAccuracy | None]  # None where a site withholds a class, and then in any sum
Group = tuple[str, str]  # a column, and one of its values
GroupCounts = list[WeightedAccuracy]  # natural, robust, and for two classes each one's natural


@dataclass(frozen=True)
class PerSampleScores:
    """Per-image labels and logits, which never leave a site."""

    specificity: list[WeightedAccuracy]
    labels: Tensor
    logits: Tensor  # of the probabilities
    attacked_labels: Tensor
    attacked_logits: Tensor | None  # for two classes, with every score pushed as far as it goes

    def __add__(self, other: "PerSampleScores") -> "PerSampleScores":
        attacked = [part.attacked_logits for part in (self, other) if part.attacked_logits is not None]
        return PerSampleScores(
            [left + right for left, right in zip(self.specificity, other.specificity, strict=True)],
            torch.cat([self.labels, other.labels]),
            torch.cat([self.logits, other.logits]),
            torch.cat([self.attacked_labels, other.attacked_labels]),
            torch.cat(attacked) if attacked else None,
        )


@dataclass(frozen=True)
class EvalCounts:
    natural: WeightedAccuracy
    natural_by_class: ByClass
    attacked: dict[str, WeightedAccuracy]  # of the sample that was attacked, by attack
    robust_by_class: ByClass
    curve: list[WeightedAccuracy] = field(default_factory=list)  # under PGD, at each of the curve's radii
    loss: float = 0
    patients: int = 0  # 0 if they are not known
    # How often each class was the answer. Without masks, a site tells only of one that nearly always was.
    answers: dict[int, float] = field(default_factory=dict)
    parts_above_chance: int = 0
    signs: frozenset[str] = frozenset()  # the keys of warnings, such as of gradient masking
    left_out: int = 0  # images that overlap training, and were not scored
    tables: MetricState = field(default_factory=MetricState)  # of the scores
    groups: dict[Group, GroupCounts] = field(default_factory=dict)
    details: PerSampleScores | None = None

    def __add__(self, other: "EvalCounts") -> "EvalCounts":
        predictions = Counter(self.answers)
        predictions.update(other.answers)  # type: ignore[arg-type]
        return EvalCounts(
            natural=self.natural + other.natural,
            natural_by_class=_add_by_class(self.natural_by_class, other.natural_by_class),
            attacked={name: count + other.attacked[name] for name, count in self.attacked.items()},
            robust_by_class=_add_by_class(self.robust_by_class, other.robust_by_class),
            curve=[left + right for left, right in zip(self.curve, other.curve, strict=True)],
            loss=self.loss + other.loss,
            patients=self.patients + other.patients if self.patients and other.patients else 0,
            answers=dict(predictions),
            parts_above_chance=self.parts_above_chance + other.parts_above_chance,
            signs=self.signs | other.signs,
            left_out=self.left_out + other.left_out,
            tables=self.tables + other.tables,
            groups=_add_groups(self.groups, other.groups),
            details=self.details + other.details if self.details and other.details else None,
        )

    def reweight(self, image_count: int) -> "EvalCounts":
        """Return the counts with each sample weighted up to the `image_count` images that
        it was drawn from.
        """
        natural, attacked = image_count / self.natural.weight, image_count / self.attacked[CLEAN].weight
        return replace(
            self,
            natural=self.natural.scale(natural),
            natural_by_class=[count and count.scale(natural) for count in self.natural_by_class],
            attacked={name: count.scale(attacked) for name, count in self.attacked.items()},
            robust_by_class=[count and count.scale(attacked) for count in self.robust_by_class],
            curve=[count.scale(image_count / count.weight) for count in self.curve],
            loss=self.loss * natural,
            tables=self.tables.scale(natural),
            answers={label: weight * natural for label, weight in self.answers.items()},
        )


def _add_by_class(left: ByClass, right: ByClass) -> ByClass:
    return [a + b if a and b else None for a, b in zip(left, right, strict=True)]


def _add_groups(left: dict[Group, GroupCounts], right: dict[Group, GroupCounts]) -> dict[Group, GroupCounts]:
    shared = {
        group: list(map(WeightedAccuracy.__add__, left[group], right[group])) for group in left.keys() & right
    }
    return left | right | shared


def sum_counts(parts: Sequence[EvalCounts]) -> EvalCounts:
    return sum(parts[1:], parts[0])
