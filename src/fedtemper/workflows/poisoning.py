"""The malicious clients of a simulation, and the success of their attack."""

from typing import Any

import torch

from fedtemper.data.dataset import Images
from fedtemper.engines.local import LocalEngine
from fedtemper.engines.poisoned import PoisonedEngine
from fedtemper.evaluation.evaluate import sample_stratified
from fedtemper.evaluation.evaluator import Evaluator
from fedtemper.evaluation.per_sample import count_correct
from fedtemper.federation.client import ClientData
from fedtemper.federation.poisons import (
    BACKDOOR_TARGET,
    UPDATE_POISONS,
    EvasivePoison,
    Poison,
    add_trigger,
    poison_images,
)
from fedtemper.metrics.counts import WeightedAccuracy
from fedtemper.metrics.statistics import estimate_proportion
from fedtemper.seeding import create_generator
from fedtemper.workflows.clients import list_concealments
from fedtemper.workflows.experiment import Experiment
from fedtemper.workflows.setup import Simulation

_MAX_TRIGGERED = 1000


def choose_poisoners(simulation: Simulation) -> list[int]:
    settings = simulation.settings
    order = torch.randperm(
        len(simulation.partition.names), generator=create_generator(settings.seed, "poisoners")
    )
    return sorted(order[: settings.poisoners].tolist())


def create_engine(simulation: Simulation, data: list[ClientData]) -> LocalEngine:
    """Return the engine for the clients' `data`, with any malicious clients of `simulation`."""
    experiment, poison, poisoners = (
        simulation.experiment,
        simulation.settings.poison,
        choose_poisoners(simulation),
    )
    for client in poisoners:
        images = poison_images(poison, data[client].real, len(experiment.spec.classes))
        data[client] = ClientData(images, data[client].synthetic, data[client].trunk)
    clients = list(map(experiment.create_client, data, list_concealments(simulation, data)))
    parts = (clients, experiment.create_trainer, experiment.spec.runtime)
    if not poisoners or poison in ("label-flip", "backdoor"):
        return LocalEngine(*parts)
    return PoisonedEngine(
        *parts, poisoners, _create_update_poison(experiment, poison), simulation.settings.seed
    )


def _create_update_poison(experiment: Experiment, name: str) -> Poison | EvasivePoison | None:
    if name == "evasive":
        return EvasivePoison(experiment.create_trainer().flat.sizes)
    return experiment.code.load_function(name, "poison") if ":" in name else UPDATE_POISONS.get(name)


def count_backdoor_successes(simulation: Simulation, evaluator: Evaluator) -> WeightedAccuracy:
    """Count the test images of other classes that the trigger turns into the backdoor's target class."""
    settings, test = simulation.settings, simulation.dataset.test
    others = test.take((test.labels != BACKDOOR_TARGET).nonzero()[:, 0])
    if not (settings.poisoners and settings.poison == "backdoor" and len(others)):
        return WeightedAccuracy()
    others = others.take(sample_stratified(others, _MAX_TRIGGERED, settings.seed))
    predictions = evaluator.compute_logits(
        Images.from_store(add_trigger(others.get_stored()), others.labels)
    ).argmax(1)
    return count_correct(others, predictions == BACKDOOR_TARGET)


def summarize_poisoning(
    simulation: Simulation, backdoor_successes: WeightedAccuracy
) -> dict[str, Any] | None:
    """Return the `poisoning` entry of result.json, or None for a run without malicious clients."""
    if not (poisoners := choose_poisoners(simulation)):
        return None
    names = [simulation.partition.names[index] for index in poisoners]
    success_rate = (
        {"backdoor_success": estimate_proportion(backdoor_successes)} if backdoor_successes.images else {}
    )
    return {"poison": simulation.settings.poison, "poisoners": names, **success_rate}
