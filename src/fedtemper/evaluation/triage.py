"""An attack that spends its steps on the images and target classes that are closest to misclassification.

Nearly all of AutoAttack's time goes on images and targets that have no chance. This one takes a few steps
towards each likely wrong class, and then ever more for the pairs of image and target that came nearest to
breaking. Gradients may be in bfloat16; every break is a float32 misclassification inside the ball.
"""

import math

import torch
from torch import Tensor

from fedtemper.attacks.search import run_targeted_pgd, search_patches
from fedtemper.attacks.threat import ThreatModel
from fedtemper.data.dataset import Images
from fedtemper.evaluation.evaluator import EvaluationModel, Evaluator
from fedtemper.seeding import create_generator
from fedtemper.tasks import Task

_SCREENING_STEPS = (5, 5, 5, 2, 2, 2, 2, 2, 2)  # towards the most likely wrong class, the next, and so on
_REFINEMENTS = ((1.35, 12), (0.3, 40))  # pairs for each surviving image, and their steps
_MIN_PAIRS = 8
_ROUNDING = 0.05  # of the largest logit: far more than bfloat16 moves a margin
_SEARCH_FRACTION, _SEARCH_STEPS = 0.03, 20
_TRIAL_QUERIES, _SEARCH_QUERIES = 200, 1200
_MAX_SEARCHES = 6
_MIN_SEARCH_GAIN = 0.03  # the mean fraction of the distance to the boundary that a search closes


class Triage:
    """One run of the attack on some images. `margins` has the best one yet, for each image and target."""

    def __init__(self, evaluator: Evaluator, images: Images, threat: ThreatModel, seed: int) -> None:
        self.evaluator, self.images, self.threat, self.seed = evaluator, images, threat, seed
        wrong = evaluator.compute_logits(images).scatter(1, images.labels[:, None], -torch.inf)
        self.targets = wrong.argsort(1, descending=True)[:, : min(len(_SCREENING_STEPS), wrong.shape[1] - 1)]
        self.margins = torch.full(self.targets.shape, -torch.inf)
        self.robust_mask = torch.ones(len(images), dtype=torch.bool)
        self._stage = 0

    def compute_robust_mask(self) -> Tensor:
        """Run the attack, and return a mask of the images that stay correct."""
        for rank in range(self.targets.shape[1]):
            rows = self.robust_mask.nonzero()[:, 0]
            self._attack(rows, torch.full_like(rows, rank), _SCREENING_STEPS[rank], restart=False)
        for fraction, steps in _REFINEMENTS:
            self._attack(*self._select_closest_pairs(fraction), steps, restart=True)
        if self._has_masked_gradients():
            for search in range(_MAX_SEARCHES):
                before = int(self.robust_mask.sum())
                pairs = self._select_closest_pairs(_SEARCH_FRACTION * 2 ** min(search, 2))
                self._attack(*pairs, _SEARCH_STEPS, restart=True, queries=_SEARCH_QUERIES)
                if int(self.robust_mask.sum()) == before:
                    break
        return self.robust_mask

    def _has_masked_gradients(self) -> bool:
        """Return whether a short gradient-free search clearly improves the margins of the closest pairs."""
        rows, ranks = self._select_closest_pairs(_SEARCH_FRACTION)
        before = self.margins[rows, ranks]
        self._attack(rows, ranks, _SEARCH_STEPS, restart=True, queries=_TRIAL_QUERIES)
        gains = (1 - self.margins[rows, ranks] / before).nan_to_num().clamp(0, 1)
        return bool(len(rows)) and float(gains.mean()) > _MIN_SEARCH_GAIN

    def _select_closest_pairs(self, fraction: float) -> tuple[Tensor, Tensor]:
        """Return the rows and target ranks with the highest margins, `fraction` pairs for
        each robust image.
        """
        rows, ranks = self.robust_mask[:, None].expand_as(self.margins).nonzero().T
        count = max(_MIN_PAIRS, math.ceil(fraction * int(self.robust_mask.sum())))
        nearest = self.margins[rows, ranks].argsort(descending=True, stable=True)[:count]
        return rows[nearest], ranks[nearest]

    def _attack(self, rows: Tensor, ranks: Tensor, steps: int, *, restart: bool, queries: int = 0) -> None:
        """Attack each pair of `rows` and target `ranks`, and update `margins` and the robust mask."""
        if not len(rows):
            return
        self._stage += 1
        task = self.evaluator.task
        device, targets = self.evaluator.device, self.targets[rows, ranks]

        def attack_chunk(
            model: EvaluationModel, pixels: Tensor, labels: Tensor, position: int, index: Tensor
        ) -> Tensor:
            rng = create_generator(self.seed, "triage", self._stage, position, device=device)
            point = run_targeted_pgd(
                model.compute_bfloat16_logits,
                pixels,
                labels,
                targets[index].to(device),
                self.threat,
                steps,
                rng if restart else None,
            )
            logits = model(point) if restart else _compute_screened_logits(model, point, labels, task)
            is_broken, margin = ~task.is_correct(logits, labels), task.compute_margin(logits, labels)
            if queries:
                logits = model(
                    search_patches(
                        model.compute_bfloat16_logits, pixels, labels, point, self.threat, queries, rng
                    )
                )
                is_broken, margin = (
                    is_broken | ~task.is_correct(logits, labels),
                    margin.maximum(task.compute_margin(logits, labels)),
                )
            return torch.stack([is_broken.float(), margin], 1)

        is_broken, margins = self.evaluator.map_indexed(attack_chunk, self.images.take(rows)).T
        self.robust_mask[rows[is_broken > 0]] = False
        self.margins[rows, ranks] = self.margins[rows, ranks].maximum(margins)


def _compute_screened_logits(model: EvaluationModel, points: Tensor, labels: Tensor, task: Task) -> Tensor:
    """Return bfloat16 logits, recomputed in float32 for every image that may be misclassified."""
    logits = model.compute_bfloat16_logits(points)
    is_safe = task.compute_margin(logits, labels) < -_ROUNDING * logits.abs().amax(1)
    if model.has_bfloat16 and not is_safe.all():
        logits[~is_safe] = model(points[~is_safe])
    return logits
