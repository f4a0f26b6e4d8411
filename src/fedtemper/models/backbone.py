"""A pretrained backbone with a linear head."""

import inspect
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedtemper.config.backbone import BackboneConfig
from fedtemper.models.adapters import add_lora_adapters, freeze_network, is_adapter_name
from fedtemper.models.parameter_partition import ParameterPartition
from fedtemper.models.timm_models import InputTransform, create_timm_model, has_stages
from fedtemper.tensors import Tensors


class BackboneClassifier(InputTransform):
    """Computes `head((features - center) * scale)`, where features are unit vectors from the backbone.

    Until `config.depth` is set, the backbone is frozen, and serves only to extract features.
    """

    center: Tensor
    scale: Tensor

    def __init__(self, config: BackboneConfig, num_classes: int) -> None:
        super().__init__(config)
        self.backbone = create_timm_model(config, num_classes=0).eval()
        self.depth = config.depth or config.depths[-1]
        self._has_stages = has_stages(self.backbone)
        self._has_class_token = (
            self._has_stages
            and bool(getattr(self.backbone, "num_prefix_tokens", 0))
            and "return_prefix_tokens" in inspect.signature(self.backbone.forward_intermediates).parameters
        )
        if self._has_stages and self.depth < config.stage_count:
            self.backbone.prune_intermediate_layers([self.depth - 1], prune_head=False)
        self.backbone.to(memory_format=torch.channels_last)  # so that evaluators need no copy in that format
        self._is_frozen = config.finetune != "full" or not config.depth
        if self._is_frozen:
            freeze_network(self.backbone)
        if config.finetune == "lora" and config.depth:
            add_lora_adapters(self.backbone)
        (width,) = self.measure_widths([self.depth])
        self.register_buffer("center", torch.zeros(width))
        self.register_buffer("scale", torch.tensor(width**0.5))
        self.head = nn.Linear(width, num_classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A frozen backbone stays in eval mode, since copies share its statistics."""
        super().train(mode)
        self.backbone.train(mode and not self._is_frozen)
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self.classify_features(self.extract_features(x, [self.depth])[0])

    def classify_features(self, features: Tensor) -> Tensor:
        return self.head((features - self.center) * self.scale)

    def extract_features(self, images: Tensor, depths: Sequence[int]) -> list[Tensor]:
        """Return a unit vector for each image at each of `depths`.

        It is the spatial mean of that stage's output, after a transformer's class token.
        """
        images = self.transform_input(images)
        if not self._has_stages:
            return [F.normalize(self.backbone(images).float())]
        options = {"norm": True, "return_prefix_tokens": True} if self._has_class_token else {}
        outputs = self.backbone.forward_intermediates(
            images,
            indices=[depth - 1 for depth in depths],
            stop_early=True,
            intermediates_only=True,
            **options,
        )
        if self._has_class_token:
            pooled = [torch.cat([tokens[:, 0], maps.mean((2, 3))], 1) for maps, tokens in outputs]
        else:
            pooled = [maps.mean((2, 3)) for maps in outputs]
        return [F.normalize(features.float()) for features in pooled]

    def measure_widths(self, depths: Sequence[int]) -> list[int]:
        """Return the length of the feature vector at each of `depths`."""
        with torch.no_grad():
            image = self.mean.new_zeros(1, len(self.mean), *self.size)
            return [features.shape[1] for features in self.extract_features(image, depths)]

    def load_pretrained(self, weights: Tensors) -> None:
        """Load the backbone's `weights`, of which those past `depth` are skipped."""
        missing = self.backbone.load_state_dict(weights, strict=False).missing_keys
        if names := [name for name in missing if not is_adapter_name(name)]:
            raise RuntimeError(f"The pretrained weights have no {names[0]}.")


def is_pretrained_name(tensor_name: str) -> bool:
    """Return whether a `BackboneClassifier`'s tensor is pretrained, and not of its head or adapters."""
    return tensor_name.startswith("backbone.") and not is_adapter_name(tensor_name)


def get_pretrained_state(network: BackboneClassifier) -> Tensors:
    """Return the tensors of the backbone of `network`, without its adapters."""
    return {
        name: tensor for name, tensor in network.backbone.state_dict().items() if not is_adapter_name(name)
    }


def get_saved_state(network: nn.Module) -> Tensors:
    """Return the tensors of `network` that a model file holds. A frozen backbone has a file of its own."""
    frozen = (
        ParameterPartition.from_network(network).frozen if isinstance(network, BackboneClassifier) else {}
    )
    return {name: tensor for name, tensor in network.state_dict().items() if name not in frozen}
