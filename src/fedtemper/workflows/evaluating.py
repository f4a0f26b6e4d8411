"""Evaluating a finished run, or any torch module, on any data."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.arguments import UserCode
from fedtemper.config.image_format import ImageFormat
from fedtemper.config.resolve import get_default_epsilon, validate_settings
from fedtemper.config.settings import DataSettings, EvaluationSettings
from fedtemper.config.types import OBJECT, SITES
from fedtemper.data.assemble import make_splits
from fedtemper.data.dataset import Dataset, Images
from fedtemper.data.fingerprints import TrainingFingerprints
from fedtemper.data.loading import load_dataset, read_and_match
from fedtemper.data.partition import partition_dataset
from fedtemper.errors import UsageError
from fedtemper.evaluation.clinical import DecisionContext
from fedtemper.evaluation.evaluate import Evaluation, EvaluationSet, EvaluationSpec, evaluate
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.evaluation.positive_class import resolve_positive_class
from fedtemper.evaluation.result import EvaluationResult
from fedtemper.hardware import configure_kernels, resolve_device
from fedtemper.models.build import compute_weights_digest, copy_to_cpu
from fedtemper.models.classifier import Classifier
from fedtemper.models.profile import count_outputs, profile_model, verify_profile
from fedtemper.progress import Progress
from fedtemper.runs.directory import Run
from fedtemper.runs.predictions import write_predictions
from fedtemper.runs.provenance import load_fingerprints, load_recorded_data, with_validation
from fedtemper.runs.saved_model import load_classifier
from fedtemper.storage import compute_digest, exists, get_cache_directory, write_json
from fedtemper.workflows.auto_settings import resolve_partition_config
from fedtemper.workflows.experiment import load_custom_attacks
from fedtemper.workflows.held_out import (
    get_split_images,
    get_test_set_by_client,
    select_unseen_images,
    with_logit_labels,
)

_UNCHECKED = (
    "This run's directory has no record of its training images, so any that are among these inflate the "
    "figures. At a site that took part, evaluate the site's own directory."
)


def evaluate_run(
    run: Run, overrides: dict[str, Any], data: Any, code: UserCode, progress: Progress
) -> EvaluationResult:
    """Evaluate the model of `run` on its test split or on other data, and store the result in the run."""
    trained = run.settings
    requested = validate_settings(EvaluationSettings, overrides)
    classifier = load_classifier(run, code.model, requested.operating_point, requested.positive_class)
    is_run_path = overrides.get("data", trained.data) == trained.data or trained.data == SITES
    stored_reading = (
        trained.model_dump(include=DataSettings.model_fields.keys() - {"window"}) if is_run_path else {}
    )
    norm = overrides.get("norm", trained.norm)
    epsilon = trained.epsilon if norm == trained.norm else get_default_epsilon(trained.data, norm)
    defaults = {
        "norm": norm,
        "epsilon": epsilon,
        "seed": trained.seed,
        "prevalence": trained.prevalence,
        **stored_reading,
    }
    if trained.positive_label:  # it is part of the task, whatever the data
        defaults["positive_label"] = classifier.classes[1]
    settings = validate_settings(
        EvaluationSettings, defaults | classifier.format.to_size_settings() | overrides
    )
    dataset, is_run_data = read_and_match(
        settings, data, progress, run.expected_format, load_recorded_data(run)
    )
    _validate_bit_depth(run.format, dataset, settings)
    if is_run_data and not exists(run.images_file):  # a site's directory before format 3
        TrainingFingerprints.from_dataset(dataset).save(run.images_file)
    if is_run_data and settings.split == "test":
        result = _evaluate(
            classifier, dataset, _get_run_test_set(run, dataset), settings, code, progress
        ).result
        _save_result(run, result, dataset.format, settings)
        return result

    history = load_fingerprints(run, dataset if is_run_data else None)
    split = overrides.get("split", "test" if dataset.split.has_own_test else "all")
    if split != "all" and not len(dataset.splits[split]) and not is_run_data:
        dataset = make_splits(dataset, settings, history)
    test = select_unseen_images(
        dataset, split, history if split == "validation" else with_validation(history), settings
    )
    result, _, outcome = _evaluate(classifier, dataset, test, settings, code, progress)
    if is_run_data and split == "validation" and classifier.decision:
        result["warnings"]["calibrated-on"] = (
            "These images chose the model's round and threshold, and flatter it."
        )
    _warn_if_unchecked(result, history, dataset, settings)
    if not is_run_data:
        name = "data from Python" if settings.data == OBJECT else Path(settings.data).name
        try:
            result_path = _save_result(
                run, result, dataset.format, settings, (name, dataset.compute_fingerprint(), split)
            )
            write_predictions(
                result_path.with_suffix(".csv"), [outcome], dataset, classifier.classes, result["epsilon"] > 0
            )
        except OSError as error:  # a model from elsewhere may well be read-only
            progress.print_note(f"This result is not kept in {run.path} ({error.strerror}).")
    return result


def evaluate_module(
    module: nn.Module, overrides: dict[str, Any], data: Any, code: UserCode, progress: Progress
) -> EvaluationResult:
    """Evaluate any `module` on the data that `overrides` names."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"Cannot evaluate a {type(module).__name__}. Pass an nn.Module or a run directory.")
    if "data" not in overrides:
        raise UsageError("Say what to evaluate on, with data=.")
    if "operating_point" in overrides:
        raise UsageError("A module has its operating point in it. Give another to load_model.")
    model_format = module.format if isinstance(module, Classifier) else None
    norm = overrides.get("norm", module.norm if isinstance(module, Classifier) else "linf")
    defaults = {
        "norm": norm,
        "epsilon": get_default_epsilon(overrides["data"], norm),
        **(model_format.to_size_settings() if model_format else {}),
    }
    settings = validate_settings(EvaluationSettings, defaults | overrides)
    run = Run(module.run_directory) if isinstance(module, Classifier) and module.run_directory else None
    history = load_fingerprints(run) if run and run.is_started else None
    if settings.split != "validation":
        history = with_validation(history)
    dataset = load_dataset(settings, data, progress, model_format=model_format, history=history)
    if model_format:
        _validate_bit_depth(model_format, dataset, settings)
    test = EvaluationSet.from_dataset(
        dataset, get_split_images(dataset, settings.split), dataset.split.left_out.get(settings.split, 0)
    )
    result = _evaluate(copy_to_cpu(module), dataset, test, settings, code, progress).result
    if run:
        _warn_if_unchecked(result, history, dataset, settings)
    return result


