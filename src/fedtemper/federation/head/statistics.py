"""A client's statistics of its features. Each image or privacy unit adds at most 1 to any value."""

from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fedtemper.data.dataset import Images
from fedtemper.tensors import Tensors, select_by_prefix

Statistic = Literal["moments", "losses", "mean", "radius", "gradient"]
SHRINKAGES = (0.1, 0.3, 0.5, 0.7, 0.9)
LOGIT_SCALES = 2 ** torch.linspace(-8, 2, 21, dtype=torch.float64)
MAX_LOSS = 8.0  # of one validation image, so that a wrong label cannot decide
BIAS_FEATURE = 0.3  # the constant input, beside features of about unit length
GRADIENT_CLIPPING_NORM = 0.35
_ROWS_PER_BLOCK = 4096


@dataclass(frozen=True)
class HeadQuery:
    """One request to all clients. `index` counts the requests of a run from 0."""

    index: int
    statistic: Statistic
    tensors: Tensors = field(default_factory=dict)

    @property
    def split(self) -> Literal["train", "validation"]:
        return "validation" if self.statistic == "losses" else "train"


@dataclass(frozen=True)
class HeadLayout:
    """The sequence of queries in a run, and their shapes.

    Attributes:
        class_count: The number of classes.
        widths: The feature width at each candidate depth.
        private_rounds: The number of noised sums under differential privacy, and otherwise 0.
    """

    class_count: int
    widths: list[int]
    private_rounds: int = 0

    @property
    def statistics(self) -> list[Statistic]:
        if not self.private_rounds:
            return ["moments", "losses"]
        mean_count = min(4, self.private_rounds // 4)
        counts: dict[Statistic, int] = {
            "mean": mean_count,
            "radius": 1,
            "gradient": self.private_rounds - mean_count - 1,
        }
        return [statistic for statistic, count in counts.items() for _ in range(count)]

    def get_sum_length(self, statistic: Statistic) -> int:
        classes, width = self.class_count, self.widths[-1]
        return {
            "moments": classes + sum(classes * item + item * (item + 1) // 2 for item in self.widths),
            "losses": len(self.widths) * len(SHRINKAGES) * len(LOGIT_SCALES),
            "mean": width,
            "radius": 1,
            "gradient": classes * (width + 1),
        }[statistic]

    def get_shapes(self, statistic: Statistic) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor in a query for `statistic`."""
        classes, width = self.class_count, self.widths[-1]
        candidates = {
            f"heads/{n}": (len(SHRINKAGES), classes, item + 1) for n, item in enumerate(self.widths)
        }
        shapes: dict[Statistic, dict[str, tuple[int, ...]]] = {
            "moments": {},
            "losses": {"prior": (classes,), **candidates},
            "mean": {"center": (width,), "radius": ()},
            "radius": {"center": (width,)},
            "gradient": {"center": (width,), "radius": (), "head": (classes, width + 1)},
        }
        return shapes[statistic]

    def validate_query(self, query: HeadQuery) -> None:
        """Raise ValueError unless the tensors of `query` are finite and have the expected shapes."""
        expected = self.get_shapes(query.statistic)
        if {name: tuple(tensor.shape) for name, tensor in query.tensors.items()} != expected or not all(
            tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in query.tensors.values()
        ):
            raise ValueError("its tensors have the wrong names, shapes or values")


def compute_statistic(layout: HeadLayout, query: HeadQuery, images: Images, features: list[Tensor]) -> Tensor:
    """Return the float64 sum that `query` requests over `images`, whose `features` are given for each depth.

    In the private statistics (mean, radius and gradient), one patient changes the sum by an L2 norm of at
    most 1.
    """
    total = torch.zeros(layout.get_sum_length(query.statistic), dtype=torch.float64)
    tensors, weights = (
        {name: value.double() for name, value in query.tensors.items()},
        _get_unit_weights(images),
    )
    for rows in torch.arange(len(images)).split(_ROWS_PER_BLOCK) if len(images) else ():
        block, labels = [item[rows].double().nan_to_num() for item in features], images.labels[rows]
        if query.statistic == "moments":
            total += _compute_moments(block, labels, layout.class_count)
        elif query.statistic == "losses":
            total += _compute_losses(block, labels, tensors)
        else:
            total += _compute_private_sum(query.statistic, block[-1], labels, weights[rows], tensors)
    return total


def _get_unit_weights(images: Images) -> Tensor:
    """Return a weight for each image, such that those of one patient add up to 1."""
    if images.patients is None:
        return torch.ones(len(images), dtype=torch.float64)
    _, patient_index, image_counts = images.patients.unique(return_inverse=True, return_counts=True)
    return 1 / image_counts[patient_index].double()


def _compute_moments(features: list[Tensor], labels: Tensor, class_count: int) -> Tensor:
    """Return the class counts and, for each depth, the class sums and the Gram matrix's upper triangle."""
    one_hot = F.one_hot(labels, class_count).double()
    chunks = [one_hot.sum(0)]
    for matrix in features:
        rows, columns = torch.triu_indices(matrix.shape[1], matrix.shape[1])
        chunks += [(one_hot.T @ matrix).flatten(), (matrix.T @ matrix)[rows, columns]]
    return torch.cat(chunks)


def _compute_losses(features: list[Tensor], labels: Tensor, tensors: Tensors) -> Tensor:
    """Return the summed cross-entropy for each depth, shrinkage and logit scale, over `MAX_LOSS`."""
    losses = []
    for depth_index, matrix in enumerate(features):
        for head in select_by_prefix("heads", tensors)[str(depth_index)]:
            scores = F.linear(matrix, head[:, :-1], head[:, -1])
            losses += [
                F.cross_entropy(scale * scores + tensors["prior"], labels, reduction="none")
                .clamp(max=MAX_LOSS)
                .sum()
                for scale in LOGIT_SCALES
            ]
    return torch.stack(losses) / MAX_LOSS


def _compute_private_sum(
    statistic: Statistic, features: Tensor, labels: Tensor, weights: Tensor, tensors: Tensors
) -> Tensor:
    """Return the sum of each image's contribution, clipped to norm 1 and multiplied by its weight."""
    residuals = features - tensors["center"]
    distances = residuals.norm(dim=1)
    if statistic == "radius":
        return (weights * distances.clamp(max=1)).sum()[None]
    radius = tensors["radius"].clamp(min=1e-6)
    if statistic == "mean":
        return (weights / distances.clamp(min=radius)) @ residuals
    inputs = F.pad(residuals / radius, (0, 1), value=BIAS_FEATURE)
    errors = (inputs @ tensors["head"].T).softmax(1) - F.one_hot(labels, len(tensors["head"]))
    norms = (errors.norm(dim=1) * inputs.norm(dim=1)).clamp(min=GRADIENT_CLIPPING_NORM)
    return ((errors * (weights / norms)[:, None]).T @ inputs).flatten()
