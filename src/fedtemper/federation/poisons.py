"""Data poisoning and model poisoning attacks of simulated malicious clients.

A poison of updates takes the malicious clients' true updates and the honest ones, as rows, and returns what
they send.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.data.dataset import Images

Poison = Callable[[Tensor, Tensor], Tensor]
BACKDOOR_TARGET = 0
_BACKDOOR_STRIDE = 2  # every second image


def flip_sign(malicious: Tensor, honest: Tensor) -> Tensor:
    """Return the `malicious` updates times -10."""
    return -10 * malicious


def manipulate_inner_product(malicious: Tensor, honest: Tensor) -> Tensor:
    """Return the negated `honest` mean at the median honest norm (after Xie, Koyejo and Gupta, 2020)."""
    return _scale_to_norm(-honest.mean(0).expand_as(malicious), honest.norm(dim=1).median())


def apply_alie(malicious: Tensor, honest: Tensor) -> Tensor:
    """Return the `honest` mean plus 1.5 standard deviations: ALIE (Baruch, Baruch and Goldberg, 2019)."""
    return (honest.mean(0) + 1.5 * honest.std(0).nan_to_num()).expand_as(malicious)


UPDATE_POISONS: dict[str, Poison] = {
    "sign-flip": flip_sign,
    "ipm": manipulate_inner_product,
    "alie": apply_alie,
}


@dataclass(frozen=True)
class EvasivePoison:
    """Tuned against `robust`: it unlearns the poisoners' own classes, and passes each of the rule's tests.

    Their true update gives an honest response, a slow drift against it does the harm, noise hides how steady
    that is, and every layer is a little shorter than the honest median.

    Attributes:
        sizes: Of the layers in an update.
    """

    sizes: list[int]
    memory: float = 0.8
    strength: float = 3
    noise: float = 0.04
    length_quantile: float = 0.4

    def __call__(
        self, malicious: Tensor, honest: Tensor, drifts: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return the updates to send, and the `drifts` for the next round."""
        true = _scale_to_norm(malicious, 1)
        drifts = true.neg().lerp(drifts, self.memory)
        noise = _scale_to_norm(
            torch.randn(malicious.shape, generator=rng, device=malicious.device), self.noise
        )
        mixed = _scale_to_norm(true + _scale_to_norm(drifts, self.strength), 1) + noise
        layers = [
            _scale_to_norm(layer, others.norm(dim=1).quantile(self.length_quantile))
            for layer, others in zip(mixed.split(self.sizes, 1), honest.split(self.sizes, 1), strict=True)
        ]
        return torch.cat(layers, 1), drifts


def poison_images(poison: str, images: Images, class_count: int) -> Images:
    """Return `images` with flipped labels or a backdoor, or unchanged if `poison` acts on updates."""
    if poison == "label-flip":
        return Images.from_store(images.get_stored(), class_count - 1 - images.labels)
    if poison != "backdoor":
        return images
    stored, labels = images.get_stored(), images.labels.clone()
    stored[::_BACKDOOR_STRIDE] = add_trigger(stored[::_BACKDOOR_STRIDE])
    labels[::_BACKDOOR_STRIDE] = BACKDOOR_TARGET
    return Images.from_store(stored, labels)


def add_trigger(stored: Tensor) -> Tensor:
    """Return `stored` with a white square in the lower right corner (Gu, Dolan-Gavitt and Garg, 2017)."""
    marked, (height, width) = stored.clone(), stored.shape[1:3]
    marked[:, -(height // 4) :, -(width // 4) :] = 255 if stored.dtype == torch.uint8 else 1
    return marked


def _scale_to_norm(rows: Tensor, length: Tensor | float) -> Tensor:
    return rows * length / rows.norm(dim=1, keepdim=True).clamp(min=1e-30)
