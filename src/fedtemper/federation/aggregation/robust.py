"""Byzantine-robust aggregation. It needs each client's update, and so excludes secure aggregation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtemper.errors import UsageError
from fedtemper.federation.aggregation.anomaly_scoring import MIN_TRUST, ClientAnomalyScorer
from fedtemper.federation.aggregation.base import Engine
from fedtemper.federation.aggregation.rules import Rule, get_honest_bound
from fedtemper.federation.messages import ClientUpdate, RoundPlan, TrainMetrics
from fedtemper.tensors import Tensors, is_finite


@dataclass(frozen=True)
class RobustAggregation:
    """Applies a rule to the parameters, and to each buffer and variate.

    Attributes:
        rule: From updates, their weights and `tolerate` to one update.
        tolerate: How many clients may be bad.
        anomaly_scorer: If given, parameters are clipped by layer instead, and suspects weigh less in all.
        population_keys: Changes to a mean over all clients, to which an absent client adds nothing.
    """

    rule: Rule
    tolerate: int
    anomaly_scorer: ClientAnomalyScorer | None = None
    population_keys: frozenset[str] = frozenset()

    def aggregate_updates(
        self, engine: Engine, broadcast: Tensors, plans: list[RoundPlan], state: Tensors
    ) -> tuple[ClientUpdate, Tensors]:
        responses = [(plan, reply) for plan, reply in engine.run(broadcast, plans) if _is_usable(reply)]
        if not responses:
            if plans[0].round:
                raise FloatingPointError
            return ClientUpdate({}), state
        tolerate, clients = (
            min(self.tolerate, (len(responses) - 1) // 2),
            [plan.client for plan, _ in responses],
        )
        claimed = torch.tensor([plan.weight for plan, _ in responses])
        weights = claimed.clamp(max=get_honest_bound(claimed, tolerate))  # a size may be a lie too
        update, trust = {}, torch.ones(len(responses))
        if self.anomaly_scorer:
            rows = torch.stack([reply.update["parameters"] for _, reply in responses])
            rows, trust, state = self.anomaly_scorer.score_updates(
                rows, clients, broadcast["parameters"], tolerate, state
            )
            weights = weights * trust.cpu()
            update["parameters"] = (weights / weights.sum()).to(rows.device) @ rows

        for name in [name for name in responses[0][1].update if name not in update]:
            values = [reply.update[name] for _, reply in responses]
            fraction = (
                sum(plan.population_weight for plan, _ in responses) if name in self.population_keys else 1
            )
            update[name] = fraction * self._combine(values, weights / weights.sum(), tolerate)
        trusted_updates = (
            reply for (_, reply), factor in zip(responses, trust, strict=True) if factor > MIN_TRUST
        )
        return ClientUpdate(update, sum((reply.metrics for reply in trusted_updates), TrainMetrics())), state

    def _combine(self, values: list[Tensor], weights: Tensor, tolerate: int) -> Tensor:
        rows = torch.stack(values).reshape(len(values), -1)
        combined = self.rule(rows, weights.to(rows.device), tolerate)
        if not isinstance(combined, Tensor) or combined.shape != rows.shape[1:]:
            raise UsageError(
                "A --combine function should return one tensor, in the shape of a row of updates."
            )
        return combined.reshape(values[0].shape)


def _is_usable(reply: ClientUpdate) -> bool:
    return reply.metrics.images > 0 and all(map(is_finite, reply.update.values()))
