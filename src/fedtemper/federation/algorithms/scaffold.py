"""Local SGD with control variates: SCAFFOLD (Karimireddy et al., 2020), adapted to momentum."""

import torch
from torch import Tensor

from fedtemper.federation.algorithms.fedavg import FedAvg
from fedtemper.federation.estimator import GradientEstimator
from fedtemper.federation.messages import ClientSize, RoundPlan
from fedtemper.tensors import Tensors


class Scaffold(FedAvg):
    """FedAvg, with each gradient corrected by the federation's variate minus the client's own.

    A variate moves towards the client's mean raw gradient, by 1 - `momentum` of the way. Momentum magnifies
    a correction by the inverse of that, so a variate that moved all the way would overshoot and oscillate.
    """

    population_keys = frozenset({"variate"})

    def initial_broadcast(self, weights: Tensors) -> Tensors:
        return {**weights, "variate": torch.zeros_like(weights["parameters"])}

    def train(
        self, estimator: GradientEstimator, broadcast: Tensors, plan: RoundPlan, state: Tensors
    ) -> Tensors:
        client_variate = state.get("variate", torch.zeros_like(broadcast["variate"]))
        correction = broadcast["variate"] - client_variate
        batches = self.sample_batches(estimator, plan)
        variate = self.config.momentum * client_variate

        def correct(gradient: Tensor, _weights: Tensor) -> None:
            variate.add_(gradient, alpha=(1 - self.config.momentum) / len(batches))
            gradient += correction

        return {"parameters": self.run_local_sgd(estimator, broadcast, batches, correct), "variate": variate}

    def finish(
        self, update: Tensors, plan: RoundPlan, state: Tensors, size: ClientSize
    ) -> tuple[Tensors, Tensors]:
        change = update["variate"] - state.get("variate", 0)
        return update | {"variate": change}, {"variate": update["variate"]}
