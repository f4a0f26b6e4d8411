"""A client's private gradient: Poisson sampling of its units, clipping, and its share of the noise."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fedtemper.config.resolved import PrivacyConfig
from fedtemper.data.dataset import Images
from fedtemper.errors import UsageError
from fedtemper.federation.estimator import EstimatorInputs, GradientEstimator
from fedtemper.federation.messages import ClientUpdate, TrainMetrics
from fedtemper.federation.private.clipping import CLIPPING_NORM, add_clipped_gradients
from fedtemper.federation.private.layers import list_layers
from fedtemper.federation.private.whitening import WHITENERS, check_whiteners, whiten_gradient
from fedtemper.federation.trainer import RoundContext, Trainer
from fedtemper.privacy.randomness import Randomness
from fedtemper.seeding import derive_seed
from fedtemper.tensors import Tensors, select_by_prefix

_PASS_SIZE = 64
_ONE_GRADIENT_ONLY = "Under --dp-epsilon, a round can release only one gradient of its Poisson sample."


class PrivateEstimator(GradientEstimator):
    """DP-SGD: one clipped and noised gradient of a Poisson sample. Any other use raises `UsageError`.

    Args:
        config: The sampling rate and the noise.
        public_count: The announced image count, by which the gradient is normalized.
        clips_in_batches: Whether the network supports it. Otherwise each image has a pass of its own.
        inputs: The client's round.
    """

    def __init__(
        self, config: PrivacyConfig, public_count: int, clips_in_batches: bool, inputs: EstimatorInputs
    ) -> None:
        super().__init__(inputs)
        self._clips_in_batches = clips_in_batches
        self._config, self._public_count, self._plan = config, public_count, inputs.plan
        seed = derive_seed(self.trainer.config.seed, "private", self._plan.client, self._plan.round)
        self._randomness = (
            Randomness.from_seed(seed) if config.is_seeded else Randomness.from_system_entropy()
        )
        self._randomness.reseed(self.context.generator)
        self._sample: Tensor | None = None
        self._is_spent = False

    @property
    def metrics(self) -> TrainMetrics:
        """Only public values: the expected image count, and no loss."""
        return TrainMetrics(images=max(1, self._plan.images))

    def sample_slice(self, start: int, count: int) -> Tensor:
        """Return the round's Poisson sample, which depends on neither `start` nor `count`."""
        if self._sample is None:
            self._sample = sample_units(self.context.images, self._config.sampling_rate, self._randomness)
        return self._sample

    def compute_gradient(self, batch: Tensor) -> Tensor:
        """Return the noised mean of the clipped gradients of `batch`, which must be the Poisson sample."""
        if self._is_spent or batch is not self._sample:
            raise UsageError(_ONE_GRADIENT_ONLY)
        self._is_spent, trainer = True, self.trainer
        with torch.random.fork_rng([]) if trainer.profile.draws_random_numbers else nullcontext():
            if trainer.profile.draws_random_numbers:
                self._randomness.reseed(_get_global_generator(trainer.device))
            whiteners = select_by_prefix(WHITENERS, self._broadcast)
            total = compute_clipped_sum(trainer, self.context, batch, whiteners, self._clips_in_batches)
        deviation = compute_client_noise_std(self._config, self._plan.group)
        noised = total.cpu().double() + deviation * self._randomness.sample_normal(len(total))
        return (noised / (self._config.sampling_rate * self._public_count)).float().to(trainer.device)

    def run_steps(self, batches: list[Tensor], step: Callable[[Tensor], None]) -> None:
        raise UsageError(_ONE_GRADIENT_ONLY)

    def probe_attack(self, image_count: int) -> TrainMetrics:
        raise UsageError(_ONE_GRADIENT_ONLY)

    def compute_buffer_changes(self) -> Tensors:
        """Return zeros, since buffers get no noise."""
        return {name: torch.zeros_like(change) for name, change in super().compute_buffer_changes().items()}


def add_missing_noise(
    reply: ClientUpdate, image_count: int, config: PrivacyConfig, planned: int, group: int
) -> ClientUpdate:
    """Return `reply` with the extra noise that a sum over `group` instead of `planned` clients needs."""
    missing = math.sqrt(
        max(0, compute_client_noise_std(config, group) ** 2 - compute_client_noise_std(config, planned) ** 2)
    )
    if not missing:
        return reply
    gradient = reply.update["parameters"]
    noise = (
        missing
        * Randomness.from_system_entropy().sample_normal(len(gradient))
        / (config.sampling_rate * image_count)
    )
    return replace(reply, update=reply.update | {"parameters": (gradient.cpu().double() + noise).float()})


def compute_client_noise_std(config: PrivacyConfig, group: int) -> float:
    """Return the noise deviation of each of `group` clients, which suffices even if one of them colludes."""
    return (
        CLIPPING_NORM * config.noise_multiplier / math.sqrt(max(1, group - 1) if config.shares_noise else 1)
    )


def sample_units(images: Images, rate: float, randomness: Randomness) -> Tensor:
    """Poisson-sample images at `rate`. If patients are known, sample patients and take one image of each."""
    if images.patients is None:
        return (randomness.sample_uniform(len(images)) < rate).nonzero()[:, 0]
    sizes = images.patients.unique(return_counts=True)[1]
    indices = sizes.cumsum(0) - sizes + (randomness.sample_uniform(len(sizes)) * sizes).long()
    return images.patients.argsort(stable=True)[indices][randomness.sample_uniform(len(sizes)) < rate]


def compute_clipped_sum(
    trainer: Trainer, context: RoundContext, rows: Tensor, whiteners: Tensors, in_batches: bool = True
) -> Tensor:
    """Return the sum of the clipped adversarial gradients of the images at `rows`.

    Without `in_batches`, no pass holds two images, so none can affect another in any network.
    """
    # A client's class counts would let one image change the loss of all the others.
    context = replace(context, class_counts=torch.ones_like(context.class_counts))
    total, layers = torch.zeros_like(trainer.flat.parameters), list_layers(trainer.flat)
    check_whiteners(layers, whiteners)
    size = (
        min(_PASS_SIZE, trainer.pass_size) if trainer.device.type == "cpu" else max(1, trainer.pass_size // 8)
    )
    for chunk in rows.split((trainer.compiled_size or size) if in_batches else 1) if len(rows) else ():
        batch = trainer.load_batch(context, chunk)
        compute_loss = partial(trainer.compute_summed_loss, batch, trainer.attack(batch, context.threat))
        if in_batches:
            add_clipped_gradients(total, layers, compute_loss, whiteners)
            continue
        gradient = trainer.flat.gradient.zero_()
        compute_loss().backward()
        whiten_gradient(gradient, layers, whiteners)
        if (norm := gradient.double().norm()).isfinite():
            total.add_(gradient, alpha=float(CLIPPING_NORM / norm.clamp(min=CLIPPING_NORM)))
    return total


def _get_global_generator(device: torch.device) -> torch.Generator:
    return (
        torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index or 0]
    )
