"""timm architectures: their description, their pretrained weights, and building them without a network."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import ValidationError
from safetensors import SafetensorError
from torch import Tensor, nn

from fedtemper.config.backbone import TIMM_PREFIX, BackboneConfig, Finetune
from fedtemper.config.image_format import ImageFormat
from fedtemper.errors import UsageError
from fedtemper.seeding import seed_global_rng
from fedtemper.tensors import Tensors

MIN_INPUT_SIDE = 64  # ImageNet networks shrink their input 32-fold
_MIN_PRETRAINED_SIDE = 112  # pretrained features degrade quickly below half of the usual 224 pixels


class InputTransform(nn.Module):
    """Resizes and normalizes images inside the network, so that epsilon refers to pixels in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.size = config.input_size
        self.register_buffer("mean", torch.tensor(config.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(config.std).view(-1, 1, 1), persistent=False)

    def transform_input(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        return (images - self.mean) / self.std


class TimmModel(InputTransform):
    """A timm model with its own classifier, all of which is trained."""

    def __init__(self, config: BackboneConfig, num_classes: int) -> None:
        super().__init__(config)
        self.network = create_timm_model(config, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(self.transform_input(x))


def create_timm_model(config: BackboneConfig, num_classes: int) -> Any:
    """Return the architecture of `config` with random weights. Nothing is downloaded."""
    timm = _import_timm()
    if not timm.is_model(config.architecture):
        raise UsageError(f"timm {timm.__version__} has no architecture {config.architecture}. Upgrade timm.")
    model = timm.create_model(config.architecture, **config.arguments | {"num_classes": num_classes})
    _set_input_size(model, config.input_size)
    return model


def load_timm_model(
    name: str,
    image_format: ImageFormat,
    finetune: Finetune | None,
    weights_file: str | None = None,
    *,
    keeps_native_size: bool = False,
) -> tuple[BackboneConfig, Tensors]:
    """Return the description of the model `name` for `image_format`, and its weights without the classifier.

    Args:
        name: `timm:NAME`, where NAME is in timm's registry or starts with `hf-hub:` or `local-dir:`.
        image_format: The format of the stored images.
        finetune: What will be trained. With None, the weights are random and nothing is downloaded.
        weights_file: A safetensors file that replaces the hub's weights.
        keeps_native_size: Whether a model with a fixed input size is left at that size.
    """
    timm = _import_timm()
    if image_format.channels not in (1, 3):
        raise UsageError(f"timm models take grey or colour images, not {image_format.channels} channels.")
    if weights_file and not Path(weights_file).is_file():
        raise UsageError(f"--weights {weights_file} is not a file.")
    try:
        model = _create_named_model(name, finetune is not None, weights_file)
        if weights_file:
            _validate_all_loaded(model, _create_named_model(name, pretrained=False))
    except (RuntimeError, OSError, ValueError, KeyError, SafetensorError) as error:
        remedy = (
            f"--weights {weights_file} must hold the weights of that model."
            if weights_file
            else "Check the name, such as timm:resnet18.a1_in1k. Without access to the hub, give --weights."
        )
        raise UsageError(f"Cannot load {name}: {str(error)[:300].rstrip('. ')}. {remedy}") from None
    min_side = _MIN_PRETRAINED_SIDE if finetune else MIN_INPUT_SIDE
    input_size = _choose_input_size(model, image_format, min_side, keeps_native_size)
    arguments = timm.models.get_model_args(model)
    _set_input_size(model, input_size)
    if not getattr(model, "pretrained_model_args", None):  # the registry's defaults need no record
        arguments = {}
    stage_count = _count_stages(model, input_size) if finetune else 1
    try:
        config = BackboneConfig(
            architecture=model.pretrained_cfg["architecture"],
            arguments=arguments,
            mean=model.pretrained_cfg["mean"],
            std=model.pretrained_cfg["std"],
            input_size=input_size,
            finetune=finetune,
            stage_count=stage_count,
            depths=(stage_count,),
        )
    except ValidationError as error:
        raise UsageError(f"{name} has an unsupported configuration: {error.errors()[0]['msg']}.") from None
    return config, model.state_dict()


def _create_named_model(name: str, pretrained: bool, weights_file: str | None = None) -> Any:
    overlay = {"file": weights_file, "custom_load": False} if weights_file else None
    with seed_global_rng("timm"):
        return (
            _import_timm()
            .create_model(
                name.removeprefix(TIMM_PREFIX), pretrained, pretrained_cfg_overlay=overlay, num_classes=0
            )
            .eval()
        )


def _validate_all_loaded(model: nn.Module, random_model: nn.Module) -> None:
    """Raise ValueError if a matrix of `model` is still random. timm silently skips missing ones."""
    for name, parameter in random_model.named_parameters():
        if parameter.dim() > 1 and parameter.std() > 0 and parameter.equal(model.get_parameter(name)):
            raise ValueError(f"the file has no {name}")


def has_stages(model: nn.Module) -> bool:
    """Return whether `model` can return the outputs of its stages or blocks, and be cut after one."""
    return hasattr(model, "forward_intermediates") and hasattr(model, "prune_intermediate_layers")


def _count_stages(model: Any, input_size: tuple[int, int]) -> int:
    if not has_stages(model):
        return 1
    with torch.no_grad():
        images = torch.zeros(1, len(model.pretrained_cfg["mean"]), *input_size)
        return len(model.forward_intermediates(images, intermediates_only=True))


def _choose_input_size(
    model: Any, image_format: ImageFormat, min_side: int, keeps_native_size: bool
) -> tuple[int, int]:
    """Return the size nearest to that of `image_format` that `model` accepts."""
    native = _import_timm().models.get_model_input_config(model)
    if keeps_native_size and model.pretrained_cfg.get("fixed_input_size"):
        return model.pretrained_cfg["input_size"][1:]
    multiples = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    if native["fixed_input_size"] and not (isinstance(multiples, tuple) and hasattr(model, "set_input_size")):
        return native["input_size"][1:]
    if keeps_native_size or not isinstance(multiples, tuple):
        multiples = (1, 1)
    height, width = (
        multiple * round(max(side, min_side) / multiple)
        for side, multiple in zip(image_format.shape[1:], multiples, strict=True)
    )
    return height, width


def _set_input_size(model: Any, size: tuple[int, int]) -> None:
    """Resample the position embeddings of a model with a fixed input size."""
    native = _import_timm().models.get_model_input_config(model)
    if native["fixed_input_size"] and tuple(native["input_size"][1:]) != size:
        model.set_input_size(img_size=size)


def _import_timm() -> ModuleType:
    try:
        import timm
    except ImportError:
        raise UsageError(
            'timm models need an extra: pip install ".[timm]" in the fedtemper directory.'
        ) from None
    return timm
