"""Certifying a run's model on its own test images."""

from typing import Any

from fedtemper.config.arguments import UserCode
from fedtemper.config.settings import CertifySettings
from fedtemper.errors import UsageError
from fedtemper.evaluation.certification import (
    CertificationResult,
    CertificationSpec,
    compute_certified_accuracy,
)
from fedtemper.evaluation.evaluate import sample_stratified
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.evaluation.suites import AttackCheckpoint
from fedtemper.hardware import configure_kernels, resolve_device
from fedtemper.models.build import compute_weights_digest
from fedtemper.models.profile import profile_model
from fedtemper.progress import Progress
from fedtemper.runs.directory import Run
from fedtemper.runs.saved_model import load_classifier
from fedtemper.storage import compute_digest, get_cache_directory, write_json
from fedtemper.workflows.held_out import with_logit_labels
from fedtemper.workflows.setup import load_run_data


def certify_run(
    run: Run, settings: CertifySettings, data: Any, code: UserCode, progress: Progress
) -> CertificationResult:
    """Certify a sample of the test images of `run`, write certified.json, and return the result."""
    if run.settings.method != "smoothing" and not settings.sigma:
        raise UsageError(
            f"{run.path} was not trained under noise, so little can be certified. Train with "
            "--method smoothing, or give a --sigma to try all the same."
        )
    sigma = settings.sigma or run.settings.sigma
    radii = settings.radii or tuple(round(multiple * sigma, 9) for multiple in range(4))
    spec = CertificationSpec(sigma, radii, settings.draws, settings.alpha, settings.seed)
    model, dataset = load_classifier(run, code.model), load_run_data(run, data, progress)
    test = with_logit_labels(dataset.drop_leaked_images().test, dataset.classes, model.classes)
    images = test.take(sample_stratified(test, settings.samples, settings.seed))
    key = compute_digest(compute_weights_digest(model), dataset.compute_fingerprint(), spec, len(images))
    attack_checkpoint = get_cache_directory("certificates") / f"{key}.json"
    profile = profile_model(model.network, run.format, len(model.classes))
    with (
        configure_kernels(deterministic=False),
        Evaluator(model, profile, run.format, resolve_device(settings.device)) as evaluator,
    ):
        result = compute_certified_accuracy(
            evaluator, images, spec, AttackCheckpoint(attack_checkpoint), progress
        )
    write_json(run.certificate_file, result)
    attack_checkpoint.unlink(missing_ok=True)
    return result
