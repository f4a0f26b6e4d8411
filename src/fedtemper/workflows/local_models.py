"""A client's local model, after one more round from the global model."""

from typing import Any

import torch
from torch import Tensor, nn

from fedtemper.attacks.standard import STANDARD_ATTACKS
from fedtemper.config.arguments import UserCode
from fedtemper.data.dataset import Images
from fedtemper.errors import UsageError
from fedtemper.evaluation.evaluate import sample_stratified
from fedtemper.evaluation.per_sample import count_correct
from fedtemper.federation.algorithms.fedavg import FedAvg
from fedtemper.federation.client import Client, ClientData
from fedtemper.federation.planning import Planner
from fedtemper.metrics.statistics import estimate_proportion
from fedtemper.progress import SILENT
from fedtemper.runs.directory import Run
from fedtemper.runs.saved_model import load_saved_state
from fedtemper.seeding import derive_seed, seed_global_rng
from fedtemper.tensors import Tensors, read_tensors
from fedtemper.workflows.clients import prepare_clients
from fedtemper.workflows.experiment import Experiment
from fedtemper.workflows.setup import Simulation, restore_simulation

_TEST_IMAGES = 300


def train_local_model(experiment: Experiment, broadcast: Tensors, images: Images) -> nn.Module:
    """Return the network after one round of local SGD on `images`, from the global weights."""
    spec, trainer = experiment.spec, experiment.create_trainer()
    schedule = spec.schedule.model_copy(update={"adaptive_attack": False})
    client = Client(ClientData(images), FedAvg(spec.client))
    planner = Planner(schedule, spec.threat, client.algorithm, [client.data.size])
    (plan,) = planner.plan_round(schedule.rounds + 1, schedule.attack_steps)
    with seed_global_rng(schedule.seed, "local model"):
        client.update(trainer, broadcast, plan, {})
    return trainer.network


def evaluate_local_model(simulation: Simulation, broadcast: Tensors) -> dict[str, Any] | None:
    """Return one client's local accuracy by class, as in the GEAR paper's Figure 2, or None under FedSGD."""
    experiment, test, client_partition = simulation.experiment, simulation.dataset.test, simulation.partition
    if not experiment.algorithm.trains_locally:
        return None
    spec = experiment.spec
    client = derive_seed(spec.evaluation.seed, "local model") % len(client_partition.names)
    images = test.take(sample_stratified(test, _TEST_IMAGES, spec.evaluation.seed))
    with experiment.create_evaluator(
        train_local_model(experiment, broadcast, client_partition.train[client])
    ) as evaluator:
        correct_mask = evaluator.task.is_correct(evaluator.compute_logits(images), images.labels)
        robust = evaluator.compute_robust_mask(
            STANDARD_ATTACKS["pgd"], images, correct_mask, spec.threat, spec.evaluation.seed
        )
    classes = range(len(spec.classes))
    return {
        "client": client_partition.names[client],
        "natural": [
            estimate_proportion(count_correct(images, correct_mask, images.labels == label))
            for label in classes
        ],
        "robust": [
            estimate_proportion(count_correct(images, robust, images.labels == label)) for label in classes
        ],
    }


class LocalEnsemble(nn.Module):
    """The GAN paper's prediction at a client: its models' probabilities, weighted by their sets' sizes."""

    def __init__(self, experiment: Experiment, broadcast: Tensors, data: ClientData) -> None:
        super().__init__()
        sets = [images for images in (data.real, data.synthetic) if images]
        self.members = nn.ModuleList(
            experiment.create_classifier(train_local_model(experiment, broadcast, images)) for images in sets
        )
        self.weights = [len(images) / data.size.total for images in sets]

    def forward(self, x: Tensor) -> Tensor:
        """Return the log of the mixture's probabilities, which serve as logits."""
        logs = torch.stack([member(x).log_softmax(1) for member in self.members])
        return (logs + logs.new_tensor(self.weights).log()[:, None, None]).logsumexp(0)


def build_local_ensemble(run: Run, client: int, data: Any, code: UserCode) -> LocalEnsemble:
    simulation = restore_simulation(run, data, code, SILENT)
    if not 0 <= client < len(simulation.partition.names):
        raise UsageError(f"client should be from 0 to {len(simulation.partition.names) - 1}.")
    trainer = simulation.experiment.create_trainer()
    load_saved_state(trainer.network, read_tensors(run.model_file)[0], run)
    client_data = prepare_clients(simulation, SILENT)[client]
    return LocalEnsemble(simulation.experiment, trainer.flat.copy_weights(), client_data).cpu().eval()
