"""Validation and profiling of a network on a trial batch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fedtemper.config.image_format import ImageFormat
from fedtemper.errors import UsageError
from fedtemper.hardware import create_out_of_memory_error
from fedtemper.models.parameter_partition import copy_network
from fedtemper.seeding import create_generator, seed_global_rng

_TRIAL_IMAGES = 3
_LARGE_ACTIVATION_COUNT = 2_000_000
# Values that layers put out in one pass. A CPU is fastest while they stay in its caches.
_ACTIVATION_BUDGET = {"cpu": 7_000_000, "cuda": 400_000_000}


@dataclass(frozen=True)
class ModelProfile:
    """Properties of a network, measured on a trial batch."""

    activations: int  # values put out by all layers for one image
    parameters: int
    channels_last: bool  # the faster memory order, which a `.view` after a convolution rules out
    draws_random_numbers: bool  # as Dropout does, from the generator that all threads share
    head: str | None  # name of the module that puts out the logits

    @property
    def is_large(self) -> bool:
        """Whether one image takes so long that even a few are worth dividing among workers."""
        return self.activations > _LARGE_ACTIVATION_COUNT

    def choose_pass_size(self, device: torch.device) -> int:
        """Return the number of images in one forward pass that is fastest on `device`."""
        # A pass also reads every weight, which a heavy network must spread over more images.
        fitting = max(_ACTIVATION_BUDGET[device.type], 4 * self.parameters) // max(1, self.activations)
        return max(16, min(fitting // 16 * 16, 256 if device.type == "cpu" else 4096))

    def to_memory_format(self, tensor: Tensor) -> Tensor:
        """Return `tensor` in the fastest memory format that the network supports."""
        order = torch.channels_last if self.channels_last else torch.contiguous_format
        return tensor.to(memory_format=order)  # type: ignore[call-overload]


def create_trial_images(image_format: ImageFormat) -> Tensor:
    return torch.rand(_TRIAL_IMAGES, *image_format.shape, generator=create_generator("trial"))


def are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 1e-4).all())


def profile_model(original: nn.Module, image_format: ImageFormat, num_classes: int) -> ModelProfile:
    """Check the logits of a copy of `original` on a trial batch, and return its profile."""
    network, images = copy_network(original).cpu().eval(), create_trial_images(image_format)
    outputs: list[tuple[str, nn.Module, Tensor]] = []
    for name, module in network.named_modules():
        if not any(module.children()) and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(
                lambda module, _, output, name=name: outputs.append((name, module, output))  # type: ignore[misc]
            )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        _check_logits(network, images, image_format, num_classes)
        tensors = [entry for entry in outputs if isinstance(entry[2], Tensor)]
        heads = [
            name
            for name, module, out in tensors
            if any(True for _ in module.parameters()) and out.numel() == len(images) * num_classes
        ]
        before = torch.get_rng_state()
        return ModelProfile(
            activations=sum(output.numel() for _, _, output in tensors) // len(images),
            parameters=sum(parameter.numel() for parameter in network.parameters()),
            channels_last=_supports_channels_last(network.train(), images),
            draws_random_numbers=not torch.equal(before, torch.get_rng_state()),
            head=heads[-1] if heads else None,
        )


def count_outputs(network: nn.Module, image_format: ImageFormat) -> int:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        return _compute_logits(network.eval(), create_trial_images(image_format), image_format).shape[-1]


def _compute_logits(network: nn.Module, images: Tensor, image_format: ImageFormat) -> Tensor:
    try:
        logits = network(images)
    except Exception as error:
        raise UsageError(
            f"The model fails on a batch of shape {tuple(images.shape)} ({image_format}): {error}\n"
            "Adapt the model, or set --image-size and --channels to what it expects."
        ) from None
    if not isinstance(logits, Tensor):
        raise UsageError(f"The model returns {type(logits).__name__}. Wrap it to return the logits alone.")
    return logits


def _check_logits(network: nn.Module, images: Tensor, image_format: ImageFormat, num_classes: int) -> None:
    logits = _compute_logits(network, images, image_format)
    if logits.shape != (len(images), num_classes):
        raise UsageError(
            f"The model returns shape {tuple(logits.shape)} for {len(images)} images, and the data has "
            f"{num_classes} classes. Give its last layer {num_classes} outputs."
        )
    if not logits.isfinite().all():
        raise UsageError("The model returns NaN or infinity on pixels in [0, 1]. Check its weights.")


def _supports_channels_last(network: nn.Module, images: Tensor) -> bool:
    try:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        network(images.to(memory_format=torch.channels_last))  # type: ignore[call-overload]
    except RuntimeError:
        network.to(memory_format=torch.contiguous_format)(images)  # type: ignore[call-overload]
        return False
    return True


def verify_profile(
    device: str, profile: ModelProfile, network: nn.Module, image_format: ImageFormat
) -> ModelProfile:
    """Return `profile`, without channels-last if that format gives different gradients on `device`.

    Padded average pooling does, before torch 2.14.
    """
    if device == "cpu" or not profile.channels_last or are_layouts_equivalent(network, image_format, device):
        return profile
    return replace(profile, channels_last=False)


def are_layouts_equivalent(original: nn.Module, image_format: ImageFormat, device: str) -> bool:
    def compute_gradient(order: torch.memory_format) -> Tensor:
        network = copy_network(original).to(device, memory_format=order).eval()  # type: ignore[call-overload]
        images = create_trial_images(image_format).to(device, memory_format=order).requires_grad_()
        with seed_global_rng("trial"), torch.enable_grad():
            logit = network(images)[:, 0].sum()
            return (
                torch.autograd.grad(logit, images, materialize_grads=True)[0]
                if logit.requires_grad
                else images * 0
            )

    plain, fast = map(compute_gradient, (torch.contiguous_format, torch.channels_last))
    return bool((plain - fast).norm() <= 0.02 * plain.norm())


def with_layout(profile: ModelProfile, channels_last: bool) -> ModelProfile:
    """Return `profile` with a run's memory format, which determines the layout of its parameter vector."""
    if channels_last and not profile.channels_last:
        raise UsageError(
            "This run keeps its weights channels-last, and the model does not run that way here. "
            "Use the run's own model code and version of torch."
        )
    return replace(profile, channels_last=channels_last)


def check_trainable(original: nn.Module, image_format: ImageFormat, device: str) -> None:
    """Raise `UsageError` unless `original` returns logits that are differentiable with
    respect to its input.
    """
    network = copy_network(original).to(device).eval()
    images = create_trial_images(image_format).to(device).requires_grad_()
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UsageError("The model has nothing to train. Set requires_grad on some of its parameters.")
    try:
        with seed_global_rng("trial"), torch.enable_grad():
            logits = network(images)
            gradients = (
                torch.autograd.grad(logits.sum(), images, allow_unused=True)
                if logits.requires_grad
                else [None]
            )
    except torch.OutOfMemoryError:
        raise create_out_of_memory_error() from None
    except RuntimeError as error:
        raise UsageError(
            f"The model cannot be differentiated on {device}: {error}\nDo not change its input in place "
            "(write x = x - mean), and keep constant tensors in register_buffer."
        ) from None
    if are_probabilities(logits):
        raise UsageError(
            "The model returns probabilities. Remove its last softmax, so that it returns logits."
        )
    if gradients[0] is None:
        raise UsageError(
            "No gradient reaches the model's input, so it cannot be attacked. Remove detach() and "
            "no_grad() from forward; freeze layers with requires_grad_(False) instead."
        )
