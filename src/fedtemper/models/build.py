"""Builds a network from a name, a factory or a module."""

import copy
import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedtemper.config.backbone import BackboneConfig
from fedtemper.config.image_format import ImageFormat
from fedtemper.config.recipes import MODELS
from fedtemper.config.resolve import import_object
from fedtemper.config.types import OBJECT
from fedtemper.errors import UsageError
from fedtemper.models.backbone import BackboneClassifier
from fedtemper.models.timm_models import TimmModel
from fedtemper.seeding import seed_global_rng
from fedtemper.storage import compute_digest

ModelObject = nn.Module | Callable[..., nn.Module] | str  # or its name
INITIAL_WEIGHTS = "initial weights"


def build_network(
    model: ModelObject | BackboneConfig, image_format: ImageFormat, num_classes: int, seed: int
) -> nn.Module:
    """Build a network. A given module is copied, so the caller's stays as it was.

    Args:
        model: A built-in name, `package.module:factory`, a factory, a module, or a timm model's description.
        image_format: What it will see.
        num_classes: How many logits it should give.
        seed: Of its initial weights.
    """
    if model == OBJECT:
        raise UsageError("This run's model was a Python object. Pass it again as model=.")
    with seed_global_rng(seed, INITIAL_WEIGHTS):
        if isinstance(model, BackboneConfig):
            return (BackboneClassifier if model.finetune else TimmModel)(model, num_classes)
        source = import_object(MODELS.get(model, model)) if isinstance(model, str) else model
        network = (
            copy_to_cpu(source)
            if isinstance(source, nn.Module)
            else _call_factory(source, image_format, num_classes)
        )
        if any(map(nn.parameter.is_lazy, network.parameters())):
            with torch.no_grad():
                network.eval()(torch.zeros(2, *image_format.shape))
    return network


def compute_weights_digest(network: nn.Module) -> str:
    """Return a hash of the structure and all weights of `network`."""
    return compute_digest(
        repr(network), [_hash_tensor(t) for t in network.state_dict().values() if isinstance(t, Tensor)]
    )


def compute_model_digest(network: nn.Module, channels_last: bool) -> str:
    """Return a hash of the architecture, frozen weights and memory format, but not of the
    trainable weights.
    """
    parameters = [
        (name, tuple(p.shape), p.requires_grad or _hash_tensor(p)) for name, p in network.named_parameters()
    ]
    return compute_digest(parameters, [type(module).__name__ for module in network.modules()], channels_last)


def _hash_tensor(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.detach().cpu().double().numpy().tobytes()).hexdigest()


def copy_to_cpu(module: nn.Module) -> nn.Module:
    """Return a float32 deep copy of `module` on the CPU."""
    module = getattr(module, "_orig_mod", module)  # inside torch.compile's wrapper
    try:
        return copy.deepcopy(module).to("cpu", torch.float32)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"The model cannot be copied ({error}). Pass a freshly built one.") from None


def _call_factory(factory: Any, image_format: ImageFormat, num_classes: int) -> nn.Module:
    """Call `factory` with those of the supported keyword arguments that its signature names."""
    offered = {
        "shape": image_format.shape,
        **dict.fromkeys(("classes", "num_classes"), num_classes),
        **dict.fromkeys(("channels", "in_channels"), image_format.channels),
    }
    try:
        signature = inspect.signature(factory)
        arguments = signature.bind(**{key: offered[key] for key in signature.parameters if key in offered})
    except TypeError as error:
        raise UsageError(
            f"A model is an nn.Module, or a function that takes any of {', '.join(offered)} ({error})."
        ) from None
    network = factory(*arguments.args, **arguments.kwargs)
    if not isinstance(network, nn.Module):
        raise UsageError(f"The model factory returned {type(network).__name__}; return an nn.Module.")
    return network.to("cpu", torch.float32)
