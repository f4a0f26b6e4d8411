"""Runs a model over many images on all cores, for predictions and attacks."""

import threading
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from fedtemper.attacks.standard import GradientAttack
from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.image_format import ImageFormat
from fedtemper.data.dataset import Images
from fedtemper.hardware import choose_precision, count_available_cores, retry_on_out_of_memory
from fedtemper.models.classifier import Classifier
from fedtemper.models.parameter_partition import copy_network
from fedtemper.models.profile import ModelProfile, are_probabilities, create_trial_images
from fedtemper.progress import Advance
from fedtemper.seeding import create_generator
from fedtemper.tasks import MULTICLASS, Task
from fedtemper.workers import CancelledError, WorkerPool


class EvaluationModel(nn.Module):
    """A float32 copy of the model under test. Probabilities are converted to logits, so that attacks work."""

    def __init__(
        self, model: nn.Module, profile: ModelProfile, gives_probabilities: bool, device: torch.device
    ) -> None:
        super().__init__()
        self.model = copy_network(model).to(device).requires_grad_(False)
        for parameter in self.model.parameters():
            if parameter.dim() == 4:
                parameter.data = profile.to_memory_format(parameter.data)
        self.profile, self.gives_probabilities = profile, gives_probabilities
        self.has_bfloat16 = choose_precision(device) == "bfloat16" and not gives_probabilities
        self.cancelled = threading.Event()
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        if self.cancelled.is_set():
            raise CancelledError
        outputs = self.model(self.profile.to_memory_format(images))
        return outputs.clamp(min=1e-38).log() if self.gives_probabilities else outputs

    def compute_bfloat16_logits(self, images: Tensor) -> Tensor:
        """Return the logits under bfloat16 autocast if the device supports it.

        Use them only for attack gradients.
        """
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.has_bfloat16):
            return self(images).float()


class Evaluator:
    def __init__(
        self, model: nn.Module, profile: ModelProfile, image_format: ImageFormat, device: torch.device
    ) -> None:
        self.device, self.profile, self.pass_size = device, profile, profile.choose_pass_size(device)
        probe, images = (
            EvaluationModel(model, profile, False, device),
            create_trial_images(image_format).to(device),
        )
        with torch.no_grad():
            outputs = probe(images)
            self.gives_probabilities = are_probabilities(outputs)
            self.is_random = not torch.allclose(outputs, probe(images), rtol=1e-4, atol=1e-6)
        cores = count_available_cores()
        count = cores if device.type == "cpu" and not self.is_random else 1
        models = [EvaluationModel(model, profile, self.gives_probabilities, device) for _ in range(count)]
        self.model = models[0]
        self.task: Task = model.task if isinstance(model, Classifier) else MULTICLASS
        self.offset = model.offset.cpu() if isinstance(model, Classifier) else torch.zeros(())
        self._workers = WorkerPool(models, cores // count, cancel=lambda model: model.cancelled.set())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()

    def map_chunks(
        self,
        function: Callable[[EvaluationModel, Tensor, Tensor, int], Tensor],
        images: Images,
        advance: Advance | None = None,
    ) -> Tensor:
        """Concatenate `function(model, pixels, labels, chunk_index)` over chunks of `images`.

        Chunks do not depend on the core count.
        """
        return self.map_indexed(lambda *arguments: function(*arguments[:-1]), images, advance)

    def map_indexed(
        self,
        function: Callable[[EvaluationModel, Tensor, Tensor, int, Tensor], Tensor],
        images: Images,
        advance: Advance | None = None,
    ) -> Tensor:
        """Like `map_chunks`, but `function` also gets the chunk's indices into `images`."""
        is_divided = len(images) >= (2 if self.profile.is_large else 32)
        count = 2 * -(-len(images) // (2 * self.pass_size)) if is_divided else 1
        chunks = list(enumerate(torch.arange(len(images)).tensor_split(count)))

        def run(model: EvaluationModel, job: tuple[int, Tensor]) -> Tensor:
            position, chunk = job

            def run_rows(index: Tensor) -> Tensor:
                pixels, labels = (
                    images.get_pixels(index).to(self.device),
                    images.labels[index].to(self.device),
                )
                return function(model, pixels, labels, position, index).cpu()

            with torch.no_grad():
                return retry_on_out_of_memory(run_rows, chunk)

        results = []
        for result in self._workers.map(run, chunks, cost=lambda _: 1):
            results.append(result)
            if advance:
                advance(len(result))
        return torch.cat(results)

    def compute_logits(self, images: Images) -> Tensor:
        return self.map_chunks(lambda model, pixels, _labels, _number: model(pixels), images)

    def extract_head_inputs(self, images: Images) -> Tensor:
        """Return the input of a `Classifier`'s last layer for each of `images`, or else the logits."""
        if (head := self.profile.head) is None:
            return self.compute_logits(images)

        def extract_chunk(model: EvaluationModel, pixels: Tensor, *_: object) -> Tensor:
            inputs: list[Tensor] = []
            layer = model.model.get_submodule("network").get_submodule(head)
            with layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
                model(pixels)
            return inputs[-1].reshape(len(pixels), -1)

        return self.map_chunks(extract_chunk, images)

    def compute_robust_mask(
        self,
        attack: GradientAttack,
        images: Images,
        candidates: Tensor,
        threat: ThreatModel,
        seed: int,
        advance: Advance | None = None,
        *,
        use_bfloat16: bool = False,
    ) -> Tensor:
        """Return a mask of the `candidates` that stay correct at every iterate of `attack`.

        With `use_bfloat16`, gradients are computed in bfloat16 where that is faster.
        """

        def attack_chunk(model: EvaluationModel, pixels: Tensor, labels: Tensor, index: int) -> Tensor:
            rng = create_generator(seed, "attack", index, device=self.device)
            approximate = model.compute_bfloat16_logits if use_bfloat16 and model.has_bfloat16 else None
            return attack.compute_robust_mask(model, pixels, labels, threat, rng, approximate, self.task)

        use_bfloat16 = use_bfloat16 and not self.is_random  # or a break would have to happen twice to count
        robust_mask = candidates.clone()
        if threat.epsilon and candidates.any():
            robust_mask[candidates] = self.map_chunks(attack_chunk, images.take(candidates), advance)
        return robust_mask
