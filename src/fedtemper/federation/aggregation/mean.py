"""The weighted mean of updates that the server sees one by one."""

from dataclasses import dataclass

from fedtemper.federation.aggregation.base import Engine
from fedtemper.federation.messages import ClientUpdate, RoundPlan, TrainMetrics
from fedtemper.tensors import Tensors, add_weighted


@dataclass(frozen=True)
class WeightedMean:
    """The weighted mean over the clients that trained on at least one image.

    Attributes:
        population_keys: Changes to a mean over all clients, to which an absent client adds nothing.
    """

    population_keys: frozenset[str] = frozenset()

    def aggregate_updates(
        self, engine: Engine, broadcast: Tensors, plans: list[RoundPlan], state: Tensors
    ) -> tuple[ClientUpdate, Tensors]:
        mean: Tensors = {}
        population: Tensors = {}
        metrics, weights = TrainMetrics(), []
        for plan, reply in engine.run(broadcast, plans):
            if not reply.metrics.images:
                continue
            for name, value in reply.update.items():
                if name in self.population_keys:
                    add_weighted(population, {name: value}, plan.population_weight)
                else:
                    add_weighted(mean, {name: value}, plan.weight)
            metrics += reply.metrics
            weights.append(plan.weight)
        if len(weights) < len(plans):
            mean = {name: value / sum(weights) for name, value in mean.items()}
        return ClientUpdate(mean | population, metrics), state
