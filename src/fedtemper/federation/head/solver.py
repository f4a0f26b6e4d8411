"""The server's side: from the clients' summed statistics to a linear head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.federation.head.statistics import (
    BIAS_FEATURE,
    GRADIENT_CLIPPING_NORM,
    LOGIT_SCALES,
    SHRINKAGES,
    HeadLayout,
    HeadQuery,
)
from fedtemper.tensors import Tensors

SumStatistic = Callable[[HeadQuery], Tensor]  # over all clients, in float64
_DEFAULT_SHRINKAGE, _DEFAULT_LOGIT_SCALE = 0.5, 0.5  # without validation images
_MIN_VARIANCE = 1e-9  # of a feature, which is about the rounding of a secure sum
_MIN_RADIUS = 0.05
_PRIVATE_LEARNING_RATE = 20


@dataclass(frozen=True)
class FittedHead:
    """The logits are `weight @ ((features - center) * scale) + bias`, for features at `depth_index`."""

    depth_index: int
    center: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor
    shrinkage: float | None = None

    def to_state(self, logit_scale: float) -> Tensors:
        """Return the tensors of a `BackboneClassifier` whose outputs times `logit_scale` are these logits."""
        state = {"center": self.center, "scale": self.scale}
        state |= {"head.weight": self.weight / logit_scale, "head.bias": self.bias / logit_scale}
        return {name: tensor.float() for name, tensor in state.items()}


@dataclass(frozen=True)
class _Discriminant:
    """LDA at one depth. For each shrinkage, `heads` has the weights with the bias as a last column."""

    center: Tensor
    deviation: Tensor
    heads: Tensor


def fit_closed_form_head(
    layout: HeadLayout, sum_statistic: SumStatistic, has_validation: bool, grades: Sequence[int] | None = None
) -> FittedHead:
    """Return the shrinkage LDA head whose depth, shrinkage and logit scale have the lowest validation loss.

    Without validation images, it uses the deepest features. With `grades`, the class means are taken to lie
    on a line, evenly spaced in that order.
    """
    moments = sum_statistic(HeadQuery(0, "moments"))
    counts = moments[: layout.class_count].round()
    discriminants = list(_fit_discriminants(layout, counts, moments[layout.class_count :], grades))
    prior = (counts.clamp(min=0.01) / counts.sum()).log()
    depth_index, shrinkage_index = len(discriminants) - 1, SHRINKAGES.index(_DEFAULT_SHRINKAGE)
    logit_scale = _DEFAULT_LOGIT_SCALE
    if has_validation:
        tensors = {f"heads/{index}": item.heads.float() for index, item in enumerate(discriminants)}
        losses = sum_statistic(HeadQuery(1, "losses", tensors | {"prior": prior.float()}))
        shape = (len(discriminants), len(SHRINKAGES), len(LOGIT_SCALES))
        depth_index, shrinkage_index, scale_index = map(int, torch.unravel_index(losses.argmin(), shape))
        logit_scale = float(LOGIT_SCALES[scale_index])
    chosen = discriminants[depth_index]
    head = logit_scale * chosen.heads[shrinkage_index]
    weight, bias = head[:, :-1], head[:, -1] + prior
    return FittedHead(
        depth_index,
        chosen.center,
        1 / chosen.deviation,
        weight * chosen.deviation,
        bias + weight @ chosen.center,
        SHRINKAGES[shrinkage_index],
    )


def _fit_discriminants(
    layout: HeadLayout, counts: Tensor, moments: Tensor, grades: Sequence[int] | None
) -> Iterator[_Discriminant]:
    """Yield the discriminant of each depth from the class `counts`, class sums and Gram matrices."""
    for width in layout.widths:
        rows, columns = torch.triu_indices(width, width)
        sums, triangle, moments = moments.tensor_split([len(counts) * width, len(counts) * width + len(rows)])
        sums, gram = sums.view(-1, width), moments.new_zeros(width, width)
        gram[rows, columns] = gram[columns, rows] = triangle
        center = sums.sum(0) / counts.sum()
        means = torch.where(counts[:, None] > 0, sums / counts[:, None], center)
        variance = (gram.trace() / counts.sum() - center.square().sum()) / width
        eigenvalues, eigenvectors = torch.linalg.eigh((gram - sums.T @ means) / counts.sum())
        eigenvalues, offsets, heads = eigenvalues.clamp(min=_MIN_VARIANCE), means - center, []
        if grades:
            offsets = _regress_on_grades(offsets, counts, counts.new_tensor(grades))
        for shrinkage in SHRINKAGES:
            weight = (
                offsets @ eigenvectors / eigenvalues.lerp(eigenvalues.mean(), shrinkage)
            ) @ eigenvectors.T
            bias = -(weight * (center + offsets / 2)).sum(1)
            heads.append(torch.cat([weight, bias[:, None]], 1))
        yield _Discriminant(center, variance.clamp(min=_MIN_VARIANCE).sqrt(), torch.stack(heads))


def _regress_on_grades(offsets: Tensor, counts: Tensor, grades: Tensor) -> Tensor:
    """Return the least-squares line through the class means' `offsets` from the center, at each grade."""
    centered = grades - counts @ grades / counts.sum()
    return centered.outer((counts * centered) @ offsets / (counts @ centered.square()).clamp(min=1e-12))


def fit_private_head(layout: HeadLayout, sum_statistic: SumStatistic, unit_count: int) -> FittedHead:
    """Return a logistic regression head from noised sums over `unit_count` privacy units.

    The first sums locate the mean of the features within a halving radius (Biswas et al., 2020), since the
    mean would otherwise use up the clipping norm. The others are steps of full-batch gradient descent.
    """
    width = layout.widths[-1]
    center, radius, head = torch.zeros(width), torch.tensor(1.0), torch.zeros(layout.class_count, width + 1)
    iterates = []
    for index, statistic in enumerate(layout.statistics):
        tensors = {"center": center, "radius": radius, "head": head}
        query = HeadQuery(index, statistic, {name: tensors[name] for name in layout.get_shapes(statistic)})
        mean = (sum_statistic(query) / unit_count).float()
        if statistic == "mean":
            center, radius = center + radius * mean, radius / 2
        elif statistic == "radius":
            radius = mean[0].clamp(_MIN_RADIUS, 1)
        else:
            gradient = mean.view(head.shape)
            # The true gradient sums to zero over the classes, so the rest is noise.
            head = head - _PRIVATE_LEARNING_RATE * GRADIENT_CLIPPING_NORM * (gradient - gradient.mean(0))
            iterates.append(head)
    head = torch.stack(iterates[-2:]).mean(0)  # large steps make the iterates alternate
    return FittedHead(len(layout.widths) - 1, center, 1 / radius, head[:, :-1], head[:, -1] * BIAS_FEATURE)