def _warn_if_unchecked(
    result: EvaluationResult, history: TrainingFingerprints | None, dataset: Dataset, settings: DataSettings
) -> None:
    """Add the warning `unchecked` to `result` if `history` may miss training images in `dataset`."""
    if warning := history.describe_limitation(dataset, settings.finds_near_copies) if history else _UNCHECKED:
        result["warnings"]["unchecked"] = warning


def _validate_bit_depth(model_format: ImageFormat, dataset: Dataset, settings: DataSettings) -> None:
    """Raise `UsageError` for high-bit-depth images if the model has no window and none is
    given or declared.
    """
    scale = dataset.format.scale
    if scale and not (model_format.window or settings.window or scale.is_declared or scale.top == 1):
        raise UsageError(
            "These images are deeper than the 8-bit ones that the model knows. Give --window LOW,HIGH."
        )


def _save_result(
    run: Run,
    result: EvaluationResult,
    read_as: ImageFormat,
    settings: EvaluationSettings,
    outside: tuple[str, ...] = (),
) -> Path:
    """Write `result` to the run's evaluations, and return its path.

    `outside` identifies external data, starting with its name.
    """
    is_as_trained = (read_as.shape, read_as.window) == (run.format.shape, run.format.window)
    other_reading = {} if is_as_trained else {"read_as": str(read_as)}
    choices = (settings.operating_point, settings.positive_class, settings.prevalence, settings.subgroups)
    key = compute_digest(
        settings.norm,
        settings.epsilon,
        settings.seed,
        *other_reading.values(),
        *filter(None, choices),
        *outside,
    )
    names = re.sub(r"[^\w-]+", "_", "-".join(settings.attacks))[:100]
    run.evaluations.mkdir(exist_ok=True)
    path = run.evaluations / f"{names}-{settings.samples}-{key[:6]}.json"
    write_json(path, {**result, **other_reading, **({"data": outside[0]} if outside else {})})
    return path


