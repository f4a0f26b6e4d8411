"""The round loop. It yields states, and its caller saves them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor

from fedtemper.attacks.threat import ThreatModel
from fedtemper.errors import DivergedError
from fedtemper.federation.aggregation.base import Aggregation, Engine
from fedtemper.federation.attack_schedule import AttackStepScheduler
from fedtemper.federation.messages import TrainMetrics
from fedtemper.federation.optimizers.base import Optimizer
from fedtemper.federation.planning import Planner
from fedtemper.tensors import Tensors, is_finite

# A mean loss this high is finite only for a round or two more.
MAX_MEAN_LOSS = 1e6


@dataclass(frozen=True)
class ServerState:
    round: int  # rounds finished
    broadcast: Tensors  # the global weights, with any tensors of the algorithm's
    opt_state: Tensors
    attack_scheduler: AttackStepScheduler
    aggregation_state: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class RoundSummary:
    """The training attack and the total metrics of one round."""

    threat: ThreatModel
    attack_steps: int
    metrics: TrainMetrics


@dataclass(frozen=True)
class Server:
    planner: Planner
    aggregation: Aggregation
    optimizer: Optimizer
    rate: Callable[[int], float]  # of each round
    # What the clients and the optimizer need beside the weights, from those and the round's number.
    whiten: Callable[[Tensors, int], Tensors] = lambda _weights, _round_number: {}

    def create_initial_state(self, weights: Tensors) -> ServerState:
        broadcast = self.planner.algorithm.initial_broadcast(weights)
        attack_scheduler = AttackStepScheduler(self.planner.schedule.attack_steps)
        return ServerState(0, broadcast, self.optimizer.init(weights["parameters"]), attack_scheduler)

    def start_from_trunks(self, state: ServerState, engine: Engine) -> ServerState:
        """Run round 0, and return `state` with the mean of the clients' discriminator
        trunks as its weights.
        """
        plans = self.planner.plan_round_zero()
        if not plans or not (
            change := self.aggregation.aggregate_updates(engine, state.broadcast, plans, {})[0].update
        ):
            return state
        parameters = state.broadcast["parameters"] - change["parameters"]
        return replace(state, broadcast={**state.broadcast, "parameters": parameters})

    def run_rounds(self, state: ServerState, engine: Engine) -> Iterator[tuple[ServerState, RoundSummary]]:
        """Yield the state after each remaining round.

        Raise `DivergedError` instead of yielding a non-finite one.
        """
        for round_number in range(state.round + 1, self.planner.schedule.rounds + 1):
            plans = self.planner.plan_round(round_number, state.attack_scheduler.steps)
            whiteners = self.whiten(state.broadcast, round_number)
            try:
                total, aggregation_state = self.aggregation.aggregate_updates(
                    engine, state.broadcast | whiteners, plans, state.aggregation_state
                )
            except FloatingPointError:
                raise self.create_divergence_error(round_number) from None
            changes, metrics = dict(total.update), total.metrics
            summary = RoundSummary(plans[0].threat, state.attack_scheduler.steps, metrics)
            if not changes:  # a site left in the middle of a secure sum
                yield (state := replace(state, round=round_number)), summary
                continue
            if not (metrics.loss / metrics.images < MAX_MEAN_LOSS and all(map(is_finite, changes.values()))):
                raise self.create_divergence_error(round_number)
            weights = state.broadcast["parameters"]
            step, opt_state = self.optimizer.update(
                weights, changes.pop("parameters"), state.opt_state | whiteners, round_number
            )
            broadcast = {"parameters": weights - self.rate(round_number) * step}
            broadcast |= {
                name: _add_change(state.broadcast[name], change) for name, change in changes.items()
            }
            if not is_finite(broadcast["parameters"]):
                raise self.create_divergence_error(round_number)
            attack_scheduler = state.attack_scheduler.update(metrics)
            state = ServerState(round_number, broadcast, opt_state, attack_scheduler, aggregation_state)
            yield state, summary

    def create_divergence_error(self, round_number: int) -> DivergedError:
        rate = "--learning-rate" if self.planner.algorithm.trains_locally else "--server-rate"
        return DivergedError.from_round(round_number, rate)


def _add_change(value: Tensor, change: Tensor) -> Tensor:
    """Return `value` plus `change`, rounded if `value` is an integer buffer."""
    return value + (change if value.is_floating_point() else change.round()).to(value.dtype)
