"""Checks how a network's per-sample gradients can be computed."""

import torch
from torch import Tensor

from fedtemper.config.image_format import ImageFormat
from fedtemper.errors import UsageError, format_list
from fedtemper.federation.private.clipping import add_clipped_gradients
from fedtemper.federation.private.layers import list_layers
from fedtemper.federation.trainer import Trainer
from fedtemper.models.profile import create_trial_images
from fedtemper.seeding import create_generator, seed_global_rng

_RANDOM_LAYER_NAMES = ("Drop", "Stochastic")  # Dropout, DropPath and StochasticDepth


def raise_if_stateful(trainer: Trainer, image_format: ImageFormat) -> None:
    """Raise `UsageError` if a training pass changes a buffer, which would hold statistics without noise."""
    before = trainer.flat.copy_weights()
    with seed_global_rng("trial"), torch.no_grad():
        trainer.start_training()
        trainer.compute_logits(create_trial_images(image_format).to(trainer.device))
    if changed := [
        name for name, value in trainer.flat.copy_weights().items() if not value.equal(before[name])
    ]:
        raise UsageError(
            f"Under --dp-epsilon, the model may not keep statistics, as it does in {format_list(changed)}."
        )


def supports_batched_clipping(trainer: Trainer, image_format: ImageFormat) -> bool:
    """Return whether per-sample gradients from one pass over a batch equal those of a loop over its images.

    They differ if weights are tied or used outside their layer, or if a layer mixes or reshapes the batch.
    It modifies the weights of `trainer`.
    """
    flat, images = trainer.flat, create_trial_images(image_format).to(trainer.device)
    # Or a layer that starts at zero would hide all before it.
    perturbation = 0.01 * torch.randn(len(flat.parameters), generator=create_generator("trial"))
    flat.parameters += perturbation.to(trainer.device)

    def compute_loss(batch: Tensor) -> Tensor:
        return trainer.network(trainer.profile.to_memory_format(batch)).float().log_softmax(1)[:, 0].sum()

    trainer.start_training()
    for module in trainer.network.modules():
        if any(name in type(module).__name__ for name in _RANDOM_LAYER_NAMES):  # the loop would draw anew
            module.eval()
    batched = torch.zeros_like(flat.parameters)
    with seed_global_rng("trial"), torch.enable_grad():
        try:
            add_clipped_gradients(batched, list_layers(flat), lambda: compute_loss(images), {}, torch.inf)
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError):
            return False
        flat.gradient.zero_()
        for image in images.split(1):
            compute_loss(image).backward()
    tolerance = 1e-4 * flat.gradient.norm()
    return all(
        (item.view(batched) - item.view(flat.gradient)).norm()
        <= 0.02 * item.view(flat.gradient).norm() + tolerance
        for item in flat.slices
    )
