"""Validation of a site's unmasked response.

Each function raises ValueError if it is malformed or impossible.
"""

import math
from dataclasses import replace

import torch

from fedtemper.deploy.protocol import Message, SentCounts, Trained
from fedtemper.evaluation.vector import CountsLayout
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.federation.messages import ClientSize, ClientUpdate, RoundPlan, TrainMetrics
from fedtemper.federation.rounds import MAX_MEAN_LOSS
from fedtemper.metrics.counts import CLEAN, EvalCounts, WeightedAccuracy
from fedtemper.metrics.state import MetricState
from fedtemper.tensors import Tensors, is_finite

_SLACK = 1 + 1e-9


def parse_update(message: Message, expected: Tensors, plan: RoundPlan, size: ClientSize) -> ClientUpdate:
    update = message.payload.tensors
    if update.keys() != expected.keys():
        raise ValueError("it has the wrong keys")
    if any(
        value.shape != expected[name].shape or value.dtype != torch.float32 for name, value in update.items()
    ):
        raise ValueError("it has the wrong shapes or types")
    if not all(map(is_finite, update.values())):
        raise ValueError("it has values that are not finite")
    metrics = Trained(**message.body).metrics
    _check_metrics(metrics, plan, size)
    return ClientUpdate({name: value.to(expected[name].device) for name, value in update.items()}, metrics)


def _check_metrics(metrics: TrainMetrics, plan: RoundPlan, size: ClientSize) -> None:
    # Synthetic images come on top of the plan's, and an ensemble trains two copies.
    max_images = 2 * (plan.images + MIN_IMAGE_COUNT) / size.real_fraction + 2 * size.total
    if not (1 if plan.round else 0) <= metrics.images <= max_images:
        raise ValueError("it does not stand on the images that were asked for")
    if not abs(metrics.loss) <= MAX_MEAN_LOSS * metrics.images:
        raise ValueError("its loss is not finite, or absurd")
    max_probed = max(MIN_IMAGE_COUNT, plan.probe_images) if plan.probe_images else 0
    if not metrics.broken_by_training_attack <= metrics.broken_by_any_attack <= metrics.probed <= max_probed:
        raise ValueError("its probe counts are impossible")


def parse_counts(sent: SentCounts, layout: CountsLayout, held_out: int | None) -> EvalCounts:
    """Return `sent` as counts, after validating it against `layout` and the announced `held_out` size."""
    tables = MetricState.from_lists(sent.tables, layout.tables) if sent.tables else MetricState()
    counts = replace(EvalCounts(**dict(sent)), tables=tables)
    lengths = (len(counts.natural_by_class), len(counts.robust_by_class), len(counts.curve))
    expected = (layout.classes, layout.classes, layout.radii)
    if lengths != expected or counts.attacked.keys() != {CLEAN, *layout.attacks}:
        raise ValueError("its counts are not those that were asked for")
    totals = [counts.natural, *counts.attacked.values(), *counts.curve]
    cells = [count for count in (*counts.natural_by_class, *counts.robust_by_class) if count]
    weight = held_out or counts.natural.weight
    if not all(count.images and math.isclose(count.weight, weight) for count in totals):
        raise ValueError("its counts do not stand for the images that it holds out")
    is_within_weight = all(
        0 <= value <= weight * _SLACK for value in (counts.patients, *counts.answers.values())
    )
    if not (is_within_weight and all(_is_possible(count, weight) for count in totals + cells)):
        raise ValueError("its counts are impossible")
    return counts


def _is_possible(count: WeightedAccuracy, max_weight: float) -> bool:
    if not count.images:
        return count == WeightedAccuracy()
    weight = count.weight * _SLACK
    is_in_range = 0 <= count.hits <= count.weight and 0 < count.images <= weight <= max_weight * _SLACK**2
    return is_in_range and count.weight <= count.patient_squares * _SLACK <= weight**2
