"""Runs simulated clients in this process, on the CPU's cores or on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

from fedtemper.config.resolved import RuntimeConfig
from fedtemper.federation.aggregation.base import RequestSum
from fedtemper.federation.aggregation.fixed_point import Exponents, FixedPointEncoding
from fedtemper.federation.client import Client
from fedtemper.federation.messages import ClientUpdate, RoundPlan
from fedtemper.federation.trainer import Trainer
from fedtemper.privacy.summand import Summand, add_summands
from fedtemper.seeding import seed_dropout
from fedtemper.tensors import Tensors
from fedtemper.workers import WorkerPool


class LocalEngine:
    def __init__(
        self, clients: list[Client], make_trainer: Callable[[], Trainer], runtime: RuntimeConfig
    ) -> None:
        self.clients, self.runtime = clients, runtime
        self.sizes = [client.public_size for client in clients]
        self.states: list[Tensors] = [{} for _ in clients]
        trainers = [make_trainer() for _ in range(runtime.workers)]
        self._workers = WorkerPool(trainers, runtime.threads, cancel=lambda trainer: trainer.cancelled.set())

    def run(self, broadcast: Tensors, plans: list[RoundPlan]) -> Iterator[tuple[RoundPlan, ClientUpdate]]:
        def update(trainer: Trainer, plan: RoundPlan) -> tuple[ClientUpdate, Tensors]:
            # Threads share the global generator, so a model that draws from it has one worker.
            key = (trainer.config.seed, plan.client, plan.round)
            with seed_dropout(*key) if self.runtime.workers == 1 else nullcontext():
                return self.clients[plan.client].update(trainer, broadcast, plan, self.states[plan.client])

        def estimate_cost(plan: RoundPlan) -> float:
            size = self.sizes[plan.client]
            return plan.images * size.total / size.real + 2 * plan.probe_images

        for plan, (reply, state) in zip(plans, self._workers.map(update, plans, estimate_cost), strict=True):
            self.states[plan.client] = state
            yield plan, reply

    def begin_sum(
        self, broadcast: Tensors, plans: list[RoundPlan], encoding: FixedPointEncoding
    ) -> RequestSum:
        """Train the clients in `plans`, and return a function from exponents to their encoded sum and its
        summand count.

        The sum equals that of a deployment.
        """
        replies = list(self.run(broadcast, plans))

        def request_sum(exponents: Exponents | None) -> tuple[Summand, int]:
            summands = (encoding.encode(reply, plan.population_weight, exponents) for plan, reply in replies)
            return add_summands(summands), len(replies)

        return request_sum

    def close(self) -> None:
        self._workers.close()
