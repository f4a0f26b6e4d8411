"""`--folds`: every patient is tested once, by a model that did not train on them."""

import shutil
from typing import Any

import torch

from fedtemper.config.arguments import UserCode
from fedtemper.data.partition import partition_dataset
from fedtemper.evaluation.evaluate import Evaluation
from fedtemper.evaluation.result import build_evaluation_result
from fedtemper.hardware import configure_kernels
from fedtemper.metrics.counts import WeightedAccuracy, sum_counts
from fedtemper.progress import SILENT, Progress
from fedtemper.runs.calibration import load_decision
from fedtemper.runs.directory import Run
from fedtemper.runs.predictions import write_outcomes, write_predictions
from fedtemper.runs.result import write_result
from fedtemper.workflows.auto_settings import resolve_partition_config
from fedtemper.workflows.head_fitting import fit_simulated_head
from fedtemper.workflows.poisoning import summarize_poisoning
from fedtemper.workflows.setup import (
    Simulation,
    create_simulation,
    is_cross_validation,
    load_training_data,
    restore_simulation,
)
from fedtemper.workflows.simulation import begin_simulation, simulate, train_clients


def check_folds(simulation: Simulation, data: Any, code: UserCode) -> None:
    """Set up every fold once, so that settings that fail only in a smaller fold are
    rejected before training.
    """
    if is_cross_validation(simulation.settings):
        settings = simulation.experiment.spec.to_settings(simulation.settings)
        for fold in range(1, (settings.folds or 0) + 1):
            fold_settings = settings.model_copy(update={"fold": fold})
            if settings.finetune:  # a backbone is slow to build, and the same in every fold
                dataset = load_training_data(fold_settings, data, SILENT)[0]
                partition_dataset(dataset, resolve_partition_config(fold_settings))
            else:
                create_simulation(fold_settings, data, code, SILENT)


def finish_simulation(
    run: Run, simulation: Simulation, data: Any, code: UserCode, progress: Progress
) -> None:
    """Train and evaluate `simulation`. Under `--folds`, evaluate each fold first and pool their results."""
    if not is_cross_validation(simulation.settings):
        simulate(run, simulation, progress)
        return
    experiment, folds = simulation.experiment, run.settings.folds or 0
    evaluations, backdoor_successes = zip(
        *(_evaluate_fold(run, fold, data, code, progress) for fold in range(1, folds + 1)), strict=True
    )
    progress.print_note("Training the final model, on all patients.")
    with configure_kernels(deterministic=experiment.spec.runtime.deterministic), torch.enable_grad():
        train_clients(run, fit_simulated_head(run, simulation, progress), progress)

    spec, outcomes = (
        experiment.create_evaluation_spec(load_decision(run)),
        [item.outcome for item in evaluations],
    )
    result = build_evaluation_result(
        sum_counts([item.counts for item in evaluations]), spec.classes, spec.threat, spec.decision_context
    )
    if any(item.result["operating_point"] is None for item in evaluations):
        result["operating_point"] = None  # the metrics are the folds'
    for item in evaluations:
        if warning := item.result["warnings"].get("operating-point"):
            result["warnings"]["operating-point"] = warning
    write_predictions(
        run.predictions_file, outcomes, simulation.dataset, spec.classes, spec.threat.epsilon > 0
    )
    write_outcomes(run.outcomes_file, outcomes)
    shutil.copyfile(_get_fold_run(run, 1).illustrations_file, run.illustrations_file)
    fold_keys = ("natural", "robust", "auroc", "samples")
    by_fold = [
        {name: value for name, value in item.result.items() if name in fold_keys} for item in evaluations
    ]
    poisoning = summarize_poisoning(simulation, sum(backdoor_successes, WeightedAccuracy()))
    write_result(run, {**result, "folds": by_fold, "local_model": None, "poisoning": poisoning})


def _evaluate_fold(
    run: Run, fold: int, data: Any, code: UserCode, progress: Progress
) -> tuple[Evaluation, WeightedAccuracy]:
    """Train and evaluate `fold` with the resolved settings of `run`."""
    fold_run, settings = _get_fold_run(run, fold), run.settings
    progress.print_note(f"Fold {fold} of {settings.folds}.")
    with fold_run.lock():
        if fold_run.is_started:
            simulation = restore_simulation(fold_run, data, code, progress)
        else:
            simulation = create_simulation(
                settings.model_copy(update={"fold": fold}), data, code, progress, run
            )
            begin_simulation(fold_run, simulation, progress)
        return simulate(fold_run, simulation, progress, fraction=1 / (settings.folds or 1))


def _get_fold_run(run: Run, fold: int) -> Run:
    return Run(run.path / "folds" / str(fold))
