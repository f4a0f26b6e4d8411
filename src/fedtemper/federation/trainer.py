"""A resident copy of the network, and the gradient of a method's loss on it. This is the hot path."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched

import torch
from torch import Tensor, nn

from fedtemper.attacks.ascent import Model
from fedtemper.attacks.standard import QUICK_PGD
from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.resolved import ClientConfig, RuntimeConfig
from fedtemper.data.augment import augment, to_pixel_shift
from fedtemper.data.dataset import Images, to_pixels
from fedtemper.errors import UsageError
from fedtemper.federation.compilation import choose_compiled_size, compile_function
from fedtemper.federation.cuda_graphs import CudaGraphRunner
from fedtemper.federation.distillation import FeatureDistillation
from fedtemper.federation.messages import RoundPlan, TrainMetrics
from fedtemper.hardware import create_out_of_memory_error
from fedtemper.methods.base import Batch, Method
from fedtemper.models.batch_norm import list_batch_norm_layers
from fedtemper.models.flat import FlatNetwork
from fedtemper.models.fusion import fuse_for_input_gradients, with_gpu_kernels
from fedtemper.models.parameter_partition import copy_network
from fedtemper.models.profile import ModelProfile
from fedtemper.workers import CancelledError

_MAX_STAGED_BYTES = 2**28  # of images that are copied to a GPU at once


@dataclass(frozen=True)
class RoundContext:
    """What stays the same while one client trains on one set in one round."""

    images: Images
    class_counts: Tensor
    threat: ThreatModel
    epsilon: Tensor  # the threat's, on the device
    step_size: Tensor
    steps: int
    generator: torch.Generator


class Trainer:
    """A copy of the network that stays on its device, and trains any client in turn."""

    def __init__(
        self,
        network: nn.Module,
        profile: ModelProfile,
        class_count: int,
        method: Method,
        config: ClientConfig,
        runtime: RuntimeConfig,
        uses_cuda_graphs: bool = False,
    ) -> None:
        self.profile, self.class_count, self.method, self.config = profile, class_count, method, config
        self.device = torch.device(runtime.device)
        self._is_bfloat16 = runtime.precision == "bfloat16"
        self.network = copy_network(network).to(self.device)
        self._distillation = (
            FeatureDistillation(self.network, config.distillation) if config.distillation else None
        )
        self.flat = FlatNetwork(self.network, profile.channels_last)
        self.cancelled = threading.Event()
        self._norms = list_batch_norm_layers(self.network)
        self.pass_size = profile.choose_pass_size(self.device)
        self._has_built_in_attack = type(method).attack.__module__.startswith("fedtemper.")
        self._uses_cuda_graphs = uses_cuda_graphs
        self._trained: Model = self.network
        self._attacked: Model = self.network
        # A user's attack may want more than the first gradient of the images.
        self._is_compiled = runtime.compile
        if runtime.compile:
            self._compiled_attack = compile_function(self._run_attack, self.device)
            self._compiled_loss = compile_function(self._compute_loss, self.device)
        elif self._has_built_in_attack and self._is_bfloat16 and self.device.type == "cpu":
            self._attacked = fuse_for_input_gradients(self.network)
        elif uses_cuda_graphs and self._is_bfloat16:
            self._trained = with_gpu_kernels(self.network, self.device, trains=True)
            self._attacked = with_gpu_kernels(self.network, self.device, trains=False)

    def compute_logits(self, images: Tensor) -> Tensor:
        return self._run_network(self._trained, images)

    def _run_network(self, network: Model, images: Tensor) -> Tensor:
        if not torch.compiler.is_compiling() and self.cancelled.is_set():
            raise CancelledError
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._is_bfloat16):
            return network(self.profile.to_memory_format(images)).float()

    def create_context(
        self, images: Images, plan: RoundPlan, generator: torch.Generator, class_counts: Tensor | None = None
    ) -> RoundContext:
        """Return the context of one round on `images`. `class_counts` replaces their own."""
        class_counts = images.count_classes(self.class_count) if class_counts is None else class_counts
        counts = class_counts.float().to(self.device) ** (1 - self.config.class_balance)
        epsilon, step_size = torch.tensor([plan.threat.epsilon, plan.step_size], device=self.device)
        return RoundContext(images, counts, plan.threat, epsilon, step_size, plan.attack_steps, generator)

    def take_steps(
        self, step: Callable[[RoundContext, Tensor], None], context: RoundContext, batches: list[Tensor]
    ) -> None:
        """Call `step` on each of `batches`. On a GPU, it may be captured and replayed as a CUDA graph."""
        if not self._uses_cuda_graphs:
            for staged_context, index in self.stage_batches(context, batches):
                step(staged_context, index)
            return

        def run_step(images: Images, index: Tensor) -> None:
            step(replace(context, images=images), index)

        self._graph_runner.run(run_step, context.images, batches, context.generator)

    def stage_batches(
        self, context: RoundContext, batches: list[Tensor]
    ) -> Iterator[tuple[RoundContext, Tensor]]:
        """Yield each of `batches` as a context and an index whose images and labels are on the device.

        Many batches are copied to a GPU at once, so that a step never synchronizes with the host.
        """
        largest_bytes = max(map(len, batches)) * context.images.store[0].nbytes
        if self.device.type == "cpu" or largest_bytes > _MAX_STAGED_BYTES:
            yield from ((context, index) for index in batches)
            return
        for chunk in batched(batches, _MAX_STAGED_BYTES // largest_bytes):
            images = context.images.take(torch.cat(chunk)).copy_to(self.device)
            staged_context = replace(context, images=images)
            yield from ((staged_context, index) for index in images.rows.split(list(map(len, chunk))))

    @cached_property
    def _graph_runner(self) -> CudaGraphRunner:
        return CudaGraphRunner(self.device)

    def compute_gradient(self, context: RoundContext, index: Tensor) -> Tensor:
        """Put the gradient of the mean loss in `flat.gradient`, and return the summed loss."""
        while True:
            self.flat.gradient.zero_()
            try:
                return self._accumulate(context, index)
            except torch.OutOfMemoryError:
                if self.pass_size == 1:
                    raise create_out_of_memory_error() from None
                self.pass_size = max(1, min(self.pass_size, len(index)) // 2)

    def _accumulate(self, context: RoundContext, index: Tensor) -> Tensor:
        scale = 1 / len(index)
        total = torch.zeros((), device=self.device)
        for chunk in self._split_into_passes(index):
            batch = self.load_batch(context, chunk)
            adversarial = self.attack(batch, context.threat)
            self.start_training(len(chunk))
            compute_loss = self._compiled_loss if len(chunk) == self.compiled_size else self._compute_loss
            loss = compute_loss(batch, adversarial)
            (loss * scale).backward()
            total += loss.detach()
        return total

    @property
    def _max_pass_size(self) -> int:
        needs_whole_batches = self.config.batch_norm == "batch"
        return max(self.config.batch_size + 1, self.pass_size) if needs_whole_batches else self.pass_size

    @property
    def compiled_size(self) -> int | None:
        """The image count of a compiled pass, or None without `compile`. Other passes run eagerly."""
        return (
            choose_compiled_size(self.config.batch_size, self._max_pass_size) if self._is_compiled else None
        )

    def _split_into_passes(self, index: Tensor) -> Sequence[Tensor]:
        fits_one_pass = len(index) <= min(self._max_pass_size, self.config.batch_size + 1)
        if self.compiled_size and not fits_one_pass:
            return index.split(self.compiled_size)
        return index.tensor_split(-(-len(index) // self._max_pass_size))

    def compute_summed_loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        """Return the summed training loss. It runs eagerly, so hooks on the network are called."""
        self.start_training(len(batch.images))
        return self._compute_loss(batch, adversarial)

    def _compute_loss(self, batch: Batch, adversarial: Tensor) -> Tensor:
        if not self._distillation:
            return self.method.loss(self.compute_logits, batch, adversarial).sum()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._is_bfloat16):
            logits, penalty = self._distillation.compute_logits_and_penalty(batch.images, adversarial)

        def reuse_logits(images: Tensor) -> Tensor:
            return logits if images is adversarial else self.compute_logits(images)

        return (self.method.loss(reuse_logits, batch, adversarial) + penalty).sum()

    def _run_attack(self, batch: Batch) -> Tensor:
        return self.method.attack(partial(self._run_network, self._attacked), batch).detach()

    def start_training(self, image_count: int = 1) -> None:
        self.network.train()
        if self.config.batch_norm != "batch" or image_count == 1:  # one image has no variance
            for layer in self._norms:
                layer.eval()

    def add_penalty_gradient(self) -> None:
        weights, gradient = self.flat.parameters, self.flat.gradient
        if self.config.weight_decay:
            gradient.add_(weights, alpha=self.config.weight_decay)
        if self.config.norm_penalty:
            gradient.addcdiv_(weights, weights.norm().clamp(min=1e-12), value=self.config.norm_penalty)

    def probe_attack(self, context: RoundContext, index: Tensor) -> TrainMetrics:
        """Count the errors that the training attack causes on `index`, and those that a
        stronger attack adds.
        """

        def compute_scaled_logits(images: Tensor) -> Tensor:
            return self.method.logit_scale * self.compute_logits(images)

        batch = self.load_batch(context, index)
        with torch.no_grad():
            correct_mask = self.method.task.is_correct(
                self.compute_logits(self.attack(batch, context.threat)), batch.labels
            )
            images, labels = batch.images[correct_mask], batch.labels[correct_mask]
            robust_count = int(
                QUICK_PGD.compute_robust_mask(
                    compute_scaled_logits, images, labels, context.threat, context.generator
                ).sum()
            )
        return TrainMetrics(
            probed=len(index),
            broken_by_training_attack=len(index) - len(images),
            broken_by_any_attack=len(index) - robust_count,
        )

    def load_batch(self, context: RoundContext, index: Tensor) -> Batch:
        """Return the augmented images at `index`, with their labels and noise."""
        stored = context.images.get_stored(index).to(self.device, non_blocking=True)
        if self.config.augment != "none":
            shift = to_pixel_shift(self.config.shift, *stored.shape[1:3])
            flip, reflect = self.config.augment == "shift-flip", self.config.shift_fill == "reflection"
            stored = augment(stored, shift, flip, context.generator, reflect)
        images = to_pixels(stored)
        labels = context.images.labels[index].to(self.device, non_blocking=True)
        is_used = context.steps or type(self.method).draw_noise is not Method.draw_noise
        noise = self.method.draw_noise(images, context.generator) if is_used else images
        return Batch(
            images,
            labels,
            noise,
            context.class_counts,
            context.epsilon,
            context.step_size,
            context.steps,
            context.threat.norm,
        )

    def attack(self, batch: Batch, threat: ThreatModel) -> Tensor:
        """Return the method's adversarial examples for `batch`.

        A custom attack is checked against `threat`.
        """
        self.network.eval()
        is_compiled = len(batch.images) == self.compiled_size
        if is_compiled:
            torch.compiler.cudagraph_mark_step_begin()
        if not batch.steps:
            return batch.images
        attacked = self._compiled_attack(batch) if is_compiled else self._run_attack(batch)
        # NaN is left to be reported as divergence.
        if self._has_built_in_attack or attacked.isnan().any():
            return attacked
        if not threat.is_within(batch.images, attacked).all():
            raise UsageError(
                f"The attack of {type(self.method).__name__} leaves the {threat.norm} ball of radius "
                f"{threat.epsilon:g}, or [0, 1]. Give `ascend` batch.epsilon and batch.norm."
            )
        return attacked
