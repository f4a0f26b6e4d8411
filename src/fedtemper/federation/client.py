"""The client update, which simulations and sites share."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fedtemper.data.dataset import Images
from fedtemper.federation.algorithms.base import ClientAlgorithm
from fedtemper.federation.concealment import Concealment
from fedtemper.federation.estimator import (
    MIN_IMAGE_COUNT,
    CreateEstimator,
    EstimatorInputs,
    GradientEstimator,
)
from fedtemper.federation.messages import ClientSize, ClientUpdate, RoundPlan, TrainMetrics
from fedtemper.federation.trainer import Trainer
from fedtemper.seeding import create_generator
from fedtemper.tensors import Tensors, add_weighted


@dataclass(frozen=True)
class ClientData:
    real: Images
    synthetic: Images | None = None
    trunk: Tensors | None = None  # its discriminator's, by the classifier's parameter names

    @property
    def size(self) -> ClientSize:
        return ClientSize(len(self.real), len(self.synthetic) if self.synthetic else 0)

    @cached_property
    def pooled(self) -> Images:
        if not self.synthetic:
            return self.real
        store = torch.cat([self.real.get_stored().cpu(), self.synthetic.get_stored()])
        return Images.from_store(store, torch.cat([self.real.labels, self.synthetic.labels]))


@dataclass(frozen=True)
class Client:
    data: ClientData
    algorithm: ClientAlgorithm
    create_estimator: CreateEstimator = GradientEstimator
    announced_size: ClientSize | None = None  # if it differs from the actual one
    concealment: Concealment | None = None  # under secure aggregation

    @property
    def public_size(self) -> ClientSize:
        """The size that the server plans and weights by."""
        return self.announced_size or self.data.size

    def update(
        self, trainer: Trainer, broadcast: Tensors, plan: RoundPlan, state: Tensors
    ) -> tuple[ClientUpdate, Tensors]:
        """Train for one round. Of the arguments, only `trainer` is modified.

        Args:
            trainer: The network to train in.
            broadcast: The global weights, with any tensors of the algorithm's.
            plan: This client's configuration for the round.
            state: What this client kept from its last round.

        Returns:
            The reply to send, and the state to keep.
        """
        if plan.round == 0:
            return _send_trunk(trainer, broadcast, self.data), state
        if not self.concealment:
            return self._train(trainer, broadcast, plan, state)
        image_count = max(1, round(plan.images * self.data.size.real / self.public_size.real))
        local_plan = replace(plan, images=max(image_count, min(plan.images, MIN_IMAGE_COUNT)))
        reply, new_state = self._train(trainer, broadcast, local_plan, state)
        return self.concealment.apply(reply, plan), new_state

    def _train(
        self, trainer: Trainer, broadcast: Tensors, plan: RoundPlan, state: Tensors
    ) -> tuple[ClientUpdate, Tensors]:
        """Run the algorithm on each training set, and return the size-weighted update and the new state."""
        size = self.data.size
        # Under one gradient a round, the clients act as one, and local class counts gain nothing.
        concealment = None if self.algorithm.trains_locally else self.concealment
        class_counts = concealment.pooled_class_counts if concealment else None
        update: Tensors = {}
        metrics = TrainMetrics()
        for copy, (images, rows) in enumerate(self._list_training_sets()):
            key = (self.algorithm.config.seed, "client", plan.client, copy)
            trainer.flat.load(broadcast)
            rng = create_generator(*key, plan.round, device=trainer.device)
            context = trainer.create_context(images, plan, rng, class_counts)
            estimator = self.create_estimator(
                EstimatorInputs(trainer, context, rows, size.real, key, plan, broadcast)
            )
            if plan.probe_images and copy == 0:
                metrics += estimator.probe_attack(plan.probe_images)
            change = self.algorithm.train(estimator, broadcast, plan, state)
            add_weighted(update, change | estimator.compute_buffer_changes(), len(images) / size.total)
            metrics += estimator.metrics
        update, new_state = self.algorithm.finish(update, plan, state, size)
        return ClientUpdate(update, metrics), new_state

    def _list_training_sets(self) -> list[tuple[Images, ClientSize]]:
        """Return the images of each model copy to train, with their real and synthetic counts."""
        data, size = self.data, self.data.size
        is_ensemble = self.algorithm.config.synthesis == "ensemble" and self.algorithm.trains_locally
        if is_ensemble and data.synthetic:
            return [(data.real, ClientSize(size.real)), (data.synthetic, ClientSize(0, size.synthetic))]
        return [(data.pooled, size)]


def _send_trunk(trainer: Trainer, broadcast: Tensors, data: ClientData) -> ClientUpdate:
    """Return the discriminator's trunk as an update. Its image count is 1, or 0 without a trunk."""
    trainer.flat.load(broadcast)
    trainer.network.load_state_dict(data.trunk or {}, strict=False)
    metrics = TrainMetrics(images=int(bool(data.trunk)))
    return ClientUpdate({"parameters": broadcast["parameters"] - trainer.flat.parameters}, metrics)
