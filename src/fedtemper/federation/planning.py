"""Plans each round: which clients train, on how many images, against which attack, and with what weight."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fedtemper.attacks.threat import ThreatModel
from fedtemper.config.resolved import PrivacyConfig, ScheduleConfig
from fedtemper.federation.algorithms.base import ClientAlgorithm, Workload
from fedtemper.federation.messages import ClientSize, RoundPlan
from fedtemper.seeding import create_generator

_PROBE_IMAGES = 48


def get_min_group_size(site_count: int) -> int:
    """Return the default minimum number of sites in a secure sum, out of `site_count`."""
    return max(2, min(3, site_count))


@dataclass(frozen=True)
class Planner:
    schedule: ScheduleConfig
    threat: ThreatModel
    algorithm: ClientAlgorithm
    sizes: list[ClientSize]
    privacy: PrivacyConfig | None = None

    def plan_round(self, round_number: int, attack_steps: int) -> list[RoundPlan]:
        """Return the plan of each participating client, in client order."""
        schedule = self.schedule
        chosen = self._sample_clients(schedule.participation, "participants", round_number)
        in_this_round = sum(self._effective_sizes[client] for client in chosen)
        warmup_factor = min(1, round_number / max(1, schedule.epsilon_warmup * schedule.rounds))
        threat = self.threat.with_epsilon(self.threat.epsilon * warmup_factor)
        plans = []
        for client in chosen:
            counted = self._effective_sizes[client]
            workload = Workload(
                self.sizes[client], counted, counted / in_this_round, round_number, schedule.rounds
            )
            plan = RoundPlan(
                round=round_number,
                client=client,
                weight=workload.weight,
                images=self._get_expected_image_count(workload) or self.algorithm.planned_images(workload),
                group=len(chosen),
                population_weight=counted / self._total_size,
                threat=threat,
                attack_steps=attack_steps if client in self._attackers else 0,
                step_size=threat.epsilon * self._choose_step_size(attack_steps),
            )
            plans.append(plan)
        return self._add_probe(plans, round_number)

    def plan_round_zero(self) -> list[RoundPlan]:
        """Return the plans that request the discriminator trunk from each client that trained a GAN."""
        sizes = {client: size.total for client, size in enumerate(self.sizes) if size.synthetic}
        if self.schedule.secure_sum and len(sizes) < get_min_group_size(len(self.sizes)):
            return []
        fractions = {client: size / sum(sizes.values()) for client, size in sizes.items()}
        return [
            RoundPlan(0, client, fraction, population_weight=fraction)
            for client, fraction in fractions.items()
        ]

    def estimate_round_image_counts(self) -> list[int]:
        """Return the approximate image count of each round, from the plans of at most 200 rounds."""
        stride = math.ceil(self.schedule.rounds / 200)
        sampled = (self.plan_round(position, 0) for position in range(1, self.schedule.rounds + 1, stride))
        counts = [sum(plan.images for plan in plans) for plans in sampled]
        return [counts[index // stride] for index in range(self.schedule.rounds)]

    @cached_property
    def _effective_sizes(self) -> list[int]:
        totals = [size.total for size in self.sizes]
        return [min(totals)] * len(totals) if self.schedule.sampling == "stratified" else totals

    @cached_property
    def _total_size(self) -> int:
        return sum(self._effective_sizes)

    @cached_property
    def _attackers(self) -> set[int]:
        return set(self._sample_clients(self.schedule.attacking_clients, "attackers"))

    def _get_expected_image_count(self, workload: Workload) -> int | None:
        """Return the expected Poisson sample size under differential privacy, and otherwise None."""
        privacy = self.privacy
        return max(1, round(privacy.sampling_rate * privacy.units * workload.weight)) if privacy else None

    def _sample_clients(self, fraction: float, *key: int | str) -> list[int]:
        order = torch.randperm(len(self.sizes), generator=create_generator(self.schedule.seed, *key))
        return sorted(order[: max(1, round(fraction * len(self.sizes)))].tolist())

    def _choose_step_size(self, steps: int) -> float:
        """Return the attack step as a multiple of epsilon, from 1.8 for one step to 0.25
        for eight or more.
        """
        return self.schedule.attack_step_size or min(1.8, max(0.25, 2 / max(1, steps)))

    def _add_probe(self, plans: list[RoundPlan], round_number: int) -> list[RoundPlan]:
        """Return `plans` with a probe by a stronger attack, which detects catastrophic overfitting."""
        # A probe costs as much as training on about 150 images, which would dominate a very small round.
        rounds_between = min(4, math.ceil(300 / self.algorithm.config.round_images))
        weights = torch.tensor([plan.weight if plan.attack_steps else 0.0 for plan in plans])
        if not self.schedule.adaptive_attack or round_number % rounds_between or not weights.any():
            return plans
        if self.schedule.secure_sum:  # or the sum of the counts would be one client's
            fractions = (weights / weights.sum()).tolist()
            return [
                replace(plan, probe_images=math.ceil(_PROBE_IMAGES * fraction))
                for plan, fraction in zip(plans, fractions, strict=True)
            ]
        prober = int(
            torch.multinomial(
                weights, 1, generator=create_generator(self.schedule.seed, "prober", round_number)
            )
        )
        return [*plans[:prober], replace(plans[prober], probe_images=_PROBE_IMAGES), *plans[prober + 1 :]]
