"""The initial network of a new run, with any pretrained weights."""

import math

from torch import nn

from fedtemper.config.backbone import BackboneConfig, is_timm_name
from fedtemper.config.finetuning import can_fit_head, has_adversary
from fedtemper.config.image_format import ImageFormat
from fedtemper.config.settings import Settings
from fedtemper.errors import UsageError
from fedtemper.models.backbone import BackboneClassifier, get_pretrained_state
from fedtemper.models.build import ModelObject, build_network
from fedtemper.models.timm_models import load_timm_model
from fedtemper.runs.directory import Run
from fedtemper.runs.migrations.timm_models import load_backbone_config
from fedtemper.runs.saved_model import restore_network
from fedtemper.tensors import Tensors, compute_tensors_digest

_DEPTH_FRACTIONS, _ADVERSARIAL_DEPTH_FRACTIONS = (1 / 2, 3 / 4, 1), (1 / 3,)
_MIN_BLOCK_COUNT = 8


def create_network(
    settings: Settings,
    model: ModelObject,
    image_format: ImageFormat,
    class_count: int,
    main_run: Run | None = None,
) -> tuple[nn.Module, BackboneConfig | None]:
    """Return the network for `model`, and its description if it is a timm model.

    A fold of `main_run` takes that run's pretrained weights, whose source may have changed or gone.
    """
    if not is_timm_name(model):
        return build_network(model, image_format, class_count, settings.seed), None
    if main_run and (config := load_backbone_config(main_run)):
        if not config.has_closed_form_head:
            return restore_network(main_run, main_run.initial_file, model), config
        config = config.model_copy(update={"depth": None})
        return restore_network(main_run, None, config), config
    config, weights = _inherit_backbone(settings) if settings.init else _load_backbone(settings, image_format)
    network = build_network(config, image_format, class_count, settings.seed)
    if isinstance(network, BackboneClassifier):
        network.load_pretrained(weights)
        digest = compute_tensors_digest(get_pretrained_state(network))
        config = config.model_copy(update={"weights_digest": digest})
    return network, config


def _load_backbone(settings: Settings, image_format: ImageFormat) -> tuple[BackboneConfig, Tensors]:
    config, weights = load_timm_model(settings.model, image_format, settings.finetune, settings.weights)
    if not settings.finetune:
        return config, weights
    if (settings.depth or 0) > config.stage_count:
        raise UsageError(f"--depth should be at most {config.stage_count} for {settings.model}.")
    depths = _list_candidate_depths(settings, config.stage_count)
    start = {"has_closed_form_head": True} if can_fit_head(settings) else {"depth": depths[-1]}
    return config.model_copy(update={"depths": depths, **start}), weights


def _list_candidate_depths(settings: Settings, stage_count: int) -> tuple[int, ...]:
    if settings.depth:
        return (settings.depth,)
    is_attacked = settings.finetune in ("lora", "full") and has_adversary(settings)
    # A convolutional network has only a few stages, and nearly all of its weights in the last ones.
    is_shortened = is_attacked and stage_count >= _MIN_BLOCK_COUNT
    fractions = _ADVERSARIAL_DEPTH_FRACTIONS if is_shortened else _DEPTH_FRACTIONS
    depths = tuple(sorted({math.ceil(fraction * stage_count) for fraction in fractions}))
    return depths[-1:] if settings.dp_epsilon else depths  # choosing would cost part of the budget


def _inherit_backbone(settings: Settings) -> tuple[BackboneConfig, Tensors]:
    """Return the architecture, depth and backbone weights of the `init` run."""
    parent_run = Run.open(str(settings.init), finished=True)
    config = load_backbone_config(parent_run)
    if not config or parent_run.settings.model != settings.model:
        raise UsageError(
            f"--init {parent_run.path} has the model {parent_run.settings.model}. Leave --model out."
        )
    if bool(config.finetune) != bool(settings.finetune):
        raise UsageError(f"--init {parent_run.path} has timm's own classifier. Leave --finetune out.")
    if config.finetune == "lora" and settings.finetune != "lora":
        raise UsageError(f"--init {parent_run.path} has LoRA adapters, which only --finetune lora keeps.")
    parent = restore_network(parent_run, parent_run.model_file, settings.model)
    weights = get_pretrained_state(parent) if isinstance(parent, BackboneClassifier) else {}
    return config.model_copy(update={"finetune": settings.finetune, "has_closed_form_head": False}), weights
