"""Threat models, and the norm balls that attacks project onto."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor

from fedtemper.config.types import Norm


@dataclass(frozen=True)
class ThreatModel:
    """An attacker may move pixels in [0, 1] by up to `epsilon`, in this norm."""

    epsilon: Annotated[float, Field(ge=0, le=1e4)]
    norm: Norm = "linf"

    def with_epsilon(self, epsilon: float) -> Self:
        return replace(self, epsilon=epsilon)

    def is_within(self, images: Tensor, attacked: Tensor) -> Tensor:
        """Return a mask of the `attacked` images that are in [0, 1] and within `epsilon` of `images`, up to
        rounding.
        """
        is_near = (
            BALLS[self.norm].compute_norm(attacked - images).flatten() <= self.epsilon * (1 + 1e-4) + 1e-5
        )
        return is_near & (LinfBall.compute_norm(attacked - 0.5).flatten() <= 0.5 + 1e-6)


class LinfBall:
    """The L-infinity ball around each image, intersected with [0, 1]."""

    def __init__(self, images: Tensor, epsilon: float | Tensor) -> None:
        self.lower = (images - epsilon).clamp_(min=0)
        self.upper = (images + epsilon).clamp_(max=1)

    @staticmethod
    def compute_steepest_direction(gradient: Tensor) -> Tensor:
        """Return the direction of steepest ascent, with norm 1."""
        return gradient.sign()

    @staticmethod
    def sample_noise(images: Tensor, generator: torch.Generator) -> Tensor:
        """Return a uniform sample from the unit ball for each of `images`."""
        return torch.empty_like(images).uniform_(-1, 1, generator=generator)

    @staticmethod
    def compute_norm(offsets: Tensor) -> Tensor:
        return offsets.abs().amax((1, 2, 3), keepdim=True)

    def project_(self, points: Tensor) -> Tensor:
        return points.clamp_(self.lower, self.upper)

    def select_rows_(self, rows: Tensor) -> None:
        self.lower, self.upper = self.lower[rows], self.upper[rows]


class L2Ball:
    """The L2 ball around each image, intersected with [0, 1]."""

    def __init__(self, images: Tensor, epsilon: float | Tensor) -> None:
        self.centers, self.epsilon = images.detach(), epsilon

    @classmethod
    def compute_steepest_direction(cls, gradient: Tensor) -> Tensor:
        scaled = gradient / LinfBall.compute_norm(gradient).clamp(
            min=1e-30
        )  # or a tiny one's square would vanish
        return scaled / cls.compute_norm(scaled).clamp(min=1e-12)

    @classmethod
    def sample_noise(cls, images: Tensor, generator: torch.Generator) -> Tensor:
        """Return a uniform sample from the unit ball for each of `images`."""
        direction = cls.compute_steepest_direction(torch.empty_like(images).normal_(generator=generator))
        fraction = torch.rand(len(images), 1, 1, 1, generator=generator, device=images.device)
        return direction * fraction ** (1 / images.shape[1:].numel())

    @staticmethod
    def compute_norm(offsets: Tensor) -> Tensor:
        return torch.linalg.vector_norm(offsets, dim=(1, 2, 3), keepdim=True)

    def project_(self, points: Tensor) -> Tensor:
        """Project `points` in place, onto [0, 1] first so that no part of the radius is spent outside it."""
        offsets = points.clamp_(0, 1) - self.centers
        shrink = (self.epsilon / self.compute_norm(offsets).clamp(min=1e-12)).clamp_(max=1)
        return torch.addcmul(self.centers, offsets, shrink, out=points).clamp_(0, 1)

    def select_rows_(self, rows: Tensor) -> None:
        self.centers = self.centers[rows]


BALLS: dict[Norm, type[LinfBall | L2Ball]] = {"linf": LinfBall, "l2": L2Ball}
