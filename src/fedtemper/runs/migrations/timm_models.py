"""Up to format 3, a run stored only the name of its timm model, which ran at its native input size."""

from fedtemper.config.backbone import BackboneConfig, is_timm_name
from fedtemper.models.timm_models import load_timm_model
from fedtemper.runs.directory import Run


def load_backbone_config(run: Run) -> BackboneConfig | None:
    """Return the description of the timm model of `run`, or None for any other model."""
    if run.backbone or not is_timm_name(name := run.settings.model):
        return run.backbone
    return load_timm_model(name, run.format, None, keeps_native_size=True)[0]
