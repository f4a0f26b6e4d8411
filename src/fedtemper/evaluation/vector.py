"""Serialization of `EvalCounts` as a list of numbers, which a secure sum can add."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from itertools import islice

from fedtemper.evaluation.result import WARNINGS
from fedtemper.metrics.counts import CLEAN, EvalCounts, Group, WeightedAccuracy
from fedtemper.metrics.state import MetricState


@dataclass(frozen=True)
class CountsLayout:
    """The shape of the counts that were requested."""

    classes: int
    attacks: tuple[str, ...]  # with the worst case
    radii: int
    tables: dict[str, tuple[int, ...]] = field(default_factory=dict)  # their shapes
    groups: tuple[Group, ...] = ()

    @property
    def _counts_per_group(self) -> int:
        return 4 if self.classes == 2 else 2

    def __len__(self) -> int:
        counts = (
            2 + 2 * self.classes + len(self.attacks) + self.radii + self._counts_per_group * len(self.groups)
        )
        cells = sum(map(math.prod, self.tables.values()))
        return len(astuple(WeightedAccuracy())) * counts + cells + self.classes + len(WARNINGS) + 5

    def to_numbers(self, counts: EvalCounts) -> list[float]:
        """Serialize `counts` as a list of numbers in this layout.

        The `patient_squares` of classes and subgroups are zeroed. They weight each site by its images per
        patient, so they and the image counts could be solved for one site's.
        """
        totals = [counts.natural, *(counts.attacked[name] for name in (CLEAN, *self.attacks)), *counts.curve]
        subsets = [*counts.natural_by_class, *counts.robust_by_class]
        for group in self.groups:
            subsets += counts.groups.get(group, [None] * self._counts_per_group)
        cells = totals + [replace(count or WeightedAccuracy(), patient_squares=0) for count in subsets]
        return [
            *(number for count in cells for number in astuple(count)),
            *counts.tables.to_numbers(self.tables),
            *(counts.answers.get(label, 0) for label in range(self.classes)),
            *(sign in counts.signs for sign in WARNINGS),
            counts.loss,
            counts.patients,
            not counts.patients,
            counts.parts_above_chance,
            counts.left_out,
        ]

    def from_numbers(self, numbers: Sequence[float]) -> EvalCounts:
        """Deserialize `numbers`, which is one output of `to_numbers` or the element-wise sum of several."""
        rest = iter(numbers)
        (natural,) = _read_counts(rest, 1)
        attacked = dict(zip((CLEAN, *self.attacks), _read_counts(rest, 1 + len(self.attacks)), strict=True))
        curve = _read_counts(rest, self.radii)
        natural_by_class = _read_subset_counts(rest, self.classes, natural)
        robust_by_class = _read_subset_counts(rest, self.classes, attacked[CLEAN])
        groups = {group: _read_subset_counts(rest, self._counts_per_group, natural) for group in self.groups}
        tables = MetricState.from_numbers(rest, self.tables)
        predictions = {label: weight for label, weight in enumerate(islice(rest, self.classes)) if weight}
        signs = frozenset(sign for sign in WARNINGS if next(rest))
        loss, patients, parts_without_patients, above_chance, left_out = rest
        return EvalCounts(
            natural=natural,
            natural_by_class=[*natural_by_class],
            attacked=attacked,
            robust_by_class=[*robust_by_class],
            curve=curve,
            loss=loss,
            patients=0 if parts_without_patients else round(patients),
            answers=predictions,
            parts_above_chance=round(above_chance),
            signs=signs,
            tables=tables,
            groups=groups,
            left_out=round(left_out),
        )


def _read_subset_counts(
    numbers: Iterator[float], count: int, total: WeightedAccuracy
) -> list[WeightedAccuracy]:
    """Read `count` accuracies of subsets of `total`, and give them its design effect."""
    design_effect = total.patient_squares / total.weight if total.weight else 1
    return [
        replace(subset, patient_squares=subset.weight * min(design_effect, subset.weight))
        for subset in _read_counts(numbers, count)
    ]


def _read_counts(numbers: Iterator[float], count: int) -> list[WeightedAccuracy]:
    return [
        WeightedAccuracy(next(numbers), next(numbers), next(numbers), round(next(numbers)))
        for _ in range(count)
    ]
