"""Updates as 32-bit integers, on a scale for each layer that is wide enough for their sum.

Everything that a client encodes is linear in its update, so the sum of the encodings shows nothing beyond the
sum of the updates. The scale comes from a count sketch (Charikar et al., 2002), which estimates the norm of
that sum. A client's own values may wrap around, as long as their sum does not.
"""

import math
from dataclasses import astuple, dataclass, fields, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fedtemper.federation.messages import ClientUpdate, TrainMetrics
from fedtemper.federation.private.whitening import WHITENERS
from fedtemper.privacy.summand import NO_WORDS, Summand
from fedtemper.seeding import create_generator
from fedtemper.tensors import Tensors

Exponents = list[int]  # for each layer, the power of two that one unit stands for
FINEST_EXPONENT, COARSEST_EXPONENT = -120, 60
_MAGNITUDE_BITS = 29  # of 31, since the norm is only an estimate
_HEADROOM_BITS = 3  # for the next round's update to grow into
_MAX_UNUSED_BITS = 7
_SKETCH_SIZE = 8
_METRIC_COUNT = len(fields(TrainMetrics))


@dataclass(frozen=True)
class AggregateStatistics:
    """The statistics that accompany the updates, summed over the clients that trained on any images."""

    contributors: int
    weight: float
    metrics: TrainMetrics
    sketches: Tensor  # of the summed update, with a row for each layer

    @property
    def norms(self) -> list[float]:
        """Estimates of the L2 norm of each layer of the summed update."""
        return self.sketches.norm(dim=1).tolist()

    def is_in_range(self, exponents: Exponents) -> bool:
        """Return whether `exponents` neither overflow for these norms nor lose precision."""
        return all(
            not norm or 0 <= exponent - _get_finest_exponent(norm) <= _MAX_UNUSED_BITS
            for norm, exponent in zip(self.norms, exponents, strict=True)
        )

    def choose_exponents(self, *, coarsest: bool = False) -> Exponents:
        """Return exponents that suit the norms, with the usual headroom or else the most that is in range."""
        headroom = _MAX_UNUSED_BITS if coarsest else _HEADROOM_BITS
        return [min(COARSEST_EXPONENT, _get_finest_exponent(norm) + headroom) for norm in self.norms]


@dataclass(frozen=True)
class FixedPointEncoding:
    """Encodes client updates as summands, and decodes their sum.

    Attributes:
        like: Tensors with the names, shapes and device of an update's.
        parameter_sizes: Of the layers in the vector of parameters.
    """

    like: Tensors
    parameter_sizes: list[int]

    @property
    def layer_sizes(self) -> list[int]:
        """The size of each layer. A tensor with the shape of the parameter vector is split like it."""
        sizes = []
        for name in sorted(self.like):
            is_vector = self.like[name].shape == self.like["parameters"].shape
            sizes += self.parameter_sizes if is_vector else [self.like[name].numel()]
        return sizes

    def get_summand_lengths(self, exponents: Exponents | None) -> tuple[int, int]:
        """Return the word count and the number count of a summand for `exponents`."""
        word_count = 0 if exponents is None else sum(self.layer_sizes)
        return word_count, 2 + _METRIC_COUNT + _SKETCH_SIZE * len(self.layer_sizes)

    def encode(self, reply: ClientUpdate, weight: float, exponents: Exponents | None) -> Summand:
        """Encode `weight` times `reply`, or only its statistics without `exponents`.

        Raise FloatingPointError if not finite.
        """
        metrics = reply.metrics
        weight = weight if metrics.images else 0
        # Weighted like the update: two sums that weight the clients differently could be solved for one.
        metrics = replace(metrics, loss=weight * metrics.loss / max(1, metrics.images))
        vector = torch.cat([reply.update[name].flatten() for name in sorted(self.like)]).cpu().mul_(weight)
        numbers = [weight > 0, weight, *astuple(metrics), *self._sketch(vector).flatten().tolist()]
        if exponents is None:
            return Summand.from_numbers(numbers, NO_WORDS)
        for layer, exponent in zip(vector.split(self.layer_sizes), exponents, strict=True):
            layer.mul_(math.ldexp(1, -exponent))
        # Clamping changes nothing modulo 2 ** 32, since a float32 that large is a multiple of it.
        words = vector.clamp_(-(2.0**62), 2.0**62).round_().long().int()
        return Summand.from_numbers(numbers, words.numpy().view(np.uint32))

    def decode_statistics(self, total: Summand, summand_count: int) -> AggregateStatistics:
        contributors, weight, *numbers = total.decode_numbers(summand_count)
        image_count, weighted_loss, *probe_counts = numbers[:_METRIC_COUNT]
        loss = weighted_loss / weight * image_count if weight else 0
        metrics = TrainMetrics(round(image_count), loss, *map(round, probe_counts))
        sketches = torch.tensor(numbers[_METRIC_COUNT:], dtype=torch.float64).view(-1, _SKETCH_SIZE)
        return AggregateStatistics(round(contributors), weight, metrics, sketches)

    def decode(self, total: Summand, statistics: AggregateStatistics, exponents: Exponents) -> Tensors | None:
        """Return the summed update, or None if it differs from its sketch because it wrapped around."""
        vector = torch.from_numpy(total.words.view(np.int32)).float()
        units = torch.tensor(exponents, dtype=torch.float64).exp2()[:, None]
        if (self._sketch(vector) - statistics.sketches / units).abs().max() > 2**31:
            return None
        for layer, exponent in zip(vector.split(self.layer_sizes), exponents, strict=True):
            layer.mul_(math.ldexp(1, exponent))
        names = sorted(self.like)
        chunks = vector.split([self.like[name].numel() for name in names])
        return {
            name: part.view(self.like[name].shape).to(self.like[name].device)
            for name, part in zip(names, chunks, strict=True)
        }

    def _sketch(self, vector: Tensor) -> Tensor:
        """Return `_SKETCH_SIZE` sums with random signs for each layer of `vector`."""
        layers = (vector * _get_signs(len(vector))).split(self.layer_sizes)
        sketches = torch.zeros(len(layers), _SKETCH_SIZE)
        for sketch, layer in zip(sketches, layers, strict=True):
            remainder = len(layer) % _SKETCH_SIZE
            sketch[:remainder] = layer[:remainder]
            sketch += layer[remainder:].view(-1, _SKETCH_SIZE).sum(0)
        return sketches


def select_update_tensors(broadcast: Tensors, round_number: int) -> Tensors:
    """Return the tensors of `broadcast` that an update has. In round 0, that is only the parameters."""
    names = broadcast if round_number else ["parameters"]
    return {name: broadcast[name] for name in names if not name.startswith(f"{WHITENERS}/")}


@lru_cache(maxsize=1)
def _get_signs(count: int) -> Tensor:
    return torch.randint(2, (count,), generator=create_generator("sketch"), dtype=torch.int8).mul_(2).sub_(1)


def _get_finest_exponent(norm: float) -> int:
    return max(FINEST_EXPONENT, math.frexp(norm)[1] - _MAGNITUDE_BITS) if norm else FINEST_EXPONENT
