"""Certified L2 radii by randomised smoothing (Cohen, Rosenfeld and Kolter, 2019).

The smoothed model answers what the model most often does under Gaussian noise. If that class has probability
p > 1/2, no change shorter than sigma times the normal quantile of p can alter the answer.
"""

from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from scipy.stats import beta, norm
from torch import Tensor

from fedtemper.attacks.ascent import Model
from fedtemper.data.dataset import Images
from fedtemper.evaluation.evaluator import EvaluationModel, Evaluator
from fedtemper.evaluation.per_sample import count_correct
from fedtemper.evaluation.suites import AttackCheckpoint
from fedtemper.metrics.statistics import estimate_proportion
from fedtemper.progress import Progress
from fedtemper.seeding import create_generator

ABSTAINS = -1
_SELECTION_DRAWS, _FIRST_CHECKPOINT, _GROWTH = 64, 128, 4
_IMAGES_PER_RECORD = 32


@dataclass(frozen=True)
class CertificationSpec:
    sigma: float
    radii: tuple[float, ...]
    draws: int
    alpha: float
    seed: int

    @property
    def checkpoints(self) -> list[int]:
        """The numbers of draws after which an image's votes are tested. They share alpha equally."""
        looks = [_FIRST_CHECKPOINT]
        while looks[-1] * _GROWTH < self.draws:
            looks.append(looks[-1] * _GROWTH)
        return [count for count in looks if count < self.draws] + [self.draws]


class CertificationResult(TypedDict):
    sigma: float
    alpha: float
    samples: int
    abstained: float
    draws: float  # for each image, on average
    certified: list[dict[str, Any]]  # for each radius, the accuracy with its interval


def compute_lower_bound(votes: int, draws: int, alpha: float) -> float:
    """Return the one-sided Clopper-Pearson lower bound on a probability from `votes` of `draws`."""
    return float(beta.ppf(alpha, votes, draws - votes + 1)) if votes else 0.0


def certify_image(
    model: Model, image: Tensor, label: int, spec: CertificationSpec, rng: torch.Generator, pass_size: int
) -> tuple[int, float, int]:
    """Return the smoothed model's class or ABSTAINS, the certified radius, and the draws that it took."""

    def sample_predictions(count: int) -> Tensor:
        sizes = map(len, torch.arange(count).split(pass_size))
        noises = (torch.randn(size, *image.shape, generator=rng, device=image.device) for size in sizes)
        return torch.cat([model(image + spec.sigma * noise).argmax(1) for noise in noises])

    # Chosen on draws of its own, or the bound would flatter it.
    candidate = int(sample_predictions(_SELECTION_DRAWS).cpu().mode().values)
    alpha = spec.alpha / len(spec.checkpoints)
    needed = [0.5, *(norm.cdf(radius / spec.sigma) for radius in spec.radii if candidate == label)]
    within_reach = compute_lower_bound(spec.draws, spec.draws, alpha)
    votes = draws = 0
    lower = 0.0
    for checkpoint in spec.checkpoints:
        votes += int((sample_predictions(checkpoint - draws) == candidate).sum())
        draws = checkpoint
        lower = max(lower, compute_lower_bound(votes, draws, alpha))
        upper = min(within_reach, 1 - compute_lower_bound(draws - votes, draws, alpha))
        if not any(lower < probability <= upper for probability in needed):
            break
    if lower <= 0.5:
        return ABSTAINS, 0.0, draws + _SELECTION_DRAWS
    return candidate, spec.sigma * float(norm.ppf(lower)), draws + _SELECTION_DRAWS


def compute_certified_accuracy(
    evaluator: Evaluator,
    images: Images,
    spec: CertificationSpec,
    attack_checkpoint: AttackCheckpoint,
    progress: Progress,
) -> CertificationResult:
    """Return the fraction of `images` that the smoothed model classifies correctly with at
    least each radius.
    """

    def certify_group(indices: Tensor) -> Tensor:
        def certify_chunk(
            model: EvaluationModel, pixels: Tensor, labels: Tensor, _: int, index: Tensor
        ) -> Tensor:
            rows = []
            for image, label, position in zip(pixels, labels.tolist(), indices[index].tolist(), strict=True):
                rng = create_generator(spec.seed, "certify", position, device=evaluator.device)
                rows.append(certify_image(model, image, label, spec, rng, evaluator.pass_size))
            return torch.tensor(rows, dtype=torch.float64)

        return evaluator.map_indexed(certify_chunk, images.take(indices))

    records = []
    with progress.track_task("certifying", len(images)) as advance:
        for number, indices in enumerate(torch.arange(len(images)).split(_IMAGES_PER_RECORD)):
            if str(number) not in attack_checkpoint.batches:
                attack_checkpoint.record(str(number), certify_group(indices))
            records += attack_checkpoint.batches[str(number)]
            advance(len(indices))
    predictions, radii, draws = torch.tensor(records, dtype=torch.float64).T
    correct_mask = predictions == images.labels
    return {
        "sigma": spec.sigma,
        "alpha": spec.alpha,
        "samples": len(images),
        "abstained": float((predictions == ABSTAINS).double().mean()),
        "draws": float(draws.mean()),
        "certified": [
            {"radius": radius, **estimate_proportion(count_correct(images, correct_mask & (radii >= radius)))}
            for radius in spec.radii
        ],
    }
