"""Sampling of a client's batches, and their gradients."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.federation.messages import ClientSize, RoundPlan, TrainMetrics
from fedtemper.federation.trainer import RoundContext, Trainer
from fedtemper.seeding import create_generator
from fedtemper.tensors import Tensors, add_key_prefix, select_by_prefix

# A gradient of fewer images is noisy, and can be inverted to show them.
MIN_IMAGE_COUNT = 32


@dataclass(frozen=True)
class EstimatorInputs:
    """One client's round on one set of images.

    Attributes:
        trainer: Holds the weights at which gradients are taken.
        context: The images, and this round's attack.
        rows: How many of those images are real and synthetic. The real ones come first.
        real_image_count: How many real images the client has, even if this set has none of them.
        key: Seeds the order of the images.
        plan: The client's configuration for the round.
        broadcast: What the server sent.
    """

    trainer: Trainer
    context: RoundContext
    rows: ClientSize
    real_image_count: int
    key: tuple[int | str, ...]
    plan: RoundPlan
    broadcast: Tensors


class GradientEstimator:
    """Samples a client's batches, and computes their exact gradients. Nothing else reads its images.

    Counts are in the client's real images. Synthetic ones are added in proportion.
    """

    def __init__(self, inputs: EstimatorInputs) -> None:
        self.trainer, self.context, self.rows = inputs.trainer, inputs.context, inputs.rows
        self.real_image_count, self._broadcast = inputs.real_image_count, inputs.broadcast
        self._key, self._round_number = inputs.key, inputs.plan.round
        self._image_count = 0
        self._loss = torch.zeros((), device=self.trainer.device)

    @property
    def metrics(self) -> TrainMetrics:
        """The totals over all gradients that were computed so far."""
        return TrainMetrics(images=self._image_count, loss=float(self._loss))

    def compute_gradient(self, batch: Tensor) -> Tensor:
        """Return the mean gradient on the rows `batch`, with the weight penalty.

        The next call overwrites it.
        """
        self._image_count += len(batch)
        return self._compute_gradient(*next(self.trainer.stage_batches(self.context, [batch])))

    def run_steps(self, batches: list[Tensor], step: Callable[[Tensor], None]) -> None:
        """Call `step` with the gradient of each of `batches` in turn."""
        self._image_count += sum(map(len, batches))
        self.trainer.take_steps(
            lambda *arguments: step(self._compute_gradient(*arguments)), self.context, batches
        )

    def probe_attack(self, image_count: int) -> TrainMetrics:
        """Compare the training attack with a stronger one, on `image_count` random real images."""
        rng = create_generator(*self._key, self._round_number, "probe")
        order = torch.randperm(self.real_image_count, generator=rng)
        return self.trainer.probe_attack(self.context, order[:image_count])

    def compute_buffer_changes(self) -> Tensors:
        """Return each buffer's change from the broadcast. Averaging changes keeps a constant buffer exact."""
        initial = select_by_prefix("buffers", self._broadcast)
        changes = {
            name: torch.where(value == initial[name], 0, value.float() - initial[name].float())
            for name, value in self.trainer.flat.buffers.items()
        }
        return add_key_prefix("buffers", changes)

    def _compute_gradient(self, context: RoundContext, batch: Tensor) -> Tensor:
        self._loss += self.trainer.compute_gradient(context, batch)
        self.trainer.add_penalty_gradient()
        return self.trainer.flat.gradient

    def sample_slice(self, start: int, count: int) -> Tensor:
        """Return `count` rows from `start` in a permutation that is the same in every round."""
        return self._sample_rows(
            start, min(count, self.real_image_count), create_generator(*self._key, "order")
        )

    def sample_balanced(self, count: int, balance: float) -> Tensor:
        """Sample `count` rows, giving a class of n images a weight of n ** (1 - `balance`).

        An image repeats at most once for each `MIN_IMAGE_COUNT` rows.
        """
        rng = create_generator(*self._key, self._round_number, "order")
        plain = self._sample_rows(0, min(count, self.real_image_count), rng)
        synthetic = plain[plain >= self.rows.real]
        count = len(plain) - len(synthetic)
        labels = self.context.images.labels[: self.rows.real]
        probabilities = (labels.bincount()[labels] ** -balance).repeat(max(1, count // MIN_IMAGE_COUNT))
        return torch.cat([torch.multinomial(probabilities, count, generator=rng) % self.rows.real, synthetic])

    def sample_epochs(self, count: int, batch_size: int) -> list[Tensor]:
        """Return batches of `batch_size` that cover `count` images, reshuffled in each epoch."""
        rng = create_generator(*self._key, self._round_number, "order")
        batches: list[Tensor] = []
        for done in range(0, count, self.real_image_count):
            epoch = list(
                self._sample_rows(0, min(self.real_image_count, count - done), rng).split(batch_size)
            )
            ends_with_a_lone_image = len(epoch) > 1 and len(epoch[-1]) == 1 and batch_size > 1
            if ends_with_a_lone_image:
                epoch[-2:] = [torch.cat(epoch[-2:])]
            batches += epoch
        return batches

    def sample_steps(self, steps: int, batch_size: int) -> list[Tensor]:
        """Return exactly `steps` batches, which continue across epochs.

        They grow where they would otherwise hold too few real images for an update.
        """
        rng = create_generator(*self._key, self._round_number, "order")
        count = steps * min(batch_size, self.rows.total)
        stream = torch.cat(
            [self._sample_rows(0, self.real_image_count, rng) for _ in range(0, count, self.rows.total)]
        )
        real_indices = (stream[: self.rows.total] < self.rows.real).nonzero()[:MIN_IMAGE_COUNT]
        if len(real_indices):
            count = max(count, int(real_indices[-1]) + 1)
        return list(stream[:count].tensor_split(steps))

    def _sample_rows(self, start: int, count: int, rng: torch.Generator) -> Tensor:
        """Return `count` distinct real rows from `start` of a permutation, and that fraction of the synthetic
        rows.
        """
        drawn = []
        for offset, size in ((0, self.rows.real), (self.rows.real, self.rows.synthetic)):
            if size:
                taken = max(1, round(count * size / self.real_image_count))
                indices = start * size // self.real_image_count + torch.arange(taken)
                drawn.append(offset + torch.randperm(size, generator=rng)[indices % size])
        rows = torch.cat(drawn)
        return rows[torch.randperm(len(rows), generator=rng)]


CreateEstimator = Callable[[EstimatorInputs], GradientEstimator]
