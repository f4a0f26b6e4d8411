"""Defaults and constraints of the settings for a pretrained backbone."""

from fedtemper.config.backbone import is_timm_name
from fedtemper.config.recipes import (
    ADVERSARIAL_FINETUNING,
    FINETUNING,
    PRIVATE_PROBE,
    PROBE_RECIPE,
    SMALL_RADIUS_FINETUNING,
    TIMM_MODEL,
    Defaults,
)
from fedtemper.config.settings import Settings
from fedtemper.errors import UsageError, format_list, to_cli_flag

_BACKBONE_SETTINGS = ("finetune", "weights", "depth")
_MIN_PRIVATE_PROBE_ROUNDS = 4
_SMALL_RADIUS = 2 / 255  # up to which training skips the costly check for catastrophic overfitting


def needs_backbone(settings: Settings) -> bool:
    return settings.recipe == PROBE_RECIPE or any(getattr(settings, name) for name in _BACKBONE_SETTINGS)


def can_fit_head(settings: Settings) -> bool:
    """Return whether a run starts with the closed-form head.

    Its statistics would bypass a robust rule and any simulated poisoner, and DP-SGD's accounting omits them.
    """
    is_protected = settings.dp_epsilon or settings.combine != "mean" or settings.poisoners
    return settings.finetune == "none" or not (is_protected or settings.init)


def get_backbone_defaults(settings: Settings) -> Defaults:
    """Return the defaults that follow from a timm model in `settings`, and nothing for any other."""
    if not is_timm_name(settings.model):
        return {}
    if settings.recipe == PROBE_RECIPE:
        return TIMM_MODEL | (PRIVATE_PROBE if settings.dp_epsilon else {})
    if settings.pretrained is False or (settings.init and not settings.finetune):
        return TIMM_MODEL
    defaults = TIMM_MODEL | {"finetune": "full"}
    if settings.recipe != "temper":
        return defaults
    defaults |= FINETUNING
    if has_adversary(settings) and not settings.dp_epsilon:
        defaults |= ADVERSARIAL_FINETUNING
        if settings.finetune != "head" and not settings.init:
            defaults["distillation"] = 1
        if settings.norm == "linf" and settings.epsilon <= _SMALL_RADIUS:
            defaults |= SMALL_RADIUS_FINETUNING
    return defaults


def has_adversary(settings: Settings) -> bool:
    return bool(settings.epsilon and settings.attack_steps) and settings.method not in ("plain", "smoothing")


def validate_backbone_settings(settings: Settings) -> None:
    """Raise `UsageError` for settings that do not fit the backbone or the recipe `probe`."""
    if flags := [to_cli_flag(name) for name in _BACKBONE_SETTINGS if getattr(settings, name)]:
        subject = "--recipe probe" if settings.recipe == PROBE_RECIPE else format_list(flags)
        if not is_timm_name(settings.model):
            raise UsageError(f"{subject} is for timm models. Give --model timm:NAME, or leave --model out.")
        if settings.pretrained is False:
            raise UsageError(f"{subject} is for pretrained weights. Leave --no-pretrained out.")
    if settings.weights and not settings.weights.endswith(".safetensors"):
        raise UsageError(
            f"--weights {settings.weights} should be a .safetensors file. A pickle can run code."
        )
    if settings.init and (settings.weights or settings.depth or settings.distillation):
        raise UsageError("--init keeps that run's backbone. Leave --weights, --depth and --distillation out.")
    if settings.distillation and settings.finetune not in ("lora", "full"):
        raise UsageError("--distillation needs --finetune lora or full.")
    if settings.recipe == PROBE_RECIPE:
        _validate_probe_settings(settings)
    if (settings.finetune == "none") != (settings.recipe == PROBE_RECIPE):
        raise UsageError(
            "Only --recipe probe trains no weights. Use it without --finetune, or use --finetune head, lora "
            "or full with another recipe."
        )
    allowed_batch_norms = (None, "frozen", "batch") if settings.finetune == "full" else (None, "frozen")
    if settings.finetune and settings.batch_norm not in allowed_batch_norms:
        raise UsageError(
            f"--batch-norm {settings.batch_norm} would change the pretrained backbone under --finetune "
            f"{settings.finetune}. Use --batch-norm frozen."
        )


def _validate_probe_settings(settings: Settings) -> None:
    if settings.dp_epsilon and settings.task == "ordinal":
        raise UsageError(
            "A private probe does not use the order of grades. Leave --task out, or use --finetune."
        )
    if settings.dp_epsilon and settings.rounds < _MIN_PRIVATE_PROBE_ROUNDS:
        raise UsageError(f"A private probe needs --rounds {_MIN_PRIVATE_PROBE_ROUNDS} or more.")
    conflicts = {
        "--rounds": settings.rounds != 1 and not settings.dp_epsilon,
        "--method": settings.method != "plain",
        "--aggregator": settings.aggregator != "gradient",
        "--combine": settings.combine != "mean",
        "--poisoners": settings.poisoners,
        "--participation": settings.participation < 1,
        "--synthesis": settings.synthesis != "none",
        "--init": settings.init,
    }
    if flags := [flag for flag, is_set in conflicts.items() if is_set]:
        raise UsageError(
            f"--recipe probe fits its head from sums over all images, so {format_list(flags)} cannot apply. "
            "Leave that out, or use --finetune head with another recipe."
        )
