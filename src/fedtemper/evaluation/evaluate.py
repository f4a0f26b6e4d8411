"""The full evaluation of a model, and the quick one that monitors training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fedtemper.attacks.ascent import Model
from fedtemper.attacks.auto import AutoAttackStage, get_attack_suite
from fedtemper.attacks.standard import QUICK_PGD, STANDARD_ATTACKS
from fedtemper.attacks.threat import ThreatModel
from fedtemper.data.dataset import Dataset, Images
from fedtemper.data.splitting import sample_stratified_indices
from fedtemper.errors import UsageError
from fedtemper.evaluation import gradient_masking
from fedtemper.evaluation.clinical import DEFAULT_CONTEXT, DecisionContext
from fedtemper.evaluation.evaluator import EvaluationModel, Evaluator
from fedtemper.evaluation.per_sample import PerSampleResults, count_correct
from fedtemper.evaluation.result import (
    CLIENT,
    SITE,
    EvaluationResult,
    build_evaluation_result,
    get_attack_label,
    has_collapsed,
)
from fedtemper.evaluation.suites import AttackCheckpoint, run_stages
from fedtemper.evaluation.triage import Triage
from fedtemper.metrics.counts import WORST, EvalCounts
from fedtemper.progress import SILENT, Progress
from fedtemper.seeding import create_generator
from fedtemper.tasks import MULTICLASS, Task

CustomAttack = Callable[[Model, Tensor, Tensor, ThreatModel], Tensor]  # from images and labels to images
MONITORED_IMAGES, MONITORED_ATTACKS = 1000, 128
_CURVE_IMAGES, _LARGE_MODEL_CURVE_IMAGES = 200, 50
_WRONG_LOGIT = 1e4
_BLACK_BOX_TRIAL = AutoAttackStage("square", max_image_count=32, queries=200)
_BLACK_BOX_IN_FULL = AutoAttackStage("square", queries=2000)


@dataclass(frozen=True)
class EvaluationSpec:
    classes: tuple[str, ...]
    threat: ThreatModel
    attacks: tuple[str, ...]
    samples: int
    seed: int
    decision_context: DecisionContext = DEFAULT_CONTEXT
    custom_attacks: Mapping[str, CustomAttack] = field(default_factory=dict)


@dataclass(frozen=True)
class EvaluationSet:
    """The images to score, with their subgroups and the counts of images that were left out."""

    images: Images
    groups: dict[str, np.ndarray] = field(default_factory=dict)  # for each column, each image's value
    left_out: int = 0
    sample_fraction: float = (
        1  # of a federation's images. All its sites sample at one rate, and so need no weights.
    )
    clients: Sequence[str] = ()  # each has a row in the result, with images or not
    is_unchecked: bool = False  # for duplicates at other sites

    @classmethod
    def from_dataset(cls, dataset: Dataset, images: Images | None = None, left_out: int = 0) -> Self:
        """Return the evaluation set of `images` in `dataset`, or of its test split."""
        columns = dataset.subgroups | ({} if dataset.sites is None else {SITE: dataset.sites})
        rows = (dataset.test if images is None else images).rows.numpy()
        groups = {name: values[rows] for name, values in columns.items()}
        if images is not None:
            return cls(images, groups, left_out)
        return cls(dataset.test, groups, dataset.split.left_out.get("test", 0))


class Evaluation(NamedTuple):
    result: EvaluationResult
    counts: EvalCounts
    outcome: PerSampleResults


def sample_stratified(
    images: Images, count: int, seed: int, fraction: float = 1, task: Task = MULTICLASS
) -> Tensor:
    """Return the indices of a stratified sample of `fraction` times `count` of `images`."""
    return torch.from_numpy(
        sample_stratified_indices(task.get_strata(images.labels), max(1, round(count * fraction)), seed)
    )


def monitor_accuracy(
    evaluator: Evaluator,
    images: Images,
    threat: ThreatModel,
    seed: int,
    fraction: float = 1,
    attack_count: int = MONITORED_ATTACKS,
) -> EvalCounts:
    """Return the clean accuracy on a sample of `images`, and the PGD-7 accuracy on `attack_count` of them."""
    images = images.take(sample_stratified(images, MONITORED_IMAGES, seed, fraction, evaluator.task))
    logits = evaluator.compute_logits(images)
    sample = sample_stratified(images, attack_count, seed, fraction, evaluator.task)
    correct_mask = evaluator.task.is_correct(logits, images.labels)[sample]
    robust_mask = evaluator.compute_robust_mask(
        QUICK_PGD, images.take(sample), correct_mask, threat, seed, use_bfloat16=True
    )
    return PerSampleResults(images, logits, sample, {WORST: robust_mask}, task=evaluator.task).to_counts(
        is_final=False
    )


def evaluate(
    evaluator: Evaluator,
    test: EvaluationSet,
    spec: EvaluationSpec,
    progress: Progress = SILENT,
    attack_checkpoint: Path | None = None,
) -> Evaluation:
    """Score the images, attack a sample of them, and check for gradient masking.

    Args:
        evaluator: Holds the model.
        test: The images.
        spec: The attacks, their radius and the size of the sample.
        progress: Receives each attack's progress.
        attack_checkpoint: The path of a file from which slow attacks resume.
    """
    logits = evaluator.compute_logits(test.images)
    sample = sample_stratified(test.images, spec.samples, spec.seed, test.sample_fraction, evaluator.task)
    attacks = _AttackRunner(
        evaluator, test.images.take(sample), spec, AttackCheckpoint(attack_checkpoint), progress
    )
    correct_mask = evaluator.task.is_correct(logits, test.images.labels)[sample]
    robust_mask = {name: attacks.compute_robust_mask(name, correct_mask) for name in spec.attacks}
    worst = torch.stack(list(robust_mask.values())).all(0)
    outcome = PerSampleResults(
        test.images,
        logits,
        sample,
        robust_mask | {WORST: worst},
        attacks.compute_attacked_logits(logits[sample], worst),
        evaluator.offset,
        evaluator.task,
    )

    curve_size = (
        min(_LARGE_MODEL_CURVE_IMAGES, spec.samples // 4) if evaluator.profile.is_large else _CURVE_IMAGES
    )
    curve_rows = sample_stratified(
        attacks.images,
        curve_size,
        spec.seed,
        test.sample_fraction,
        evaluator.task,
    )
    curve_images = attacks.images.take(curve_rows)
    pgd_mask = robust_mask["pgd"][curve_rows] if "pgd" in robust_mask else None
    curve = gradient_masking.compute_epsilon_curve(
        evaluator, curve_images, correct_mask[curve_rows], spec.threat, spec.seed, pgd_mask
    )
    signs = {"probabilities": evaluator.gives_probabilities, "random": evaluator.is_random}
    signs["unchecked"] = test.is_unchecked
    if not has_collapsed(outcome.to_counts()):
        signs["zero-gradients"] = gradient_masking.has_zero_gradients(
            evaluator, curve_images.take(correct_mask[curve_rows])
        )
        signs["flat-curve"] = gradient_masking.is_robust_at_any_radius(
            evaluator, curve_images, correct_mask[curve_rows], spec.seed
        )
        # After FGSM alone any search would find more, and that is no sign of masked gradients.
        if spec.attacks != ("fgsm",):
            trial_mask = attacks.run([_BLACK_BOX_TRIAL], worst)
            signs["black-box"] = int((worst & ~trial_mask).sum()) >= 3
            is_suspect = signs["black-box"] or signs["zero-gradients"] or signs["flat-curve"]
            worst = attacks.run([_BLACK_BOX_IN_FULL], trial_mask) if is_suspect else trial_mask
            outcome = replace(outcome, robust_masks=robust_mask | {WORST: worst})

    counts = replace(
        outcome.to_counts(),
        curve=[count_correct(curve_images, mask) for mask in curve],
        signs=frozenset(warning_key for warning_key, is_seen in signs.items() if is_seen),
        left_out=test.left_out,
        groups={
            (column, value): outcome.count_subgroup(torch.from_numpy(values == value))
            for column, values in test.groups.items()
            for value in (test.clients if column == CLIENT else np.unique(values).tolist())
        },
    )
    return Evaluation(
        build_evaluation_result(counts, spec.classes, spec.threat, spec.decision_context), counts, outcome
    )


@dataclass(frozen=True)
class _AttackRunner:
    """Runs the attacks of one evaluation on its sample."""

    evaluator: Evaluator
    images: Images
    spec: EvaluationSpec
    attack_checkpoint: AttackCheckpoint
    progress: Progress

    def compute_robust_mask(self, name: str, candidates: Tensor) -> Tensor:
        """Return a mask of the `candidates` that stay correct under the attack `name`."""
        spec = self.spec
        if name == "triage":
            robust_mask = candidates.clone()
            if spec.threat.epsilon and candidates.any():
                triage = Triage(self.evaluator, self.images.take(candidates), spec.threat, spec.seed)
                robust_mask[candidates] = triage.compute_robust_mask()
            return robust_mask
        if name in spec.custom_attacks:
            return self._run_custom_attack(name, candidates)
        if name not in STANDARD_ATTACKS:
            return self.run(get_attack_suite(name, len(spec.classes))[1], candidates)
        with self.progress.track_task(
            get_attack_label(name, len(spec.classes)), int(candidates.sum())
        ) as advance:
            return self.evaluator.compute_robust_mask(
                STANDARD_ATTACKS[name], self.images, candidates, spec.threat, spec.seed, advance
            )

    def _run_custom_attack(self, name: str, candidates: Tensor) -> Tensor:
        """Run the user's attack `name` on the `candidates`, validate its output, and return
        the robust mask.
        """
        threat, robust_mask = self.spec.threat, candidates.clone()

        def attack_chunk(model: EvaluationModel, pixels: Tensor, labels: Tensor, _: int) -> Tensor:
            with torch.enable_grad():
                attacked = self.spec.custom_attacks[name](model, pixels.clone(), labels, threat)
            is_like_them = isinstance(attacked, Tensor) and attacked.shape == pixels.shape
            if not (is_like_them and threat.is_within(pixels, attacked).all()):
                raise UsageError(
                    f"The attack {name} should return images in [0, 1], within the {threat.norm} ball of "
                    f"radius {threat.epsilon:g} around those that it gets."
                )
            return self.evaluator.task.is_correct(model(attacked.detach()), labels)

        if threat.epsilon and candidates.any():
            robust_mask[candidates] = self.evaluator.map_chunks(attack_chunk, self.images.take(candidates))
        return robust_mask

    def run(self, stages: list[AutoAttackStage], candidates: Tensor) -> Tensor:
        spec = self.spec
        return run_stages(
            stages,
            self.evaluator,
            self.images,
            candidates,
            len(spec.classes),
            spec.threat,
            spec.seed,
            self.attack_checkpoint,
            self.progress,
        )

    def compute_attacked_logits(self, clean_logits: Tensor, robust_mask: Tensor) -> Tensor | None:
        """Return the logits under a CW attack on every image, for robust AUROC.

        It is None unless there are two classes.
        """
        if len(self.spec.classes) != 2:
            return None
        if not self.spec.threat.epsilon:
            return clean_logits
        if not robust_mask.any():  # every score can cross the threshold, so the AUROC is 0
            return clean_logits.new_full(clean_logits.shape, _WRONG_LOGIT).scatter(
                1, self.images.labels[:, None], 0
            )

        def attack_chunk(model: EvaluationModel, pixels: Tensor, labels: Tensor, index: int) -> Tensor:
            rng = create_generator(self.spec.seed, "scores", index, device=self.evaluator.device)
            return model(STANDARD_ATTACKS["cw"](model, pixels, labels, self.spec.threat, rng))

        return self.evaluator.map_chunks(attack_chunk, self.images)
