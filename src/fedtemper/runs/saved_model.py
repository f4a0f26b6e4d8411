"""Loads a run's network from its directory."""

from pathlib import Path

from torch import nn

from fedtemper.config.backbone import BackboneConfig, is_timm_name
from fedtemper.config.grades import resolve_grades
from fedtemper.config.resolved import ModelConfig
from fedtemper.errors import UsageError, format_list
from fedtemper.models.backbone import BackboneClassifier, get_saved_state
from fedtemper.models.batch_norm import replace_with_group_norm
from fedtemper.models.build import ModelObject, build_network
from fedtemper.models.classifier import Classifier
from fedtemper.runs.calibration import load_decision
from fedtemper.runs.directory import Run, require_named_code
from fedtemper.runs.migrations.timm_models import load_backbone_config
from fedtemper.storage import create_corruption_error, exists
from fedtemper.tensors import Tensors, compute_tensors_digest, read_tensors


def restore_network(run: Run, weights: Path | None, model: ModelObject | BackboneConfig | None) -> nn.Module:
    """Build the network of `run` with its pretrained backbone, and load the file `weights` into it."""
    require_named_code(run, "model", model)
    settings, info, image_format = run.settings, run.info, run.format
    source = settings.model if model is None else model
    if is_timm_name(source):
        if source != settings.model:
            raise UsageError(f"{run.path} trained the model {settings.model}, and not {source}.")
        source = load_backbone_config(run) or source
    network = build_network(source, image_format, len(info["classes"]), settings.seed)
    if isinstance(network, BackboneClassifier) and isinstance(source, BackboneConfig):
        pretrained_weights = read_tensors(run.backbone_file)[0]
        if compute_tensors_digest(pretrained_weights) != source.weights_digest:
            raise create_corruption_error(run.backbone_file, "it is another run's")
        network.load_pretrained(pretrained_weights)
    if settings.batch_norm == "group":
        replace_with_group_norm(network)
    if weights:
        load_saved_state(network, read_tensors(weights)[0], run)
    return network


def load_saved_state(network: nn.Module, saved: Tensors, run: Run) -> None:
    """Load the tensors `saved`, from a model file of `run`, into `network`."""
    expected = get_saved_state(network)
    shapes = [{(name, value.shape) for name, value in tensors.items()} for tensors in (saved, expected)]
    if different := sorted({name for name, _ in shapes[0] ^ shapes[1]}):
        raise UsageError(
            f"This is not the model that {run.path} trained. They differ in "
            f"{format_list(different, max_count=5)}."
        )
    network.load_state_dict(saved, strict=False)


def load_classifier(
    run: Run,
    model: ModelObject | None = None,
    operating_point: str | None = None,
    positive_class: str | None = None,
) -> Classifier:
    """Return the final model of `run` in eval mode, optionally at another `operating_point`."""
    if not exists(run.model_file):
        raise UsageError(f"{run.path} has no model yet. Finish it with: {run.format_command('resume')}")
    info = run.info
    network = restore_network(run, run.model_file, model)
    config, decision = (
        ModelConfig.from_settings(run.settings),
        load_decision(run, operating_point, positive_class),
    )
    classifier = Classifier(network, config, tuple(info["classes"]), run.format, decision)
    classifier.positive_class = positive_class or run.settings.positive_class
    classifier.grades = resolve_grades(run.settings, classifier.classes)
    classifier.run_directory = str(run.path.absolute())
    return classifier.eval()


def load_initial_weights(
    parent_run: Run, network: nn.Module, classes: tuple[str, ...], head: str | None, logit_scale: float
) -> str:
    """Load the weights of `parent_run` into `network`, except the head if `classes` differ.

    Return a note for the user.
    """
    saved, current = read_tensors(parent_run.model_file)[0], network.state_dict()
    keeps_head = tuple(parent_run.info["classes"]) == classes
    loaded_names = [name for name in current if keeps_head or name.rpartition(".")[0] != head]
    # A backbone already has the parent's frozen tensors, and may have new adapters.
    if isinstance(network, BackboneClassifier):
        loaded_names = [name for name in loaded_names if name in saved]
    mismatched_names = [
        name for name in loaded_names if name not in saved or saved[name].shape != current[name].shape
    ]
    layers = dict(network.named_modules(remove_duplicate=False))
    mismatched_names += [name for name in saved if name.rpartition(".")[0] not in layers]
    if mismatched_names:
        raise UsageError(
            f"--init {parent_run.path} does not fit this model "
            f"({format_list(mismatched_names, max_count=3)}). Use the same --model, --image-size and "
            "--channels as that run."
        )
    for name in loaded_names:
        if name.rpartition(".")[0] == head:  # so that the scaled logits stay what they were
            saved[name] *= (parent_run.settings.logit_scale or 1) / logit_scale
    network.load_state_dict({name: saved[name] for name in loaded_names}, strict=False)
    return f"Started from {parent_run.path.name}" + (
        "." if keeps_head else ", with a new last layer for these classes."
    )