def _get_run_test_set(run: Run, dataset: Dataset) -> EvaluationSet:
    settings = run.settings
    if not len(dataset.test):
        raise UsageError(
            f"{run.path} trained on all of its data. Give other --data, or evaluate a run in its folds/."
        )
    if settings.data == SITES:
        return EvaluationSet.from_dataset(dataset.drop_leaked_images())
    return get_test_set_by_client(
        dataset, partition_dataset(dataset, resolve_partition_config(settings)), settings
    )


def _evaluate(
    model: nn.Module,
    dataset: Dataset,
    test: EvaluationSet,
    settings: EvaluationSettings,
    code: UserCode,
    progress: Progress,
) -> Evaluation:
    """Run the attacks in `settings` on `test`, with a checkpoint from which slow attacks resume."""
    classes = model.classes if isinstance(model, Classifier) else _get_logit_classes(model, dataset)
    test = replace(test, images=with_logit_labels(test.images, dataset.classes, classes))
    assert settings.epsilon is not None and settings.norm
    spec = EvaluationSpec(
        classes,
        ThreatModel(settings.epsilon, settings.norm),
        settings.attacks,
        settings.samples,
        settings.seed,
        _get_decision_context(model, classes, settings),
        load_custom_attacks(settings.attacks, code),
    )
    attack_checkpoint = _get_checkpoint_path(model, dataset, test.images, spec)
    # The network's own, as in training: passes of the same size give the same random starts.
    profile = profile_model(
        model.network if isinstance(model, Classifier) else model, dataset.format, len(classes)
    )
    device = resolve_device(settings.device)
    profile = verify_profile(str(device), profile, model, dataset.format)
    with (
        configure_kernels(deterministic=False),
        Evaluator(model, profile, dataset.format, device) as evaluator,
    ):
        evaluation = evaluate(evaluator, test, spec, progress, attack_checkpoint)
    attack_checkpoint.unlink(missing_ok=True)
    return evaluation


def _get_decision_context(
    model: nn.Module, classes: tuple[str, ...], settings: EvaluationSettings
) -> DecisionContext:
    named, decision, grades = settings.positive_class, None, None
    if isinstance(model, Classifier):
        named, decision, grades = named or model.positive_class, model.decision, model.grades
    return DecisionContext(resolve_positive_class(classes, named), settings.prevalence, decision, grades)


def _get_logit_classes(model: nn.Module, dataset: Dataset) -> tuple[str, ...]:
    """Return the class of each logit. Numeric labels index the logits if the data has only some classes."""
    numbers = tuple(map(str, range(count_outputs(model, dataset.format))))
    holds_only_some = len(numbers) > len(dataset.classes) and set(dataset.classes) <= set(numbers)
    return numbers if holds_only_some else dataset.classes


def _get_checkpoint_path(model: nn.Module, dataset: Dataset, images: Images, spec: EvaluationSpec) -> Path:
    key = compute_digest(
        compute_weights_digest(model),
        dataset.format,
        dataset.identities.hashes[images.rows.numpy()].tobytes(),
        images.labels.tolist(),
        spec.threat,
        spec.samples,
        spec.seed,
    )
    return get_cache_directory("attacks") / f"{key}.json"
