"""The engine whose clients are other machines."""

from collections.abc import Iterator
from typing import Any

import torch

from fedtemper.deploy.coordinator.checks import parse_update
from fedtemper.deploy.coordinator.dispatcher import RequestDispatcher, WaitPolicy
from fedtemper.deploy.coordinator.sums import (
    is_large_enough,
    poll_readiness,
    request_sum,
    select_contributors,
)
from fedtemper.deploy.protocol import Message, RunAgreement, TensorPayload, Train
from fedtemper.errors import FedtemperError, format_list
from fedtemper.federation.aggregation.base import RequestSum
from fedtemper.federation.aggregation.fixed_point import Exponents, FixedPointEncoding, select_update_tensors
from fedtemper.federation.messages import ClientUpdate, RoundPlan
from fedtemper.privacy.summand import Summand
from fedtemper.tensors import Tensors

_MAX_FAILED_ROUNDS = 3


class RemoteEngine:
    """A site keeps its own state by round. Here each one's state is the round whose update was accepted."""

    def __init__(
        self, dispatcher: RequestDispatcher, agreements: dict[str, RunAgreement], policy: WaitPolicy
    ) -> None:
        self.dispatcher, self.agreements, self.policy = dispatcher, agreements, policy
        self.names = list(agreements)
        self.sizes = [agreement.local_member.size for agreement in agreements.values()]
        self.states: list[Tensors] = [{} for _ in agreements]
        # Where a site may be missing, the group is fixed by asking who is ready, which takes a message more.
        self._polls_readiness = bool(policy.timeout)
        self._failed_round_count = 0

    def run(self, broadcast: Tensors, plans: list[RoundPlan]) -> Iterator[tuple[RoundPlan, ClientUpdate]]:
        by_site = {self.names[plan.client]: plan for plan in plans}
        expected = select_update_tensors(broadcast, plans[0].round)

        def read(site: str, message: Message) -> ClientUpdate:
            return parse_update(message, expected, by_site[site], self.agreements[site].local_member.size)

        requests = self._build_requests(plans, list(by_site), TensorPayload(broadcast))
        replies = self.dispatcher.request_all(_format_topic(plans), requests, read, self.policy)
        self._require_quorum(plans, len(replies))
        for site, reply in replies.items():
            self.states[by_site[site].client] = {"accepted": torch.tensor(plans[0].round)}
            yield by_site[site], reply

    def begin_sum(
        self, broadcast: Tensors, plans: list[RoundPlan], encoding: FixedPointEncoding
    ) -> RequestSum:
        """Fix the round's group of sites, and return a function that requests their masked sum at given
        exponents.
        """
        payload = TensorPayload(broadcast)
        group = self.dispatcher.select_invited([self.names[plan.client] for plan in plans])
        if self._polls_readiness:
            group, payload = self._select_ready_sites(plans, group, payload), TensorPayload()
        if not group:
            self._require_quorum(plans, 0)
        before = list(self.states)

        def request_round_sum(exponents: Exponents | None) -> tuple[Summand, int] | None:
            self.states = list(before)
            requests = self._build_requests(
                plans, group, payload, form="masked", group=group, exponents=exponents
            )
            total = request_sum(
                self.dispatcher,
                _format_topic(plans),
                requests,
                encoding.get_summand_lengths(exponents),
                self.policy,
            )
            if total is None:
                self._record_failed_round()
                return None
            self._failed_round_count = 0
            for site in group:
                self.states[self.names.index(site)] = {"accepted": torch.tensor(plans[0].round)}
            return total, len(group)

        return request_round_sum

    def _select_ready_sites(
        self, plans: list[RoundPlan], sites: list[str], payload: TensorPayload
    ) -> list[str]:
        """Return those of `sites` that have a usable update. Raise an error if they are too few."""
        topic, requests = _format_topic(plans), self._build_requests(plans, sites, payload, form="ready")
        responses = poll_readiness(self.dispatcher, topic, requests, self.policy)
        group = select_contributors(responses)
        if unfit := [site for site in responses if site not in group]:
            if not group:
                raise FloatingPointError
            self.dispatcher.progress.print_note(
                f"{topic}: the update of {format_list(unfit)} is not finite, or absurd."
            )
            if not is_large_enough(group):
                raise FedtemperError(
                    f"{topic}: without {format_list(unfit)}, the sum has fewer sites than their "
                    "--least-sites. Fix those, or have the others join with a lower one, and serve again."
                )
        self._require_quorum(plans, len(group))
        return list(group)

    def _record_failed_round(self) -> None:
        self._polls_readiness = True
        self._failed_round_count += 1
        if self._failed_round_count > _MAX_FAILED_ROUNDS:
            raise FedtemperError(
                f"Secure aggregation failed in {self._failed_round_count} consecutive rounds. Restart or "
                f"revoke the sites that are named above, or increase --timeout (now {self.policy.timeout}), "
                "and then run `fedtemper coordinator serve` again."
            )

    def _build_requests(
        self, plans: list[RoundPlan], sites: list[str], payload: TensorPayload, **fields: Any
    ) -> dict[str, Message]:
        return {
            site: Train(
                agreement=self.agreements[site],
                round=plans[0].round,
                attack_steps=max(plan.attack_steps for plan in plans),
                accepted=int(self.states[self.names.index(site)].get("accepted", 0)),
                **fields,
            ).to_message(payload)
            for site in sites
        }

    def _require_quorum(self, plans: list[RoundPlan], usable: int) -> None:
        requested = [self.names[plan.client] for plan in plans]
        needed = self.dispatcher.compute_quorum(self.policy, requested) if self.policy.timeout else 1
        if usable < needed:
            raise FedtemperError(
                f"{_format_topic(plans)}: {usable} of {len(plans)} sites gave a usable answer, and {needed} "
                "must. If values were not finite, training diverged. Otherwise fix or revoke those sites, "
                "and serve again."
            )


def _format_topic(plans: list[RoundPlan]) -> str:
    return f"Round {plans[0].round}"
