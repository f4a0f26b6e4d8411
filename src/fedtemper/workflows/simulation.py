"""A run whose clients are all in this process."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from fedtemper.config.types import OBJECT
from fedtemper.evaluation.evaluate import Evaluation, evaluate, monitor_accuracy, sample_stratified
from fedtemper.federation.rounds import ServerState
from fedtemper.federation.trainer import Trainer
from fedtemper.hardware import configure_kernels
from fedtemper.metrics.counts import EvalCounts, WeightedAccuracy
from fedtemper.metrics.ood import OOD_SAMPLE_SIZE, compute_feature_statistics
from fedtemper.progress import Progress
from fedtemper.runs.calibration import load_decision
from fedtemper.runs.directory import Run
from fedtemper.runs.predictions import write_outcomes, write_predictions
from fedtemper.runs.provenance import record_data
from fedtemper.runs.result import write_result
from fedtemper.tensors import write_tensors
from fedtemper.workflows.clients import prepare_clients
from fedtemper.workflows.head_fitting import fit_simulated_head
from fedtemper.workflows.held_out import get_test_set_by_client
from fedtemper.workflows.illustrations import compute_illustrations, may_show_images
from fedtemper.workflows.local_models import evaluate_local_model
from fedtemper.workflows.poisoning import count_backdoor_successes, create_engine, summarize_poisoning
from fedtemper.workflows.setup import Simulation
from fedtemper.workflows.training import begin_run, train_model


def begin_simulation(run: Run, simulation: Simulation, progress: Progress) -> None:
    """Write the split, fingerprints, initial weights and metadata of a new simulated `run`."""
    dataset, data, clients = simulation.dataset, simulation.settings.data, simulation.partition
    record_data(run, dataset, simulation.parent_history)
    data_info = {
        "data": "data from Python" if data == OBJECT else Path(data).name,
        "fingerprint": dataset.compute_fingerprint(),
        "task_fingerprint": dataset.compute_task_fingerprint(),
        "monitored_split": dataset.monitored_split,
        "clients": dict(zip(clients.names, map(len, clients.train), strict=True)),
        "public_sizes": simulation.public_sizes,
        "class_counts": [images.count_classes(len(dataset.classes)).tolist() for images in clients.train],
    }
    begin_run(run, simulation.settings, simulation.experiment, data_info, progress)
    for note in dataset.private_notes:
        progress.print_note(note)


def simulate(
    run: Run, simulation: Simulation, progress: Progress, fraction: float = 1
) -> tuple[Evaluation, WeightedAccuracy]:
    """Train the remaining rounds, evaluate, and write the result. A fold attacks `fraction` of the sample.

    Returns:
        The evaluation, and the successes of a simulated backdoor.
    """
    simulation = fit_simulated_head(run, simulation, progress)
    experiment, dataset = simulation.experiment, simulation.dataset
    with configure_kernels(deterministic=experiment.spec.runtime.deterministic), torch.enable_grad():
        model, state = train_clients(run, simulation, progress)
        spec, attack_checkpoint = (
            experiment.create_evaluation_spec(load_decision(run)),
            run.path / ".attacks.json",
        )
        test = replace(
            get_test_set_by_client(dataset, simulation.partition, simulation.settings),
            sample_fraction=fraction,
        )
        with experiment.create_evaluator(model.network, spec.decision_context.decision) as evaluator:
            evaluation = evaluate(evaluator, test, spec, progress, attack_checkpoint)
            drawn = compute_illustrations(evaluator, dataset.test, spec, may_show_images(simulation.settings))
            backdoor_successes = count_backdoor_successes(simulation, evaluator)
        write_tensors(run.illustrations_file, drawn)
        write_predictions(
            run.predictions_file, [evaluation.outcome], dataset, spec.classes, spec.threat.epsilon > 0
        )
        write_outcomes(run.outcomes_file, [evaluation.outcome])
        local_model = evaluate_local_model(simulation, state.broadcast)
        poisoning = summarize_poisoning(simulation, backdoor_successes)
        write_result(run, {**evaluation.result, "local_model": local_model, "poisoning": poisoning})
        attack_checkpoint.unlink(missing_ok=True)
    return evaluation, backdoor_successes


def train_clients(run: Run, simulation: Simulation, progress: Progress) -> tuple[Trainer, ServerState]:
    """Run the remaining rounds of `simulation`, and return the final model and server state."""
    experiment, dataset, spec = simulation.experiment, simulation.dataset, simulation.experiment.spec

    def monitor_model(model: Trainer, _round_number: int) -> EvalCounts | None:
        if not len(images := dataset.splits[dataset.monitored_split]):
            return None
        with experiment.create_evaluator(model.network) as evaluator:
            return monitor_accuracy(
                evaluator, images, spec.threat, spec.evaluation.seed, attack_count=spec.monitored_attack_count
            )

    rows = torch.cat([images.rows for images in simulation.partition.train])
    trained = dataset.images.take(rows)
    described = trained.take(sample_stratified(trained, OOD_SAMPLE_SIZE, spec.evaluation.seed))
    with closing(create_engine(simulation, prepare_clients(simulation, progress, run))) as engine:
        return train_model(
            run, experiment, engine, monitor_model, partial(compute_feature_statistics, described), progress
        )
