"""A site's model, data and client for one run."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from fedtemper.data.dataset import Dataset, Images
from fedtemper.deploy.protocol import Assess, Monitor, RequestRejectedError, RunAgreement, Train
from fedtemper.deploy.site.pooling import PooledState
from fedtemper.evaluation.evaluate import EvaluationSet, evaluate, monitor_accuracy, sample_stratified
from fedtemper.federation.client import Client, ClientData
from fedtemper.federation.concealment import Concealment, derive_secret
from fedtemper.federation.estimator import MIN_IMAGE_COUNT
from fedtemper.federation.messages import ClientUpdate, RoundPlan
from fedtemper.federation.trainer import Trainer
from fedtemper.hardware import use_torch_threads
from fedtemper.metrics.counts import EvalCounts
from fedtemper.metrics.ood import OOD_SAMPLE_SIZE, OodDetector, compute_feature_statistics
from fedtemper.progress import Progress
from fedtemper.runs.predictions import write_predictions
from fedtemper.seeding import seed_dropout
from fedtemper.storage import exists, write_json
from fedtemper.synthesis.amounts import choose_synthetic_counts
from fedtemper.synthesis.stage import count_gan_holdout, synthesize_images
from fedtemper.tensors import Tensors, read_tensors, write_tensors
from fedtemper.workflows.experiment import Experiment
from fedtemper.workflows.held_out import with_logit_labels

LOCAL_METRICS_FILE, PREDICTIONS_FILE = "own-figures.json", "predictions.csv"


@dataclass(frozen=True)
class Session:
    agreement: RunAgreement
    experiment: Experiment
    trainer: Trainer
    dataset: Dataset
    client: Client
    gan_verdict: Any
    state: Path  # the site's directory for this run
    progress: Progress
    is_unchecked: bool  # for duplicates at other sites

    def get_held_out_images(self, request: Monitor | Assess) -> Images:
        split = self._get_split_name(request)
        return with_logit_labels(
            self.dataset.drop_leaked_images().splits[split], self.dataset.classes, self.agreement.spec.classes
        )

    def get_sample_fraction(self, request: Monitor | Assess) -> float:
        """Return this site's fraction of an evaluation sample. All sites sample at one rate."""
        if not self.agreement.spec.schedule.secure_sum:
            return 1
        local = len(self.get_held_out_images(request))
        return local / max(local, self.agreement.held_out.get(self._get_split_name(request), 0))

    def _get_split_name(self, request: Monitor | Assess) -> Literal["validation", "test"]:
        return "test" if isinstance(request, Assess) else self.agreement.monitored_split

    def save_scaled_state(self, request: Train, reply: ClientUpdate, factor: float) -> None:
        """Store the client state scaled by `factor`, so that the server's mean stays the mean of the stored
        states.
        """
        state_file, keys = self.state / f"{request.round}.safetensors", self.client.algorithm.population_keys
        if keys:
            before = (
                read_tensors(self.state / f"{request.accepted}.safetensors")[0] if request.accepted else {}
            )
            sent = {key: before.get(key, 0) + factor * reply.update[key].cpu() for key in keys}
            write_tensors(state_file, read_tensors(state_file)[0] | sent)

    def update(self, request: Train, broadcast: Tensors) -> ClientUpdate:
        """Train one round from `broadcast`, store the new client state, and return the update."""
        spec, plan = self.experiment.spec, self.plan_round(request)
        accepted_file = self.state / f"{request.accepted}.safetensors"
        if request.accepted and not exists(accepted_file):
            raise RequestRejectedError(
                "disk",
                f"This site's state of round {request.accepted} is missing. "
                "Join with the same --out as before.",
            )
        saved = read_tensors(accepted_file)[0] if request.accepted else {}
        with use_torch_threads(spec.runtime.threads), seed_dropout(spec.client.seed, plan.client, plan.round):
            reply, new_state = self.client.update(
                self.trainer, self._move_to_device(broadcast), plan, self._move_to_device(saved)
            )
        for stale in set(self.state.glob("[0-9]*.safetensors")) - {accepted_file}:
            stale.unlink()
        write_tensors(self.state / f"{plan.round}.safetensors", new_state)
        if plan.round:
            self.progress.print_note(
                f"round {plan.round}/{spec.schedule.rounds}: trained on {reply.metrics.images:,} images"
            )
        return reply

    def compute_counts(self, request: Monitor | Assess, weights: Tensors) -> EvalCounts:
        """Evaluate `weights` on the held-out split. For the final evaluation, also write the local result."""
        decision = request.decision if isinstance(request, Assess) else None
        spec, images = self.experiment.create_evaluation_spec(decision), self.get_held_out_images(request)
        self.trainer.flat.load(self._move_to_device(weights))
        with self.experiment.create_evaluator(self.trainer.network, decision) as evaluator:
            if isinstance(request, Monitor):
                attack_count = self.experiment.spec.monitored_attack_count
                if not self.agreement.spec.schedule.secure_sum:  # fewer could not be reported
                    attack_count = max(MIN_IMAGE_COUNT, attack_count)
                return monitor_accuracy(
                    evaluator,
                    images,
                    spec.threat,
                    spec.seed,
                    self.get_sample_fraction(request),
                    attack_count,
                )
            test = replace(
                EvaluationSet.from_dataset(self.dataset.drop_leaked_images()),
                images=images,
                sample_fraction=self.get_sample_fraction(request),
                is_unchecked=self.is_unchecked,
            )
            result, counts, outcome = evaluate(evaluator, test, spec, self.progress)
        write_json(self.state / LOCAL_METRICS_FILE, result)
        write_predictions(
            self.state / PREDICTIONS_FILE, [outcome], self.dataset, spec.classes, spec.threat.epsilon > 0
        )
        return counts

    def compute_statistics(self, fitted: OodDetector | None) -> Tensor:
        """Return the feature moments of the training images or, given `fitted`, their distance histogram."""
        images, total_count = (
            self.client.data.real,
            sum(member.train_images for member in self.agreement.members),
        )
        if self.agreement.is_evaluation:
            raise RequestRejectedError(
                "unreadable", "The coordinator asks about training images in an evaluation."
            )
        count = max(MIN_IMAGE_COUNT, OOD_SAMPLE_SIZE * len(images) // total_count)
        return compute_feature_statistics(
            images.take(sample_stratified(images, count, self.experiment.spec.evaluation.seed)), fitted
        )

    def plan_round(self, request: Train) -> RoundPlan:
        """Return this site's plan, computed from the agreement so that the coordinator cannot change its
        weight.
        """
        planner = self.experiment.create_planner([member.size for member in self.agreement.members])
        if (
            self.agreement.is_evaluation
            or self.agreement.spec.is_probe
            or request.round > planner.schedule.rounds
        ):
            plans = []
        elif request.round:
            plans = planner.plan_round(request.round, request.attack_steps)
        else:
            plans = planner.plan_round_zero()
        plan = next((plan for plan in plans if plan.client == self.agreement.client), None)
        if plan is None:
            raise RequestRejectedError(
                "unreadable", "The coordinator asks for a round that is not this site's."
            )
        return replace(plan, images=max(MIN_IMAGE_COUNT, plan.images))

    def _move_to_device(self, tensors: Tensors) -> Tensors:
        return {name: tensor.to(self.trainer.device) for name, tensor in tensors.items()}


def open_session(
    agreement: RunAgreement, experiment: Experiment, dataset: Dataset, state: Path, progress: Progress
) -> Session:
    """Build this site's client and trainer for the run, and train its GAN if it has one."""
    spec, pooled, concealment = experiment.spec, PooledState.load(state), None
    if pooled:
        dataset = replace(dataset, split=pooled.split)
    real = with_logit_labels(dataset.train, dataset.classes, spec.classes)
    (created,) = synthesize_images(
        [real], [agreement.local_member.synthetic_images], spec.synthesis, spec.runtime, progress
    )
    may_send_trunk = len(real) - count_gan_holdout(len(real)) >= MIN_IMAGE_COUNT
    if spec.schedule.secure_sum:
        # Without pooled counts, equal ones keep the site's own out of its updates.
        class_counts = pooled.class_counts if pooled else torch.ones(len(spec.classes))
        secret = derive_secret(dataset.identities.hashes[dataset.split.train])
        concealment = Concealment(agreement.local_member.size, class_counts, secret)
    client_data = ClientData(real, created.images, created.trunk if may_send_trunk else None)
    client = experiment.create_client(client_data, concealment)
    experiment.check_privacy()
    if spec.is_head_pending:
        progress.print_note(f"Fitting the head of {spec.model.model!r}, on {spec.format} images.")
    elif not (agreement.is_evaluation or spec.is_probe):
        progress.print_note(
            f"Training {spec.recipe} for {spec.schedule.rounds} rounds, on {spec.format} images."
        )
    summary = created.quality.verdict if created.quality else None
    is_unchecked = len(agreement.members) > 1 and not (pooled and pooled.is_checked)
    return Session(
        agreement,
        experiment,
        experiment.create_trainer(),
        dataset,
        client,
        summary,
        state,
        progress,
        is_unchecked,
    )


def check_weight(agreement: RunAgreement) -> None:
    """Reject an agreement whose synthetic images would let this site dominate the sum."""
    sizes = [member.size for member in agreement.members]
    local, usual = (
        agreement.local_member.size,
        choose_synthetic_counts([size.real for size in sizes], agreement.spec.synthesis),
    )
    weight, real_fraction = local.total / sum(s.total for s in sizes), local.real / sum(s.real for s in sizes)
    if [size.synthetic for size in sizes] != usual or weight > max(0.5, real_fraction) + 0.05:
        raise RequestRejectedError(
            "weight", "With the synthetic images that are asked for, this site would dominate the sum."
        )
