"""The two components of the triage attack: targeted PGD, and a gradient-free patch search."""

import math

import torch
from torch import Tensor

from fedtemper.attacks.ascent import Model, ascend
from fedtemper.attacks.objectives import compute_targeted_margin, logit_margin
from fedtemper.attacks.threat import BALLS, ThreatModel

_MOMENTUM = 0.5
_PROPOSALS = 4  # tried at once for each image, which fills a pass when few images are left


def run_targeted_pgd(
    model: Model,
    images: Tensor,
    labels: Tensor,
    targets: Tensor,
    threat: ThreatModel,
    steps: int,
    rng: torch.Generator | None,
) -> Tensor:
    """Run PGD towards `targets` with a cosine step schedule. With `rng`, start from a random point."""
    return ascend(
        model,
        compute_targeted_margin,
        images,
        torch.stack([labels, targets], 1),
        epsilon=threat.epsilon,
        step_size=lambda step: threat.epsilon * (1 + math.cos(math.pi * step / steps)),
        steps=steps,
        norm=threat.norm,
        momentum=_MOMENTUM,
        offset=None if rng is None else threat.epsilon * BALLS[threat.norm].sample_noise(images, rng),
    )


def search_patches(
    model: Model,
    images: Tensor,
    labels: Tensor,
    start: Tensor,
    threat: ThreatModel,
    queries: int,
    rng: torch.Generator,
) -> Tensor:
    """Run a random search over square patches from `start`, and return the points with the highest margin.

    This is the move of the Square attack (Andriushchenko et al., 2020), from a point that gradients found.
    """
    count, channels, height, width = images.shape
    centers, labels = images.repeat(_PROPOSALS, 1, 1, 1), labels.repeat(_PROPOSALS)
    ball, image_indices = (
        BALLS[threat.norm](centers, threat.epsilon),
        torch.arange(count, device=images.device),
    )
    best, best_margin = start, logit_margin(model(start), labels[:count])
    rounds = queries // _PROPOSALS
    for index in range(rounds):
        side = max(1, round(min(height, width) / 4 * (1 - index / rounds)))
        corners = torch.rand(2, len(centers), 1, 1, 1, generator=rng, device=images.device)
        rows = torch.arange(height, device=images.device)[:, None] - (corners[0] * (height - side + 1)).long()
        columns = torch.arange(width, device=images.device) - (corners[1] * (width - side + 1)).long()
        inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
        signs = 2 * torch.randint(2, (len(centers), channels, 1, 1), generator=rng, device=images.device) - 1
        height_of_patch = (
            threat.epsilon if threat.norm == "linf" else threat.epsilon / (2 * side * channels**0.5)
        )
        proposed = torch.where(inside, centers + height_of_patch * signs, best.repeat(_PROPOSALS, 1, 1, 1))
        proposed = ball.project_(proposed)
        margin, winner = logit_margin(model(proposed), labels).view(_PROPOSALS, count).max(0)
        is_better = margin > best_margin
        best = torch.where(is_better[:, None, None, None], proposed[winner * count + image_indices], best)
        best_margin = torch.where(is_better, margin, best_margin)
    return best
