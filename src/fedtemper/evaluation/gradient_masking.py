"""Checks for gradient masking, which makes attacks fail on a model that is not robust."""

from dataclasses import replace

import torch
from torch import Tensor

from fedtemper.attacks.ascent import compute_input_gradient
from fedtemper.attacks.standard import STANDARD_ATTACKS
from fedtemper.attacks.threat import ThreatModel
from fedtemper.data.dataset import Images
from fedtemper.evaluation.evaluator import EvaluationModel, Evaluator
from fedtemper.evaluation.result import list_curve_radii


def has_zero_gradients(evaluator: Evaluator, images: Images) -> bool:
    def is_flat(model: EvaluationModel, pixels: Tensor, labels: Tensor, _: int) -> Tensor:
        with torch.enable_grad():
            gradient = compute_input_gradient(
                evaluator.task.compute_loss(model(pixels.requires_grad_()), labels), pixels
            )
        return (gradient.nan_to_num() == 0).flatten(1).all(1)

    return bool(len(images)) and float(evaluator.map_chunks(is_flat, images).float().mean()) > 0.1


def compute_epsilon_curve(
    evaluator: Evaluator,
    images: Images,
    correct_mask: Tensor,
    threat: ThreatModel,
    seed: int,
    known: Tensor | None,
) -> list[Tensor]:
    """Return the robust mask under PGD-20 at each radius of the curve.

    Robustness is monotonic in the radius, so each image is attacked only where its result is unknown. `known`
    is the mask at epsilon, if available.
    """

    def attack(radius: float, candidates: Tensor) -> Tensor:
        return evaluator.compute_robust_mask(
            STANDARD_ATTACKS["pgd"], images, candidates, threat.with_epsilon(radius), seed, use_bfloat16=True
        )

    radii = list_curve_radii(threat)
    middle = radii.index(min(threat.epsilon, radii[-1]))
    curve = [attack(threat.epsilon, correct_mask) if known is None else known]
    for radius in radii[middle + 1 :]:
        curve.append(attack(radius, curve[-1]))
    for radius in reversed(radii[:middle]):
        curve.insert(0, curve[0] | attack(radius, correct_mask & ~curve[0]))
    return curve


def is_robust_at_any_radius(evaluator: Evaluator, images: Images, correct_mask: Tensor, seed: int) -> bool:
    """Return whether many `images` stay correct under an unbounded attack."""
    robust_mask = correct_mask
    # From the image itself: a random start this far away would break it by luck, with no gradient's help.
    for attack in (STANDARD_ATTACKS["bim"], replace(STANDARD_ATTACKS["cw"], random_start=False)):
        robust_mask = evaluator.compute_robust_mask(attack, images, robust_mask, ThreatModel(1), seed)
    return int(robust_mask.sum()) > 0.05 * int(correct_mask.sum()) + 1
