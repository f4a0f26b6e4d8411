"""Simulated clients, of which the malicious ones see all honest updates before sending theirs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fedtemper.config.resolved import RuntimeConfig
from fedtemper.engines.local import LocalEngine
from fedtemper.errors import UsageError
from fedtemper.federation.client import Client
from fedtemper.federation.messages import ClientUpdate, RoundPlan
from fedtemper.federation.poisons import EvasivePoison, Poison
from fedtemper.federation.trainer import Trainer
from fedtemper.seeding import create_generator
from fedtemper.tensors import Tensors


class PoisonedEngine(LocalEngine):
    """Replaces the updates of `poisoners` by what `poison` returns. Without one, they send nothing."""

    def __init__(
        self,
        clients: list[Client],
        make_trainer: Callable[[], Trainer],
        runtime: RuntimeConfig,
        poisoners: list[int],
        poison: Poison | EvasivePoison | None,
        seed: int,
    ) -> None:
        super().__init__(clients, make_trainer, runtime)
        self.poisoners, self.poison, self.seed = poisoners, poison, seed

    def run(self, broadcast: Tensors, plans: list[RoundPlan]) -> Iterator[tuple[RoundPlan, ClientUpdate]]:
        previous_states = list(self.states)
        replies = dict(
            super().run(broadcast, [p for p in plans if self.poison or p.client not in self.poisoners])
        )
        malicious_plans = [plan for plan in replies if plan.client in self.poisoners]
        honest = [
            reply.update["parameters"] for plan, reply in replies.items() if plan not in malicious_plans
        ]
        if self.poison and malicious_plans and honest:
            malicious = torch.stack([replies[plan].update["parameters"] for plan in malicious_plans])
            if isinstance(self.poison, EvasivePoison):
                sent = self._evade(
                    self.poison, malicious_plans, previous_states, malicious, torch.stack(honest)
                )
            else:
                sent = self.poison(malicious, torch.stack(honest))
            if not isinstance(sent, Tensor) or sent.shape != malicious.shape:
                raise UsageError(
                    "A --poison function should return a tensor in the shape of its first argument."
                )
            for plan, row in zip(malicious_plans, sent, strict=True):
                replies[plan] = replace(replies[plan], update=replies[plan].update | {"parameters": row})
        return iter(replies.items())

    def _evade(
        self,
        poison: EvasivePoison,
        plans: list[RoundPlan],
        previous_states: list[Tensors],
        malicious: Tensor,
        honest: Tensor,
    ) -> Tensor:
        """Apply `poison`, and keep its drift in the clients' states, so that it survives a resume."""
        drifts = torch.stack(
            [previous_states[plan.client].get("drift", torch.zeros_like(malicious[0])) for plan in plans]
        )
        rng = create_generator(self.seed, "poison", plans[0].round, device=malicious.device)
        sent, drifts = poison(malicious, honest, drifts, rng)
        for plan, drift in zip(plans, drifts, strict=True):
            self.states[plan.client] = self.states[plan.client] | {"drift": drift}
        return sent
