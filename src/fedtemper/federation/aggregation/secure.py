"""The mean of updates of which the server sees only the sum.

Each sum also tells how large it is, which sets the next round's scale. So a round takes one
exchange, and a second only where that scale turns out not to fit.
"""

from dataclasses import dataclass

import torch

from fedtemper.errors import FedtemperError
from fedtemper.federation.aggregation.base import Engine
from fedtemper.federation.aggregation.fixed_point import FixedPointEncoding, select_update_tensors
from fedtemper.federation.messages import ClientUpdate, RoundPlan
from fedtemper.federation.planning import get_min_group_size
from fedtemper.privacy.response_cache import MAX_SCALE_ATTEMPTS
from fedtemper.tensors import Tensors


@dataclass(frozen=True)
class SecureAggregation:
    """Clients weight their own update, by their fraction of all images.

    Attributes:
        parameter_sizes: Of the layers in the vector of parameters.
        population_keys: Changes to a mean over all clients, to which an absent client adds nothing.
    """

    parameter_sizes: list[int]
    population_keys: frozenset[str] = frozenset()

    def aggregate_updates(
        self, engine: Engine, broadcast: Tensors, plans: list[RoundPlan], state: Tensors
    ) -> tuple[ClientUpdate, Tensors]:
        is_round_zero = plans[0].round == 0
        encoding = FixedPointEncoding(select_update_tensors(broadcast, plans[0].round), self.parameter_sizes)
        exponents = state["exponents"].tolist() if state else None
        request_sum = engine.begin_sum(broadcast, plans, encoding)
        for _ in range(MAX_SCALE_ATTEMPTS):
            if (response := request_sum(exponents)) is None:
                return ClientUpdate({}), state
            total, summand_count = response
            statistics = encoding.decode_statistics(total, summand_count)
            # A client whose GAN is unfit sends no trunk, and so hides nobody's.
            if statistics.contributors < (get_min_group_size(len(engine.sizes)) if is_round_zero else 1):
                return ClientUpdate({}), state
            is_in_range = exponents is not None and statistics.is_in_range(exponents)
            if exponents and is_in_range and (summed := encoding.decode(total, statistics, exponents)):
                mean = {
                    name: value if name in self.population_keys else value / statistics.weight
                    for name, value in summed.items()
                }
                # Behind a last layer that starts at zero, round one tells nothing of the next one's scale.
                predicts_next_scale = plans[0].round > 1 or all(statistics.norms)
                next_state = (
                    {"exponents": torch.tensor(statistics.choose_exponents())} if predicts_next_scale else {}
                )
                return ClientUpdate(mean, statistics.metrics), next_state
            exponents = statistics.choose_exponents(coarsest=is_in_range)
        raise FedtemperError(
            f"Round {plans[0].round}: the sites' updates change each time they are asked for."
        )
